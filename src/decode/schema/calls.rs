//! The grammar, in Lark, of a call's translation into JSON: a tool's name, and then arguments that fit its schema.
//!
//! llguidance compiles a schema so that an object's properties come in the order listed, and any others may follow.
//! Neither suits a call. Models write arguments in their own order, and one that was passed would be lost; and a function
//! does not take arguments that it did not declare. So plain objects, and whatever leads to them, get rules from here.
//! Every other part of a schema is left to llguidance.

use std::collections::HashMap;
use std::fmt::Write;

use llguidance::JsonCompileOptions;
use serde_json::{Map, Value, json};

use super::redundant::is_annotation;
use super::{Role, prepare, refuse_large, target};
use crate::decode::tools::Tool;
use crate::error::{Result, fail};
use crate::text::markup::{CallFormat, Notation};

/// The most properties that may come in any order. A rule's parameter has one bit for each that has been written.
const MAX_UNORDERED: usize = 64;
/// The formats that llguidance knows. Any other is dropped, since JSON Schema treats a format only as an annotation.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// The pointer to a tool's whole schema, for the `$ref`s in a part of it that is compiled by itself.
const WHOLE: &str = "#/$defs/whole";

pub fn call_grammar(tools: &[Tool], format: &CallFormat, is_single: bool) -> Result<String> {
    let mut rules = Rules::default();
    let mut calls = Vec::new();
    for Tool { name, parameters } in tools {
        let mut schema = parameters.clone();
        prepare(&mut schema)?;
        adapt(&mut schema, Role::Schema);
        check_names(&schema, Role::Schema, &format.arguments, format)?;
        let document = json!({"$defs": {"whole": schema}});
        rules.of_reference.clear();
        let arguments = Walk { rules: &mut rules, document: &document }.rule(&document["$defs"]["whole"], true)?;
        calls.push(format!("{} {arguments}", literal(name)));
    }
    let repeat = if is_single { "" } else { "+" };
    Ok(format!("start: call{repeat}\ncall: {}\n{}", calls.join(" | "), rules.text))
}

/// In Lark, the JSON string that holds `text`.
fn literal(text: &str) -> Value {
    json!(json!(text).to_string())
}

/// Drops what says nothing about a value, and points each `$ref` into [`WHOLE`].
fn adapt(value: &mut Value, role: Role) {
    value.as_array_mut().into_iter().flatten().for_each(|item| adapt(item, role));
    let Some(members) = value.as_object_mut() else { return };
    if role == Role::Schema {
        members.retain(|name, value| match name.as_str() {
            "format" => FORMATS.iter().any(|known| value == known),
            "$id" => false,
            name => !is_annotation(name),
        });
        if let Some(Value::String(reference)) = members.get_mut("$ref") {
            *reference = reference.replacen('#', WHOLE, 1);
        }
    }
    members.iter_mut().for_each(|(name, member)| adapt(member, role.of_member(name)));
}

/// Refuses a property whose name the format cannot write. `notation` is that of the object that `value` describes.
fn check_names(value: &Value, role: Role, notation: &Notation, format: &CallFormat) -> Result<()> {
    value.as_array().into_iter().flatten().try_for_each(|item| check_names(item, role, notation, format))?;
    for (name, member) in value.as_object().into_iter().flatten() {
        let is_property = matches!(role, Role::NamedSchemas | Role::Constant);
        if is_property && !notation.keys.iter().all(|quote| quote.can_hold(name)) {
            fail!(Settings, "`json_schema` has a property that this model's calls cannot spell: rename {name:.60?}");
        }
        match (role, name.as_str(), member) {
            // The names in these are not those of properties.
            (Role::Schema, "$defs" | "definitions" | "patternProperties", Value::Object(parts)) => {
                parts.values().try_for_each(|part| check_names(part, Role::Schema, &format.nested, format))?
            }
            _ => {
                check_names(member, role.of_member(name), if is_property { &format.nested } else { notation }, format)?
            }
        }
    }
    Ok(())
}

/// Whether Lark takes it as a number of repeats.
fn is_count(value: &Value) -> bool {
    value.as_u64().is_some_and(|count| count < i32::MAX as u64)
}

fn allows_nothing(schema: &Value) -> bool {
    schema == false || schema["allOf"][0] == false
}

#[derive(Default)]
struct Rules {
    text: String,
    count: usize,
    /// The name of the rule for each `$ref` of the current tool.
    of_reference: HashMap<String, String>,
    /// The name of the rule for each schema that llguidance compiles, by that schema's text.
    of_schema: HashMap<String, String>,
}

impl Rules {
    fn new_name(&mut self) -> String {
        self.count += 1;
        format!("value_{}", self.count)
    }

    fn define(&mut self, name: &str, body: &str) -> Result<()> {
        writeln!(self.text, "{name}: {body}").expect("a string takes any text");
        refuse_large(self.text.len())
    }

    fn add(&mut self, body: &str) -> Result<String> {
        let name = self.new_name();
        self.define(&name, body).map(|()| name)
    }
}

/// Goes over one tool's schema.
struct Walk<'a> {
    rules: &'a mut Rules,
    document: &'a Value,
}

