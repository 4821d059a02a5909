//! A schema is refused before generating or not at all, and only for what it rules out.

use nextok::{FinishReason, Model, Request, Settings};
use serde_json::{Value, json};

use super::{fond_of, random};
use crate::support::fake::Fake;
use crate::support::folder::Folder;
use crate::support::{assert_mentions, fixture};

fn merged(mut schema: Value, more: Value) -> Value {
    schema.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    schema
}

/// An object that must have the property `n`, and may have no other.
fn closed(n: Value) -> Value {
    json!({"type": "object", "properties": {"n": n}, "required": ["n"], "additionalProperties": false})
}

fn refusal(schema: &Value) -> nextok::Error {
    random().stream(&[1], json!({"json_schema": schema})).err().unwrap_or_else(|| panic!("{schema} passed"))
}

#[test]
fn a_schema_in_which_an_output_could_get_stuck_is_refused_before_generating() {
    let null = json!({"type": "null"});
    let only_n = json!({"patternProperties": {"^n$": {}}, "additionalProperties": false});
    let stuck = merged(closed(null.clone()), only_n.clone());
    let cases = [
        (stuck.clone(), "patternProperties"),
        (json!({"type": "array", "items": closed(stuck)}), "patternProperties"),
        (merged(json!({"type": "object", "required": ["n"]}), only_n.clone()), "patternProperties"),
        (json!({"allOf": [{"type": "object", "properties": {"n": {}}}, only_n]}), "patternProperties"),
        (merged(closed(null), json!({"patternProperties": {r"[^\s\S]": {}}})), "patternProperties"),
        (merged(closed(json!({"$ref": "#/$defs/x"})), json!({"$defs": {"x": {"$ref": "#/$defs/x"}}})), "$ref"),
        (closed(json!({"$ref": "#"})), "$ref"),
        (json!({"type": "array", "items": {"$ref": "#"}, "minItems": 1}), "$ref"),
    ];
    for (schema, keyword) in cases {
        assert_mentions(refusal(&schema), &["json_schema", keyword]);
    }
}

