//! `--template` and `--data-columns`: a row's fields as data, and what is said when data was taken for an option.

use serde_json::{Value, json};

use crate::support::folder::Folder;
use crate::support::program::{Ran, json_lines, pipe};

fn with_template(name: &str, contents: &str, template: &str) -> Ran {
    let folder = Folder::empty();
    folder.write(name, contents);
    folder.run_with(&format!("batch {name} -n 1 --template"), template)
}

fn prompts(ran: Ran) -> Vec<Value> {
    json_lines(&ran.ok()).iter().map(|result| result["prompt"].clone()).collect()
}

#[test]
fn a_template_makes_the_prompt_and_every_field_is_data() {
    let table = "id;Review Text;temperature;prompt;nextok_top_k\n7;{{ 6*7 }}{% x %}\\n;21,5;p;3\n8;;-3;;\n";
    let results = json_lines(&with_template("in.csv", table, r"{{ id }}:{{ review_text }}\n{{ Temperature }}").ok());
    assert_eq!([&results[0]["prompt"], &results[1]["prompt"]], ["7:{{ 6*7 }}{% x %}\\n\n21,5", "8:\n-3"]);
    assert_eq!(
        results[0]["extra"],
        json!({"Review Text": "{{ 6*7 }}{% x %}\\n", "temperature": "21,5", "prompt": "p"})
    );
    assert_eq!(results[0]["settings"], json!({"max_tokens": 1, "temperature": 0.8, "top_k": 3, "top_p": 0.95}));
}

