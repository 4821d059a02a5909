//! Rows from CSV and TSV. The header is the first line that names the main field, and it settles the separator.

use super::lines::{Line, Lines, ROW_LIMIT};
use super::{Cell, Field, Fields, MESSAGES, Reader, key};
use crate::error::{Result, fail};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// Never occurs in UTF-8. With one column, a comma is part of the text.
const NO_SEPARATOR: u8 = 0xFF;
const HEADER_WITHIN_LINES: usize = 100;

struct Header {
    separator: u8,
    names: Vec<String>,
    /// It has spaces around its names, so those around cells are no part of them either.
    is_padded: bool,
    /// A quote that is open at the end of an earlier line is known not to close. Looking again for each row would take
    /// time in the square of their number.
    unclosed_before: u64,
}

pub fn reader(mut lines: Lines, main_field: String) -> Reader {
    let mut header = None;
    Box::new(move || {
        if header.is_none() {
            header = Header::find(&mut lines, &main_field)?;
        }
        let Some(header) = &mut header else { return Ok(None) };
        while let Some(line) = lines.next_filled()? {
            let number = line.number;
            match header.cells(line, &mut lines)?.and_then(|cells| header.fields(cells)) {
                Ok(fields) if fields.is_empty() => {}
                fields => return Ok(Some((number, fields))),
            }
        }
        Ok(None)
    })
}

fn split(record: &str, separator: u8, quoting: bool) -> Vec<String> {
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).delimiter(separator).quoting(quoting);
    let cells = reader.from_reader(record.as_bytes()).into_records().flatten().next();
    cells.iter().flatten().map(String::from).collect()
}

/// The separator and the names, if one of them is `wanted`.
fn as_header(line: &str, wanted: &str) -> Option<(u8, Vec<String>)> {
    let readings = SEPARATORS.into_iter().map(|separator| (separator, split(line, separator, true)));
    let named =
        readings.filter(|(_, names)| names.iter().any(|name| [wanted, MESSAGES].contains(&&*key(unquoted(name)))));
    named.max_by_key(|(_, names)| names.len())
}

/// Whether a line that reads just "Prompt" stands above a fuller header.
fn is_title(cells: &[String], wanted: &str, lines: &mut Lines) -> Result<bool> {
    let filled = |cells: &[String]| cells.iter().filter(|cell| !cell.trim().is_empty()).count();
    let is_blank = |text: &String| text.bytes().all(|byte| byte == b' ' || SEPARATORS.contains(&byte));
    let mut below = Vec::<Line>::new();
    while filled(cells) == 1
        && below.len() < HEADER_WITHIN_LINES
        && below.last().is_none_or(|line| line.text.as_ref().is_ok_and(is_blank))
        && let Some(line) = lines.next()?
    {
        below.push(line);
    }
    let header = below.last().and_then(|line| Some((line.number, as_header(line.text.as_ref().ok()?, wanted)?.1)));
    lines.put_back(below);
    match header.filter(|(_, names)| filled(names) > 1) {
        Some((number, _)) if cells.len() == 1 => fail!(
            Input,
            "line {number} of {} may be the header or a text; remove the title above it, or put the text in quotes",
            lines.name.display()
        ),
        fuller => Ok(fuller.is_some()),
    }
}

impl Header {
    /// `None` for an empty file.
    fn find(lines: &mut Lines, main_field: &str) -> Result<Option<Self>> {
        let (wanted, mut first) = (key(main_field), None);
        for _ in 0..HEADER_WITHIN_LINES {
            let Some(Line { text, .. }) = lines.next_filled()? else { break };
            first.get_or_insert_with(|| text.clone());
            let Ok(text) = &text else { continue };
            if let Some((separator, names)) = as_header(text, &wanted)
                && !is_title(&names, &wanted, lines)?
            {
                return Self::new(separator, &names, lines).map(Some);
            }
        }
        let name = lines.name.display();
        match first {
            None => Ok(None),
            Some(Err(why)) => fail!(Input, "cannot find the header of {name}: {why}"),
            Some(Ok(text)) => fail!(
                Input,
                "{name} has no column named {main_field} (it starts with {:?}); add a header, name the column with \
                 `prompt_field`, or read each line whole with `input_format` text",
                text.chars().take(80).collect::<String>()
            ),
        }
    }

