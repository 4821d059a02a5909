//! Files as people really save them give the clean file's rows.

mod tables;

use std::path::Path;

use nextok::internal::rows::{Format, ROW_LIMIT_MIB, read};
use proptest::prelude::*;
use serde_json::json;

use crate::support::folder::Folder;
use crate::support::program::{Ran, json_lines};
use crate::support::{assert_mentions, seeded};

fn batch(name: &str, contents: impl AsRef<[u8]>) -> Ran {
    let folder = Folder::empty();
    folder.write(name, contents);
    folder.run(&format!("batch {name} -n 2"))
}

fn utf16(text: &str) -> Vec<u8> {
    "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect()
}

/// Each row's line, and its prompt or its error.
fn prompts(format: Format, contents: impl Into<Vec<u8>>) -> Vec<(u64, Result<String, String>)> {
    let rows = read(std::io::Cursor::new(contents.into()), Path::new("in"), format, "prompt");
    rows.map(Result::unwrap).map(|mut row| (row.line, row.take_text("prompt"))).collect()
}

#[test]
fn every_way_to_save_a_table_gives_the_same_results() {
    let rows = [
        json!({"id": 7, "prompt": "Café, \"two\"\nlines; ok", "temperature": 0.5, "ignore_eos": true}),
        json!({"prompt": " b", "top_k": 3}),
    ];
    let (lines, csv) = (
        format!("{}\n{}\n", rows[0], rows[1]),
        "id,prompt,temperature,top_k,ignore_eos\n7,\"Café, \"\"two\"\"\nlines; ok\",0.5,,true\n, b,,3,\n",
    );
    let excel = "\u{feff}ID;Prompt;Temperature;Top K;Ignore-EOS\r\n7;\"Café, \"\"two\"\"\nlines; ok\";0,5;;TRUE\r\n;;;;\r\n; b;;3,0\r\n";
    let variants = [
        ("in.CSV", csv.as_bytes().to_vec()),
        ("in.csv", excel.into()),
        ("in.csv", csv.replace('\n', "\r\n").into()),
        ("in.csv", csv.replace('\n', "\r").into()),
        ("in.csv", utf16(&format!("#TYPE System.Object\r\n{csv}"))),
        ("in.csv", format!("sep=,\n\"Prompts, for Monday\",,\n,,\n\n{csv}\n\n,,,,\n").into()),
        ("in.csv", format!("Prompt,,,,\n,,,,\n{csv}").into()),
        ("in.tsv", "id\tprompt\ttemperature\ttop_k\tignore_eos\t\n7\t\"Café, \"\"two\"\"\nlines; ok\"\t.5\t\tyes\t\n\t b\t\t3\n".into()),
        ("in.json", serde_json::to_vec_pretty(&rows).unwrap()),
        ("in.json", utf16(&json!(rows).to_string())),
        ("in.json", lines.clone().into()),
        ("in.jsonl", json!(rows).to_string().into()),
        ("in.NDJSON", format!("\u{feff}\r\n{}", lines.replace('\n', "\r\n\r\n").replace("\"top_k\":3", "\"Top_K\":\"3\",\"id\":null,\"seed\":null")).into()),
    ];
    let expected = batch("in.jsonl", &lines).ok();
    assert_eq!(json_lines(&expected)[0]["settings"]["temperature"], 0.5);
    for (name, contents) in variants {
        assert_eq!(batch(name, &contents).ok(), expected, "{name}: {}", String::from_utf8_lossy(&contents));
    }
}

#[test]
fn cells_spell_lists_and_stop_texts() {
    let csv = "prompt;stop;stop_token_ids;logit_bias\na;\\n;5, 6;\"{\"\"9\"\": -1.5}\"\nb;\"[\"\"x\"\", \"\"y\"\"]\";5\nc;1\n";
    let rows = json_lines(&batch("in.csv", csv).ok());
    assert_eq!(
        [0, 1, 2].map(|row| &rows[row]["settings"]["stop"]),
        [&json!(["\n"]), &json!(["x", "y"]), &json!(["1"])]
    );
    assert_eq!([0, 1].map(|row| &rows[row]["settings"]["stop_token_ids"]), [&json!([5, 6]), &json!([5])]);
    assert_eq!(rows[0]["settings"]["logit_bias"], json!({"9": -1.5}));
}

#[test]
fn a_number_that_may_have_lost_or_gained_digits_is_refused() {
    for cell in ["1.000", "1,000", "1.23457E+15", "2.5", "-1"] {
        batch("in.csv", format!("prompt;seed\na;{cell}\n")).fails(3, &["seed must be a whole number", cell]);
    }
}

