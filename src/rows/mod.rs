//! A user's file as a stream of rows with named fields. A bad row spoils only itself.

mod delimited;
mod json;
mod lines;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use lines::Lines;
pub use lines::ROW_LIMIT_MIB;
use serde_json::value::{RawValue, to_raw_value};

use crate::encoding::open_input;
use crate::error::{Result, fail, fault};

/// The field that may stand in for a prompt.
pub const MESSAGES: &str = "messages";

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[value(alias = "ndjson")]
    Jsonl,
    Json,
    Csv,
    #[value(alias = "tab")]
    Tsv,
    #[value(alias = "txt")]
    Text,
}

/// A file of rows, or `-` for standard input.
#[derive(Debug, Clone)]
pub struct Input {
    pub path: PathBuf,
    pub format: Option<Format>,
    /// The field that marks a table's header, and that a row of bare text stands for.
    pub main_field: String,
}

#[derive(Debug)]
pub struct Row {
    /// From 1, blank rows not counted.
    pub number: u64,
    /// Where it starts in the file.
    pub line: u64,
    /// Those that are set, or why the row cannot be read.
    pub fields: Fields,
}

pub type Fields = Result<Vec<Field>, String>;

#[derive(Debug)]
pub struct Field {
    pub name: String,
    pub value: Cell,
}

#[derive(Debug, Clone)]
pub enum Cell {
    /// Compact, and never null.
    Json(Box<RawValue>),
    /// From a table, which has no types.
    Text(String),
}

/// A field's name without its letter case, and with spaces and dashes as underscores.
pub fn key(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-'], "_")
}

impl Cell {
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

    fn is_scalar(&self) -> bool {
        !matches!(self, Self::Json(json) if json.get().starts_with(['{', '[', 't', 'f']))
    }
}

impl Row {
    /// Removes a field.
    pub fn take(&mut self, name: &str) -> Result<Option<Cell>, String> {
        let (fields, wanted) = (self.fields.as_mut().map_err(|why| why.clone())?, key(name));
        let mut found = fields.extract_if(.., |field| key(&field.name) == wanted);
        match (found.next(), found.next()) {
            (Some(_), Some(_)) => Err(format!("the row has two fields named {name}; remove one")),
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
        let cell = self.take_scalar(name)?.ok_or_else(|| format!("the row has no {name}; fill it in"))?;
        Ok(cell.text())
    }

    /// Removes the `id`, which defaults to the row's number. A bad one spoils the row.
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

/// Gives the next row that is not blank, with its line.
type Reader = Box<dyn FnMut() -> Result<Option<(u64, Fields)>> + Send>;

impl Input {
    pub fn is_stdin(&self) -> bool {
        self.path == Path::new("-")
    }

    fn format(&self) -> Result<Format> {
        let extension = self.path.extension().map(|extension| extension.to_string_lossy());
        let by_extension = match extension {
            Some(extension) => clap::ValueEnum::from_str(&extension, true).ok(),
            None => (!self.path.is_file()).then_some(Format::Jsonl),
        };
        match self.format.or(by_extension) {
            Some(format) => Ok(format),
            None => fail!(
                Settings,
                "the name {} does not say what format it has; save it as .csv, .tsv, .jsonl, .json or .txt, \
                 or give `input_format`",
                self.path.display()
            ),
        }
    }

    pub fn rows(&self) -> Result<impl Iterator<Item = Result<Row>> + use<>> {
        let (bytes, name) = open_input(&self.path)?;
        Ok(read(bytes, name, self.format()?, &self.main_field))
    }

    /// Reads on a thread of its own, so that waiting for a row never holds up the rows before it.
    pub fn feed(&self) -> Result<Feed> {
        const READ_AHEAD: usize = 32;
        let (mut rows, (sender, receiver)) = (self.rows()?, mpsc::sync_channel(READ_AHEAD));
        let reader = std::thread::Builder::new().spawn(move || rows.try_for_each(|row| sender.send(row)).ok());
        reader.map_err(|why| fault!(Io, "cannot start a thread to read {}: {why}", self.path.display()))?;
        Ok(Feed { receiver, may_stall: !self.path.is_file() })
    }
}

/// The rows of `bytes`. An error means that the whole file is unusable, and ends them.
pub fn read<R: Read + Send + 'static>(
    bytes: R,
    name: &Path,
    format: Format,
    main_field: &str,
) -> impl Iterator<Item = Result<Row>> + use<R> {
    let (lines, main_field) = (Lines::new(bytes, name), main_field.to_owned());
    let mut reader: Option<Reader> = Some(match format {
        Format::Jsonl | Format::Json => json::reader(lines, format == Format::Jsonl, main_field),
        Format::Csv | Format::Tsv => delimited::reader(lines, main_field),
        Format::Text => text_reader(lines, main_field),
    });
    (1..).map_while(move |number| {
        let row = reader.as_mut()?().transpose()?;
        reader.take_if(|_| row.is_err());
        Some(row.map(|(line, fields)| Row { number, line, fields }))
    })
}

fn text_reader(mut lines: Lines, name: String) -> Reader {
    Box::new(move || {
        let field = |text| vec![Field { name: name.clone(), value: Cell::Text(text) }];
        Ok(lines.next_filled()?.map(|line| (line.number, line.text.map(field))))
    })
}

pub struct Feed {
    receiver: Receiver<Result<Row>>,
    may_stall: bool,
}

pub enum Next {
    Row(Row),
    NotYet,
    End,
}

impl Feed {
    /// Waits for a pipe only if the caller `is_idle`, and then only for a moment.
    pub fn next(&self, is_idle: bool) -> Result<Next> {
        let patience = if is_idle || !self.may_stall { Duration::from_millis(100) } else { Duration::ZERO };
        match self.receiver.recv_timeout(patience) {
            Ok(row) => row.map(Next::Row),
            Err(RecvTimeoutError::Timeout) => Ok(Next::NotYet),
            Err(RecvTimeoutError::Disconnected) => Ok(Next::End),
        }
    }
}
