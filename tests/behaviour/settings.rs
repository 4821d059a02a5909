//! Ranges, spellings, precedence and contradictions.

use nextok::internal::decode::Plan;
use serde_json::{Value, json};

use crate::support::fake::Fake;
use crate::support::folder::Folder;
use crate::support::program::{command, finish, run};
use crate::support::{assert_mentions, settings};

/// The effective settings for a row, flags and a model's `generation_config.json`.
fn effective(row: Value, flags: Value, model: Value) -> nextok::Result<Value> {
    let folder = Folder::copy_of("tiny-gpt2");
    folder.write("generation_config.json", model.to_string());
    let plan = Plan::new(&folder.load()?.language, vec![1], &[&settings(row), &settings(flags)])?;
    Ok(json!(plan.settings))
}

#[test]
fn a_row_beats_a_flag_beats_the_model_beats_the_default() {
    let model = json!({"temperature": 0.3, "top_k": 3, "min_p": 0.3, "max_new_tokens": 3, "num_beams": 3});
    assert_eq!(
        effective(json!({"temperature": 0.1}), json!({"temperature": 0.2, "top_k": 2}), model).unwrap(),
        json!({"max_tokens": 128, "temperature": 0.1, "top_k": 2, "top_p": 0.95, "min_p": 0.3})
    );
}

#[test]
fn do_sample_false_is_greedy_and_greedy_drops_what_cannot_change_it() {
    assert_eq!(
        effective(json!({"top_k": 5, "seed": 1}), json!({}), json!({"do_sample": false, "temperature": 0.6})).unwrap(),
        json!({"max_tokens": 128, "temperature": 0.0})
    );
}

#[test]
fn beams_ignore_sampling_below_them_and_refuse_it_beside_them() {
    let searched = json!({"max_tokens": 128, "beams": 4, "length_penalty": 1.0});
    assert_eq!(effective(json!({"beams": 4}), json!({"top_p": 0.9}), json!({"top_k": 5})).unwrap(), searched);
    assert_eq!(effective(json!({"beams": 4, "top_p": 1, "temperature": 0}), json!({}), json!({})).unwrap(), searched);
    assert_mentions(effective(json!({"top_p": 0.9}), json!({"beams": 4}), json!({})).unwrap_err(), &["top_p", "beams"]);
}

#[test]
fn values_out_of_range_are_refused_by_name() {
    let wrong = json!([
        {"max_tokens": 0}, {"temperature": -0.1}, {"top_k": -2}, {"top_p": 0}, {"top_p": 1.1}, {"min_p": 2},
        {"repetition_penalty": 0}, {"samples": 0}, {"beams": 100000}, {"stop": ""}, {"stop_token_ids": [24]},
        {"logit_bias": {"24": 1}}, {"logit_bias": {"1": "nan"}}, {"min_tokens": 129}, {"length_penalty": 2},
        {"samples": 3, "beams": 2}, {"truncate": true, "max_tokens": 1024},
    ]);
    for options in wrong.as_array().unwrap() {
        let why = Fake::chaotic(24).plan(&[1], options.clone()).err().unwrap_or_else(|| panic!("{options} passed"));
        assert_eq!(why.kind(), nextok::ErrorKind::Settings);
        assert_mentions(why, &[options.as_object().unwrap().keys().next().unwrap()]);
    }
}

#[test]
fn other_spellings_mean_the_same() {
    let spellings = [
        ("max_new_tokens", "max_tokens"),
        ("n_predict", "max_tokens"),
        ("min_new_tokens", "min_tokens"),
        ("repeat_penalty", "repetition_penalty"),
        ("repeat_last_n", "repetition_window"),
        ("no_repeat_ngram_size", "no_repeat_ngram"),
        ("num_return_sequences", "samples"),
        ("num_beams", "beams"),
    ];
    for (other, usual) in spellings {
        assert_eq!(settings(json!({other: 2})), settings(json!({usual: 2})));
        let beside = if usual == "repetition_window" { "--repetition-penalty 1.5" } else { "" };
        let result = run(&format!("generate a --json {beside} --{} 2", other.replace('_', "-"))).json();
        assert_eq!(result["settings"][usual].as_f64(), Some(2.0));
    }
    assert_eq!(run("generate a --json -n 1 --temp 0.5").json()["settings"]["temperature"], 0.5);
}

#[test]
fn a_penalty_takes_effect_through_every_command() {
    let folder = Folder::empty();
    folder.write("in.txt", "a\n");
    folder.write("in.csv", "prompt,presence_penalty\na,-50\n");
    for arguments in ["generate a --json --presence-penalty -50", "batch in.txt --presence-penalty -50", "batch in.csv"]
    {
        for search in ["--greedy", "--seed 1", "--beams 2"] {
            let tokens = &folder.run(&format!("{arguments} {search} -n 8")).json()["choices"][0]["token_ids"];
            assert_eq!(tokens, &json!(vec![&tokens[0]; 8]), "{arguments} {search}");
        }
    }
    let chatty = Folder::copy_of("tiny-qwen2");
    let generated = |flags: &str| chatty.run(&format!("generate a --chat -m . --greedy -n 8 {flags}")).ok();
    let answer = finish(command(&chatty, "chat -m . --greedy -n 8 --presence-penalty -50"), "a").ok();
    assert!(answer == generated("--presence-penalty -50") && answer != generated(""));
    // No token may come twice, and there are fewer than the steps.
    let crowded = Folder::copy_of("tiny-qwen2");
    crowded.amend("config.json", json!({"max_position_embeddings": 512}));
    crowded.run("bench -m . -p 1 -n 500 -r 1 --json --no-repeat-ngram 1").fails(1, &["every token is banned"]);
    folder.run("score in.txt --presence-penalty 1").fails(2, &["--presence-penalty"]);
}
