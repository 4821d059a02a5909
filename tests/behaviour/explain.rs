//! The trace is of the filters that `generate` runs, and its views keep their shape.

use nextok::internal::explain::{Explorer, Odds, Scale, Screen};
use nextok::{Context, Filter, Model, Request};
use proptest::prelude::*;
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;
use serde_json::{Value, json};
use unicode_width::UnicodeWidthStr;

use crate::support::folder::Folder;
use crate::support::program::{command, finish, json_lines, run};
use crate::support::{assert_close, assert_mentions, fixture, seeded, settings, tiny_model};

fn column(step: &Value, name: &str) -> Value {
    step["candidates"].as_array().unwrap().iter().map(|candidate| candidate[name].clone()).collect()
}

#[test]
fn textbook_examples_keep_what_they_should() {
    assert_eq!(run("explain --json --probs 0.475,0.239,0.163,0.07,0.053 --top-p 0.8").json()["kept"], 3);
    assert_eq!(run("explain --json --probs 0.95,0.03,0.02 --top-p 0.9").json()["kept"], 1);

    let step = run("explain --json --logits=2,1,0 --top-p 0.9").json();
    let numbers =
        ["/entropy", "/candidates/0/model_prob", "/candidates/0/prob", "/candidates/1/total", "/candidates/2/prob"];
    assert_close(
        &numbers.map(|at| step.pointer(at).unwrap().as_f64().unwrap()),
        &[0.8324, 0.6652, 0.7311, 0.9100, 0.0],
        1e-4,
    );
    assert_eq!(
        [column(&step, "text"), column(&step, "cut_by")],
        [json!(["0", "1", "2"]), json!([null, null, "top_p"])]
    );
}

#[test]
fn no_option_is_credited_with_a_token_that_had_no_chance() {
    let summary = |flags| run(&format!("explain --probs .5,.3,.2,0 {flags}")).ok();
    assert!(summary("--temperature 2").contains("3 of 4 kept\n"));
    assert!(summary("--temperature 2 --top-k 2").contains("2 of 4 kept: top_k leaves 2\n"));
}

#[test]
fn a_long_list_of_cuts_goes_on_to_another_line() {
    let flags =
        "--temperature 1 --top-k 6 --top-p 0.9 --min-p 0.3 --typical-p 0.8 --xtc-probability 1 --xtc-threshold 0.2";
    let table = run(&format!("explain --probs .3,.25,.2,.11,.07,.04,.03 {flags}")).ok();
    let cuts = "  top_k leaves 6, top_p leaves 5, min_p leaves 4, typical_p leaves 3,\n  xtc_probability leaves 1\n";
    assert!(table.contains(cuts), "{table}");
}

#[test]
fn each_cut_is_put_down_to_the_first_option_that_made_it() {
    let step =
        run("explain --json --probs .3,.25,.2,.1,.08,.07,0 --logit-bias 1=-inf --top-k 4 --top-p 0.85 --min-p 0.5")
            .json();
    assert_eq!(column(&step, "cut_by"), json!([null, "logit_bias", null, "min_p", "top_p", "top_k", null]));
    let greedy = run("explain --json --logits 1,3,3 --greedy").json();
    assert_eq!(
        [column(&greedy, "id"), column(&greedy, "prob"), column(&greedy, "cut_by")],
        [json!([1, 2, 0]), json!([1.0, 0.0, 0.0]), json!([null, "temperature", "temperature"])]
    );
}

