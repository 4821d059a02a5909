//! Outputs stay within their schema or expression, however they are decoded.

mod schemas;

use nextok::FinishReason;
use nextok::internal::engine::EngineOptions;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::fake::{Fake, chaotic, run_together};
use crate::support::folder::Folder;
use crate::support::program::{json_lines, run};
use crate::support::{assert_mentions, seeded};

/// Token 0 ends the output, and the others are the printable characters and a few longer ones.
fn spellings() -> Vec<Vec<u8>> {
    let longer = ["<end>", "  ", "\n", "\":", "},", "999", "ab"].map(Vec::from);
    longer.into_iter().chain((b' '..=b'~').map(|byte| vec![byte])).collect()
}

/// Prefers these tokens, in this order, to all others.
fn fond_of(favourites: &'static [&str]) -> Fake {
    let rank = |spelling: &Vec<u8>| favourites.iter().position(|favourite| favourite.as_bytes() == spelling);
    let logits =
        Vec::from_iter(spellings().iter().map(|spelling| rank(spelling).map_or(0.0, |rank| 50.0 - rank as f32)));
    Fake::new(spellings(), move |_| logits.clone())
}

fn random() -> Fake {
    let size = spellings().len();
    Fake::new(spellings(), move |history| chaotic(history, size))
}

fn schema() -> Value {
    let properties = json!({"a": {"enum": ["x y", null]}, "b": {"type": "array", "items": {"type": "integer", "minimum": -3, "maximum": 12}, "maxItems": 2}});
    json!({"type": "object", "properties": properties, "required": ["a", "b"], "additionalProperties": false})
}

fn fits_the_schema(text: &str) -> bool {
    let json: Value = serde_json::from_str(text).unwrap();
    let items = json["b"].as_array().unwrap();
    json.as_object().unwrap().len() == 2
        && [json!("x y"), Value::Null].contains(&json["a"])
        && items.len() <= 2
        && items.iter().all(|item| (-3..=12).contains(&item.as_i64().unwrap()))
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn rows_with_different_constraints_share_a_batch(
        seed in 0..999u32,
        way in prop::sample::select(vec![json!({"samples": 3}), json!({"beams": 3, "samples": 3}), json!({"draft": "ngram", "temperature": 2})]),
    ) {
        let model = random();
        let plans = [("json_schema", schema()), ("regex", json!("(ab){2,4}-[0-9]")), ("json_schema", schema())].map(|(option, value)| {
            let mut options = way.clone();
            (options[option], options["seed"]) = (value, seed.into());
            model.plan(&[1 + seed % 90], options).unwrap()
        });
        let results = run_together(&mut model.engine(2, EngineOptions::default()), &plans);
        prop_assert!(results.iter().flat_map(|result| &result.0).all(|choice| choice.finish_reason == FinishReason::Eos));
        prop_assert!(results[0].0.iter().all(|choice| fits_the_schema(&choice.text)));
        let allowed = Vec::from_iter((2..=4).flat_map(|count| (0..10).map(move |digit| format!("{}-{digit}", "ab".repeat(count)))));
        prop_assert!(results[1].0.iter().all(|choice| allowed.contains(&choice.text)));
        prop_assert_eq!((&results[0].0, model.language.grammars.count()), (&results[2].0, 2));
    }
}

