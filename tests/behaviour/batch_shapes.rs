//! The shapes that data comes in. Each gives the results of the plain file that says the same.

use std::io::Write;

use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::support::assert_mentions;
use crate::support::folder::Folder;
use crate::support::program::{Ran, json_lines, pipe};

fn batch(name: &str, contents: impl AsRef<[u8]>, flags: &str) -> Ran {
    let folder = Folder::empty();
    folder.write(name, contents);
    let model = crate::support::fixture("tiny-qwen2");
    folder.run(&format!("batch {name} -n 3 -m {} {flags}", model.display()))
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn as_cell(value: &Value) -> String {
    format!("\"{}\"", value.to_string().replace('"', "\"\""))
}

#[test]
fn gzip_is_read_whole_or_is_an_error() {
    let expected = batch("in.csv", "prompt\na\nb\n", "").ok();
    assert_eq!(batch("in.CSV.GZ", [gzip("prompt\na\n"), gzip("b\n")].concat(), "").ok(), expected);
    assert_eq!(batch("in.gz", gzip("a\nb\n"), "--input-format text").ok(), expected);
    let whole = gzip("\"a\"\n\"b\"\n");
    batch("in.jsonl.gz", &whole[..whole.len() - 5], "").fails(1, &["cannot read in.jsonl.gz"]);
    assert_eq!(batch("in.csv.gz", "prompt\na\nb\n", "").ok(), expected);
    assert_eq!(pipe("batch - -n 1", whole).ok().lines().count(), 2);
}

#[test]
fn an_older_encoding_is_named_or_asked_for() {
    let expected = batch("in.csv", "prompt;Größe\ncafé €;1\n", "").ok();
    let western = b"prompt;Gr\xf6\xdfe\ncaf\xe9 \x80;1\n";
    for name in ["windows-1252", "CP1252", "latin-1"] {
        assert_eq!(batch("in.csv", western, &format!("--encoding {name}")).ok(), expected);
    }
    assert_eq!(batch("in.csv", "\u{feff}prompt;Größe\ncafé €;1\n", "--encoding cp1252").ok(), expected);
    batch("in.csv", western, "").fails(1, &["--encoding"]);
    batch("in.csv", western, "--encoding klingon").fails(2, &["windows-1252"]);

    let ran = batch("in.csv", b"prompt\n\x92\x83\n\x92\n", "--encoding cp932").fails(3, &["line 3", "Shift_JIS"]);
    assert_eq!(json_lines(&ran.stdout)[0]["prompt"], "茶");
}

#[test]
fn parquet_gets_a_conversion() {
    batch("in.parquet", "PAR1", "").fails(2, &["Parquet", "read_parquet", "in.parquet in.jsonl"]);
}

#[test]
fn a_conversation_may_come_in_any_of_its_shapes() {
    let turns = [("system", "system", "be"), ("user", "human", "a"), ("assistant", "gpt", "b"), ("user", "human", "c")];
    let messages = json!(turns.map(|(role, _, text)| json!({"role": role, "content": text})));
    let sharegpt = json!(turns.map(|(_, from, text)| json!({"from": from, "value": text})));
    let expected = batch("in.jsonl", json!({"messages": messages}).to_string(), "").ok();
    for (name, contents, flags) in [
        ("in.jsonl", json!({"prompt": messages}).to_string(), ""),
        ("in.jsonl", json!({"dialogue": messages}).to_string(), "--prompt-field dialogue"),
        ("in.jsonl", json!({"messages": messages}).to_string(), "--prompt-field messages"),
        ("in.csv", format!("Messages\n{}", as_cell(&messages)), "--prompt-field messages"),
        ("in.json", json!([{"conversations": sharegpt}]).to_string(), ""),
        ("in.jsonl", json!({"conversations": messages}).to_string(), ""),
        ("in.jsonl", json!({"system": "be", "conversations": sharegpt.as_array().unwrap()[1..]}).to_string(), ""),
        ("in.csv", format!("conversations\n{}", as_cell(&sharegpt)), "--prompt-field conversations"),
    ] {
        assert_eq!(batch(name, &contents, flags).ok(), expected, "{contents}");
    }
}

#[test]
fn sharegpts_recorded_answer_is_asked_again_and_passes_through() {
    let row = json!({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]});
    let result = batch("in.jsonl", row.to_string(), "").json();
    assert_eq!([&result["messages"], &result["extra"]], [&json!([{"role": "user", "content": "a"}]), &row]);
}

