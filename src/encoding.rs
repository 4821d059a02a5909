//! Bytes to text, for every file that a user hands in: UTF-8, or UTF-16 with a byte-order mark.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::error::{Result, cannot, fail, fault};

pub const MIB: usize = 1 << 20;
pub const PROMPT_LIMIT_MIB: usize = 4;
/// The byte-order mark in UTF-8.
pub const BOM: &[u8] = "\u{feff}".as_bytes();
pub const SAVE_AS_UTF8: &str = "is not UTF-8 text; save it as UTF-8";

/// Drops a byte-order mark and turns UTF-16 into UTF-8. Other bytes pass unchanged, so that bad ones can be refused.
pub fn decoded(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// Reads at most `limit_mib` of text. `name` is what errors call the source.
pub fn read_text(bytes: impl Read, name: &Path, limit_mib: usize) -> Result<String> {
    let mut text = Vec::new();
    decoded(bytes).take((limit_mib * MIB + 1) as u64).read_to_end(&mut text).map_err(cannot("read", name))?;
    if text.len() > limit_mib * MIB {
        fail!(Input, "{} is larger than the limit of {limit_mib} MiB", name.display());
    }
    utf8_text(text).ok_or_else(|| fault!(Input, "{} {SAVE_AS_UTF8}", name.display()))
}

/// `None` for invalid UTF-8, and for a zero byte: UTF-16 without a byte-order mark would otherwise pass for UTF-8.
pub fn utf8_text(bytes: Vec<u8>) -> Option<String> {
    String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
}

pub fn read_file(path: &Path, limit_mib: usize) -> Result<String> {
    read_text(File::open(path).map_err(cannot("read", path))?, path, limit_mib)
}

pub fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

/// What errors call a file, or standard input for `-`.
pub fn input_name(path: &Path) -> &Path {
    if is_stdin(path) { Path::new("standard input") } else { path }
}

/// Opens a file, or standard input for `-`. Also gives its [`input_name`].
pub fn open_input(path: &Path) -> Result<(Box<dyn Read + Send>, &Path)> {
    let bytes: Box<dyn Read + Send> =
        if is_stdin(path) { Box::new(io::stdin()) } else { Box::new(File::open(path).map_err(cannot("read", path))?) };
    Ok((bytes, input_name(path)))
}

/// A text from a file or standard input, with CRLF as LF and without its final line end.
pub fn read_input_text(path: &Path, limit_mib: usize) -> Result<String> {
    let (bytes, name) = open_input(path)?;
    let text = read_text(bytes, name, limit_mib)?.replace("\r\n", "\n");
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}

/// Understands `\n`, `\t` and `\\`, which are hard to type in a flag or a cell.
pub fn unescape(text: &str) -> String {
    let parts = text.split(r"\\").map(|part| part.replace(r"\n", "\n").replace(r"\t", "\t"));
    parts.collect::<Vec<_>>().join(r"\")
}
