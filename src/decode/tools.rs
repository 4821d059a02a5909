//! Reads OpenAI's list of tools.

use std::collections::HashSet;

use serde::Serialize;
use serde_json::{Value, json};

use crate::error::{Result, fail, fault};

const MAX_NAME_BYTES: usize = 128;
const EXAMPLE: &str = r#"{"type": "function", "function": {"name": "...", "parameters": {"type": "object", ...}}}"#;

/// What decoding needs of a tool. The chat template gets all that the user wrote.
#[derive(Serialize)]
pub struct Tool {
    pub name: String,
    /// The JSON schema of its arguments, whose type is `object`.
    pub parameters: Value,
}

impl Tool {
    pub fn list(text: &str) -> Result<Vec<Self>> {
        let listed: Vec<Value> =
            serde_json::from_str(text).map_err(|why| fault!(Settings, "`tools` is not a JSON list: {why:.200}"))?;
        let tools = (1..).zip(listed).map(|(number, tool)| Self::read(number, tool)).collect::<Result<Vec<_>>>()?;
        let mut names = HashSet::new();
        if let Some(Self { name, .. }) = tools.iter().find(|tool| !names.insert(&tool.name)) {
            fail!(Settings, "`tools` has two tools named {name}; rename one");
        }
        Ok(tools)
    }

    fn read(number: usize, tool: Value) -> Result<Self> {
        let is_function = tool.get("type").is_none_or(|kind| kind == "function");
        let function = &tool["function"];
        let Some(name) = function["name"].as_str().filter(|_| is_function) else {
            fail!(
                Settings,
                "`tools` has an entry, number {number}, that is not a function with a name: write {EXAMPLE}"
            );
        };
        let is_plain = |letter: char| letter.is_alphanumeric() || "_-.:/ ".contains(letter);
        if name.is_empty() || name.len() > MAX_NAME_BYTES || !name.chars().all(is_plain) {
            fail!(
                Settings,
                "`tools` has a name that cannot be called: {name:.60?}; use up to {MAX_NAME_BYTES} letters, digits, _ and -"
            );
        }
        let parameters = match &function["parameters"] {
            Value::Object(schema) if schema.get("type").is_some_and(|kind| kind != "object") => None,
            Value::Object(schema) if !schema.is_empty() => Some(function["parameters"].clone()),
            Value::Object(_) | Value::Null => Some(json!({"properties": {}})),
            _ => None,
        };
        let Some(mut parameters) = parameters else {
            fail!(Settings, "`tools` gives {name} parameters that are not the schema of an object: write {EXAMPLE}");
        };
        // A schema under another name would be ignored, and the tool would seem to take no arguments.
        let is_misnamed = |(field, value): &(&String, &Value)| value["properties"].is_object() && *field != "response";
        if function["parameters"].is_null()
            && let Some((field, _)) = function.as_object().into_iter().flatten().find(is_misnamed)
        {
            fail!(Settings, "`tools` gives {name} no parameters: rename its field {field:.60} to parameters");
        }
        parameters["type"] = "object".into();
        Ok(Self { name: name.into(), parameters })
    }
}