#[test]
fn what_was_text_or_passed_through_still_is() {
    let list = json!([{"role": "user", "content": "a"}]);
    let others = json!({"conversations": list, "custom_id": "x", "url": "/v1/completions", "body": {"prompt": "b"}});
    let mut row = others.clone();
    row["prompt"] = "a".into();
    assert_eq!(batch("in.jsonl", row.to_string(), "").json()["extra"], others);
    assert_eq!(batch("in.csv", "messages\nhello\n", "--prompt-field messages").json()["prompt"], "hello");
    let in_a_cell = batch("in.csv", format!("prompt\n{}", as_cell(&list)), "").fails(0, &["name it messages"]);
    assert_eq!(in_a_cell.json()["prompt"], list.to_string());
}

fn openai_rows() -> String {
    let messages = json!([{"role": "user", "content": "a"}]);
    let rows = [
        ("/v1/chat/completions", json!({"model": "gpt-4o", "messages": messages, "max_completion_tokens": 2, "n": 2})),
        ("/v1/completions", json!({"prompt": "a", "temperature": 0, "logprobs": 1, "user": "me"})),
        ("/v1/embeddings", json!({"input": "a"})),
        ("/v1/chat/completions", json!({"messages": messages, "temprature": 1})),
    ];
    let line =
        |(index, (url, body))| json!({"custom_id": format!("r{index}"), "method": "POST", "url": url, "body": body});
    rows.into_iter().enumerate().map(|row| format!("{}\n", line(row))).collect()
}

#[test]
fn openais_batch_files_get_responses() {
    let output = batch("in.jsonl", openai_rows(), "").fails(3, &["passed through: none", "2 of 4"]).stdout;
    assert_eq!(batch("in.jsonl", openai_rows(), "-b 1 --chat").stdout, output);
    let results = json_lines(&output);
    assert!(results.iter().map(|result| &result["custom_id"]).eq(["r0", "r1", "r2", "r3"].iter()));
    assert!(results.iter().map(|result| &result["response"]["status_code"]).eq([200, 200, 400, 400].iter()));

    let plain = batch("in.jsonl", r#"{"prompt": "a", "max_tokens": 2, "samples": 2}"#, "--chat").json();
    assert_eq!(results[0]["choices"], plain["choices"]);
    let [chat, completion] = [0, 1].map(|index| &results[index]["response"]["body"]);
    assert_eq!([&chat["object"], &completion["object"]], ["chat.completion", "text_completion"]);
    assert_eq!(chat["choices"][1]["message"]["content"], plain["choices"][1]["text"]);
    assert_eq!(chat["usage"]["prompt_tokens"], plain["prompt_tokens"]);
    let own_logprob = &results[1]["choices"][0]["logprobs"][2]["logprob"];
    assert_eq!(&completion["choices"][0]["logprobs"]["token_logprobs"][2], own_logprob);
    assert_mentions(&results[2]["error"], &["/v1/chat/completions"]);
    assert_mentions(&results[3]["response"]["body"]["error"]["message"], &["temprature"]);
}

#[test]
fn openais_batch_files_resume() {
    let folder = Folder::copy_of("tiny-qwen2");
    folder.write("in.jsonl", openai_rows());
    let (run, whole) =
        ("batch in.jsonl -m . -n 3 -o out.jsonl --resume", folder.run("batch in.jsonl -m . -n 3").stdout);
    folder.run(&format!("{run} --limit 3")).fails(3, &["1 of 3"]);
    assert!(!folder.run(run).fails(3, &["2 of 4"]).stderr.contains("warning"));
    assert!(folder.read("out.jsonl") == whole.as_bytes());
    folder.write("in.jsonl", openai_rows().replace("r1", "other"));
    folder.run(run).fails(1, &["custom_id"]);
}

#[test]
fn a_shape_that_an_earlier_release_failed_on_resumes_and_can_be_retried() {
    let folder = Folder::copy_of("tiny-qwen2");
    let rows = [
        json!({"conversations": [{"from": "human", "value": "a"}]}),
        json!({"prompt": [{"role": "user", "content": "a"}]}),
    ];
    folder.write("in.jsonl", rows.map(|row| format!("{row}\n")).concat() + &openai_rows());
    let errors =
        ["the row has no prompt; fill it in, or check the name of its column", "prompt must be text or a number"];
    let stored = [1, 2, 3].map(|row| format!("{}\n", json!({"id": row, "line": row, "error": errors[(row + 1) % 2]})));
    folder.write("out.jsonl", stored.concat());
    folder.run("batch in.jsonl -m . -n 3 -o out.jsonl --resume").fails(3, &["kept 3 rows", "5 of 6"]);
    folder.run("batch in.jsonl -m . -n 3 -o out.jsonl --resume --retry-failed").fails(3, &["2 of 6"]);
    assert!(folder.read("out.jsonl") == folder.run("batch in.jsonl -m . -n 3").stdout.as_bytes());
}
