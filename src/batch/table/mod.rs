//! The input's columns and the results side by side, as a table for a spreadsheet.
//!
//! The header depends on all the rows, since each row of JSON may have other fields. So the rows wait in a scratch
//! file, and the table is written from that when the run ends. Memory holds only the names of the columns.

mod columns;
mod csv;
mod schema;

pub use csv::is_formula;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use columns::{InputColumns, ResultColumns};

use super::output::{Existing, refuse_file_onto};
use super::result_line::ResultLine;
use crate::error::{Result, cannot, fail};
use crate::record::json_line;
use crate::replace::{Readers, replace, scratch_beside};
use crate::rows::{Input, Row, has_extension};

/// Excel's limit.
const MOST_COLUMNS: usize = 16_384;

pub struct TableOptions<'a> {
    pub path: &'a Path,
    pub existing: Existing,
    pub labels: &'a [String],
    /// The schema of the rows that have none of their own.
    pub json_schema: Option<&'a str>,
    pub has_decimal_comma: bool,
}

pub struct Table {
    path: PathBuf,
    /// Two lines for each row: its [`InputCells`], and its result.
    scratch: BufWriter<File>,
    inputs: InputColumns,
    results: ResultColumns,
    has_rows: bool,
}

/// A row's cells, each with the index of its column. If it could not be read, the line on which it starts.
type InputCells = std::result::Result<Vec<(usize, String)>, u64>;

/// What the user should know of a table that was written.
pub struct Written {
    pub separator: u8,
    /// Whether it has labels or properties, which may be numbers with a decimal sign.
    pub has_numbers: bool,
    /// The wanted and the given name of each column whose name was taken.
    pub renamed: Vec<(String, String)>,
}

impl Table {
    /// Checks that the table can be written, and leaves any file of its name as it is.
    pub fn new(options: TableOptions, input: &Input, output: Option<&Path>) -> Result<Self> {
        let (path, name) = (options.path, options.path.display());
        refuse_file_onto(input, path, "table")?;
        if output.is_some_and(|output| is_same_place(output, path)) {
            fail!(Settings, "{name} is also the `output`, which is JSON Lines; give that another name");
        }
        if path.exists() && !path.is_file() {
            fail!(Io, "{name} is not a regular file; give `table` another name");
        }
        // A run that has no output to resume has not written this table.
        let may_replace = match options.existing {
            Existing::Resume => output.is_some_and(Path::exists),
            other => other == Existing::Overwrite,
        };
        if !may_replace && path.metadata().is_ok_and(|file| file.len() > 0) {
            fail!(Io, "{name} already exists; give `table` another name, or add `overwrite` to replace it");
        }
        Ok(Self {
            path: path.to_owned(),
            scratch: BufWriter::new(scratch_beside(path).map_err(cannot("write", path))?),
            inputs: InputColumns::default(),
            results: ResultColumns::new(options.labels, options.json_schema, options.has_decimal_comma),
            has_rows: false,
        })
    }

    /// Adds a row. `line` is its line of JSON in the output, and `result` is that line parsed.
    pub(super) fn push(&mut self, row: &Row, line: &str, result: &ResultLine) -> Result<()> {
        let input_cells: InputCells = self.inputs.add(row).ok_or(row.line);
        self.results.add(result);
        self.has_rows = true;
        if self.inputs.len() + self.results.len() > MOST_COLUMNS {
            let line = row.line;
            fail!(
                Input,
                "by line {line}, the table has more than the limit of {MOST_COLUMNS} columns; leave `table` out"
            );
        }
        writeln!(self.scratch, "{}{}", json_line(&input_cells), line.trim_end()).map_err(cannot("write", &self.path))
    }

    pub fn has_rows(&self) -> bool {
        self.has_rows
    }

    /// Writes the table in one step.
    pub fn write(&mut self, input: &Input) -> Result<Written> {
        let is_tsv = has_extension(&self.path, "tsv");
        let separator = if is_tsv { b'\t' } else { input.csv_separator().unwrap_or(b',') };
        let (shown, mut header): (Vec<_>, Vec<_>) = self.inputs.shown(input.heading()).into_iter().unzip();
        let renamed = self.results.append_names(&mut header);
        let write = |file: &File| {
            let mut table = csv::Writer::new(BufWriter::new(file), separator)?;
            table.write(header.iter().map(String::as_str))?;
            for row in scratch_rows(&mut self.scratch)? {
                let (input_cells, line) = row?;
                let (input_cells, mut result) =
                    (serde_json::from_str::<InputCells>(&input_cells)?, ResultLine::of(&line));
                let mut cells = vec![""; self.inputs.len().max(shown.last().map_or(0, |last| last + 1))];
                match &input_cells {
                    Ok(set) => set.iter().for_each(|(column, text)| cells[*column] = text),
                    // The row's own cells are missing, so the error says where to find it.
                    Err(line) => result.error = result.error.map(|why| format!("line {line}: {why}")),
                }
                for results in self.results.cells(&result) {
                    table.write(shown.iter().map(|&column| cells[column]).chain(results.iter().map(String::as_str)))?;
                }
            }
            table.finish()
        };
        replace(&self.path, Readers::Usual, write).map_err(cannot("write", &self.path))?;
        Ok(Written { separator, has_numbers: self.results.may_have_numbers(), renamed })
    }

    /// Saves the results as JSON Lines beside the table, for a run that ended early and has them nowhere else.
    pub fn rescue_results(&mut self) -> io::Result<PathBuf> {
        let prefix = format!("{}-", self.path.file_stem().unwrap_or_default().display());
        let folder = self.path.parent().unwrap_or(Path::new(""));
        let mut file = tempfile::Builder::new().prefix(&prefix).suffix(".jsonl").tempfile_in(folder)?;
        for row in scratch_rows(&mut self.scratch)? {
            file.write_all((row?.1 + "\n").as_bytes())?;
        }
        Ok(file.keep()?.1)
    }
}

/// Reads the scratch file back: each row's cells, and its result.
fn scratch_rows(scratch: &mut BufWriter<File>) -> io::Result<impl Iterator<Item = io::Result<(String, String)>>> {
    scratch.rewind()?;
    let mut lines = BufReader::new(scratch.get_ref()).lines();
    Ok(std::iter::from_fn(move || {
        let (cells, result) = (lines.next()?, lines.next()?);
        Some(cells.and_then(|cells| Ok((cells, result?))))
    }))
}

/// Whether two paths name the same file, even one that does not exist yet.
fn is_same_place(one: &Path, other: &Path) -> bool {
    let folder = |path: &Path| std::path::absolute(path).ok()?.parent()?.canonicalize().ok();
    same_file::is_same_file(one, other).unwrap_or(one.file_name() == other.file_name() && folder(one) == folder(other))
}
