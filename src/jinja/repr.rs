//! Python's `str` of a float, a list or a mapping. Templates print a tool call's arguments that way.

use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};

use super::to_json::{DEEPEST, float};
use super::{OUTPUT_LIMIT_MIB, invalid_operation};
use crate::encoding::MIB;

/// Makes `{{ value }}` and the filter `string` agree with Python, where minijinja spells a value otherwise.
pub fn print_as_python(environment: &mut Environment) {
    environment.set_formatter(|out, state, value| minijinja::escape_formatter(out, state, &printed(value)?));
    environment.add_filter("string", |value: &Value| printed(value).map(|value| value.to_string()));
}

fn printed(value: &Value) -> Result<Value, Error> {
    if !matches!(value.kind(), ValueKind::Number | ValueKind::Seq | ValueKind::Map) {
        return Ok(value.clone());
    }
    let mut text = String::new();
    repr(value, &mut text, 0).map(|()| text.into())
}

fn repr(value: &Value, text: &mut String, depth: usize) -> Result<(), Error> {
    let brackets = match value.kind() {
        _ if depth > DEEPEST => return Err(invalid_operation("a printed value is nested too deeply")),
        _ if text.len() > OUTPUT_LIMIT_MIB * MIB => return Err(ErrorKind::WriteFailure.into()),
        ValueKind::Seq if value.is_tuple() => ["(", if value.len() == Some(1) { ",)" } else { ")" }],
        ValueKind::Seq => ["[", "]"],
        ValueKind::Map => ["{", "}"],
        _ => {
            text.push_str(&scalar(value));
            return Ok(());
        }
    };
    text.push_str(brackets[0]);
    for (index, item) in value.try_iter()?.enumerate() {
        text.push_str(if index > 0 { ", " } else { "" });
        repr(&item, text, depth + 1)?;
        if value.kind() == ValueKind::Map {
            text.push_str(": ");
            repr(&value.get_item(&item)?, text, depth + 1)?;
        }
    }
    text.push_str(brackets[1]);
    Ok(())
}

fn scalar(value: &Value) -> String {
    let fraction = f64::try_from(value.clone()).ok().filter(|number| number.is_finite() && !value.is_integer());
    match (value.kind(), value.as_str(), fraction) {
        (ValueKind::String, Some(text), _) => quoted(text),
        (ValueKind::Number, _, Some(number)) => float(number),
        (ValueKind::Undefined, ..) => "Undefined".into(),
        _ => value.to_string(),
    }
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    // Rust calls the same characters printable as Python does, except for an accent at the very start of a text.
    let is_printable = |letter: char| format!("a{letter}").escape_debug().count() == 2;
    let mut quoted = String::from(quote);
    for letter in text.chars() {
        match (letter, letter as u32) {
            ('\n' | '\r' | '\t' | '\\', _) => write!(quoted, "{}", letter.escape_default()),
            _ if letter == quote => write!(quoted, "\\{quote}"),
            _ if matches!(letter, ' '..='~') || is_printable(letter) => write!(quoted, "{letter}"),
            (_, code @ ..0x100) => write!(quoted, "\\x{code:02x}"),
            (_, code @ ..0x1_0000) => write!(quoted, "\\u{code:04x}"),
            (_, code) => write!(quoted, "\\U{code:08x}"),
        }
        .expect("a string takes any text");
    }
    quoted.push(quote);
    quoted
}