    fn new(separator: u8, cells: &[String], lines: &Lines) -> Result<Self> {
        let names: Vec<_> = cells.iter().map(|cell| unquoted(cell).to_owned()).collect();
        let mut keys: Vec<_> = names.iter().map(|name| key(name)).filter(|key| !key.is_empty()).collect();
        keys.sort_unstable();
        if let Some([twice, _]) = keys.array_windows().find(|[a, b]| a == b) {
            fail!(Input, "{} has two columns named {twice}; rename one", lines.name.display());
        }
        let is_padded = cells.len() > 1 && cells[1..].iter().all(|cell| cell.starts_with(' '));
        Ok(Self {
            separator: if names.len() == 1 { NO_SEPARATOR } else { separator },
            names,
            is_padded,
            unclosed_before: 0,
        })
    }

    /// The cells of the record that starts on `first`. The `csv` crate lets a stray quote swallow the rows after it,
    /// so the record's extent is settled here.
    fn cells(&mut self, first: Line, lines: &mut Lines) -> Result<Result<Vec<String>, String>> {
        let may_close = first.number >= self.unclosed_before;
        let first = match first.text {
            Ok(text) => text,
            Err(why) => return Ok(Err(why)),
        };
        let (mut record, mut further) = (first.clone(), Vec::new());
        let mut state = Quoting::CellStart.after(&first, self.separator);
        let is_stray_on_one_line = state == Quoting::Stray;
        while state == Quoting::Quoted
            && may_close
            && record.len() <= ROW_LIMIT
            && let Some(line) = lines.next()?
        {
            further.push(line);
            let Some(Line { text: Ok(text), .. }) = further.last() else { break };
            state = state.after(text, self.separator);
            record = record + "\n" + text;
        }
        if !matches!(state, Quoting::Quoted | Quoting::Stray) {
            return Ok(Ok(split(&record, self.separator, true)));
        }
        self.unclosed_before = further.last().map_or(self.unclosed_before, |line| line.number);
        lines.put_back(further);
        // Tab-separated files and plain lists are often written with no quoting at all.
        if self.separator == b'\t' || (self.separator == NO_SEPARATOR && is_stray_on_one_line) {
            return Ok(Ok(split(&first, self.separator, false)));
        }
        Ok(Err("a quote is not closed at the end of its cell; quote the whole cell and double the quotes in it".into()))
    }

    /// None for a blank row, or for the header repeated where files were joined.
    fn fields(&self, mut cells: Vec<String>) -> Fields {
        let repeats_header = self.names.len() > 1 && cells.iter().map(|cell| unquoted(cell)).eq(&self.names);
        if repeats_header || cells.iter().all(|cell| cell.trim().is_empty()) {
            return Ok(Vec::new());
        }
        if self.is_padded {
            if cells.iter().any(|cell| cell.starts_with(' ') && cell.trim_start().starts_with('"')) {
                return Err("a space stands before an opening quote; remove the spaces after the separators".into());
            }
            cells.iter_mut().for_each(|cell| *cell = cell.trim_matches(' ').to_owned());
        }
        if cells.iter().skip(self.names.len()).any(|cell| !cell.trim().is_empty()) {
            let (cells, columns, separator) = (cells.len(), self.names.len(), char::from(self.separator));
            return Err(format!("the row has {cells} cells for {columns} columns; quote any that holds {separator:?}"));
        }
        let set = (1..).zip(&self.names).zip(cells).filter(|(_, cell)| !cell.is_empty());
        let name = |column: usize, name: &str| if name.is_empty() { format!("column_{column}") } else { name.into() };
        Ok(set.map(|((column, given), cell)| Field { name: name(column, given), value: Cell::Text(cell) }).collect())
    }
}

fn unquoted(name: &str) -> &str {
    name.trim().trim_matches('"')
}

#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    CellStart,
    Bare,
    Quoted,
    /// The end of the cell, or half of a doubled quote.
    AfterQuote,
    /// Text follows a closing quote.
    Stray,
}

impl Quoting {
    fn after(self, line: &str, separator: u8) -> Self {
        line.bytes().fold(self, |state, byte| match (state, byte) {
            (Self::Quoted, b'"') => Self::AfterQuote,
            (Self::Quoted | Self::Stray, _) => state,
            (Self::CellStart | Self::AfterQuote, b'"') => Self::Quoted,
            _ if byte == separator => Self::CellStart,
            (Self::AfterQuote, _) => Self::Stray,
            _ => Self::Bare,
        })
    }
}
