//! The values of the options for tools, thinking and the chat template, and how they are written as flags and in JSON.

use std::convert::Infallible;
use std::path::Path;
use std::str::FromStr;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::encoding::read_file;
use crate::error::{Error, fault};

/// Whether the model calls a tool. Its JSON is OpenAI's, or a tool's bare name.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The model is not told of the tools.
    None,
    /// The reply is one call or more.
    Required,
    /// The reply is one call of this tool.
    Named(String),
}

impl FromStr for ToolChoice {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text.trim().to_lowercase().as_str() {
            "auto" => Self::Auto,
            "none" => Self::None,
            "required" => Self::Required,
            _ => Self::Named(text.trim().into()),
        })
    }
}

impl Serialize for ToolChoice {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let json = match self {
            Self::Auto => json!("auto"),
            Self::None => json!("none"),
            Self::Required => json!("required"),
            Self::Named(name) => json!({"type": "function", "function": {"name": name}}),
        };
        json.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for ToolChoice {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        const EXPECTED: &str = r#"expected auto, none, required or {"type": "function", "function": {"name": NAME}}"#;
        let json = Value::deserialize(json)?;
        let named = json["function"]["name"].as_str().map(|name| Self::Named(name.into()));
        named.or_else(|| json.as_str()?.parse().ok()).ok_or_else(|| D::Error::custom(EXPECTED))
    }
}

/// Whether the model thinks before it answers. Its JSON is `"on"`, `"off"`, a boolean or a number of tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Think {
    /// For as long as it likes.
    On,
    /// Not at all.
    Off,
    /// For up to this many tokens.
    Budget(usize),
}

impl Think {
    pub(crate) fn budget(self) -> Option<usize> {
        match self {
            Self::On => None,
            Self::Off => Some(0),
            Self::Budget(tokens) => Some(tokens),
        }
    }
}

impl FromStr for Think {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_lowercase().as_str() {
            "on" | "true" | "-1" => Ok(Self::On),
            "off" | "false" => Ok(Self::Off),
            number => number.parse().map(Self::Budget).map_err(|_| "expected on, off or a number of tokens"),
        }
    }
}

impl Serialize for Think {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::On => "on".serialize(serializer),
            Self::Off => "off".serialize(serializer),
            Self::Budget(tokens) => tokens.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Think {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        let json = Value::deserialize(json)?;
        json.as_str().map_or_else(|| json.to_string().parse(), str::parse).map_err(D::Error::custom)
    }
}

/// A file may also hold a request that has `tools`, or one tool a line.
pub fn tools_from_flag(flag: &str) -> Result<String, Error> {
    let is_text = flag.trim_start().starts_with(['[', '{']) && !Path::new(flag).exists();
    let text = if is_text { flag.into() } else { read_file(Path::new(flag), 4)? };
    let values: Result<Vec<Value>, _> = serde_json::Deserializer::from_str(&text).into_iter().collect();
    let values = values.map_err(|why| fault!(Input, "its JSON is broken ({why})"))?;
    Ok(match &values[..] {
        [] => return Err(fault!(Input, "it is empty; give a JSON list of tools")),
        [list @ Value::Array(_)] => list.to_string(),
        [request] if request["tools"].is_array() => request["tools"].to_string(),
        _ => Value::Array(values).to_string(),
    })
}

/// The list itself, or its text. Never a file's name.
pub fn tools_from_json<'de, D: Deserializer<'de>>(json: D) -> Result<Option<String>, D::Error> {
    match unquoted(Value::deserialize(json)?) {
        Value::Null => Ok(None),
        list @ Value::Array(_) => Ok(Some(list.to_string())),
        _ => Err(D::Error::custom("expected a list of tools")),
    }
}

pub fn argument_from_flag(flag: &str) -> Result<(String, String), &'static str> {
    let (name, value) = flag.split_once('=').ok_or("expected a name and a value, such as enable_thinking=false")?;
    let value: Value = serde_json::from_str(value)
        .map_err(|_| r#"the value is not JSON; write true, false, a number, or a text in quotes: NAME='"text"'"#)?;
    Ok((name.trim().into(), value.to_string()))
}

pub fn arguments_to_json<S: Serializer>(arguments: &Option<Vec<(String, String)>>, json: S) -> Result<S::Ok, S::Error> {
    let parsed = arguments.iter().flatten().map(|(name, value)| (name.clone(), unquoted(value.as_str().into())));
    Map::from_iter(parsed).serialize(json)
}

/// An object, or its text.
pub fn arguments_from_json<'de, D: Deserializer<'de>>(json: D) -> Result<Option<Vec<(String, String)>>, D::Error> {
    match unquoted(Value::deserialize(json)?) {
        Value::Null => Ok(None),
        Value::Object(all) => Ok(Some(all.into_iter().map(|(name, value)| (name, value.to_string())).collect())),
        _ => Err(D::Error::custom(r#"expected an object, such as {"enable_thinking": false}"#)),
    }
}

/// The value that a string spells in JSON, if it is such a string.
fn unquoted(value: Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(value)
}
