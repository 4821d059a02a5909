//! Numbered lines of bounded length, whatever the file's line ends. A reader may look ahead before it takes any.

use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use crate::encoding::{BOM, MIB, SAVE_AS_UTF8, decoded, utf8_text};
use crate::error::{Result, cannot, fail};

pub const ROW_LIMIT_MIB: usize = 8;
pub const ROW_LIMIT: usize = ROW_LIMIT_MIB * MIB;
/// The most bytes that are held while looking ahead. It is far above a row's limit, so that the end of a row that is
/// too large can still be found.
pub const LOOK_AHEAD: usize = 64 * MIB;
/// A row that goes on for this long is not worth skipping: the file is not rows at all.
pub const SKIP_LIMIT: usize = 256 * MIB;

/// One line, or the several lines of one row.
pub struct Line {
    pub number: u64,
    pub text: Result<String, String>,
}

pub struct Lines {
    pub name: PathBuf,
    bytes: Box<dyn BufRead + Send>,
    /// The line that the next byte is on.
    number: u64,
    /// The bytes that were read to look ahead. The first `taken` of them have since been taken.
    ahead: Vec<u8>,
    taken: usize,
}

/// The text of one row's bytes.
pub fn row_text(bytes: &[u8]) -> Result<String, String> {
    if bytes.len() > ROW_LIMIT {
        return Err(format!("the row is larger than the limit of {ROW_LIMIT_MIB} MiB"));
    }
    utf8_text(without_bom(bytes).to_vec())
        .ok_or_else(|| format!("the file {SAVE_AS_UTF8}, or give --encoding, such as windows-1252"))
}

/// Drops byte-order marks from the start of a line. Files that were concatenated have one at each join.
pub fn without_bom(mut bytes: &[u8]) -> &[u8] {
    while let Some(rest) = bytes.strip_prefix(BOM) {
        bytes = rest;
    }
    bytes
}

impl Lines {
    pub fn new(bytes: impl Read + Send + 'static, name: &Path) -> Self {
        let bytes = Box::new(BufReader::new(LineFeeds { bytes: decoded(bytes), after_return: false }));
        Self { name: name.to_owned(), bytes, number: 1, ahead: Vec::new(), taken: 0 }
    }

    /// The line that starts `offset` bytes ahead, with its line end. It is empty at the end of the file, and is cut off
    /// at [`LOOK_AHEAD`].
    pub fn peek_line(&mut self, offset: usize) -> Result<&[u8]> {
        let start = self.taken + offset;
        if let Some(end) = self.ahead[start..].iter().position(|&byte| byte == b'\n') {
            return Ok(&self.ahead[start..=start + end]);
        }
        let room = LOOK_AHEAD - (self.ahead.len() - self.taken);
        let mut bounded = self.bytes.by_ref().take(room as u64);
        bounded.read_until(b'\n', &mut self.ahead).map_err(cannot("read", &self.name))?;
        Ok(&self.ahead[start..])
    }

    /// The first `length` bytes of the lines that were peeked at.
    pub fn peeked(&self, length: usize) -> &[u8] {
        &self.ahead[self.taken..][..length]
    }

    /// Takes `length` bytes of whole lines that were peeked at.
    pub fn take(&mut self, length: usize) -> Result<Line> {
        let bytes = self.peeked(length);
        let is_cut_off = length == LOOK_AHEAD && !bytes.ends_with(b"\n");
        let bytes = bytes.strip_suffix(b"\n").unwrap_or(bytes);
        let line = Line { number: self.number, text: row_text(bytes) };
        self.number += bytes.split(|&byte| byte == b'\n').count() as u64;
        self.taken += length;
        // Moving the rest to the front after every row would take quadratic time.
        if self.taken > self.ahead.len() / 2 {
            self.ahead.drain(..std::mem::take(&mut self.taken));
        }
        if is_cut_off {
            let mut bounded = self.bytes.by_ref().take(SKIP_LIMIT as u64);
            bounded.skip_until(b'\n').map_err(cannot("read", &self.name))?;
            if bounded.limit() == 0 {
                let (number, name) = (line.number, self.name.display());
                fail!(Input, "line {number} of {name} never ends; a row may have {ROW_LIMIT_MIB} MiB");
            }
        }
        Ok(line)
    }

    /// Passes over blank lines, and gives the length of the next line. `None` at the end of the file.
    pub fn skip_blank(&mut self) -> Result<Option<usize>> {
        loop {
            let line = self.peek_line(0)?;
            let is_blank = str::from_utf8(without_bom(line)).is_ok_and(|text| text.trim().is_empty());
            match line.len() {
                0 => return Ok(None),
                length if is_blank && length <= ROW_LIMIT => self.take(length)?,
                length => return Ok(Some(length)),
            };
        }
    }

    /// The next line that is not blank.
    pub fn next_non_blank(&mut self) -> Result<Option<Line>> {
        self.skip_blank()?.map(|length| self.take(length)).transpose()
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    /// For a reader that goes byte by byte, and so has not peeked at any line.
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
