//! Results that the first release got wrong still resume, with a warning.
//!
//! The outputs in `stored-misread` and `stored-corrected` were written by that release, so never regenerate them.

use serde_json::{Value, json};

use super::RESUME;
use crate::support::folder::Folder;
use crate::support::program::{command, finish, json_lines};
use crate::support::{assert_mentions, fixture};

fn lines(bytes: &[u8]) -> Vec<&[u8]> {
    bytes.split_inclusive(|&byte| byte == b'\n').collect()
}

/// The stored results, with the tiny GPT-2 in the folder `model`.
fn stored_with_model() -> Folder {
    let folder = Folder::copy_of("stored-corrected");
    for file in std::fs::read_dir(fixture("tiny-gpt2")).unwrap().map(Result::unwrap) {
        folder.write(&format!("model/{}", file.file_name().display()), std::fs::read(file.path()).unwrap());
    }
    folder
}

#[test]
fn a_file_that_is_now_refused_resumes_as_the_first_release_read_it() {
    let folder = Folder::copy_of("stored-misread");
    folder.run("batch title.csv -n 2 -o new.jsonl --resume").fails(1, &["looks like its header"]);
    folder.write("clean.csv", lines(&folder.read("title.csv"))[1..].concat());
    let clean = folder.run("batch clean.csv -n 2").ok();
    for (input, piped) in [("title.csv", Vec::new()), ("- --input-format csv", folder.read("title.csv"))] {
        folder.write("out.jsonl", folder.read("title.out.jsonl"));
        let resume = command(&folder, &format!("batch {input} -n 2 -o out.jsonl --resume"));
        finish(resume, piped).fails(0, &["as the earlier release read it", "looks like its header"]);
        assert_eq!(String::from_utf8(folder.read("out.jsonl")).unwrap(), clean);
    }
}