#[test]
fn ids_keep_their_text() {
    let rows = json_lines(&batch("in.csv", "id,prompt\n007,a\n-3,b\n1e3,c\n").ok());
    assert_eq!([0, 1, 2].map(|row| &rows[row]["id"]), [&json!("007"), &json!(-3), &json!("1e3")]);
}

#[test]
fn one_column_and_plain_text_keep_their_commas_and_quotes() {
    let expected = |first: u64| [(first, Ok("a, b; c".into())), (first + 2, Ok("\"Hi,\" she said".into()))];
    assert_eq!(prompts(Format::Text, "a, b; c\r\n \r\n\"Hi,\" she said"), expected(1));
    assert_eq!(prompts(Format::Csv, "prompt\na, b; c\n\n\"Hi,\" she said\n"), expected(2));
    assert_eq!(prompts(Format::Tsv, "n\tprompt\n1\ta, b; c\n\n2\t\"Hi,\" she said\n"), expected(2));
}

#[test]
fn a_broken_row_spoils_no_other() {
    let cases: [(Format, Vec<u8>, &str); 6] = [
        (Format::Csv, b"n,prompt\n1,\"open\n2,b\n3,\"c\"\n".into(), "quote"),
        (Format::Csv, b"n,prompt\n1,one, two\n2,b\n3,c\n".into(), "3 cells for 2 columns"),
        (Format::Csv, b"n,prompt\n1,caf\xe9\n2,b\n3,c\n".into(), "UTF-8"),
        (Format::Json, b"[\n{\"prompt\": oops},\n{\"prompt\": \"b\"},\n\"c\"]".into(), "not valid JSON"),
        (Format::Jsonl, format!("\n{{\"a\":{}\n\"b\"\n\"c\"", "[".repeat(100_000)).into(), "recursion"),
        (Format::Text, format!("\n{}\nb\nc", "x".repeat((ROW_LIMIT_MIB << 20) + 9)).into(), "limit"),
    ];
    for (format, contents, cause) in cases {
        let rows = prompts(format, contents);
        assert_eq!((rows[0].0, &rows[1..]), (2, &[(3, Ok("b".into())), (4, Ok("c".into()))][..]), "{cause}");
        assert_mentions(rows[0].1.as_ref().unwrap_err(), &[cause]);
    }
}

#[test]
fn quotes_that_never_close_spoil_their_rows_and_no_later_one() {
    let rows = prompts(Format::Csv, format!("prompt,n\n{}\"b\nc\",1\nd,2", "a\",\"1\n".repeat(3)));
    assert!(rows[..3].iter().all(|(_, prompt)| prompt.is_err()));
    assert_eq!(rows[3..], [(5, Ok("b\nc".into())), (7, Ok("d".into()))]);
}

#[test]
fn an_unusable_file_gets_one_message_with_the_cause() {
    batch("in.csv", "question,answer\na,b\n").fails(1, &["no column named prompt", "question", "--prompt-field"]);
    batch("in.csv", "prompt,Prompt\na,b\n").fails(1, &["two columns"]);
    batch("in.csv", "Prompt\nid,prompt\n1,a\n").fails(1, &["line 2", "title"]);
    batch("in.txt", "id\tPrompt\r\n1\ta\r\n").fails(1, &["tabs", "--input-format tsv"]);
    batch("in.jsonl", "id,prompt\n").fails(3, &["--input-format"]);
    batch("in.xlsx", "PK").fails(2, &["--input-format", ".csv"]);
    assert_eq!(batch("in.json", "[\"a\", \"b\"").fails(1, &["cut short"]).stdout.lines().count(), 2);
    assert_eq!(batch("in.csv", "").ok(), "");
    let folder = Folder::empty();
    folder.write("in.csv", "Question,prompt\na,b\n");
    let row = folder.run("batch in.csv -n 1 --prompt-field question").json();
    assert_eq!([&row["prompt"], &row["extra"]], [&json!("a"), &json!({"prompt": "b"})]);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn what_a_csv_or_json_writer_wrote_is_read_back(
        texts in prop::collection::vec("[a,;\t\"\n\\\\ é\\]\\}]{1,8}", 1..6),
        separator in prop::sample::select(&b",;\t"[..]),
    ) {
        let mut writer = csv::WriterBuilder::new().delimiter(separator).from_writer(Vec::new());
        writer.write_record(["n", "prompt"]).unwrap();
        texts.iter().for_each(|text| writer.write_record(["1", text]).unwrap());
        let array = serde_json::to_vec_pretty(&Vec::from_iter(texts.iter().map(|text| json!({"prompt": text})))).unwrap();
        for rows in [prompts(Format::Csv, writer.into_inner().unwrap()), prompts(Format::Json, array)] {
            prop_assert_eq!(&rows.into_iter().map(|(_, prompt)| prompt.unwrap()).collect::<Vec<_>>(), &texts);
        }
    }
}
