//! `--table`: its columns and its cells, as the `csv` crate reads them back.

mod same_table;

use proptest::prelude::*;
use serde_json::json;

use crate::support::folder::Folder;
use crate::support::program::{command, finish, json_lines};
use crate::support::{assert_mentions, seeded};

fn records(folder: &Folder, name: &str, separator: u8) -> Vec<Vec<String>> {
    let bytes = folder.read(name);
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).expect("a byte-order mark");
    let mut reader = csv::ReaderBuilder::new().delimiter(separator).has_headers(false).from_reader(text);
    reader.deserialize().map(Result::unwrap).collect()
}

/// The table of a run on this input, which is separated by commas.
fn table(name: &str, contents: impl AsRef<[u8]>, flags: &str) -> Vec<Vec<String>> {
    let folder = Folder::empty();
    folder.write(name, contents);
    let ran = folder.run(&format!("batch {name} --table t.csv {flags}"));
    assert!([0, 3].contains(&ran.status), "{}", ran.stderr);
    records(&folder, "t.csv", b',')
}

#[test]
fn labels_follow_the_inputs_columns_in_its_separator() {
    let folder = Folder::empty();
    folder.write("in.csv", "\u{feff}Reviews\r\n;Label;review;;\r\n0;;\"a; \"\"b\"\"\r\nc\";;\r\n;;;;\r\n1;x;d;;\r\n");
    let run = "batch in.csv --template {{review}} --labels yes,error --table t.csv";
    let results = json_lines(&folder.run(run).fails(0, &["label_2", "--decimal-comma"]).stdout);
    let got = records(&folder, "t.csv", b';');
    assert_eq!(got[0], ["", "Label", "review", "label_2", "confidence", "yes", "error_2", "error"]);
    for ((row, input), result) in got[1..].iter().zip([["0", "", "a; \"b\"\nc"], ["1", "x", "d"]]).zip(&results) {
        let best = result["choices"][0]["text"].as_str().unwrap();
        let shares = [best, "yes", "error"].map(|label| result["labels"][label].to_string());
        assert_eq!(*row, [&input[..], &[best], &shares.each_ref().map(String::as_str), &[""]].concat());
    }
    assert_eq!(got.len(), 3);

    folder.run(&format!("{run} --overwrite --decimal-comma")).ok();
    assert_eq!(records(&folder, "t.csv", b';')[1][4], got[1][4].replace('.', ","));
    folder.run(&run.replace("t.csv", "t.TSV")).ok();
    assert_eq!(records(&folder, "t.TSV", b'\t'), got);
}

#[test]
fn texts_errors_and_samples_each_have_their_place() {
    let got = table("in.csv", "prompt,regex,samples\na,b,2\nc,,,too many\nd,e,0\n", "");
    assert_eq!(got[0], ["prompt", "regex", "samples", "text", "finish_reason", "error"]);
    assert_eq!(got[1..3], [["a", "b", "2", "b", "eos", ""]; 2]);
    assert_eq!([&got[3][..5], &got[4][..5]], [["", "", "", "", ""], ["d", "e", "0", "", ""]]);
    assert_mentions(&got[3][5], &["line 3: ", "4 cells"]);
    assert_mentions(&got[4][5], &["samples must be"]);
}

#[test]
fn json_rows_give_every_field_that_any_has() {
    let rows =
        "{\"a\": null, \"prompt\": \"p\", \"n\": 1.50}\n{\"z\": [1, {}], \"prompt\": \"q\", \"a\": true}\n\"r\"\n";
    let expected = [
        ["a", "prompt", "n", "z", "text", "finish_reason", "error"],
        ["", "p", "1.50", "", "b", "eos", ""],
        ["true", "q", "", "[1,{}]", "b", "eos", ""],
        ["", "r", "", "", "b", "eos", ""],
    ];
    assert_eq!(table("in.jsonl", rows, "--regex b"), expected);
    assert_eq!(table("in.tsv", "prompt\tb\n", ""), [["prompt", "b", "text", "finish_reason", "error"]]);
}

#[test]
fn each_property_of_a_schema_is_a_column() {
    let properties =
        json!({"prompt": {"const": "=1"}, "n": {"const": -1.5}, "list": {"const": [1]}, "none": {"const": null}});
    let item = json!({"type": "object", "properties": properties, "required": ["prompt", "n", "list", "none"], "additionalProperties": false});
    let schema = json!({"$ref": "#/$defs/item", "$defs": {"item": item}});
    let got = table("in.csv", "prompt,max_tokens\na,\nb,3\n", &format!("--json-schema {schema}"));
    assert_eq!(got[0], ["prompt", "max_tokens", "prompt_2", "n", "list", "none", "error"]);
    assert_eq!(got[1], ["a", "", "'=1", "-1.5", "[1]", "", ""]);
    assert_eq!(got[2][2..6], [""; 4]);
    assert_mentions(&got[2][6], &["cut off", "raise -n", "{"]);

    let own =
        json!({"properties": {"x": {"const": 1}}, "required": ["x"], "additionalProperties": false, "type": "object"});
    let rows = [json!({"prompt": "a", "json_schema": own}), json!({"prompt": "a", "json_schema": {"const": 2}})];
    let got = table("in.json", json!(rows).to_string(), "");
    assert_eq!(
        [&got[0][2..], &got[1][4..], &got[2][2..]],
        [&["text", "finish_reason", "x", "error"][..], &["1", ""], &["2", "eos", "", ""]]
    );
}

