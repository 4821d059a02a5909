//! `nextok score`.

use nextok::internal::score::Damage;
use serde_json::json;

use crate::support::answers::{Answers, recorded};
use crate::support::folder::Folder;
use crate::support::program::{json_lines, pipe};
use crate::support::{assert_close, assert_mentions, best_isa, last_logits, tiny};

#[test]
fn a_text_gets_the_perplexity_of_transformers_however_it_was_saved() {
    let Answers { text, perplexities, .. } = recorded("tiny-gpt2");
    for saved in [text.clone(), format!("\u{feff}{text}\r\n")] {
        let result = pipe("score - --json", saved).json();
        assert_eq!(result["tokens"], perplexities[0].tokens);
        assert_close(&[result["perplexity"].as_f64().unwrap() / perplexities[0].perplexity], &[1.0], 1e-4);
    }
    assert_mentions(pipe("score - --limit 50", &text).ok(), &["perplexity", "49 tokens"]);
}

#[test]
fn a_smaller_window_scores_as_a_smaller_context_does_and_is_named_when_memory_is_short() {
    let (folder, text) = (Folder::copy_of("tiny-qwen2"), recorded::<Answers>("tiny-qwen2").text);
    folder.write("text.txt", text);
    folder.run("score text.txt -m . --cache-size 8KiB").fails(1, &["--cache-size", "--window"]);
    folder.run("score text.txt -m . --window 129").fails(2, &["--window", "128"]);
    folder.run("score text.txt -m . --window 32 --stride 33").fails(2, &["--stride", "32"]);
    let windowed = folder.run("score text.txt -m . --cache-size 8KiB --window 32 --json").json();
    folder.amend("config.json", json!({"max_position_embeddings": 32}));
    let expected = folder.run("score text.txt -m . --json").json();
    assert_eq!([&windowed["window"], &windowed["stride"]], [32, 32]);
    assert_eq!((&windowed["perplexity"], &windowed["tokens"]), (&expected["perplexity"], &expected["tokens"]));
}

#[test]
fn pairs_get_the_sum_of_their_continuations_log_probabilities() {
    let runtime = tiny();
    let pairs = [("The keeper", " found a letter"), ("", "The"), ("The la", "mp")];
    let input: String = pairs.iter().map(|(a, b)| format!("{}\n", json!({"prompt": a, "continuation": b}))).collect();
    let rows = json_lines(&pipe("score --pairs -", &input).ok());
    assert_eq!(rows, json_lines(&pipe("score --pairs - -b 1 -t 1", &input).ok()));
    for (index, (prompt, continuation)) in pairs.into_iter().enumerate() {
        let mut tokens = if prompt.is_empty() { vec![0] } else { runtime.encode(prompt).unwrap() };
        let (continuation, mut expected) = (runtime.encode(continuation).unwrap(), 0.0);
        for &token in &continuation {
            let logits = last_logits(&runtime, &tokens);
            expected +=
                f64::from(logits[token as usize]) - logits.iter().map(|&x| f64::from(x).exp()).sum::<f64>().ln();
            tokens.push(token);
        }
        assert_eq!([&rows[index]["id"], &rows[index]["tokens"]], [index + 1, continuation.len()]);
        assert_close(&[rows[index]["logprob"].as_f64().unwrap()], &[expected], 1e-5);
    }
}

#[test]
fn the_other_fields_of_a_pair_come_back() {
    let input = r#"{"id": "q1", "prompt": "a", "continuation": "b", "Gold": true, "tokens": [1]}"#;
    let row = pipe("score --pairs -", input).json();
    assert_eq!([&row["id"], &row["tokens"]], [&json!("q1"), &json!(1)]);
    assert_eq!(row["extra"], json!({"Gold": true, "tokens": [1]}));
}

#[test]
fn greedy_says_whether_greedy_decoding_would_have_written_it() {
    let (runtime, mut seen) = (tiny(), Vec::new());
    for prompt in ["a", "b", "c", "The", "sea", "lamp", "1", "2"] {
        let text = pipe("generate --greedy -n 1 --json", prompt).json()["choices"][0].clone();
        let continuation = text["text"].as_str().unwrap();
        let row = pipe("score --pairs -", json!({"prompt": prompt, "continuation": continuation}).to_string()).json();
        // Part of a character comes back as other tokens.
        assert_eq!(row["greedy"], json!(runtime.encode(continuation).unwrap()) == text["token_ids"]);
        seen.push(row["greedy"].clone());
    }
    assert!(seen.contains(&json!(true)) && seen.contains(&json!(false)));
}

#[test]
fn damage_is_the_divergence_from_the_reference() {
    let logits = |odds: [f32; 3], shift: f32| odds.map(|p| p.ln() + shift);
    let damage = Damage::between(best_isa(), &logits([0.5, 0.4, 0.1], -100.0), &logits([0.25, 0.5, 0.25], 3.0));
    let expected = 0.5 * 2f64.ln() + 0.4 * 0.8f64.ln() + 0.1 * 0.4f64.ln();
    assert_close(&[damage.kl, damage.top1_agreement], &[expected, 0.0], 1e-5);

    let text = recorded::<Answers>("tiny-gpt2").text;
    let [same, f16, bf16] =
        ["f32", "f16", "bf16"].map(|w| pipe(&format!("score - --json --against f32 --weights {w}"), &text).json());
    assert_eq!([&same["kl"], &same["top1_agreement"]], [0.0, 1.0]);
    assert!(0.0 < f16["kl"].as_f64().unwrap() && f16["kl"].as_f64() < bf16["kl"].as_f64());
}

#[test]
fn what_cannot_be_scored_is_refused() {
    Folder::empty().run("score missing").fails(1, &["nextok score -"]);
    pipe("score -", "a").fails(1, &["at least 2 tokens"]);
    pipe("score - --stride 129", "a b c").fails(2, &["--stride", "128"]);
    pipe("score --pairs - --stride 5", "").fails(2, &["--stride"]);
    let folder = Folder::empty();
    folder.write("pairs.csv", format!("Prompt;Continuation\r\na;\r\n{};b\r\na; b\r\n", "x".repeat(200)));
    let rows = json_lines(&folder.run("score --pairs pairs.csv").fails(3, &["2 of 3"]).stdout);
    assert_mentions(&rows[0]["error"], &["no continuation"]);
    assert_mentions(&rows[1]["error"], &["201 tokens", "128"]);
    assert!(rows[2]["logprob"].is_f64());
}
