//! Numbered lines of bounded length, whatever the file's line ends.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use crate::encoding::{MIB, SAVE_AS_UTF8, decoded, utf8_text};
use crate::error::{Result, cannot, fail};

pub const ROW_LIMIT_MIB: usize = 8;
pub const ROW_LIMIT: usize = ROW_LIMIT_MIB * MIB;
/// A line that goes on for this long is not worth skipping: the file is not rows at all.
const SKIP_LIMIT_MIB: usize = 256;

pub struct Line {
    pub number: u64,
    pub text: Result<String, String>,
}

pub struct Lines {
    pub name: PathBuf,
    bytes: Box<dyn BufRead + Send>,
    /// The line that the next byte is on.
    number: u64,
    returned: VecDeque<Line>,
}

/// The text of one row's bytes.
pub fn row_text(bytes: Vec<u8>) -> Result<String, String> {
    if bytes.len() > ROW_LIMIT {
        return Err(format!("the row is larger than the limit of {ROW_LIMIT_MIB} MiB"));
    }
    utf8_text(bytes).ok_or_else(|| format!("the file {SAVE_AS_UTF8}"))
}

impl Lines {
    pub fn new(bytes: impl Read + Send + 'static, name: &Path) -> Self {
        let bytes = Box::new(BufReader::new(LineFeeds { bytes: decoded(bytes), after_return: false }));
        Self { name: name.to_owned(), bytes, number: 1, returned: VecDeque::new() }
    }

    pub fn next(&mut self) -> Result<Option<Line>> {
        if let Some(line) = self.returned.pop_front() {
            return Ok(Some(line));
        }
        let (mut bytes, number) = (Vec::new(), self.number);
        let mut bounded = self.bytes.by_ref().take(ROW_LIMIT as u64 + 1);
        if bounded.read_until(b'\n', &mut bytes).map_err(cannot("read", &self.name))? == 0 {
            return Ok(None);
        }
        if bytes.pop_if(|byte| *byte == b'\n').is_none() && bytes.len() > ROW_LIMIT {
            bounded.set_limit((SKIP_LIMIT_MIB * MIB) as u64);
            bounded.skip_until(b'\n').map_err(cannot("read", &self.name))?;
            if bounded.limit() == 0 {
                fail!(Input, "line {number} of {} never ends; a row may have {ROW_LIMIT_MIB} MiB", self.name.display());
            }
        }
        self.number += 1;
        // Files that were joined end to end have a byte-order mark at each seam.
        let text = row_text(bytes).map(|text| text.trim_start_matches('\u{feff}').to_owned());
        Ok(Some(Line { number, text }))
    }

    /// The next line that is not blank.
    pub fn next_filled(&mut self) -> Result<Option<Line>> {
        loop {
            match self.next()? {
                Some(Line { text: Ok(text), .. }) if text.trim().is_empty() => {}
                line => return Ok(line),
            }
        }
    }

    /// These are the next lines again.
    pub fn put_back(&mut self, lines: Vec<Line>) {
        lines.into_iter().rev().for_each(|line| self.returned.push_front(line));
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn peek_byte(&mut self) -> Result<Option<u8>> {
        Ok(self.bytes.fill_buf().map_err(cannot("read", &self.name))?.first().copied())
    }

    /// Passes over the byte that was just peeked.
    pub fn skip_byte(&mut self, byte: u8) {
        self.bytes.consume(1);
        self.number += u64::from(byte == b'\n');
    }
}

/// Turns CRLF and CR into LF, without ever waiting for the byte after a CR.
struct LineFeeds<R> {
    bytes: R,
    after_return: bool,
}

impl<R: Read> Read for LineFeeds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (count, mut kept) = (self.bytes.read(buffer)?, 0);
            for at in 0..count {
                let byte = buffer[at];
                if !(std::mem::replace(&mut self.after_return, byte == b'\r') && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
