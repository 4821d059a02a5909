//! A table's records end where its writer ended them, and an ambiguous table is never read silently.

use std::path::Path;

use nextok::internal::rows::{Format, ROW_LIMIT_MIB, read};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{batch, prompts};
use crate::support::folder::Folder;
use crate::support::program::{json_lines, pipe};
use crate::support::{assert_mentions, seeded};

fn column(results: &str, pointer: &str) -> Value {
    json_lines(results).iter().map(|row| row.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[test]
fn a_header_or_a_title_may_have_quoted_line_breaks() {
    for table in [
        "prompt,\"Notes\n(optional)\"\ntea,x\n",
        "\"Notes\r\n(optional)\";prompt\r\nx;tea\r\n",
        "prompt, \"Notes\n(optional)\"\ntea, x\n",
        "\"Write each\nprompt\nbelow\"\nprompt\t\"Notes\n(optional)\"\ntea\tx\n",
    ] {
        let row = batch("in.csv", table).json();
        assert_eq!(json!([row["id"], row["prompt"], row["extra"]]), json!([1, "tea", {"Notes\n(optional)": "x"}]));
    }
    batch("in.csv", b"prompt,Caf\xe9\ntea,x\n").fails(1, &["header", "line 1", "UTF-8"]);
    batch("in.csv", "prompt,\"Notes (\"a\")\n(optional)\"\ntea,x\n").fails(1, &["header", "line 1", "quote"]);
    batch("in.csv", "\"Prompt\n(required)\",Notes\ntea,x\n").fails(1, &["no column named prompt"]);
    for table in ["\"Prompt\nlibrary\",,\r\nn,prompt,note\r\n1,tea,x\r\n", "prompt\tNotes (id, prompt, stop)\ntea\tx\n"]
    {
        assert_eq!(batch("in.csv", table).json()["prompt"], "tea");
    }
}

#[test]
fn a_cell_that_reads_prompt_is_not_the_header() {
    for table in [
        "text,kind\na,prompt\nb,reply\n",
        ",text,kind\n0,a,b\n1,c,Prompt\n2,d,e\n",
        "a;b\r\r\nc;messages\r\r\nd;e\r\r\n",
    ] {
        assert_eq!(batch("in.csv", table).fails(1, &["no column named prompt", "line 1", "--prompt-field"]).stdout, "");
    }
    // With one column, a title and a header look the same.
    assert_mentions(batch("in.csv", "word\nquick\nprompt\nlate\n").stderr, &["warning", "line 3", "as the header"]);
    for titled in [
        "Details,Values\nprompt,temperature\ntea,1\n",
        "Author,Ann\nDate,May\n\nprompt,note\ntea,x\n",
        "Prompts, May\nprompt,note\ntea,x\n",
        "My prompts,March 2024\nprompt,note\ntea,x\n",
        "Exported by:,Ann\nDate:,May\nprompt,note\ntea,x\n",
        ",Inputs,Inputs\n,prompt,note\n0,tea,x\n",
    ] {
        assert_eq!(batch("in.csv", titled).json()["prompt"], "tea");
    }
}

#[test]
fn a_list_of_stop_texts_may_be_written_as_python_prints_it() {
    let stop = |cell: &str| batch("in.csv", format!("prompt,stop\na,\"{}\"\n", cell.replace('"', "\"\"")));
    for (cell, texts) in [
        (r"['\n', 'END']", json!(["\n", "END"])),
        (r#"["it's", 'a\\b\x00\u200b\'"']"#, json!(["it's", "a\\b\0\u{200b}'\""])),
        ("('a',)", json!(["a"])),
        ("['a'\n 'b']", json!(["a", "b"])),
        ("{'a'}", json!(["a"])),
        ("[]", Value::Null),
        ("[END]", json!(["[END]"])),
        ("(\"a\")", json!(["(\"a\")"])),
        ("\"]", json!(["\"]"])),
    ] {
        assert_eq!(stop(cell).json()["settings"]["stop"], texts, "{cell}");
    }
    for cell in ["['a', 'b'", "['a', None]", "[“a”, “b”]", "c(\"a\", \"b\")", "[np.str_('a')]"] {
        stop(cell).fails(3, &["looks like a list", "JSON"]);
    }
}

#[test]
fn a_padded_header_is_warned_of_and_quotes_keep_a_space() {
    let table = |text: &str| pipe("score --pairs - -q --input-format csv", text);
    let expected = table("prompt,continuation\nThe keeper, found\n");
    assert_eq!(expected.stderr, "");
    let expected = expected.ok();
    for quoted in ["The keeper, \" found\" ", "The keeper,\" found\""] {
        assert_eq!(table(&format!("prompt, continuation\n{quoted}\n")).ok(), expected);
    }
    let (folder, padded) = (Folder::empty(), "prompt, continuation\nThe keeper, found\n");
    folder.write("in.csv", padded);
    for ran in [table(padded), folder.run("score --pairs in.csv -q")] {
        assert_eq!(ran.stderr.matches("warning").count(), 1);
        assert_mentions(ran.stderr, &["spaces around every cell are dropped", "quote the cell"]);
    }
}

#[test]
fn quotes_in_different_rows_of_plain_tsv_do_not_join_them() {
    let plain = "n\tprompt\n1\t\"Go on\n2\tb\n\n3\tshe said\"\n4\td\n";
    let ran = batch("in.tsv", plain);
    assert_mentions(&ran.stderr, &["line 2", "line 5", "separate rows", "--input-format csv"]);
    assert_eq!(column(&ran.ok(), "/prompt"), json!(["\"Go on", "b", "she said\"", "d"]));
    for (name, ambiguous) in [
        ("in.csv", plain),
        ("in.csv", &plain.replace('\t', ",")),
        ("in.tsv", "prompt\n\"a\nb\"\n"),
        ("in.tsv", "n\tprompt\n1\t\"if a:\n\tb\"\n"),
        ("in.tsv", "prompt\tnote\n\"To be\nb\ty\nscreen 12\"\tz\n"),
        ("in.tsv", "n\tprompt\n1\t\"To be\n2\tsay \"\"\n3\t12\"\n"),
        ("in.tsv", "\nprompt\t\"Notes\na\tx\nb\t12\"\nc\tz\n"),
    ] {
        assert_mentions(batch(name, ambiguous).stderr, &["warning", "line 2", "read as one row"]);
    }
    for (name, clear, prompt) in
        [("in.tsv", "n\tprompt\tx\n1\t\"a\nb\"\tc\n", "a\nb"), ("in.csv", "n,prompt\n1,\"a\nb, c\"\n", "a\nb, c")]
    {
        let ran = batch(name, clear);
        assert!(!ran.stderr.contains("warning"));
        assert_eq!(ran.json()["prompt"], prompt);
    }
}

#[test]
fn a_tsv_file_that_quotes_any_cell_keeps_its_quoted_lines_together() {
    let (like_rows, needs_quotes) = ("1\t\"Translate:\ncat\tchat\"\n", "2\t\"def f():\n\treturn\"\n");
    for rows in [[like_rows, needs_quotes], [needs_quotes, like_rows], [like_rows, "2\t\"a \"\"b\"\"\"\n"]] {
        let results = batch("in.tsv", format!("n\tprompt\n{}", rows.concat())).ok();
        let found = column(&results, "/prompt");
        assert_eq!(found.as_array().unwrap().len(), 2, "{found}");
        assert!(found.as_array().unwrap().contains(&json!("Translate:\ncat\tchat")));
    }
    let trailing_tab = batch("in.tsv", "n\tprompt\n1\t\"a\t\n2\tb\"\n").ok();
    assert_eq!(column(&trailing_tab, "/prompt"), json!(["\"a", "b\""]));
}

#[test]
fn numbers_that_only_python_writes_do_not_fail_a_row() {
    let row =
        r#"{"prompt": "NaN \" NaN", "a": NaN, "b": [NaN, Infinity], "top_k": NaN, "logit_bias": {"5": -Infinity}}"#;
    let clean = r#"{"prompt": "NaN \" NaN", "a": null, "b": [null, "Infinity"], "logit_bias": {"5": "-inf"}}"#;
    let expected = batch("in.jsonl", clean).ok();
    assert_eq!(batch("in.jsonl", row).ok(), expected);
    assert_eq!(batch("in.json", format!("[{row}]")).ok(), expected);
    batch("in.jsonl", r#"{"prompt": "a", "temperature": Infinity}"#).fails(3, &["temperature must be a number"]);
}

#[test]
fn a_bad_row_of_several_lines_is_one_row() {
    let huge = format!("{}\n", "x".repeat(1 << 20)).repeat(ROW_LIMIT_MIB + 2);
    let cases: [(Format, Vec<u8>, &str); 8] = [
        (Format::Csv, b"n,prompt\n1,\"a\n2,caf\xe9\nz\"\n2,b\n".into(), "UTF-8"),
        (Format::Csv, b"prompt\n\xff\"a\nb\n".into(), "UTF-8"),
        (Format::Csv, b"n,prompt\n1,\"a\nshe said \"no\" twice\nz\"\n2,b\n".into(), "quote"),
        (Format::Csv, b"prompt,n\n\"He said \"hi\"\nand left\",1\nb,2\n".into(), "quote"),
        // R's write.table puts a backslash before a quote.
        (Format::Tsv, b"\"prompt\"\t\"n\"\n\"say \\\"hi\\\"\"\t1\n\"b\"\t2\n".into(), "quote"),
        (Format::Tsv, b"\"prompt\"\t\"n\"\n\"two\n\\\"lines\\\"\"\t1\n\"b\"\t2\n".into(), "quote"),
        (Format::Csv, format!("n,prompt\n1,\"{huge}\"\n2,b\n").into(), "limit"),
        (Format::Json, format!("[\"{}\", \"b\"]", "x".repeat((ROW_LIMIT_MIB << 20) + 9)).into(), "limit"),
    ];
    for (format, contents, cause) in cases {
        let rows: Vec<_> = prompts(format, contents).into_iter().map(|(_, prompt)| prompt).collect();
        assert_eq!(rows[1..], [Ok("b".into())], "{cause}");
        assert_mentions(rows[0].as_ref().unwrap_err(), &[cause]);
    }
}

const TEXT: &str = "[ab,;|\t\"\n é]{0,6}";

/// A row's cells, and perhaps a byte that is no text, with the cell and the place where it goes.
type Written = (Vec<String>, Option<(u8, prop::sample::Index, prop::sample::Index)>);

fn written_row() -> impl Strategy<Value = Written> {
    let damage =
        (prop::sample::select(&b"\0\x80\xe9\xff"[..]), any::<prop::sample::Index>(), any::<prop::sample::Index>());
    (prop::collection::vec(TEXT, 4), prop::option::weighted(0.3, damage))
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_csv_writers_table_is_read_back_with_the_same_ids_whatever_is_damaged(
        other_names in prop::collection::vec(TEXT, 0..4),
        prompt_column in any::<prop::sample::Index>(),
        rows in prop::collection::vec(written_row(), 1..8),
        separator in prop::sample::select(&b",;\t|"[..]),
        quote_all in any::<bool>(),
        line_end in prop::sample::select(vec![csv::Terminator::CRLF, csv::Terminator::Any(b'\n')]),
        mark in prop::sample::select(vec!["", "\u{feff}"]),
    ) {
        // The letters around a name keep it distinct, and keep its ends from being trimmed.
        let mut names: Vec<_> = other_names.iter().enumerate().map(|(at, name)| format!("c{name}{at}")).collect();
        names.insert(prompt_column.index(names.len() + 1), "prompt".into());
        let style = if quote_all { csv::QuoteStyle::Always } else { csv::QuoteStyle::Necessary };
        let mut writer = csv::WriterBuilder::new();
        let mut writer = writer.delimiter(separator).quote_style(style).terminator(line_end).from_writer(Vec::from(mark));
        writer.write_record(&names).unwrap();

        let mut expected = Vec::new();
        for (cells, damage) in &rows {
            let cells = &cells[..names.len()];
            let mut bytes: Vec<_> = cells.iter().map(|cell| cell.clone().into_bytes()).collect();
            if let Some((byte, cell, place)) = damage {
                let cell = cell.get_mut(&mut bytes);
                cell.insert(place.index(cell.len() + 1), *byte);
                expected.push(None);
            } else if cells.iter().any(|cell| !cell.trim().is_empty()) {
                let fields = names.iter().cloned().zip(cells.iter().cloned());
                expected.push(Some(fields.filter(|(_, cell)| !cell.is_empty()).collect::<Vec<_>>()));
            }
            writer.write_record(bytes).unwrap();
        }

        let got = read(std::io::Cursor::new(writer.into_inner().unwrap()), Path::new("in"), Format::Csv, "prompt");
        let got = got.map(Result::unwrap).map(|mut row| {
            let id = row.take_id().text();
            (id, row.fields.ok().map(|fields| fields.into_iter().map(|field| (field.name, field.value.text())).collect()))
        });
        prop_assert_eq!(got.collect::<Vec<_>>(), (1..).map(|id: u64| id.to_string()).zip(expected).collect::<Vec<_>>());
    }
}
