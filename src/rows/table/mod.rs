//! Rows from CSV and TSV, including those whose quotes are broken or were never meant as quotes.

mod header;
mod record;

use header::{Header, bare};
use record::{Dialect, Quotes};

use super::lines::{LOOK_AHEAD, Lines, ROW_LIMIT};
use super::{Cell, Field, Fields, Format, Reader, Reading, Rules};
use crate::error::Result;

const BROKEN_QUOTE: &str =
    "a quote is not closed at the end of its cell; quote the whole cell and double the quotes in it";

struct Table {
    header: Header,
    reading: Reading,
    /// A quote that is open at the end of an earlier line is known not to close. Looking again for each row would take
    /// time in the square of their number.
    unclosed_before: u64,
    has_warned: bool,
}

pub fn reader(mut lines: Lines, reading: Reading) -> Reader {
    let mut table = None;
    Box::new(move || {
        if table.is_none() {
            let header = Header::find(&mut lines, &reading)?;
            table =
                header.map(|header| Table { header, reading: reading.clone(), unclosed_before: 0, has_warned: false });
        }
        let Some(table) = &mut table else { return Ok(None) };
        while let Some(line_length) = lines.skip_blank()? {
            let number = lines.number();
            match table.next_cells(&mut lines, line_length)?.and_then(|cells| table.fields(cells)) {
                Ok(fields) if fields.is_empty() => {}
                fields => return Ok(Some((number, fields))),
            }
        }
        Ok(None)
    })
}

impl Table {
    /// Takes the next record, whose first line has `line_length` bytes.
    fn next_cells(&mut self, lines: &mut Lines, line_length: usize) -> Result<Result<Vec<String>, String>> {
        let (number, rules) = (lines.number(), self.reading.rules);
        let (dialect, reach) = match rules {
            Rules::Current => (self.header.dialect, LOOK_AHEAD),
            Rules::FirstRelease => (Dialect { is_padded: false, ..self.header.dialect }, ROW_LIMIT),
        };
        let extent = dialect.extent(lines, 0, if number < self.unclosed_before { 0 } else { reach }, rules)?;
        if extent.quotes == Quotes::Unclosed {
            self.unclosed_before = self.unclosed_before.max(number + extent.lines_searched);
        }
        // Tab-separated files and plain lists are often written with no quoting at all.
        let is_plain = match (extent.quotes, dialect.separator) {
            (Quotes::WellFormed, _) => extent.lines_searched > 0 && self.is_several_plain_rows(lines, extent.length),
            (_, Some(b'\t')) | (Quotes::Stray, None) => true,
            _ => false,
        };
        if is_plain {
            return Ok(lines.take(line_length)?.text.map(|line| dialect.plain_cells(&line)));
        }
        if extent.quotes == Quotes::WellFormed {
            return Ok(lines.take(extent.length)?.text.map(|record| dialect.cells(&record)));
        }
        let length = if rules == Rules::Current { self.broken_length(lines, line_length)? } else { line_length };
        Ok(lines.take(length)?.text.and(Err(BROKEN_QUOTE.into())))
    }

