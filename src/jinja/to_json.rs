//! The `tojson` filter of transformers, which is Python's `json.dumps`. Jinja's own escapes HTML.

use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{Error, Value};

use super::invalid_operation;
use super::python::{bind, is_set};

pub(super) const DEEPEST: usize = 256;
const WIDEST_INDENT: usize = 255;

struct Dumper {
    ensure_ascii: bool,
    /// `None` for a single line.
    indent: Option<String>,
    comma: String,
    colon: String,
    sort_keys: bool,
    json: String,
}

pub fn to_json(value: Value, positional: Rest<Value>, named: Kwargs) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind((&positional, named), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indent.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(WIDEST_INDENT)),
    });
    let [comma, colon] = match separators {
        Some(given) => {
            let texts: Vec<_> = given.try_iter()?.map(|text| text.to_string()).collect();
            texts.try_into().map_err(|_| invalid_operation("tojson takes two separators"))?
        }
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let [ensure_ascii, sort_keys] = [ensure_ascii, sort_keys].map(is_set);
    let mut dumper = Dumper { ensure_ascii, indent, comma, colon, sort_keys, json: String::new() };
    dumper.value(&value, 0)?;
    Ok(dumper.json)
}

impl Dumper {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > DEEPEST => return Err(invalid_operation("tojson's value is nested too deeply")),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.members(['[', ']'], value.try_iter()?.map(|item| (None, item)).collect(), depth)?;
            }
            ValueKind::Map => {
                let member = |key: Value| value.get_item(&key).map(|item| (Some(key), item));
                let mut members = value.try_iter()?.map(member).collect::<Result<Vec<_>, _>>()?;
                if self.sort_keys {
                    members.sort();
                }
                self.members(['{', '}'], members, depth)?;
            }
            _ => self.json += &scalar(value)?,
        }
        Ok(())
    }

    fn members(
        &mut self,
        [open, close]: [char; 2],
        members: Vec<(Option<Value>, Value)>,
        depth: usize,
    ) -> Result<(), Error> {
        self.json.push(open);
        for (index, (key, item)) in members.iter().enumerate() {
            if index > 0 {
                self.json += &self.comma;
            }
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.string(&key.as_str().map_or_else(|| scalar(key), |text| Ok(text.to_owned()))?);
                self.json += &self.colon;
            }
            self.value(item, depth + 1)?;
        }
        if !members.is_empty() {
            self.new_line(depth);
        }
        self.json.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.json.push('\n');
            self.json += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) {
        for letter in serde_json::Value::from(text).to_string().chars() {
            if letter <= '~' || !self.ensure_ascii {
                self.json.push(letter);
            } else {
                self.json += &utf16_escapes(letter);
            }
        }
    }
}

/// A character as one `\uXXXX`, or as the two of a surrogate pair.
pub(super) fn utf16_escapes(letter: char) -> String {
    letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".into()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if value.is_integer() => Ok(value.to_string()),
        ValueKind::Number => f64::try_from(value.clone()).map(float),
        kind => Err(invalid_operation(format!("tojson cannot write a value that is {kind}"))),
    }
}

/// Rust and Python choose the same digits and the same notation. Python signs an exponent, and gives it two digits.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
