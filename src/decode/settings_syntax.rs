//! How the options that are more than a number are written, as flags and in JSON.

use std::collections::BTreeMap;
use std::path::Path;

use clap::builder::{StringValueParser, TypedValueParser};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::grammars::LARK_EXAMPLE;
use super::schema::compact;
use crate::encoding::{read_file, unescape};
use crate::error::{Error, fault};

/// A text in which `\n` and `\t` stand for those characters.
pub fn escaped_text() -> impl TypedValueParser<Value = String> {
    StringValueParser::new().map(|text| unescape(&text))
}

pub fn bias_from_flag(flag: &str) -> Result<(u32, f64), &'static str> {
    let (token, bias) = flag.split_once('=').unwrap_or_default();
    token.trim().parse().ok().zip(bias.trim().parse().ok()).ok_or("expected a token id and a number, such as 198=-5")
}

/// JSON has no infinity, so a ban is the text "-inf".
pub fn bias_to_json<S: Serializer>(biases: &Option<Vec<(u32, f64)>>, serializer: S) -> Result<S::Ok, S::Error> {
    let value = |bias: f64| if bias.is_finite() { Value::from(bias) } else { bias.to_string().into() };
    serializer.collect_map(biases.iter().flatten().map(|&(token, bias)| (token.to_string(), value(bias))))
}

pub fn bias_from_json<'de, D: Deserializer<'de>>(json: D) -> Result<Option<Vec<(u32, f64)>>, D::Error> {
    let entry = |(token, bias): (String, Value)| {
        let bias = bias.as_f64().or_else(|| bias.as_str()?.parse().ok());
        token.parse().ok().zip(bias).ok_or_else(|| D::Error::custom(r#"expected token ids and numbers: {"198": -5}"#))
    };
    Option::<BTreeMap<_, _>>::deserialize(json)?.map(|biases| biases.into_iter().map(entry).collect()).transpose()
}

pub fn schema_from_flag(flag: &str) -> Result<String, Error> {
    let is_text = flag.trim_start().starts_with('{') || flag == "true";
    let text = if is_text { flag.into() } else { read_file(Path::new(flag), 1)? };
    Ok(compact(&text).unwrap_or(text))
}

/// Every grammar has a colon, after the name of a rule. A file's name seldom does.
pub fn grammar_from_flag(flag: &str) -> Result<String, Error> {
    let path = Path::new(flag);
    match (path.exists(), flag.contains(':')) {
        (true, _) => read_file(path, 1),
        (false, true) => Ok(flag.into()),
        (false, false) => Err(fault!(Input, "there is no such file, and it has no rule, such as {LARK_EXAMPLE}")),
    }
}

pub fn schema_to_json<S: Serializer>(schema: &Option<String>, serializer: S) -> Result<S::Ok, S::Error> {
    schema.as_deref().map(|text| serde_json::from_str(text).unwrap_or_else(|_| Value::from(text))).serialize(serializer)
}

/// The schema itself, or its text. Never a file's name.
pub fn schema_from_json<'de, D: Deserializer<'de>>(json: D) -> Result<Option<String>, D::Error> {
    match Value::deserialize(json)? {
        Value::Null => Ok(None),
        Value::String(text) if text.trim_start().starts_with('{') => Ok(Some(compact(&text).unwrap_or(text))),
        schema @ (Value::Object(_) | Value::Bool(true)) => Ok(Some(schema.to_string())),
        _ => Err(D::Error::custom(r#"expected a JSON schema, such as {"type": "integer"}"#)),
    }
}

pub fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(json: D) -> Result<Option<Vec<T>>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected one value or a list of them")]
    enum OneOrMany<T> {
        One(T),
        Many(Vec<T>),
    }
    Ok(Option::deserialize(json)?.map(|given| match given {
        OneOrMany::One(one) => vec![one],
        OneOrMany::Many(many) => many,
    }))
}