/// The expected texts are Jinja2's.
#[test]
fn a_template_is_jinja() {
    let row = r#"{"größe": 3, "Price ($)": "4", "tags": ["a", "b"], "range": "far", "big": 123456789012345678901234}"#;
    for (template, expected) in [
        ("{{ größe + 1 }} {{ row['Price ($)'] }} {{ range }} {{ big }}", "4 4 far 123456789012345678901234"),
        ("{% for n in range(2) %}{{ tags[n].upper() }}{% endfor %}\n", "AB"),
        (r#"{{ tags | join("\\") }} {{ '%s!' % größe }} <{{ tags | length }}>"#, r"a\b 3! <2>"),
        ("{{ 'foo bar baz qux' | truncate(9) }}|{{ 'foo bar baz qux' | truncate(9, true) }}", "foo...|foo ba..."),
        (
            "{{ 'foo bar baz qux' | truncate(11) }}|{{ 'ébc def' | truncate(4, end='', leeway=0) }}",
            "foo bar baz qux|ébc",
        ),
        ("{% for name in row %}{{ name[0] }}{% endfor %}", "gPtrb"),
    ] {
        let row = if template.contains("range(") { row.replace("range", "r") } else { row.into() };
        assert_eq!(prompts(with_template("in.jsonl", &row, template)), [expected]);
    }
    assert_eq!(prompts(with_template("in.txt", "a\nb\n", "<{{ prompt }}>")), ["<a>", "<b>"]);
}

#[test]
fn a_template_file_is_taken_as_it_was_saved() {
    let folder = Folder::copy_of("tiny-qwen2");
    folder.write("in.csv", "a\nb\n");
    folder.write("t.jinja", "\u{feff}{{ a }}\\n\r\nc\r\n");
    let result = folder.run("batch in.csv -m . -n 1 --chat --template-file t.jinja").json();
    assert_eq!(result["messages"], json!([{"role": "user", "content": "b\\n\nc"}]));
}

#[test]
fn the_header_is_the_first_record_with_all_the_templates_names() {
    let table = "Reviews, March\nProduct;Kettles\n\nproduct;review\nkettle;good, really\n";
    assert_eq!(prompts(with_template("in.csv", table, "{{ product }}: {{ review }}")), ["kettle: good, really"]);
}

#[test]
fn an_unknown_name_is_an_error_before_the_run() {
    let files = [
        ("in.csv", "My reviews\nproduct;Review Text;a.b\nkettle;good, really, yes, very;1\n"),
        ("in.jsonl", "{\"product\": 1}\n{\"Review Text\": 2, \"a.b\": null}\n"),
    ];
    for (name, contents) in files {
        for template in ["{{ reveiw }}", "{{ product }}{% if reveiw %}{% endif %}", "{{ row['reveiw'] }}"] {
            let mentions = ["names reveiw", r#"product, review_text, row["a.b"]"#];
            assert_eq!(with_template(name, contents, template).fails(2, &mentions).stdout, "");
        }
    }
    with_template("in.csv", "2024,in,b\n1,2,3\n", "{{ a }}").fails(2, &[r#"row["2024"], row["in"], b"#]);
    with_template("in.csv", "a\nb\n", "{{ a | shorten(3) }}").fails(2, &["no filter shorten"]);
    with_template("in.csv", "a\nb\n", "{{ a ").fails(2, &["not valid Jinja"]);
    with_template("in.csv", "a\nb\n", " \n").fails(2, &["empty"]);
    with_template("in.csv", "a\nb\n", "{a}").fails(0, &["names no column"]);
}

#[test]
fn a_cell_is_never_compared_with_a_number_as_text() {
    let table = "stars\n2\n10\n";
    for test in ["stars > 3", "3 <= stars", "stars == 10", "stars > -1"] {
        with_template("in.csv", table, &format!("{{{{ {test} }}}}")).fails(2, &["stars | float"]);
    }
    pipe("batch - --input-format csv --template {{stars>3}}", table).fails(3, &["2 of 2", "stars | float"]);
    assert_eq!(prompts(with_template("in.csv", table, "{{ 'hi' if stars | float > 3 else 'lo' }}")), ["lo", "hi"]);
    assert_eq!(prompts(with_template("in.jsonl", r#"{"stars": 10}"#, "{{ 'hi' if stars > 3 }}")), ["hi"]);
}

#[test]
fn a_row_that_the_template_fails_on_spoils_only_itself() {
    let rows = "{\"a\": 1}\n{\"b\": 1}\n{\"a\": null}\n{\"a\": 99999}\n";
    let template =
        "{% if a == 99999 %}{% for x in range(a) %}{% for y in range(a) %}{% endfor %}{% endfor %}{% endif %}<{{ a }}>";
    let results =
        json_lines(&with_template("in.jsonl", rows, template).fails(3, &["2 of 4", "the row has no a"]).stdout);
    assert_eq!([&results[0]["prompt"], &results[2]["prompt"]], ["<1>", "<>"]);
    assert!(results[3]["error"].as_str().unwrap().contains("does not end"));
}

#[test]
fn data_that_is_read_as_an_option_gets_one_warning() {
    let folder = Folder::empty();
    for (column, values) in
        [("Temperature", ["0,7", "21", "30"]), ("samples", ["1", "100", "1"]), ("seed", ["1", "rye", "oat"])]
    {
        let table = format!("prompt;{column}\n{}", values.map(|value| format!("a;{value}\n")).concat());
        folder.write("in.csv", &table);
        for ran in [folder.run("batch in.csv -n 1 -q"), pipe("batch - -n 1 -q --input-format csv", &table)] {
            let warnings: Vec<_> = ran.stderr.lines().filter(|line| line.starts_with("warning")).collect();
            assert_eq!(warnings.len(), 1, "{}", ran.stderr);
            crate::support::assert_mentions(warnings[0], &[column, values[1], "line 3", "--data-columns"]);
        }
        let as_data = folder.run("batch in.csv -n 1 -q --data-columns");
        assert_eq!((&*as_data.stderr, &json_lines(&as_data.stdout)[1]["extra"]), ("", &json!({column: values[1]})));
    }
    // The reading itself is released, and a value with the prefix is meant.
    assert_eq!(pipe("batch - -n 1", r#"{"prompt": "a", "temperature": 21}"#).json()["settings"]["temperature"], 21.0);
    assert_eq!(pipe("batch - -n 1 -q", r#"{"prompt": "a", "nextok_temperature": 21}"#).stderr, "");
}

#[test]
fn the_summary_counts_the_rows_that_were_cut_off() {
    let folder = Folder::empty();
    let rows = [json!({"prompt": "a"}), json!({"prompt": "x".repeat(127)}), json!({"prompt": "a", "regex": "b"})];
    folder.write("in.jsonl", rows.map(|row| format!("{row}\n")).concat());
    let mentions =
        ["failed 0, cut off 2 |", "1 of 3 rows were cut off at the limit of new tokens; raise -n", "context is full"];
    let run = "batch in.jsonl -n 5 --ignore-eos -o out.jsonl --resume";
    for _ in ["the first run", "one that only resumes"] {
        assert!(!folder.run(run).fails(0, &mentions).stderr.contains("warning"));
    }
    let schema = r#"{"type":"object","required":["name"]}"#;
    pipe(&format!("batch - -q -n 2 --json-schema {schema}"), "\"a\"").fails(0, &["warning: 1 of 1 rows were cut off"]);
}
