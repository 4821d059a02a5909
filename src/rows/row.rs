//! One row: its place in the file, and its named fields.

use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use serde_with::{Map, serde_as};

#[derive(Debug, Clone)]
pub struct Row {
    /// Rows are numbered from 1. Blank rows are not counted.
    pub number: u64,
    /// The line of the file on which it starts.
    pub line: u64,
    /// The names of all its fields in their order, the empty ones too. A table's rows share them.
    pub names: Arc<[String]>,
    /// The fields that have a value, or why the row cannot be read.
    pub fields: Fields,
}

pub type Fields = Result<Vec<Field>, String>;

#[derive(Debug, Clone)]
pub struct Field {
    pub name: String,
    pub value: Cell,
}

#[derive(Debug, Clone)]
pub enum Cell {
    /// A JSON value without spaces. It is never null.
    Json(Box<RawValue>),
    /// A table's cell or a line of text, neither of which has a type.
    Text(String),
}

/// The fields that a command has no use for, which go back to the user as they came.
#[derive(Debug)]
pub struct Extra(pub Vec<Field>);

impl Extra {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Serialize for Extra {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|field| (&field.name, field.value.json())))
    }
}

/// A field's name without its letter case, and with spaces and dashes as underscores.
pub fn key(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-'], "_")
}

/// The error for a row that gives a field twice.
pub fn named_twice(name: &str) -> String {
    format!("the row has two fields named {name}; remove one")
}

/// An object's members, in order and unparsed.
#[serde_as]
#[derive(Serialize, Deserialize)]
pub(super) struct Members(#[serde_as(as = "Map<_, _>")] pub Vec<(String, Box<RawValue>)>);

/// Drops spaces and needless escapes. Numbers keep their digits, however many.
fn compact(json: Box<RawValue>) -> serde_json::Result<Box<RawValue>> {
    match json.get().as_bytes().first() {
        Some(b'{') => {
            let members = serde_json::from_str::<Members>(json.get())?.0.into_iter();
            to_raw_value(&Members(members.map(|(name, value)| Ok((name, compact(value)?))).collect::<Result<_, _>>()?))
        }
        Some(b'[') => {
            let elements = serde_json::from_str::<Vec<_>>(json.get())?.into_iter();
            to_raw_value(&elements.map(compact).collect::<Result<Vec<_>, _>>()?)
        }
        Some(b'"') => to_raw_value(&serde_json::from_str::<String>(json.get())?),
        _ => Ok(json),
    }
}

impl Cell {
    pub fn of_json(json: Box<RawValue>) -> serde_json::Result<Self> {
        compact(json).map(Self::Json)
    }

    /// A string's contents, or else the JSON itself.
    pub fn text(&self) -> String {
        match self {
            Self::Json(json) => serde_json::from_str(json.get()).unwrap_or_else(|_| json.get().to_owned()),
            Self::Text(text) => text.clone(),
        }
    }

    pub fn json(&self) -> Box<RawValue> {
        match self {
            Self::Json(json) => json.clone(),
            Self::Text(text) => to_raw_value(text).expect("a string is JSON"),
        }
    }

    pub fn value(&self) -> Value {
        serde_json::from_str(self.json().get()).unwrap_or_default()
    }

    /// Whether it is a text or a number.
    pub(super) fn is_scalar(&self) -> bool {
        !matches!(self, Self::Json(json) if json.get().starts_with(['{', '[', 't', 'f']))
    }
}

impl Row {
    pub(super) fn new(line: u64, names: Arc<[String]>, fields: Fields) -> Self {
        Self { number: 0, line, names, fields }
    }

    /// A field, if it is set.
    pub fn get(&self, name: &str) -> Option<&Cell> {
        let wanted = key(name);
        self.fields.iter().flatten().find(|field| key(&field.name) == wanted).map(|field| &field.value)
    }

    /// Removes a field.
    pub fn take(&mut self, name: &str) -> Result<Option<Cell>, String> {
        let (fields, wanted) = (self.fields.as_mut().map_err(|why| why.clone())?, key(name));
        let mut found = fields.extract_if(.., |field| key(&field.name) == wanted);
        match (found.next(), found.next()) {
            (Some(_), Some(_)) => Err(named_twice(name)),
            (field, _) => Ok(field.map(|field| field.value)),
        }
    }

    fn take_scalar(&mut self, name: &str) -> Result<Option<Cell>, String> {
        match self.take(name)? {
            Some(cell) if !cell.is_scalar() => Err(format!("{name} must be text or a number")),
            cell => Ok(cell),
        }
    }

    /// Removes a field that the row must have.
    pub fn take_text(&mut self, name: &str) -> Result<String, String> {
        let cell = self
            .take_scalar(name)?
            .ok_or_else(|| format!("the row has no {name}; fill it in, or check the name of its column"))?;
        Ok(cell.text())
    }

    /// Removes the `id`, which defaults to the row's number. An invalid `id` makes the row fail.
    pub fn take_id(&mut self) -> Cell {
        let number = |number: i128| Cell::Json(to_raw_value(&number).expect("a number is JSON"));
        match self.take_scalar("id") {
            Ok(Some(Cell::Text(text))) => match text.parse::<i128>() {
                Ok(whole) if whole.to_string() == text => number(whole),
                _ => Cell::Text(text),
            },
            Ok(Some(json)) => json,
            Ok(None) => number(self.number.into()),
            Err(why) => {
                self.fields = Err(why);
                number(self.number.into())
            }
        }
    }
}
