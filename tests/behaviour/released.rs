//! What is released stays: the flags, and the names and types of JSON's fields. A snapshot may only grow.

use serde_json::Value;

use crate::support::assert_mentions;
use crate::support::folder::Folder;
use crate::support::program::{command, finish, json_lines, run};

const COMMANDS: [&str; 15] = [
    "",
    "generate",
    "chat",
    "batch",
    "score",
    "explain",
    "bench",
    "serve",
    "tokenize",
    "models list",
    "models pull",
    "models info",
    "models rm",
    "completions",
    "man",
];

#[test]
fn help() {
    let help = |name: &str| {
        let mut command = command(&Folder::empty(), &format!("{name} -h"));
        command.current_dir(".").env("COLUMNS", "120");
        finish(command, "").ok().replace("nextok.exe", "nextok")
    };
    insta::assert_snapshot!(COMMANDS.map(help).join("\n========\n"));
}

#[test]
fn the_version_and_the_manual_page() {
    assert_eq!(run("--version").ok(), format!("nextok {}\n", env!("CARGO_PKG_VERSION")));
    assert_mentions(run("man").ok(), &[".TH nextok 1", ".SH \"NEXTOK MODELS PULL\"", r"\-\-top\-p"]);
}

/// The path and type of each field. A list stands for its first element.
fn shape(path: &str, json: &Value) -> String {
    match json {
        Value::Object(fields) => fields.iter().map(|(name, value)| shape(&format!("{path}.{name}"), value)).collect(),
        Value::Array(items) => shape(&format!("{path}[]"), items.first().unwrap_or(&Value::Null)),
        Value::Null => format!("{path}: null\n"),
        Value::Bool(_) => format!("{path}: boolean\n"),
        Value::Number(_) => format!("{path}: number\n"),
        Value::String(_) => format!("{path}: string\n"),
    }
}

#[test]
fn json_shapes() {
    let folder = Folder::copy_of("tiny-qwen2");
    folder.write("rows.csv", "prompt,continuation\na,b\n");
    folder.write("bad.jsonl", "{}");
    folder.write("openai.jsonl", r#"{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}"#);
    let commands = [
        "generate a -m . -n 1 -s 1 --json --logprobs 1",
        "generate a -m . -n 1 --json --chat --beams 2",
        "generate a -m . -n 1 --json --weights q8",
        "batch rows.csv -m . -n 1",
        "batch bad.jsonl -m .",
        "score rows.csv -m . --json --against f32",
        "score --pairs rows.csv -m .",
        "explain --logits 1,2 --top-p 0.1 --json",
        "explain a -m . --beams 2 -n 1 --json",
        "bench -m . -p 1 -n 1 -r 1 --format json",
        "bench -m . -p 1 -n 1 -r 1 --format json --weights q8 --profile",
        "models info . --json",
        "models list --json",
        "tokenize a --json",
        "batch rows.csv -m . --labels yes,no",
        "batch openai.jsonl -m . -n 1",
    ];
    let shapes = commands
        .map(|arguments| format!("# {arguments}\n{}", shape("", &json_lines(&folder.run(arguments).stdout)[0])));
    insta::assert_snapshot!(shapes.join("\n"));
}