    /// In a file without quoting, a cell may start with a quote and a cell in a later row may end with one. The same
    /// bytes are also one record with a quoted cell, so the user is told which reading was chosen. Only TSV is commonly
    /// written without quoting, so only there are such lines taken as rows.
    fn is_several_plain_rows(&mut self, lines: &Lines, length: usize) -> bool {
        let (Header { dialect, names }, is_tsv) = (&self.header, self.reading.format == Format::Tsv);
        let Some(separator) = dialect.separator.or(is_tsv.then_some(b'\t')).map(char::from) else { return false };
        if self.reading.rules == Rules::FirstRelease {
            return false;
        }
        let text = String::from_utf8_lossy(lines.peeked(length));
        let rows = || text.lines().filter(|line| !line.trim().is_empty());
        let widths = || rows().map(|line| line.split(separator).count());
        // In prose, a space follows a comma.
        let is_cell = |after_separator: &str| separator == '\t' || !after_separator.starts_with(' ');
        let holds_cells = |cell: &String| cell.split(separator).skip(1).any(is_cell);
        // Only a writer that quotes cells doubles a quote.
        let may_be_rows = !text.contains(r#""""#)
            && rows().count() > 1
            && widths().all(|width| (names.len().min(2)..=names.len()).contains(&width))
            && (names.len() == 1 || dialect.cells(&text).iter().any(holds_cells));
        // A line that starts with a tab is more likely indented code than a row without its first cell.
        let is_rows = may_be_rows
            && is_tsv
            && dialect.separator == Some(b'\t')
            && widths().all(|width| width == names.len())
            && !rows().skip(1).all(|line| line.starts_with('\t'));
        if may_be_rows && !std::mem::replace(&mut self.has_warned, true) {
            let (first, name) = (lines.number(), lines.name.display());
            let last = first + text.lines().count() as u64 - 1;
            let choice = match is_rows {
                true => "separate rows; to read them as one, give `input_format` csv",
                false => {
                    "one row; if they are separate rows, quote those two cells whole and double the quotes in them"
                }
            };
            (self.reading.hooks.warn)(&format!(
                "a quote opens on line {first} of {name} and closes on line {last}, and such lines are read as {choice}"
            ));
        }
        is_rows
    }

    /// The length of a record whose quotes are broken. A cell of several lines whose own quotes were not doubled still
    /// ends where the quotes pair up. If a line before that looks like a row, the record is only its first line.
    fn broken_length(&self, lines: &mut Lines, line_length: usize) -> Result<usize> {
        let Some(separator) = self.header.dialect.separator else { return Ok(line_length) };
        let count = |line: &[u8], wanted: u8| line.iter().filter(|&&byte| byte == wanted).count();
        let (mut length, mut quotes) = (line_length, count(lines.peeked(line_length), b'"'));
        while quotes % 2 == 1 {
            let line = lines.peek_line(length)?;
            let opens_a_cell = line.starts_with(b"\"") || line.windows(2).any(|pair| pair == [separator, b'"']);
            if line.is_empty() || opens_a_cell || count(line, separator) + 1 >= self.header.names.len() {
                return Ok(line_length);
            }
            length += line.len();
            quotes += count(line, b'"');
        }
        Ok(length)
    }

    /// A blank row has none, and neither has the header where it is repeated because files were joined.
    fn fields(&self, mut cells: Vec<String>) -> Fields {
        let Header { dialect, names } = &self.header;
        let repeats_header = names.len() > 1 && cells.iter().map(|cell| bare(cell)).eq(names);
        if repeats_header || cells.iter().all(|cell| cell.trim().is_empty()) {
            return Ok(Vec::new());
        }
        // The first release dropped spaces inside quotes too, and refused one before a quote.
        if dialect.is_padded && self.reading.rules == Rules::FirstRelease {
            if cells.iter().any(|cell| cell.starts_with(' ') && cell.trim_start().starts_with('"')) {
                return Err("a space stands before an opening quote".into());
            }
            cells.iter_mut().for_each(|cell| *cell = cell.trim_matches(' ').to_owned());
        }
        if let Some(separator) = dialect.separator.map(char::from)
            && cells.iter().skip(names.len()).any(|cell| !cell.trim().is_empty())
        {
            let (cells, columns) = (cells.len(), names.len());
            return Err(format!("the row has {cells} cells for {columns} columns; quote any that holds {separator:?}"));
        }
        let set = (1..).zip(names).zip(cells).filter(|(_, cell)| !cell.is_empty());
        let name = |column: usize, name: &str| if name.is_empty() { format!("column_{column}") } else { name.into() };
        Ok(set.map(|((column, given), cell)| Field { name: name(column, given), value: Cell::Text(cell) }).collect())
    }
}