#[test]
fn a_part_that_no_output_can_enter_does_no_harm() {
    let model = fond_of(&[",", "}", "m", "n", "\"", ":", "]"]);
    let cycle = json!({"$defs": {"x": {"$ref": "#/$defs/x"}}});
    let cases = [
        (
            json!({"patternProperties": {"^n$": {}, "^m$": {"type": "null"}}, "maxProperties": 2}),
            r#"{"n":null,"m":null}"#,
        ),
        (json!({"patternProperties": {"^n$": {}}, "maxProperties": 1}), r#"{"n":null}"#),
        (merged(closed(json!({"type": "array", "items": {"$ref": "#/$defs/x"}})), cycle), r#"{"n":[]}"#),
    ];
    for (more, expected) in cases {
        let schema = merged(closed(json!({"type": "null"})), more);
        let choice = model.run(&[1], json!({"temperature": 0, "json_schema": schema})).unwrap().choices.remove(0);
        assert_eq!((choice.text.replace(' ', ""), choice.finish_reason), (expected.into(), FinishReason::Eos));
    }
}

#[test]
fn a_model_that_cannot_spell_the_value_says_so() {
    let failure = Fake::emitting(&["\"", "a"]).run(&[1], json!({"json_schema": {"const": "ab"}})).unwrap_err();
    assert_mentions(failure, &["json_schema", "no token"]);
}

#[test]
fn a_keyword_that_rules_nothing_out_changes_nothing() {
    let record = json!({"type": "object", "additionalProperties": {"type": "boolean"}});
    let list = json!({"type": "array", "items": {"type": "boolean"}});
    let text = json!({"type": "string", "maxLength": 5});
    let optional = json!({"type": "object", "properties": {"a": {}, "b": {}}, "additionalProperties": false});
    let cases = [
        (&record, json!({"propertyNames": {"type": "string"}})),
        (&record, json!({"propertyNames": true, "unevaluatedProperties": false})),
        (&record, json!({"propertyNames": {"format": "path", "minLength": 0, "title": "Key"}})),
        (&record, json!({"propertyNames": {"$ref": "#/$defs/key"}, "$defs": {"key": {"type": "string"}}})),
        (&record, json!({"dependentRequired": {"a": []}, "dependentSchemas": {"if": {}}, "dependencies": {}})),
        (&optional, json!({"maxProperties": 2})),
        (&optional, json!({"propertyNames": {"type": "string", "enum": ["a", "b", "c"]}})),
        (&record, json!({"propertyNames": {"type": "string", "x-note": 1}})),
        (&json!({"type": "string", "pattern": "^ab.*"}), json!({"format": "starts_with"})),
        (&json!({"anyOf": [text]}), json!({"anyOf": [{"not": {}}, text]})),
        (&list, json!({"uniqueItems": false, "unevaluatedItems": false, "minContains": 3})),
        (&list, json!({"contains": {"const": true}, "minContains": 0})),
        (&json!({"type": "array", "maxItems": 1}), json!({"uniqueItems": true})),
        (&text, json!({"format": "path"})),
        (&text, json!({"format": "password", "writeOnly": true})),
        (&text, json!({"uniqueItems": true, "minProperties": 5, "not": false, "$dynamicAnchor": "text"})),
        (&text, json!({"if": {"const": "a"}})),
        (&text, json!({"then": false})),
        (&json!({"enum": [1, 2, 3]}), json!({"format": "int32"})),
    ];
    let model = random();
    let outputs = |schema: Value| {
        model.run(&[1], json!({"json_schema": hoisted(schema), "samples": 3, "max_tokens": 24})).unwrap().choices
    };
    for (plain, more) in cases {
        assert_eq!(outputs(merged(plain.clone(), more.clone())), outputs(plain.clone()), "{more}");
    }
}

/// Puts a schema under the property `n`, and its definitions at the root, where each `$ref` looks for them.
fn hoisted(schema: Value) -> Value {
    let definitions = json!({"$defs": schema.get("$defs").cloned().unwrap_or(json!({}))});
    merged(closed(schema), definitions)
}

#[test]
fn the_same_keywords_are_still_refused_where_they_rule_something_out() {
    let cases = [
        (json!({"propertyNames": {"type": "string", "maxLength": 3}}), "propertyNames"),
        (json!({"propertyNames": {"type": "integer"}}), "propertyNames"),
        (json!({"propertyNames": {"$ref": "#/propertyNames"}}), "propertyNames"),
        (json!({"type": ["string", "array"], "uniqueItems": true, "maxItems": 2}), "uniqueItems"),
        (json!({"contains": {}}), "contains"),
        (json!({"contains": {}, "minContains": 0, "maxContains": 1}), "maxContains"),
        (json!({"if": {"const": 1}, "else": {"type": "string"}}), "else"),
        (json!({"dependentRequired": {"a": ["b"]}}), "dependentRequired"),
        (json!({"dependentSchemas": {"then": false}}), "dependentSchemas"),
        (json!({"unevaluatedProperties": false}), "unevaluatedProperties"),
        (json!({"type": "string", "format": "regex"}), "format"),
        (json!({"type": "string", "format": "ulid"}), "format"),
        (
            json!({"properties": {"a": {}}, "additionalProperties": false, "propertyNames": {"enum": ["b"]}}),
            "propertyNames",
        ),
    ];
    for (schema, keyword) in cases {
        assert_mentions(refusal(&schema), &[keyword]);
    }
}

#[test]
fn a_name_or_a_constant_that_looks_like_such_a_keyword_is_kept() {
    let value = json!({"then": {"format": "path", "uniqueItems": false}});
    let schema =
        merged(closed(json!({})), json!({"properties": {"then": {"const": value["then"]}}, "required": ["then"]}));
    let output = random().run(&[1], json!({"json_schema": schema})).unwrap();
    assert_eq!(serde_json::from_str::<Value>(output.text()).unwrap(), value);
}

#[test]
fn a_schemas_size_is_counted_without_its_indentation_on_every_way_in() {
    for (notes, fits) in [(28_000, true), (66_000, false)] {
        let schema = json!({"const": 7, "examples": [vec!["a"; notes]]});
        let indented = format!("{schema:#}");
        assert!(indented.len() > 256 << 10 && (schema.to_string().len() < 256 << 10) == fits);

        let folder = Folder::empty();
        folder.write("s.json", &indented);
        folder.write("in.txt", "a");
        folder.write("text.jsonl", json!({"prompt": "a", "json_schema": indented}).to_string());
        folder.write("object.jsonl", json!({"prompt": "a", "json_schema": schema}).to_string());
        folder.write("in.csv", format!("prompt,json_schema\na,\"{}\"", indented.replace('"', "\"\"")));
        for input in ["in.txt --json-schema s.json", "text.jsonl", "object.jsonl", "in.csv"] {
            let ran = folder.run(&format!("batch {input}"));
            match fits {
                true => assert_eq!(ran.json()["choices"][0]["text"], "7"),
                false => assert_mentions(ran.stdout + &ran.stderr, &["256 KiB"]),
            }
        }

        let mut settings = Settings::default();
        settings.json_schema = Some(indented);
        let model = Model::load(fixture("tiny-gpt2").to_str().unwrap()).unwrap();
        match model.generate(Request::from("a").settings(settings)) {
            Ok(completion) => assert_eq!((completion.text(), fits), ("7", true)),
            Err(why) => assert!(!fits && why.to_string().contains("256 KiB"), "{why}"),
        }
    }
}
