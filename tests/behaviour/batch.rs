//! `nextok batch`: what it writes, and that the bytes do not depend on how it runs.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use nextok::internal::batch::row_seed;
use serde_json::json;

use crate::support::assert_mentions;
use crate::support::folder::Folder;
use crate::support::program::{command, json_lines, pipe, run};

/// Uneven rows of every kind, with shared prefixes. Row 8 is malformed.
pub fn mixed_rows(count: usize) -> String {
    let row = |index: usize| {
        let prompt = format!("{}{index}", "The keeper found a letter. ".repeat(index * 7 % 6));
        let mut row = match index % 5 {
            0 => json!({"temperature": 0, "logprobs": 1}),
            1 => json!({"beams": 3, "samples": 2}),
            2 => json!({"samples": 2, "top_k": 20, "note": [index]}),
            3 => json!({"id": format!("row-{index}"), "repetition_penalty": 1.3, "stop": "e"}),
            _ => json!({"seed": index}),
        };
        (row["prompt"], row["max_tokens"]) = (json!(prompt), json!(1 + index * 11 % 37));
        if index == 7 { "{\"prompt\": \"cut\n".to_owned() } else { format!("{row}\n") }
    };
    (0..count).map(row).collect()
}

#[test]
fn the_bytes_do_not_depend_on_batch_size_threads_budget_or_shards() {
    let folder = Folder::empty();
    folder.write("in.jsonl", mixed_rows(50));
    let expected = folder.run("batch in.jsonl -b 1 -t 1").fails(3, &["1 of 50", "line 8"]).stdout;
    assert_eq!(expected.lines().count(), 50);
    for options in ["--batch-size 7 -t 2", "--batch-size 32 -t 1", "-b 500", "--cache-size 288KiB"] {
        assert!(folder.run(&format!("batch in.jsonl {options}")).stdout == expected, "{options}");
    }
    for shard in 1..=3 {
        let got = folder.run(&format!("batch in.jsonl --shard {shard}/3")).stdout;
        assert!(got.lines().eq(expected.lines().skip(shard - 1).step_by(3)), "shard {shard}");
    }
}

#[test]
fn generate_with_the_reported_seed_reproduces_a_row() {
    let rows = json_lines(&pipe("batch - -n 12 --seed 4", "\"lamp\"\n\"lamp\"\n").ok());
    assert_ne!(rows[0]["choices"], rows[1]["choices"]);
    let mut again = run(&format!("generate lamp -n 12 --json --seed {}", rows[0]["seed"])).json();
    again.as_object_mut().unwrap().shift_remove("timings");
    assert_eq!(again, rows[0]);
}

#[test]
fn a_rows_seed_comes_from_the_runs_seed_and_the_text_of_its_id() {
    // From Python: int.from_bytes(hashlib.sha256(b"0:7").digest()[:8]) >> 11
    assert_eq!(row_seed(0, "7"), 1_545_853_209_769_991);
    let seed = |format: &str, input: &str| {
        pipe(&format!("batch - -n 1 --input-format {format}"), input).json()["seed"].clone()
    };
    assert_eq!(seed("csv", "id,prompt\n7,a\n"), row_seed(0, "7"));
    assert_eq!(seed("jsonl", r#"{"id": 7, "prompt": "a"}"#), row_seed(0, "7"));
    assert_eq!(seed("jsonl --seed 3", r#"{"id": "7", "prompt": "a"}"#), row_seed(3, "7"));
}

#[test]
fn other_fields_come_back_whole_and_are_named_once() {
    let folder = Folder::empty();
    let extra = r#"{"temprature":0.10,"big":123456789012345678901234567890,"deep":{"b":[1,"é"],"a":null}}"#;
    folder.write("in.jsonl", format!("{{\"prompt\": \"a\", \"Top-K\": 3}}\n{{\"prompt\": \"b\", {}\n", &extra[1..]));
    let ran = folder.run("batch in.jsonl -n 1");
    assert_eq!(
        ran.stderr.lines().next(),
        Some("fields taken as options: Top-K; passed through: temprature, big, deep")
    );
    assert!(ran.ok().ends_with(&format!(",\"extra\":{extra}}}\n")));
}

#[test]
fn a_bad_row_gets_an_error_row_and_the_run_goes_on() {
    let long = json!({"prompt": "x".repeat(200)}).to_string();
    let cases = [
        (r#"{"prompt": "a""#, "not valid JSON"),
        ("42", "must be an object"),
        (r#"{"text": "a"}"#, "no prompt"),
        (r#"{"prompt": ["a"]}"#, "prompt must be text"),
        (r#"{"prompt": "a", "Prompt": "b"}"#, "two fields"),
        (r#"{"prompt": "a", "id": {}}"#, "id must be text"),
        (r#"{"prompt": "a", "top_p": 7}"#, "top_p must be from 0 to 1"),
        (r#"{"prompt": "a", "max_tokens": "many"}"#, "max_tokens must be a whole number"),
        (r#"{"prompt": "a", "max_tokens": 1, "n_predict": 2}"#, "one name"),
        (r#"{"prompt": "a", "logit_bias": {"999": 1}}"#, "999"),
        (&long, "200 tokens"),
    ];
    let input: String = cases.iter().map(|(row, _)| format!("{row}\n\n")).chain(["\"fine\"".into()]).collect();
    let rows = json_lines(&pipe("batch - -n 1", input).fails(3, &["11 of 12"]).stdout);
    for (index, ((_, cause), row)) in cases.iter().zip(&rows).enumerate() {
        assert_eq!([&row["id"], &row["line"]], [index + 1, 2 * index + 1]);
        assert_mentions(row["error"].as_str().unwrap(), &[cause]);
    }
    assert_eq!(rows[11]["prompt"], "fine");
}

#[test]
fn a_line_on_standard_input_is_answered_while_the_pipe_stays_open() {
    for (format, header, row) in
        [("jsonl", "", "{\"prompt\": \"a\"}\n"), ("csv", "prompt\r\n", "a\r\n"), ("json", "[", "{\"prompt\": \"a\"},")]
    {
        let folder = Folder::empty();
        let mut child = command(&folder, &format!("batch - -q -n 2 --input-format {format}"));
        let mut child = child.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (mut stdin, mut answers) =
            (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
        stdin.write_all(header.as_bytes()).unwrap();
        for id in 1..=3 {
            stdin.write_all(row.as_bytes()).unwrap();
            assert_eq!(json_lines(&answers.next().unwrap().unwrap())[0]["id"], id);
        }
        child.kill().unwrap();
        child.wait().unwrap();
    }
}

#[test]
fn a_row_beyond_the_budget_ends_the_run_after_the_rows_before_it() {
    let input = "{\"prompt\": \"a\", \"max_tokens\": 2}\n{\"prompt\": \"a\", \"max_tokens\": 100}\n";
    let ran = pipe("batch - --cache-size 48KiB", input).fails(1, &["line 2", "96.0 KiB", "--cache-size"]);
    assert_eq!(ran.stdout.lines().count(), 1);
}

#[test]
fn wrong_flags_are_refused_before_any_row() {
    for (flags, mention) in [
        ("--shard 0/2", "K/N"),
        ("--shard 3/2", "K/N"),
        ("--resume", "--output"),
        ("-b 0", "--batch-size"),
        ("--stop-token-ids 999", "999"),
    ] {
        assert_eq!(pipe(&format!("batch - {flags}"), "\"a\"").fails(2, &[mention]).stdout, "");
    }
}
