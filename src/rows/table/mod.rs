//! Rows from CSV and TSV, including those whose quotes are broken or were never meant as quotes.

mod ambiguity;
mod header;
mod names;
mod record;

use std::sync::Arc;

use ambiguity::Ambiguity;
use header::{Header, bare};
use names::field_names;
pub use names::{Heading, unknown_name};
use record::{BROKEN_QUOTE, Dialect, Quotes};

use super::lines::{LOOK_AHEAD, Lines, ROW_LIMIT};
use super::{Cell, Field, Fields, Reader, Reading, Row, Rules};
use crate::error::Result;

struct Table {
    header: Header,
    /// The header's names, with one made up for each column that has none.
    field_names: Arc<[String]>,
    reading: Reading,
    /// On the lines before this one, an open quote is already known not to close. Searching again for each row would
    /// take quadratic time.
    unclosed_before: u64,
    ambiguity: Ambiguity,
}

pub fn reader(mut lines: Lines, reading: Reading) -> Reader {
    let mut table = None;
    Box::new(move || {
        if table.is_none() {
            let header = Header::find(&mut lines, &reading)?;
            table = header.map(|(header, ambiguity)| Table::new(header, ambiguity, &reading));
        }
        let Some(table) = &mut table else { return Ok(None) };
        while let Some(line_length) = lines.skip_blank()? {
            let number = lines.number();
            match table.next_cells(&mut lines, line_length)?.and_then(|cells| table.fields(cells)) {
                Ok(fields) if fields.is_empty() => {}
                fields => return Ok(Some(Row::new(number, Arc::clone(&table.field_names), fields))),
            }
        }
        Ok(None)
    })
}

impl Table {
    fn new(header: Header, ambiguity: Ambiguity, reading: &Reading) -> Self {
        reading.heading.get_or_init(|| Heading { names: header.names.clone(), separator: header.dialect.separator });
        let field_names = field_names(&header.names).collect();
        Self { header, field_names, reading: reading.clone(), unclosed_before: 0, ambiguity }
    }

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
            (Quotes::WellFormed, _) => self.ambiguity.is_several_rows(lines, extent.length)?,
            _ if self.header.is_quoted && dialect.separator.is_some() && rules == Rules::Current => false,
            (_, Some(b'\t')) | (Quotes::Stray, None) => true,
            _ => false,
        };
        if is_plain {
            return Ok(lines.take(line_length)?.text.map(|line| dialect.plain_cells(&line)));
        }
        if extent.quotes == Quotes::WellFormed {
            return Ok(lines.take(extent.length)?.text.map(|record| dialect.cells(&record)));
        }
        let length = match rules {
            Rules::Current => dialect.broken_length(lines, line_length, self.header.names.len())?,
            Rules::FirstRelease => line_length,
        };
        Ok(lines.take(length)?.text.and(Err(BROKEN_QUOTE.into())))
    }

    /// The fields of a record. A blank row has none, and nor has a header that is repeated because files were joined.
    fn fields(&self, mut cells: Vec<String>) -> Fields {
        let Header { dialect, names, .. } = &self.header;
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
        let set = self.field_names.iter().zip(cells).filter(|(_, cell)| !cell.is_empty());
        Ok(set.map(|(name, cell)| Field { name: name.clone(), value: Cell::Text(cell) }).collect())
    }
}
