//! Removes the keywords that llguidance cannot enforce, wherever they rule nothing out and so need no enforcing.
//!
//! Generators of schemas write many: zod gives each record `"propertyNames": {"type": "string"}`, and pydantic gives a
//! path `"format": "path"`.

use serde_json::{Map, Value};

use super::{Role, target};

type Schema = Map<String, Value>;

/// Formats that every string satisfies. They say how to show or use it.
#[rustfmt::skip]
const OPEN_FORMATS: [&str; 12] = [
    "", "path", "file-path", "directory-path", "password", "binary", "string", "text", "textarea", "multiline",
    "markdown", "html",
];

/// zod's own formats. It writes each beside a `pattern` that says the same.
#[rustfmt::skip]
const PATTERN_FORMATS: [&str; 15] = [
    "starts_with", "ends_with", "includes", "lowercase", "uppercase", "cuid", "cuid2", "nanoid", "ulid", "xid",
    "ksuid", "e164", "base64", "base64url", "hex",
];

/// Keywords that describe a value and never test it.
#[rustfmt::skip]
const ANNOTATIONS: [&str; 11] = [
    "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "$schema",
    "contentEncoding", "contentMediaType",
];

/// How many `$ref`s in a row are followed, which also ends a cycle.
const MAX_REFERENCES: usize = 8;

/// Whether a keyword is one of [`ANNOTATIONS`] or a vendor's extension, and so tests nothing.
pub fn is_annotation(keyword: &str) -> bool {
    ANNOTATIONS.contains(&keyword) || keyword.starts_with("x-")
}

pub fn remove_redundant_keywords(schema: &mut Value) {
    let root = schema.clone();
    visit(schema, Role::Schema, &root);
}

fn visit(value: &mut Value, role: Role, root: &Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| visit(item, role, root)),
        Value::Object(members) => {
            if role == Role::Schema {
                // This is how zod writes `undefined`. It is the same as the schema `false`, which llguidance does know.
                if members.get("not").is_some_and(|not| allows_all(not, None, root, 0)) {
                    members.shift_remove("not");
                    members.insert("allOf".into(), vec![false].into());
                }
                let redundant =
                    Vec::from_iter(members.keys().filter(|name| is_redundant(name, members, root)).cloned());
                members.retain(|name, _| !redundant.contains(name));
            }
            members.iter_mut().for_each(|(name, member)| visit(member, role.of_member(name), root));
        }
        _ => {}
    }
}

fn is_redundant(keyword: &str, schema: &Schema, root: &Value) -> bool {
    let value = &schema[keyword];
    let has = |name: &str| schema.contains_key(name);
    let count = |name: &str| schema.get(name).and_then(Value::as_u64);
    let allows_anything = |part: &Value| allows_all(part, None, root, 0);
    let is_open = |name: &str| schema.get(name).is_none_or(allows_anything);
    if tested_type(keyword).is_some_and(|tested| !may_have_type(schema, tested)) {
        return true;
    }
    match keyword {
        "format" => value
            .as_str()
            .is_some_and(|format| is_open_format(format) || (has("pattern") && PATTERN_FORMATS.contains(&format))),
        "propertyNames" => allows_all(value, Some("string"), root, 0) || lists_every_property(value, schema),
        "not" => value == false,
        "if" | "then" | "else" => !has("if") || (is_open("then") && is_open("else")),
        "uniqueItems" => value == false || count("maxItems").is_some_and(|most| most <= 1),
        "contains" | "minContains" | "maxContains" => {
            !has("contains") || (count("minContains") == Some(0) && !has("maxContains"))
        }
        // These two test only what the keywords beside them have not.
        "unevaluatedProperties" => allows_anything(value) || has("additionalProperties"),
        "unevaluatedItems" => allows_anything(value) || schema.get("items").is_some_and(|items| !items.is_array()),
        "dependencies" | "dependentRequired" | "dependentSchemas" => value.as_object().is_some_and(|dependents| {
            let required = schema.get("required").and_then(Value::as_array);
            dependents.values().all(|dependent| match dependent {
                Value::Array(names) => names.iter().all(|name| required.is_some_and(|all| all.contains(name))),
                _ => allows_anything(dependent),
            })
        }),
        "maxProperties" => {
            let listed = schema.get("properties").and_then(Value::as_object).map_or(0, Map::len);
            is_closed(schema) && count(keyword).is_some_and(|most| most >= listed as u64)
        }
        "$dynamicAnchor" | "$recursiveAnchor" => true,
        _ => false,
    }
}

/// Whether an object can have no properties but those that `properties` lists.
fn is_closed(schema: &Schema) -> bool {
    schema.get("additionalProperties") == Some(&Value::Bool(false)) && !schema.contains_key("patternProperties")
}

/// Whether `names` is just an `enum` that has every name that the object may have.
fn lists_every_property(names: &Value, schema: &Schema) -> bool {
    let (Some(keywords), Some(allowed)) = (names.as_object(), names["enum"].as_array()) else { return false };
    let mut listed = schema.get("properties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
    is_closed(schema)
        && keywords.iter().all(|(keyword, value)| keyword == "enum" || (keyword == "type" && value == "string"))
        && listed.all(|name| allowed.iter().any(|allowed| allowed == name))
}

/// The only type of value that a keyword says anything about.
fn tested_type(keyword: &str) -> Option<&'static str> {
    match keyword {
        "uniqueItems" | "contains" | "minContains" | "maxContains" | "unevaluatedItems" => Some("array"),
        "propertyNames" | "minProperties" | "unevaluatedProperties" => Some("object"),
        "dependencies" | "dependentRequired" | "dependentSchemas" => Some("object"),
        _ => None,
    }
}

fn may_have_type(schema: &Schema, wanted: &str) -> bool {
    match schema.get("type") {
        Some(Value::Array(types)) => types.iter().any(|name| name == wanted),
        Some(Value::String(name)) => name == wanted,
        _ => true,
    }
}

/// The formats of numbers, such as `int32`, count too: llguidance reads a format only for strings.
fn is_open_format(format: &str) -> bool {
    let kind = format.trim_end_matches(|c: char| c.is_ascii_digit());
    OPEN_FORMATS.contains(&format) || ["int", "uint", "float", "double"].contains(&kind)
}

/// Whether `schema` plainly accepts every value of the type `only`, or of every type.
fn allows_all(schema: &Value, only: Option<&str>, root: &Value, references: usize) -> bool {
    let Some(members) = schema.as_object() else { return schema == true };
    members.iter().all(|(keyword, value)| match keyword.as_str() {
        "type" => only.is_some_and(|only| may_have_type(members, only)),
        "minLength" => value == 0,
        "format" => value.as_str().is_some_and(is_open_format),
        // A pattern may match anywhere, so these match the empty start of any text.
        "pattern" => value.as_str().is_some_and(|pattern| ["", "^", ".*", "^.*"].contains(&pattern)),
        "$ref" => {
            let target = value.as_str().and_then(|reference| target(root, reference));
            references < MAX_REFERENCES && target.is_some_and(|target| allows_all(target, only, root, references + 1))
        }
        _ => is_annotation(keyword),
    })
}
