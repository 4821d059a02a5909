//! A user's file as a stream of rows with named fields. A bad row spoils only itself.

mod delimited;
mod feed;
mod json;
mod lines;
mod row;

use std::io::Read;
use std::path::{Path, PathBuf};

pub use feed::{Feed, Next};
use lines::Lines;
pub use lines::ROW_LIMIT_MIB;
pub use row::{Cell, Extra, Field, Fields, Row, key};

use crate::encoding::open_input;
use crate::error::{Result, fail};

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

    /// Spreadsheets save a table with tabs as .txt.
    fn refuse_table_as_text(&self) -> Result<()> {
        if self.format.is_some() || self.format()? != Format::Text || !self.path.is_file() {
            return Ok(());
        }
        let first = Lines::new(open_input(&self.path)?.0, &self.path).next_filled()?.and_then(|line| line.text.ok());
        let is_header = |line: &String| line.split('\t').any(|cell| key(cell) == key(&self.main_field));
        if first.is_some_and(|line| line.contains('\t') && is_header(&line)) {
            let name = self.path.display();
            fail!(
                Input,
                "{name} starts like a table with tabs; give `input_format` tsv, or text to read each line whole"
            );
        }
        Ok(())
    }

    pub fn rows(&self) -> Result<impl Iterator<Item = Result<Row>> + use<>> {
        let (bytes, name) = open_input(&self.path)?;
        self.refuse_table_as_text()?;
        Ok(read(bytes, name, self.format()?, &self.main_field))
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