#[test]
fn odds_may_be_written_in_several_ways_and_bad_ones_are_explained() {
    let expected = run("explain --json -s 1 --probs 0.6,0.4 --labels cat,dog").ok();
    for odds in ["cat=60%,dog=40%", "cat=0,6;dog=0,4", "[cat=.6,dog=.4]"] {
        assert_eq!(run(&format!("explain --json -s 1 --probs {odds}")).ok(), expected);
    }
    let cases = [
        ("--probs -0.1,1.1", "from 0 to 1"),
        ("--probs 0.5,nan", "nan"),
        ("--probs 0.5,,0.5", "not a usable number"),
        ("--probs 0.475,0.239,0.163", "rest=0.123"),
        ("--probs 0.9,0.9", "1.800"),
        ("--logits 1,inf", "inf"),
        ("--logits -inf,-inf", "finite"),
        ("--logits 1,2 --labels a", "1 names for 2"),
        ("--logits 1,2 --beams 2", "--beams"),
        ("--logits 1,2 --presence-penalty 1", "--max-tokens"),
        ("--logits 1,2 --samples 2", "--samples"),
        ("--logits 1,2 --interactive", "terminal"),
        ("--logits 1,2 --html notes.txt", ".html"),
        ("a --logits 1,2", "cannot be used with"),
    ];
    for (arguments, cause) in cases {
        assert_eq!(run(&format!("explain {arguments}")).fails(2, &[cause]).stdout, "");
    }
    let draws = json_lines(&run("explain --json --logits 9,1,0 --greedy -n 3 --presence-penalty 20").ok());
    assert_eq!(Vec::from_iter(draws.iter().map(|step| &step["chosen"])), [0, 1, 2]);
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn explain_and_generate_choose_the_same_tokens(
        seed in 0..99u64,
        options in prop::sample::subsequence(vec!["--top-k 9", "--min-p 0.1", "--repetition-penalty 1.2", "--no-repeat-ngram 2", "--temp 1.7", "--draft ngram", "--typical-p 0.8", "--xtc-probability 0.5", "--dry-multiplier 2"], 0..4),
    ) {
        let arguments = format!("lamplamplamp --json -n 12 --ignore-eos -s {seed} {}", options.join(" "));
        let steps = json_lines(&run(&format!("explain {arguments} --show 331")).ok());
        let choice = &run(&format!("generate {arguments} --logprobs 0")).json()["choices"][0];
        prop_assert_eq!(&Value::from_iter(steps.iter().map(|step| step["chosen"].clone())), &choice["token_ids"]);
        for (step, token) in steps.iter().zip(choice["logprobs"].as_array().unwrap()) {
            let probs: Vec<f64> = serde_json::from_value(column(step, "prob")).unwrap();
            let got = [step["drawn"]["model_prob"].as_f64().unwrap().ln(), probs.iter().sum()];
            assert_close(&got, &[token["logprob"].as_f64().unwrap(), 1.0], 1e-5);
            prop_assert_eq!(&step["kept"], probs.iter().filter(|&&prob| prob > 0.0).count());
        }
    }
}

#[test]
fn a_plugged_in_filter_is_traced_under_its_name() {
    #[derive(Clone)]
    struct NoOddIds;
    impl Filter for NoOddIds {
        fn name(&self) -> &str {
            "no odd ids"
        }

        fn apply(&mut self, logits: &mut [f32], _: &Context) -> nextok::Result<()> {
            logits.iter_mut().skip(1).step_by(2).for_each(|logit| *logit = f32::NEG_INFINITY);
            Ok(())
        }
    }
    let model = Model::load(fixture("tiny-gpt2").to_str().unwrap()).unwrap();
    let trace =
        model.stream(Request::new("a").filter(NoOddIds).trace(331)).unwrap().next().unwrap().unwrap().traces.remove(0);
    assert!(
        trace.candidates.iter().all(|token| (token.cut_by.as_deref() == Some("no odd ids")) == (token.id % 2 == 1))
    );
    assert_eq!((&*trace.filters[0].name, trace.filters[0].kept), ("no odd ids", 166));
}

#[test]
fn the_traced_beams_lead_to_the_result() {
    let steps = json_lines(&run("explain lamp --beams 3 -n 4 --json --show 5").ok());
    let best = &run("generate lamp --beams 3 -n 4 --json").json()["choices"][0];
    let with_fate = |step: usize, fate: &str| {
        Vec::from_iter(steps[step]["beams"].as_array().unwrap().iter().filter(|way| way["fate"] == fate))
    };
    let mut path = vec![with_fate(3, "finished")[0]];
    for step in (0..3).rev() {
        assert_eq!([with_fate(step, "kept").len(), with_fate(step, "dropped").len().min(1)], [3, 1]);
        path.insert(0, with_fate(step, "kept")[path[0]["parent"].as_u64().unwrap() as usize]);
    }
    assert_eq!(Value::from_iter(path.iter().map(|way| way["id"].clone())), best["token_ids"]);
    assert_eq!(path[3]["sum"].as_f64().unwrap() / 4.0, best["score"]);
}

#[test]
fn tables_are_straight_at_80_columns() {
    let folder = Folder::empty();
    let mut odds =
        command(&folder, "explain -s 3 --top-k 5 --top-p 0.8 --show 6 --probs .3,.2,.15,.13,.12,.0999,.0001 --labels");
    odds.arg("등대지기,😀👍🏽,a b\\\tc,\u{1b}[2J,e\u{301}\u{202e},a-very-long-label-indeed,unseen");
    let tables = [
        ("odds", finish(odds, "").ok()),
        ("model", run("explain lamp -n 2 -s 1 --show 4 --logit-bias 200=99").ok()),
        ("beams", run("explain lamp -n 3 --beams 2 --show 4").ok()),
    ];
    for (name, table) in tables {
        assert!(table.lines().all(|line| line.width() <= 80), "{table}");
        insta::assert_snapshot!(name, table);
    }
}