#[test]
fn a_model_that_loves_padding_gets_one_space_and_a_bounded_number() {
    let text = |model: Fake, schema: Value| {
        model.run(&[1], json!({"temperature": 0, "json_schema": schema})).unwrap().text().to_owned()
    };
    assert_eq!(text(fond_of(&["  ", "\n", " ", "n", "]"]), schema()), r#"{ "a": null , "b": [ ] }"#);
    let share = json!({"type": "number", "minimum": 0, "exclusiveMaximum": 1});
    assert_eq!(text(fond_of(&["999", ".", "9", "0"]), share), "0.999999999999999");
    let digits = json!({"type": "string", "maxLength": 30});
    assert_eq!(text(fond_of(&["9", "\""]), digits), format!("\"{}\"", "9".repeat(30)));
}

#[test]
fn the_output_ends_only_where_the_value_may() {
    let ending = |regex: &str, max_tokens: usize| {
        let options = json!({"temperature": 0, "regex": regex, "max_tokens": max_tokens});
        let choice = fond_of(&["<end>", "a"]).run(&[1], options).unwrap().choices.remove(0);
        (choice.text, choice.finish_reason)
    };
    assert_eq!(ending("a{2,}", 9), ("aa".into(), FinishReason::Eos));
    assert_eq!(ending("a{3}", 3), ("aaa".into(), FinishReason::Eos));
    assert_eq!(ending("a{3}", 2), ("aa".into(), FinishReason::Length));
    assert_eq!(ending("", 2), (String::new(), FinishReason::Eos));
}

/// Each definition is `link` of a reference to the one before.
fn chain(length: usize, link: fn(Value) -> Value) -> Value {
    let reference = |index: usize| json!({"type": "array", "$ref": format!("#/$defs/{index}")});
    let mut schema = reference(length);
    schema["$defs"] = json!({"0": {}});
    (1..=length).for_each(|index| schema["$defs"][index.to_string()] = link(reference(index - 1)));
    schema
}

#[test]
fn an_object_with_the_most_optional_properties_is_written_to_its_end() {
    let names = serde_json::Map::from_iter((0..1000).map(|name| (name.to_string(), json!({"type": "null"}))));
    let schema = json!({"type": "object", "properties": names, "additionalProperties": false});
    let model = fond_of(&["9", "\"", ":", "n", "}"]);
    let result = model.run(&[1], json!({"temperature": 0, "json_schema": schema})).unwrap();
    assert_eq!(result.text(), r#"{"999":null}"#);
}

#[test]
fn schemas_at_the_limits_and_names_that_look_like_keywords_are_taken() {
    let schemas = [
        json!({"anyOf": [{"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX}, {"maximum": f64::MAX}]}),
        chain(120, |next| json!({"items": next})),
        json!({"properties": {"$ref": {"const": {"$ref": "elsewhere"}}, "minProperties": {"default": 1e99}}}),
        json!({"$ref": "#/$defs/a%3Cb%3E", "$defs": {"a<b>": {"items": {"$ref": "#"}}}}),
    ];
    for schema in schemas {
        random().run(&[1], json!({"json_schema": schema, "max_tokens": 2})).unwrap();
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_by_its_keyword_before_generating() {
    let cases = [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"properties": {"a": {"not": {"type": "null"}}}, "x-guidance": {"lenient": true}}), "not"),
        (json!({"type": "strng"}), "type"),
        (json!({"type": "string", "minLength": -1}), "minLength"),
        (json!({"type": "string", "format": "colour"}), "format"),
        (json!({"type": "integer", "minimum": 5, "maximum": 1}), "minimum"),
        (json!({"required": "a"}), "required"),
        (json!({"$ref": "#/$defs/nothing"}), "$defs/nothing"),
        (json!({"$ref": "http://schemas.invalid/a.json"}), "$ref"),
        (json!({"$ref": "file:///schema.json"}), "$ref"),
        (json!({"enum": ["x".repeat(300_000)]}), "256 KiB"),
        (json!({"const": 9_007_199_254_740_993u64}), "too large"),
        (json!({"items": {"type": "integer", "minimum": 9_007_199_254_740_993u64}}), "too large"),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "Use anyOf"),
        (json!({"type": "object", "minProperties": 2}), "minProperties"),
        (json!({"required": Vec::from_iter((0..1001).map(|name| name.to_string()))}), "1000 properties"),
        (chain(3000, |next| json!({"items": next})), "256 levels"),
        (chain(40, |next| json!({"prefixItems": [next, next]})), "8 MiB"),
    ];
    for (schema, keyword) in cases {
        let refusal =
            random().stream(&[1], json!({"json_schema": schema})).err().unwrap_or_else(|| panic!("{keyword} passed"));
        assert_mentions(&refusal, &["json_schema", keyword]);
        assert_eq!(refusal.to_string().lines().count(), 1);
    }
    run("generate a --regex (a").fails(2, &["--regex", "unclosed"]);
    run("generate a --regex a --json-schema {}").fails(2, &["together"]);
    run("generate a --json-schema {oops").fails(2, &["not valid JSON"]);
    run("generate a --json-schema nothing.json").fails(2, &["nothing.json"]);
    run(r#"batch - --json-schema {"not":{"const":1}}"#).fails(2, &["not supported"]);
}

#[test]
fn a_schema_may_come_from_a_flag_a_file_or_a_row_but_a_row_names_no_file() {
    let (folder, schema) = (Folder::empty(), json!({"enum": ["é", "<|endoftext|>"]}));
    let saved = format!("\u{feff}{schema:#}\n").replace('\n', "\r\n");
    folder.write("s.json", saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    folder.write("in.txt", "a");
    folder.write("in.jsonl", json!({"prompt": "a", "json_schema": schema}).to_string());
    folder.write("in.csv", format!("prompt,JSON schema\na,\"{}\"", schema.to_string().replace('"', "\"\"")));
    let flags = "--samples 9 --temp 9 --logit-bias 0=99";
    let expected = folder.run(&format!("batch in.txt {flags} --json-schema {schema}")).json();
    for input in ["in.txt --json-schema s.json", "in.jsonl --regex a", "in.csv"] {
        assert_eq!(folder.run(&format!("batch {input} {flags}")).json(), expected);
    }
    assert_eq!(expected["settings"]["json_schema"], schema);
    for choice in expected["choices"].as_array().unwrap() {
        assert!([r#""é""#, r#""<|endoftext|>""#].contains(&choice["text"].as_str().unwrap()), "{choice}");
    }
    folder.write("named.jsonl", json!({"prompt": "a", "json_schema": "s.json"}).to_string());
    folder.run("batch named.jsonl").fails(3, &["JSON object"]);
}

#[test]
fn explain_shows_the_constraints_cuts() {
    let step = json_lines(&run("explain a --regex [xy] --json --top-p 1").ok()).remove(0);
    assert_eq!(
        [&step["kept"], &step["filters"][0]["name"], &step["candidates"][0]["cut_by"]],
        [&json!(2), &json!("regex"), &json!("regex")]
    );
}

#[test]
fn a_schema_that_narrows_nothing_gets_a_warning() {
    let warning = |schema: &str| run(&format!("generate a -q -n 1 --json-schema {schema}")).stderr;
    assert_mentions(warning(r#"{"name":"a","schema":{"enum":[1]}}"#), &["any JSON", "name, schema"]);
    assert_eq!([warning("{}"), warning(r#"{"name":"a","enum":[1]}"#)], ["", ""]);
}