#[test]
fn rows_from_before_the_defaults_in_config_json_applied_resume() {
    let folder = stored_with_model();
    folder.remove("model/generation_config.json");
    let config = String::from_utf8(folder.read("model/config.json")).unwrap();
    folder.write("model/config.json", config.replacen('{', r#"{"do_sample": true, "temperature": 0.5,"#, 1));
    folder.write("in.jsonl", "\"a\"\n\"b\"");
    folder.write("out.jsonl", folder.read("defaults.out.jsonl"));

    folder.run(&format!("{RESUME} -m model -n 2 --temperature 0.6")).fails(1, &["cannot resume", "--temperature"]);
    folder.run(&format!("{RESUME} -m model -n 2")).fails(0, &["kept 1 row", "config.json"]);
    let results = json_lines(str::from_utf8(&folder.read("out.jsonl")).unwrap());
    assert_eq!(Vec::from_iter(results.iter().map(|result| &result["settings"]["temperature"])), [0.8, 0.5]);
}

#[test]
fn a_table_that_the_first_release_misread_resumes_after_its_last_stored_row() {
    // For one, two and three stored lines: how many rows of a fresh run are then passed over.
    let cases: [(&str, [usize; 3], &[&str]); 6] = [
        ("header.csv", [0, 1, 2], &["3 rows", "an id may repeat"]),
        ("merged.tsv", [1, 4, 5], &["3 rows", "pass over 2", "an id may repeat"]),
        ("damaged.csv", [1, 2, 2], &["1 row (line 4"]),
        ("stop.csv", [1, 2, 3], &["2 rows (from line 2"]),
        ("padded.csv", [1, 2, 3], &["2 rows (from line 2"]),
        ("nan.jsonl", [1, 2, 3], &["1 row (line 2"]),
    ];
    for (input, passed_over, warnings) in cases {
        let (folder, (stem, format)) = (Folder::copy_of("stored-misread"), input.split_once('.').unwrap());
        let fresh = folder.run(&format!("batch {input} -n 2")).stdout;
        let stored = folder.read(&format!("{stem}.out.jsonl"));
        let (fresh, stored) = (lines(fresh.as_bytes()), lines(&stored));
        let resume = format!("batch {input} -n 2 -o out.jsonl --resume");
        for (kept, passed_over) in (1..).zip(passed_over) {
            folder.write("out.jsonl", [&stored[..kept], &stored[3..]].concat().concat());
            let expected = [&stored[..kept], &fresh[passed_over..]].concat().concat();
            let ran = folder.run(&resume);
            assert!(folder.read("out.jsonl") == expected, "{input} after {kept}: {}", ran.stderr);
            if kept == 3 {
                assert_mentions(&ran.stderr, &[&["an earlier release read", "--overwrite"], warnings].concat());
            }
            // The file now has rows of both releases, and it resumes again, from a pipe too.
            folder.write("out.jsonl", &expected[..expected.len() - 9]);
            let piped = command(&folder, &format!("batch - --input-format {format} -n 2 -o out.jsonl --resume"));
            assert_eq!(finish(piped, folder.read(input)).status, ran.status);
            assert!(folder.read("out.jsonl") == expected, "{input} after {kept}");
        }

        folder.write("out.jsonl", stored.concat());
        folder.run(&format!("{resume} --top-p 0.5")).fails(1, &["cannot resume", "--top-p"]);
        let mut edited = folder.read(input);
        let at = edited.windows(3).position(|word| word == b"tea").unwrap();
        edited[at] = b'p';
        folder.write(input, edited);
        folder.run(&resume).fails(1, &["cannot resume"]);
        assert!(folder.read("out.jsonl") == stored.concat());
    }
}

#[test]
fn rows_from_before_corrections_to_tokenizers_templates_and_schemas_resume() {
    let folder = stored_with_model();
    for name in ["tokenizer_config.json", "chat_template.jinja"] {
        folder.write(&format!("model/{name}"), folder.read(name));
    }
    let (stored, fresh) = (folder.read("out.jsonl"), folder.run("batch in.jsonl -m model -n 2").stdout);
    let ran = folder.run(&format!("{RESUME} -m model -n 2")).fails(3, &["6 from the earlier run"]);
    assert!(folder.read("out.jsonl") == [&lines(&stored)[..6], &lines(fresh.as_bytes())[6..]].concat().concat());

    let outcomes = |results: &[u8]| {
        let results = json_lines(str::from_utf8(&lines(results)[..6].concat()).unwrap());
        Vec::from_iter(results.iter().map(|result| [result["prompt_tokens"].clone(), result["choices"].clone()]))
    };
    assert_eq!(ran.stderr.contains("an earlier release"), outcomes(&stored) != outcomes(fresh.as_bytes()));
}

#[test]
fn a_stored_failure_that_works_now_is_kept_only_if_its_cause_is_still_in_the_row() {
    const TEMPLATE: &str = "the model's chat template fails on these messages";
    let (text, chat) =
        (json!({"prompt": "The keeper ".repeat(14)}), json!({"messages": [{"role": "user", "content": "a"}]}));
    let schema = json!({"prompt": "a", "json_schema": {"type": "string", "format": "date"}});
    let by_copy = json!({"prompt": "a", "draft": "self"});
    let cases = [
        (&by_copy, r#"draft must be auto, off or ngram, not "self""#.into(), true),
        (&by_copy, r#"draft must be auto, off or ngram, not "slef""#.into(), false),
        (&text, "the prompt has 130 tokens, but the context holds 128; shorten it or use truncate".into(), true),
        (&text, "the prompt has 900 tokens, but the context holds 128; shorten it or use truncate".into(), false),
        (&chat, format!("{TEMPLATE}: unknown method: string has no method named rsplit"), true),
        (&chat, format!("{TEMPLATE}: invalid operation: tried to use % operator on unsupported types"), true),
        (&chat, format!("{TEMPLATE}: invalid operation: This model has no tools"), false),
        (&schema, "json_schema cannot be used: Unknown format: date".into(), true),
        (&schema, "json_schema cannot be used: Unknown format: path".into(), false),
        (&schema, r#"json_schema cannot be used: these keywords are not supported: ["format"]"#.into(), true),
        (&schema, r#"json_schema cannot be used: these keywords are not supported: ["not"]"#.into(), false),
        (&schema, "json_schema is larger than the limit of 256 KiB".into(), false),
        (&schema, "the filter json_schema: NoExtensionBias".into(), true),
        (&text, "the filter json_schema: NoExtensionBias".into(), false),
    ];
    let folder = Folder::copy_of("tiny-qwen2");
    for (row, error, is_kept) in cases {
        folder.write("in.jsonl", row.to_string());
        folder.write("out.jsonl", json!({"id": 1, "line": 1, "error": error}).to_string());
        let ran = folder.run(&format!("{RESUME} -m . -n 1"));
        if is_kept {
            ran.fails(3, &["kept 1 row", "would now work"])
        } else {
            ran.fails(1, &["now works"])
        };
    }
}

#[test]
fn a_result_of_the_same_row_and_settings_is_kept_whatever_it_would_be_now() {
    let (folder, long) = (Folder::empty(), "x".repeat(200));
    folder.write("in.jsonl", "\"a\"");
    let result: Value = folder.run("batch in.jsonl -n 1").json();
    for (prompt, field, value, warning) in [
        ("a", "prompt_tokens", json!(2), "other tokens"),
        ("a", "truncated_tokens", json!(1), "other tokens"),
        ("a", "choices", json!([]), "would now differ"),
        (&long, "prompt", json!(long), "would now fail"),
    ] {
        let mut stored = result.clone();
        stored[field] = value;
        folder.write("in.jsonl", format!("\"{prompt}\"\n\"b\""));
        folder.write("out.jsonl", format!("{stored}\n"));
        folder.run(&format!("{RESUME} -n 2")).fails(1, &["cannot resume", "--max-tokens"]);
        folder.run(&format!("{RESUME} -n 1")).fails(0, &["warning: kept", warning]);
        let results = json_lines(str::from_utf8(&folder.read("out.jsonl")).unwrap());
        assert_eq!([&results[0], &results[1]["prompt"]], [&stored, &json!("b")]);
    }
}
