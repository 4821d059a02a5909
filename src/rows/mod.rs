//! A user's file as a stream of rows with named fields. A bad row spoils only itself.
//!
//! [`options`] reads a cell as a decoding option, and [`pipeline`] runs the rows through a model.

mod container;
mod feed;
mod input;
mod json;
mod lines;
pub mod options;
pub mod pipeline;
pub mod prompt;
mod python;
mod row;
mod snapshot;
mod table;
mod tee;

use std::io::Read;
use std::path::Path;
use std::sync::{Arc, OnceLock};

pub use container::{encoding_named, has_extension};
use encoding_rs::Encoding;
pub use feed::{Feed, Next};
pub use input::Input;
use lines::Lines;
pub use lines::ROW_LIMIT_MIB;
pub use row::{Cell, Extra, Field, Fields, Row, key, named_twice};
pub use table::{Heading, unknown_name};

use crate::error::Result;

/// The field that may stand in for a prompt.
pub const MESSAGES: &str = "messages";
/// The field that `score --pairs` scores after the prompt.
pub const CONTINUATION: &str = "continuation";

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

/// Which release's rules a file is read by.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rules {
    Current,
    /// The first release misread some files. Resuming repeats its mistakes, only to recognise the results that it wrote.
    FirstRelease,
}

/// The rows of a file. An error means that the rest of the file is unusable, and ends the rows.
pub type Rows = Box<dyn Iterator<Item = Result<Row>> + Send>;

/// Gives the next row that is not blank. [`Reading::rows`] then sets its number.
type Reader = Box<dyn FnMut() -> Result<Option<Row>> + Send>;

/// How to turn bytes into rows.
#[derive(Clone)]
struct Reading {
    format: Format,
    /// The field that marks a table's header, and that a row of bare text stands for.
    main_field: String,
    /// If set, a table's header is the first record with all of these names, and needs no main field.
    template_names: Option<Vec<String>>,
    /// `None` for UTF-8, or UTF-16 with a byte-order mark.
    encoding: Option<&'static Encoding>,
    rules: Rules,
    hooks: Hooks,
    /// Set by the first reader that finds a table's header.
    heading: Arc<OnceLock<Heading>>,
}

/// What a reader needs from the command that it reads for.
#[derive(Clone, Copy)]
pub struct Hooks {
    /// Whether a field's [`key`] means something to the command. Such a name tells a header from a row of data.
    pub is_known: fn(&str) -> bool,
    /// Tells the user of a choice that was made where the file could be read in two ways.
    pub warn: fn(&str),
}

impl Default for Hooks {
    fn default() -> Self {
        Self { is_known: |_| false, warn: |_| () }
    }
}

impl Reading {
    fn new(format: Format, main_field: &str) -> Self {
        Self {
            format,
            main_field: main_field.to_owned(),
            template_names: None,
            encoding: None,
            rules: Rules::Current,
            hooks: Hooks::default(),
            heading: Arc::default(),
        }
    }

    fn silent(self) -> Self {
        Self { hooks: Hooks { warn: |_| (), ..self.hooks }, ..self }
    }

    fn rows(self, bytes: impl Read + Send + 'static, name: &Path) -> Rows {
        let encoding = self.encoding;
        let lines = Lines::new(container::transcoded(bytes, encoding), name);
        let mut reader: Option<Reader> = Some(match self.format {
            Format::Jsonl | Format::Json => json::reader(lines, self.format == Format::Jsonl, self),
            Format::Csv | Format::Tsv => table::reader(lines, self),
            Format::Text => text_reader(lines, self.main_field),
        });
        Box::new((1..).map_while(move |number| {
            let row = reader.as_mut()?().transpose();
            reader.take_if(|_| !matches!(row, Some(Ok(_))));
            Some(row?.map(|row| Row {
                number,
                fields: row.fields.and_then(|fields| container::check(fields, encoding)),
                ..row
            }))
        }))
    }
}

/// The rows of `bytes`, without warnings.
pub fn read(bytes: impl Read + Send + 'static, name: &Path, format: Format, main_field: &str) -> Rows {
    Reading::new(format, main_field).rows(bytes, name)
}

fn text_reader(mut lines: Lines, name: String) -> Reader {
    let names: Arc<[String]> = [name.clone()].into();
    Box::new(move || {
        let field = |text| vec![Field { name: name.clone(), value: Cell::Text(text) }];
        Ok(lines.next_non_blank()?.map(|line| Row::new(line.number, Arc::clone(&names), line.text.map(field))))
    })
}
