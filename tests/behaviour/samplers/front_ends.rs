//! One field makes an option a flag, a row's field, a `/set` name and a filter in `explain`. The server's turn is in
//! `server/http.rs`.

use serde_json::{Value, json};

use crate::support::folder::Folder;
use crate::support::program::{command, finish, json_lines, pipe, run};
use crate::support::{assert_mentions, fixture, settings};

/// Each option that turns a sampler on, with a value that changes the tiny models' text.
const SAMPLERS: [(&str, &str); 6] = [
    ("typical_p", "0.2"),
    ("top_n_sigma", "0.5"),
    ("dry_multiplier", "50"),
    ("xtc_probability", "1"),
    ("ban", "e"),
    ("grammar", "start:/[xy]+/"),
];
const SHARED: &str = "-n 40 -s 3 --ignore-eos --dry-allowed-length 0 --xtc-threshold 0.005";

fn flag(option: &str) -> String {
    format!("--{}", option.replace('_', "-"))
}

#[test]
fn a_flag_a_row_and_set_give_the_same_text_and_explain_names_the_filter() {
    let folder = Folder::copy_of("tiny-qwen2");
    let generate = |more: &str| folder.run(&format!("generate lamp --chat -m . {SHARED} {more} --json")).json();
    let plain = generate("");
    for (option, value) in SAMPLERS {
        let given = format!("{} {value}", flag(option));
        let expected = generate(&given);
        assert_ne!(expected["choices"], plain["choices"], "{option}");

        folder.write("rows.csv", format!("prompt,seed,Nextok {option}\nlamp,3,{value}\n"));
        let row = folder.run(&format!("batch rows.csv --chat -m . {SHARED}")).json();
        assert_eq!([&row["settings"], &row["choices"]], [&expected["settings"], &expected["choices"]]);

        let said = finish(command(&folder, &format!("chat -m . {SHARED}")), format!("/set {option} {value}\nlamp\n"));
        assert_eq!(said.ok(), format!("{}\n", expected["choices"][0]["text"].as_str().unwrap()));

        let steps =
            json_lines(&folder.run(&format!("explain lamp --chat -m . {SHARED} {given} --json --show 400")).ok());
        assert_eq!(
            Value::from_iter(steps.iter().map(|step| step["chosen"].clone())),
            expected["choices"][0]["token_ids"]
        );
        let mut candidates = steps.iter().flat_map(|step| step["candidates"].as_array().unwrap());
        assert!(candidates.any(|token| token["cut_by"] == option || token["lowered_by"][0] == option), "{option}");
    }
}

#[test]
fn a_column_with_a_new_options_bare_name_still_passes_through() {
    let row = json!({"prompt": "a", "ban": "no", "Grammar": "good", "nextok_rating": 5, "nextok_top_k": 2});
    let ran = pipe("batch - -n 2", row.to_string());
    assert_mentions(&ran.stderr, &["name its field nextok_ban"]);
    let result = ran.json();
    assert_eq!(result["extra"], json!({"ban": "no", "Grammar": "good", "nextok_rating": 5}));
    assert_eq!(result["settings"], json!({"max_tokens": 2, "temperature": 0.8, "top_k": 2, "top_p": 0.95}));
    let both = json!({"prompt": "a", "top_k": 1, "nextok_top_k": 2});
    pipe("batch - -n 2", both.to_string()).fails(3, &["two fields named top_k"]);
}

#[test]
fn results_from_when_a_prefixed_column_passed_through_still_resume() {
    let folder = Folder::empty();
    folder.write("in.csv", "prompt,nextok_old,stop\na,7,['x']\n");
    let stored = folder.run("batch in.csv -n 2").ok().replace("nextok_old", "nextok_top_k");
    folder.write("in.csv", "prompt,nextok_top_k,stop\na,7,['x']\nb,7,x\n");
    folder.write("out.jsonl", &stored);
    assert_mentions(folder.run("batch in.csv -n 2 -o out.jsonl --resume").stderr, &["earlier release read"]);
    let after = String::from_utf8(folder.read("out.jsonl")).unwrap();
    assert_eq!(json_lines(after.strip_prefix(&stored).unwrap())[0]["settings"]["top_k"], 7);
}

#[test]
fn a_cell_gives_a_list_of_texts_as_it_does_for_stop() {
    let folder = Folder::empty();
    folder.write("in.csv", "prompt;nextok_ban\na;['x', ' y']\na;\\n\na;12\n");
    let rows = json_lines(&folder.run("batch in.csv -n 1").ok());
    assert_eq!(
        Value::from_iter(rows.iter().map(|row| row["settings"]["ban"].clone())),
        json!([["x", " y"], ["\n"], ["12"]])
    );
}

#[test]
fn an_option_that_is_off_or_has_no_effect_is_not_recorded() {
    let model = nextok::Model::load(fixture("tiny-gpt2").to_str().unwrap()).unwrap();
    let effective =
        |options| json!(model.prepare(nextok::Request::new("a").settings(settings(options))).unwrap().settings());
    let off = json!({"typical_p": 1, "top_n_sigma": -1, "dry_base": 2, "xtc_probability": 1, "xtc_threshold": 0.6, "ban": []});
    assert_eq!(effective(off), effective(json!({})));
    let greedy = json!({"temperature": 0, "typical_p": 0.5, "top_n_sigma": 1, "xtc_probability": 1});
    assert_eq!(effective(greedy), effective(json!({"temperature": 0})));
}

#[test]
fn wrong_values_are_refused_by_their_flag() {
    let cases = [
        "--typical-p 0",
        "--typical-p nan",
        "--top-n-sigma -2",
        "--dry-multiplier -1",
        "--dry-base 0.5",
        "--dry-penalty-last-n -2",
        "--xtc-probability 2",
        "--xtc-threshold -1",
        "--ban=",
        "--ban a\u{fffd}",
        &format!("--ban {}", "a".repeat(257)),
        &format!("--dry-sequence-breakers {}", "a".repeat(41)),
        "--typical-p 0.5 --beams 2",
        "--top-n-sigma 1 --beams 2",
        "--xtc-probability 1 --beams 2",
        "--grammar start:\"a\" --regex a",
    ];
    for arguments in cases {
        run(&format!("generate a {arguments}")).fails(2, &[arguments.split([' ', '=']).next().unwrap()]);
    }
}

#[test]
fn set_takes_a_flags_other_names_and_an_option_without_its_switch_gets_a_warning() {
    assert_mentions(run("generate a -n 1 --dry-base 2").stderr, &["--dry-base has no effect without --dry-multiplier"]);
    assert_eq!(run("generate a -n 1 -q --dry-base 2 --dry-multiplier 1").stderr, "");
    let folder = Folder::copy_of("tiny-qwen2");
    let typed = "/set typical 0.5\n/set dry-multiplier 1\n/set dry-sequence-breaker \"x \"\n/set xtc_threshold 0.2\n";
    let said = ["typical_p is 0.5", r#"dry_sequence_breakers is ["x "]"#, "no effect without xtc_probability"];
    assert_mentions(finish(command(&folder, "chat -m ."), typed).stderr, &said);
}