fn press(screen: &mut Screen, keys: &str) {
    let code = |key| match key {
        '←' => KeyCode::Left,
        '↓' => KeyCode::Down,
        '↵' => KeyCode::Enter,
        letter => KeyCode::Char(letter),
    };
    assert!(keys.chars().all(|key| screen.press(code(key).into())));
}

fn drawn(screen: &mut Screen, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen.draw(frame)).unwrap();
    terminal.backend().to_string()
}

#[test]
fn the_screen_follows_the_keys_at_any_size() {
    let odds = Odds::parse(Scale::Probs, "sun=.5,rain=.3,snow=.15,hail=.05", &[]).unwrap();
    let mut screen =
        Screen::new(Explorer::of_odds(&odds, settings(json!({"seed": 1, "max_tokens": 9})), 10).unwrap(), "");
    press(&mut screen, "  ↓↓↓↵ttppp");
    insta::assert_snapshot!("screen", drawn(&mut screen, 80, 14));
    for (width, height) in [(1, 1), (9, 3), (40, 8), (300, 90)] {
        assert_eq!(drawn(&mut screen, width, height).lines().count(), usize::from(height));
    }
    assert!(!screen.press(KeyCode::Char('q').into()));
}

#[test]
fn a_question_mark_explains_every_word_and_sign_and_any_key_goes_back() {
    let odds = Odds::parse(Scale::Probs, "sun=.5,rain=.5", &[]).unwrap();
    let mut screen = Screen::new(Explorer::of_odds(&odds, settings(json!({"seed": 1})), 10).unwrap(), "");
    let step = drawn(&mut screen, 80, 24);
    assert_mentions(&step, &["?:help"]);
    press(&mut screen, "?");
    let terms = ["model ", "shaped ", "total ", "draw ", "cut by ", "entropy ", "␣", "◦", "\\xEC\\x9D", "next seed"];
    assert_mentions(drawn(&mut screen, 80, 24), &terms);
    assert!(!drawn(&mut screen, 40, 9).contains("quit"));
    press(&mut screen, &"↓".repeat(99));
    assert_mentions(drawn(&mut screen, 40, 9), &["quit"]);
    press(&mut screen, "q");
    assert_eq!(drawn(&mut screen, 80, 24), step);
}

#[test]
fn a_total_adds_up_the_shaped_odds_and_the_tokens_around_the_cut_are_traced() {
    let options = "lamp -n 3 -s 1 --json --temp 2 --top-p 0.5 --logit-bias 9=0.01";
    let [few, all] = [2, 331].map(|show| json_lines(&run(&format!("explain {options} --show {show}")).ok()));
    for (few, all) in few.iter().zip(&all) {
        let tokens = all["candidates"].as_array().unwrap();
        let number = |token: &Value, name: &str| token[name].as_f64().unwrap();
        for token in tokens {
            let above =
                tokens.iter().map(|other| number(other, "shaped_prob")).filter(|&p| p >= number(token, "shaped_prob"));
            assert_close(&[number(token, "total")], &[above.sum::<f64>()], 1e-6);
            assert_eq!(token["raised_by"][0] == "logit_bias", token["id"] == 9);
        }
        let last_kept = tokens.iter().rposition(|token| token["cut_by"].is_null()).unwrap();
        assert!(last_kept > 2 && all["around_cut"].is_null());
        assert!(few["around_cut"].as_array().unwrap().ends_with(&tokens[last_kept..][..4]));
    }
}

#[test]
fn every_kept_beam_has_a_way_on_in_the_trace_however_few_are_shown() {
    let steps = json_lines(&run("explain lamp --beams 8 -n 6 --json --show 2 --ignore-eos").ok());
    for step in &steps[1..] {
        let parents = step["beams"].as_array().unwrap().iter().map(|way| way["parent"].as_u64().unwrap());
        assert_eq!(std::collections::BTreeSet::from_iter(parents), (0..8).collect());
    }
}

