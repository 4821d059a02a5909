//! The names of a table's columns, and those that a template asks for.

use std::path::Path;

use crate::error::{Error, fault};
use crate::rows::key;

/// What a table's header says.
#[derive(Debug, Clone)]
pub struct Heading {
    /// Empty for a column without a name.
    pub names: Vec<String>,
    /// `None` in a table of one column.
    pub separator: Option<u8>,
}

/// A column without a name, such as pandas' index, is called by its number.
pub fn field_names(header: &[String]) -> impl Iterator<Item = String> {
    (1..).zip(header).map(|(column, name)| if name.is_empty() { format!("column_{column}") } else { name.clone() })
}

/// Those of the `wanted` names that a header lacks.
pub fn missing<'a>(wanted: &'a [String], header: &[String]) -> Vec<&'a String> {
    let keys: Vec<_> = field_names(header).map(|name| key(&name)).collect();
    wanted.iter().filter(|name| !keys.contains(&key(name))).collect()
}

/// The error for a template that names a field which `file` lacks.
pub fn unknown_name(name: &str, file: &Path, fields: &[String]) -> Error {
    const MOST_SHOWN: usize = 40;
    let as_written = |field: &String| match key(field) {
        key if is_variable(&key) => format!("{key:.40}"),
        _ => format!("row[{:?}]", format!("{field:.40}")),
    };
    let known: Vec<_> = fields.iter().filter(|field| !field.is_empty()).take(MOST_SHOWN).map(as_written).collect();
    let file = file.display();
    fault!(Settings, "the template names {name}, but {file} has no such column; it may use: {}", known.join(", "))
}

/// Whether Jinja would read this as a name, and not as a number or one of its own words.
fn is_variable(key: &str) -> bool {
    const WORDS: [&str; 10] = ["true", "false", "none", "and", "or", "not", "in", "is", "if", "else"];
    key.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
        && !key.starts_with(char::is_numeric)
        && !WORDS.contains(&key)
}