#[test]
fn a_formula_stays_text_and_a_number_stays_a_number() {
    let formulas = ["=1+1", "+A1", "-1+1", "@SUM(A1)", "-", "- a", "-inf", "\t=1", "=\"a\",1", "-1.2.3", "-1e"];
    let others = ["-5", "+1.5", "-0,5", "-1e-7", "-1,234.50", "-5%", "a=1", "'a", " a"];
    let rows = formulas.iter().chain(&others).map(|cell| format!("{}\n", json!({"prompt": "a", "=name": cell})));
    let got = table("in.jsonl", rows.collect::<String>(), "--regex =A1");
    let expected = formulas.map(|cell| format!("'{cell}")).into_iter().chain(others.map(String::from));
    assert_eq!(Vec::from_iter(got[1..].iter().map(|row| row[1].clone())), Vec::from_iter(expected));
    assert_eq!([&got[0][1], &got[1][2]], ["'=name", "'=A1"]);
}

proptest! {
    #![proptest_config(seeded(4))]

    #[test]
    fn any_text_comes_back_whole(cells in prop::collection::vec("[a ][a,;|\"\t\r\n=é]{0,6}", 40)) {
        let rows = cells.iter().map(|cell| format!("{}\n", json!({"cell": cell, "prompt": "a"})));
        let got = table("in.jsonl", rows.collect::<String>(), "-n 1");
        assert_eq!(Vec::from_iter(got[1..].iter().map(|row| row[0].clone())), cells);
    }
}

#[test]
fn no_file_is_replaced_by_accident() {
    let folder = Folder::empty();
    folder.write("in.csv", "prompt\na\n");
    folder.write("old.csv", "old");
    for (flags, status, mention) in [
        ("--table old.csv", 1, "--overwrite"),
        ("--table old.csv -o new.jsonl --resume", 1, "--overwrite"),
        ("--table ./in.csv --overwrite", 1, "also the input"),
        ("--table t.csv -o ./t.csv", 2, "also the --output"),
        ("--table t.xlsx", 2, ".csv or .tsv"),
        ("--table none/t.csv", 2, "folder"),
        ("--table old.csv --overwrite --cache-size 1KiB", 1, "--cache-size"),
    ] {
        folder.run(&format!("batch in.csv {flags}")).fails(status, &[mention]);
    }
    assert_eq!([folder.read("old.csv"), folder.read("in.csv")], [&b"old"[..], b"prompt\na\n"]);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn a_pipe_gives_the_table_of_the_file() {
    let (folder, input) = (Folder::empty(), "prompt|top_k\na|3\nb|\n");
    folder.write("in.csv", input);
    folder.run("batch in.csv -n 4 --table file.csv").ok();
    finish(command(&folder, "batch - --input-format csv -n 4 --table pipe.csv"), input).ok();
    assert_eq!(folder.read("pipe.csv"), folder.read("file.csv"));
    assert_eq!(records(&folder, "pipe.csv", b'|')[1][..2], ["a", "3"]);
}

#[test]
fn a_table_that_is_missing_is_no_success() {
    let (folder, (reader, writer)) = (Folder::empty(), std::io::pipe().unwrap());
    folder.write("in.txt", "a\n");
    drop(reader);
    let output = command(&folder, "batch in.txt --table t.csv").stdout(writer).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_mentions(String::from_utf8_lossy(&output.stderr), &["t.csv was not written"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_terminal_is_spared_the_json_and_an_early_end_loses_no_row() {
    let folder = Folder::empty();
    folder.write("in.csv", "prompt,max_tokens\na,2\nb,100\n");
    let mut script =
        crate::support::program::command_on_a_terminal(&folder, "batch in.csv --table t.csv --cache-size 48KiB");
    script.current_dir(folder.path());
    let shown = finish(script, "").stdout;
    assert!(!shown.contains("choices"), "{shown}");
    let (_, advice) = shown.split_once("run again with ").expect(&shown);
    let flags = advice.split_inclusive("--resume").next().unwrap();
    folder.run(&format!("batch in.csv --table t.csv {flags}")).fails(0, &["1 from the earlier run"]);
    assert_eq!(records(&folder, "t.csv", b',').len(), 3);
}