#[test]
#[cfg(target_os = "linux")]
fn leaving_the_screen_prints_the_flags_and_ctrl_c_counts_as_an_interruption() {
    use std::io::{Read, Write};
    use std::process::Stdio;

    const TAKES_THE_SCREEN: &[u8] = b"\x1b[?1049h";
    for (key, status) in [(b'q', 0), (4, 0), (3, 130)] {
        let folder = Folder::empty();
        let mut script = crate::support::program::command_on_a_terminal(&folder, "explain lamp -s 7 --interactive");
        let mut child = script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (mut keys, mut screen, mut shown) = (child.stdin.take().unwrap(), child.stdout.take().unwrap(), Vec::new());
        while !shown.ends_with(TAKES_THE_SCREEN) {
            assert_eq!((&mut screen).take(1).read_to_end(&mut shown).unwrap(), 1);
        }
        keys.write_all(&[key]).unwrap();
        screen.read_to_end(&mut shown).unwrap();
        assert_mentions(String::from_utf8_lossy(&shown), &["--seed 7"]);
        assert_eq!(child.wait().unwrap().code(), Some(status));
    }
}

#[test]
fn knobs_need_no_forward_pass_and_stepping_gives_what_generate_gives() {
    let (model, prompt) = (tiny_model(), nextok::Prompt::Text("lamp".into()));
    let explorer = Explorer::of_model(model, &prompt, settings(json!({"seed": 4, "max_tokens": 9})), 5).unwrap();
    let mut screen = Screen::new(explorer, "lamp");
    press(&mut screen, "TTkkpMRRRR");
    assert_eq!(screen.explorer.passes, 1);
    let turned = json!({"max_tokens": 9, "temperature": 1.0, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.05, "seed": 4});
    assert_eq!(json!(screen.settings()), turned);

    press(&mut screen, " ↓↓↓↓↵ ←←a");
    while screen.is_running {
        screen.tick();
    }
    assert_eq!(screen.explorer.text(), model.generate(Request::new("lamp").settings(settings(turned))).unwrap().text());
    assert_mentions(drawn(&mut screen, 80, 24), &["reached --max-tokens"]);
}

#[test]
fn the_printed_flags_give_the_same_steps() {
    let first = run(
        "explain lamp -n 3 --top-p 1 --logit-bias 5=-inf --ignore-eos --dry-multiplier 1 --dry-sequence-breakers none --ban q --stop zz --stop-token-ids 7,8",
    );
    let flags = first.stderr.replace('\'', "");
    assert_eq!(run(&format!("explain lamp {flags}")).ok(), first.ok());
}

#[test]
fn markup_in_the_prompt_cannot_leave_the_pages_data() {
    let folder = Folder::empty();
    assert_eq!(folder.run("explain </script><b>/*DATA*/ -n 2 -s 1 --html out.html").ok(), "");
    let page = String::from_utf8(folder.read("out.html")).unwrap();
    let data = page.split(r#"id="data">"#).nth(1).unwrap().split('<').next().unwrap();
    assert_eq!(serde_json::from_str::<Value>(data).unwrap()["prompt"], "</script><b>/*DATA*/");
    assert!(!page.contains("http:") && !page.contains("https:"));
}

#[test]
fn a_page_of_beams_grows_linearly_and_still_spells_each_beam() {
    let folder = Folder::copy_of("tiny-qwen2");
    folder.amend("config.json", json!({"max_position_embeddings": 1024}));
    let explain = |tokens: usize| {
        let ran = folder.run(&format!("explain a -m . --beams 4 --ignore-eos -n {tokens} --json --html out.html"));
        let page = String::from_utf8(folder.read("out.html")).unwrap();
        (json_lines(&ran.ok()), page.split(r#"id="data">"#).nth(1).unwrap().split('<').next().unwrap().to_owned())
    };
    let ((steps, short), (_, long)) = (explain(30), explain(150));
    assert!(long.len() < short.len() * 11 / 2, "{} and {} bytes", short.len(), long.len());

    let mut outputs = vec![Vec::<u8>::new()];
    for (ways, step) in serde_json::from_str::<Value>(&short).unwrap()["beams"].as_array().unwrap().iter().zip(&steps) {
        let parents = std::mem::take(&mut outputs);
        for (way, traced) in ways.as_array().unwrap().iter().zip(step["beams"].as_array().unwrap()) {
            let before = &parents[way["parent"].as_u64().unwrap() as usize];
            assert_eq!(traced["before"], *String::from_utf8_lossy(before));
            let bytes: Vec<u8> = serde_json::from_value(way["bytes"].clone()).unwrap();
            outputs.extend((way["fate"] == "kept").then(|| [&before[..], &bytes].concat()));
        }
    }
    let best = &folder.run("generate a -m . --beams 4 --ignore-eos -n 30 --json").json()["choices"][0]["token_ids"];
    let before: Vec<u32> = serde_json::from_value(best.clone()).unwrap();
    assert_eq!(steps[29]["beams"][0]["before"], folder.load().unwrap().language.vocabulary.text(&before[..29]));
}