impl Walk<'_> {
    /// The name of a rule for the values of `schema`. `is_top` if it is that of the arguments themselves.
    fn rule(&mut self, schema: &Value, is_top: bool) -> Result<String> {
        let Some(keywords) = schema.as_object() else { return self.by_llguidance(&json!({"allOf": [schema]})) };
        let has_only = |known: &[&str]| {
            keywords
                .keys()
                .all(|name| known.contains(&name.as_str()) || ["$defs", "definitions"].contains(&name.as_str()))
        };
        if let Some(reference) = schema["$ref"].as_str().filter(|_| has_only(&["$ref"])) {
            return self.reference(reference);
        }
        if let Some(options) = schema["anyOf"].as_array().filter(|_| has_only(&["anyOf"])) {
            let possible = options.iter().filter(|option| !allows_nothing(option));
            let options = possible.map(|option| self.rule(option, false)).collect::<Result<Vec<_>>>()?;
            if !options.is_empty() {
                return self.rules.add(&options.join(" | "));
            }
        }
        let (fewest, most) = (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64());
        let is_list = schema["type"] == "array" && has_only(&["type", "items", "minItems", "maxItems"]);
        let has_counts = ["minItems", "maxItems"].iter().all(|name| schema.get(name).is_none_or(is_count));
        if is_list && has_counts && schema["items"].is_object() && most.is_none_or(|most| most >= fewest.max(1)) {
            let item = self.rule(&schema["items"], false)?;
            let further = match most {
                Some(1) => String::new(),
                Some(most) => format!(r#"("," {item}){{{},{}}}"#, fewest.max(1) - 1, most - 1),
                None => format!(r#"("," {item}){{{},}}"#, fewest.max(1) - 1),
            };
            let optional = if fewest == 0 { "?" } else { "" };
            return self.rules.add(&format!(r#""[" ({item} {further}){optional} "]""#));
        }
        let Some(properties) = schema["properties"].as_object() else { return self.by_llguidance(schema) };
        let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
        let is_listed = |name: &Value| name.as_str().is_some_and(|name| properties.contains_key(name));
        // Inside an argument, an object that lists no property is a dictionary.
        let is_closed =
            schema.get("additionalProperties").map_or(is_top || !properties.is_empty(), |more| more == false);
        let is_plain =
            schema["type"] == "object" && has_only(&["type", "properties", "required", "additionalProperties"]);
        if !(is_plain && is_closed && required.iter().all(is_listed)) {
            return self.by_llguidance(schema);
        }
        if properties.len() > MAX_UNORDERED {
            let mut closed = schema.clone();
            closed["additionalProperties"] = false.into();
            return self.by_llguidance(&closed);
        }
        self.object(properties, required)
    }

    fn reference(&mut self, reference: &str) -> Result<String> {
        if let Some(name) = self.rules.of_reference.get(reference) {
            return Ok(name.clone());
        }
        let name = self.rules.new_name();
        self.rules.of_reference.insert(reference.into(), name.clone());
        let Some(target) = target(self.document, reference) else {
            fail!(Settings, "`json_schema` has a $ref into a remark; move what it points to under $defs");
        };
        let body = self.rule(target, false)?;
        self.rules.define(&name, &body).map(|()| name)
    }

    /// A rule that takes each property at most once, in any order. The required ones have the lowest bits.
    fn object(&mut self, properties: &Map<String, Value>, required: &[Value]) -> Result<String> {
        let (needed, optional): (Vec<_>, Vec<_>) =
            properties.iter().partition(|(name, _)| required.iter().any(|required| required == *name));
        let possible = needed.iter().chain(optional.iter().filter(|(_, schema)| !allows_nothing(schema)));
        let (member, rest) = (self.rules.new_name(), self.rules.new_name());
        let mut members = Vec::new();
        for (bit, (name, schema)) in possible.enumerate() {
            let (key, value) = (literal(name), self.rule(schema, false)?);
            members.push(format!(r#"{key} ":" {value} {rest}::set_bit({bit}) %if bit_clear({bit})"#));
        }
        if members.is_empty() {
            return self.rules.add(r#""{" "}""#);
        }
        let (may_close, empty) = match needed.len() {
            0 => (String::new(), r#" | "{" "}""#),
            count => (format!("%if is_ones([0:{count}])"), ""),
        };
        let more = format!(r#""," {member}::_ %if not(is_ones([0:{}]))"#, members.len());
        self.rules.define(&format!("{member}::_"), &members.join(" | "))?;
        self.rules.define(&format!("{rest}::_"), &format!(r#"{more} | "}}" {may_close}"#))?;
        self.rules.add(&format!(r#""{{" {member}::0x0{empty}"#))
    }

    fn by_llguidance(&mut self, schema: &Value) -> Result<String> {
        let mut alone = schema.clone();
        if schema.to_string().contains(WHOLE) {
            alone["$defs"] = self.document["$defs"].clone();
        }
        // The translation has no white space, and passes on any `\u` that the model writes.
        let options = JsonCompileOptions {
            whitespace_flexible: false,
            json_allow_general_unicode_escapes: true,
            ..Default::default()
        };
        options.apply_to(&mut alone);
        let body = format!("%json {alone}");
        if let Some(name) = self.rules.of_schema.get(&body) {
            return Ok(name.clone());
        }
        let name = self.rules.add(&body)?;
        self.rules.of_schema.insert(body, name.clone());
        Ok(name)
    }
}
