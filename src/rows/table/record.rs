//! Where a record of a table ends, and what its cells are. The header and the rows are both read here.
//!
//! The `csv` crate lets a stray quote swallow the rows after it, which would shift their ids. So a record's extent is
//! settled first, from its raw bytes, and only then is it taken as text.

use crate::encoding::utf8_text;
use crate::error::Result;
use crate::rows::Rules;
use crate::rows::lines::{Lines, without_bom};

pub const BROKEN_QUOTE: &str =
    "a quote is not closed at the end of its cell; quote the whole cell and double the quotes in it";

#[derive(Clone, Copy)]
pub struct Dialect {
    /// `None` in a table of one column, where a comma is part of the text.
    pub separator: Option<u8>,
    /// Spaces around a cell are not part of it.
    pub is_padded: bool,
}

pub struct Extent {
    /// In bytes, with the last line end. If the quotes are not well formed, this covers only the first line.
    pub length: usize,
    pub quotes: Quotes,
    /// How many lines after the first were searched for a closing quote.
    pub lines_searched: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Quotes {
    WellFormed,
    /// Text follows a closing quote on the first line.
    Stray,
    /// A quote is open at the end of the first line, and no later one ends its cell.
    Unclosed,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    CellStart,
    Bare,
    Quoted,
    /// After a quote that either closes the cell or is the first of a doubled pair.
    AfterQuote,
    /// In the padding after a closing quote.
    Closed,
    /// In text that follows a closing quote.
    Stray,
}

impl Dialect {
    fn next(self, state: State, byte: u8) -> State {
        match (state, byte) {
            (State::Quoted, b'"') => State::AfterQuote,
            (State::Quoted, _) | (State::CellStart | State::AfterQuote, b'"') => State::Quoted,
            _ if Some(byte) == self.separator || byte == b'\n' => State::CellStart,
            (State::CellStart, b' ') if self.is_padded => State::CellStart,
            (State::AfterQuote | State::Closed, b' ') if self.is_padded => State::Closed,
            (State::AfterQuote | State::Closed | State::Stray, _) => State::Stray,
            (State::CellStart | State::Bare, _) => State::Bare,
        }
    }

    /// The state at the end of a line, or `None` if the line has a stray quote.
    fn after(self, state: State, line: &[u8]) -> Option<State> {
        if !line.contains(&b'"') {
            return Some(state);
        }
        line.iter().try_fold(state, |state, &byte| Some(self.next(state, byte)).filter(|&next| next != State::Stray))
    }

    /// The record that starts `offset` bytes ahead. A closing quote is sought in the lines that start within `reach`
    /// bytes of there.
    pub fn extent(self, lines: &mut Lines, offset: usize, reach: usize, rules: Rules) -> Result<Extent> {
        // The first release ended a record at any line that was not text.
        let ends_record = |line: &[u8]| rules == Rules::FirstRelease && utf8_text(line.to_vec()).is_none();
        let first = lines.peek_line(offset)?;
        let reach = if ends_record(first) { 0 } else { reach };
        let mut state = self.after(State::CellStart, without_bom(first));
        let (first_length, mut length, mut lines_searched) = (first.len(), first.len(), 0);
        while state == Some(State::Quoted) && length < reach {
            let line = lines.peek_line(offset + length)?;
            if line.is_empty() {
                break;
            }
            state = self.after(State::Quoted, line).filter(|_| !ends_record(line));
            length += line.len();
            lines_searched += 1;
        }
        let (length, quotes) = match state {
            None if lines_searched == 0 => (first_length, Quotes::Stray),
            None | Some(State::Quoted) => (first_length, Quotes::Unclosed),
            Some(_) => (length, Quotes::WellFormed),
        };
        Ok(Extent { length, quotes, lines_searched })
    }

    /// The length of the next record, whose quotes are broken. A cell of several lines whose own quotes were not doubled
    /// still ends where the quotes pair up. If a line before that looks like a row, the record is only its first line.
    pub fn broken_length(self, lines: &mut Lines, line_length: usize, columns: usize) -> Result<usize> {
        let Some(separator) = self.separator else { return Ok(line_length) };
        let count = |line: &[u8], wanted: u8| line.iter().filter(|&&byte| byte == wanted).count();
        let looks_like_row = |line: &[u8]| count(line, separator) + 1 >= columns;
        let lacks_cells = !looks_like_row(lines.peeked(line_length));
        let (mut length, mut quotes) = (line_length, count(lines.peeked(line_length), b'"'));
        while quotes % 2 == 1 {
            let line = lines.peek_line(length)?;
            let opens_a_cell = line.starts_with(b"\"") || line.windows(2).any(|pair| pair == [separator, b'"']);
            // The last line of a long cell goes on with the cells that the first line lacks.
            let has_the_rest =
                lacks_cells && count(line, b'"') % 2 == 1 && line.windows(2).any(|pair| pair == [b'"', separator]);
            if line.is_empty() || (!has_the_rest && (opens_a_cell || looks_like_row(line))) {
                return Ok(line_length);
            }
            length += line.len();
            quotes += count(line, b'"');
        }
        Ok(length)
    }

    /// The cells of a record, without their quotes and padding.
    pub fn cells(self, record: &str) -> Vec<String> {
        let (mut cells, mut cell, mut state) = (Vec::new(), Vec::new(), State::CellStart);
        let mut end_cell = |cell: &mut Vec<u8>, state: State| {
            let text = String::from_utf8_lossy(cell);
            let has_padding = self.is_padded && state == State::Bare;
            cells.push(if has_padding { text.trim_end_matches(' ') } else { &text }.to_owned());
            cell.clear();
        };
        for byte in record.bytes() {
            let next = self.next(state, byte);
            match (state, next) {
                (_, State::CellStart) if byte != b' ' => end_cell(&mut cell, state),
                (State::CellStart, State::Quoted) | (_, State::CellStart | State::AfterQuote | State::Closed) => {}
                _ => cell.push(byte),
            }
            state = next;
        }
        end_cell(&mut cell, state);
        cells
    }

    /// The cells of a line in which a quote is a letter like any other.
    pub fn plain_cells(self, line: &str) -> Vec<String> {
        let cells = line.split(|letter| Some(letter) == self.separator.map(char::from));
        cells.map(|cell| if self.is_padded { cell.trim_matches(' ') } else { cell }.to_owned()).collect()
    }
}
