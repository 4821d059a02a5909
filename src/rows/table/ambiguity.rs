//! Quotes that may or may not be quoting.
//!
//! In a file that was written without quoting, a cell may start with a quote, and a cell in a later row may end with
//! one. The same bytes are also one record with a quoted cell. The rest of the file may show which it is, and the user
//! is told which reading was chosen.

use super::record::{Dialect, Quotes};
use crate::encoding::MIB;
use crate::error::Result;
use crate::rows::lines::{Lines, without_bom};
use crate::rows::{Format, Reading, Rules};

/// How far the later records are searched for proof that the writer quotes.
const REACH: usize = MIB;

#[derive(Clone, Copy, PartialEq)]
enum Likeness {
    /// Its lines cannot be rows.
    OneRow,
    /// Its lines could be rows, but they are more likely one.
    Doubtful,
    /// Each of its lines has every column.
    Rows,
}

pub struct Ambiguity {
    dialect: Dialect,
    columns: usize,
    reading: Reading,
    /// Whether the file's writer quotes cells. `None` until that has been shown, or has been looked for.
    writer_quotes: Option<bool>,
    /// Whether the user was told of lines that were read as one row, and of lines that were read as several.
    has_warned: [bool; 2],
}

impl Ambiguity {
    pub fn new(dialect: Dialect, columns: usize, reading: &Reading) -> Self {
        Self { dialect, columns, reading: reading.clone(), writer_quotes: None, has_warned: [false; 2] }
    }

    /// Looks at the header, which is the next `length` bytes. It is always one record.
    pub fn see_header(&mut self, lines: &Lines, length: usize) {
        let text = String::from_utf8_lossy(without_bom(lines.peeked(length)));
        if self.likeness(&text) != Likeness::OneRow {
            self.warn(lines, &text, false);
        } else if text.starts_with('"') || self.needed_quoting(&text) {
            self.writer_quotes = Some(true);
        }
    }

    /// Whether the next `length` bytes, which are one well-formed record, are to be read as a row for each line. Only
    /// TSV is commonly written without quoting, so only there can they be.
    pub fn is_several_rows(&mut self, lines: &mut Lines, length: usize) -> Result<bool> {
        if self.reading.rules == Rules::FirstRelease || !lines.peeked(length).contains(&b'"') {
            return Ok(false);
        }
        let text = String::from_utf8_lossy(lines.peeked(length)).into_owned();
        let was_known_to_quote = self.writer_quotes == Some(true);
        if self.needed_quoting(&text) {
            self.writer_quotes.get_or_insert(true);
        }
        let is_rows = match self.likeness(&text) {
            Likeness::OneRow => return Ok(false),
            Likeness::Doubtful if was_known_to_quote => return Ok(false),
            Likeness::Doubtful => false,
            Likeness::Rows => self.reading.format == Format::Tsv && !self.does_writer_quote(lines, length)?,
        };
        self.warn(lines, &text, is_rows);
        Ok(is_rows)
    }

    fn likeness(&self, record: &str) -> Likeness {
        let in_tsv = (self.reading.format == Format::Tsv).then_some(b'\t');
        let Some(separator) = self.dialect.separator.or(in_tsv).map(char::from) else { return Likeness::OneRow };
        let rows: Vec<_> = record.lines().filter(|line| !line.trim().is_empty()).collect();
        let width = |line: &str| line.split(separator).count();
        // In prose, a space follows a comma.
        let is_cell = |after_separator: &str| separator == '\t' || !after_separator.starts_with(' ');
        let holds_cells = |cell: &String| cell.split(separator).skip(1).any(is_cell);
        if rows.len() < 2
            || rows.iter().any(|line| width(line.trim_end_matches(separator)) > self.columns)
            || (self.columns > 1 && !self.dialect.cells(record).iter().any(holds_cells))
        {
            return Likeness::OneRow;
        }
        let all_have = |cells: usize| rows.iter().all(|line| width(line) >= cells);
        let has_doubled_quote = record.contains(r#""""#);
        // A line that starts with a tab is more likely indented code than a row without its first cell.
        let is_indented = rows[1..].iter().all(|line| line.starts_with('\t'));
        match self.dialect.separator {
            Some(b'\t') if all_have(self.columns) && !has_doubled_quote && !is_indented => Likeness::Rows,
            Some(b'\t') if all_have(self.columns) || !has_doubled_quote => Likeness::Doubtful,
            _ if all_have(self.columns.min(2)) && !has_doubled_quote => Likeness::Doubtful,
            _ => Likeness::OneRow,
        }
    }

    /// Whether a well-formed record has a quoted cell that only a writer that quotes would give: one with a quote in it,
    /// or one that would break the table without its quotes.
    fn needed_quoting(&self, record: &str) -> bool {
        let is_special = |byte: u8| byte == b'\n' || byte == b'"' || Some(byte) == self.dialect.separator;
        let quoted_cells = self.dialect.cells(record).into_iter().filter(|cell| cell.bytes().any(is_special));
        let mut as_written = quoted_cells.map(|cell| format!("\"{}\"", cell.replace('"', "\"\"")));
        self.likeness(record) != Likeness::Rows && as_written.any(|cell| record.contains(&cell))
    }

    /// Whether the file's writer quotes cells. If not yet known, searches the records from `offset` bytes ahead.
    fn does_writer_quote(&mut self, lines: &mut Lines, mut offset: usize) -> Result<bool> {
        while self.writer_quotes.is_none() {
            let extent = self.dialect.extent(lines, offset, REACH, Rules::Current)?;
            let record = String::from_utf8_lossy(&lines.peeked(offset + extent.length)[offset..]);
            if extent.length == 0 || extent.quotes != Quotes::WellFormed || offset > REACH {
                self.writer_quotes = Some(false);
            } else if self.needed_quoting(&record) {
                self.writer_quotes = Some(true);
            }
            offset += extent.length;
        }
        Ok(self.writer_quotes == Some(true))
    }

    fn warn(&mut self, lines: &Lines, record: &str, is_rows: bool) {
        if std::mem::replace(&mut self.has_warned[usize::from(is_rows)], true) {
            return;
        }
        let (first, name) = (lines.number(), lines.name.display());
        let last = first + record.lines().count() as u64 - 1;
        let choice = match is_rows {
            true => "separate rows; to read them as one, give `input_format` csv",
            false => "one row; if they are separate rows, quote those two cells whole and double the quotes in them",
        };
        (self.reading.hooks.warn)(&format!(
            "a quote opens on line {first} of {name} and closes on line {last}, and such lines are read as {choice}"
        ));
    }
}
