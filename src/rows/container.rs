//! Decompresses a file of rows, and transcodes it to UTF-8.

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::{Field, Fields};

pub fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// The name that says what format the rows have: `rows.csv` for `rows.csv.gz`.
pub fn inner_name(path: &Path) -> &Path {
    path.file_stem().filter(|_| has_extension(path, "gz")).map_or(path, Path::new)
}

/// A pipe has no name to go by, so gzip is recognised by its first two bytes. No text starts with those.
pub fn decompressed(bytes: Box<dyn Read + Send>) -> io::Result<Box<dyn Read + Send>> {
    let mut bytes = BufReader::new(bytes);
    Ok(if bytes.fill_buf()?.starts_with(b"\x1f\x8b") { Box::new(MultiGzDecoder::new(bytes)) } else { Box::new(bytes) })
}

/// Takes the names of the web's Encoding Standard, and those of Python's that differ from them.
pub fn encoding_named(name: &str) -> Result<&'static Encoding, &'static str> {
    let name = name.to_lowercase();
    let standard = match name.replace(['-', '_'], "").as_str() {
        "utf8sig" => "utf-8",
        "latin1" => "latin1",
        "macroman" => "macintosh",
        "cp932" => "shift_jis",
        "cp936" => "gbk",
        "cp949" => "euc-kr",
        "cp950" => "big5",
        _ => &name,
    };
    Encoding::for_label_no_replacement(standard.as_bytes()).ok_or(
        "expected an encoding such as windows-1252 (Excel in Western Europe and the Americas), windows-1250, \
         windows-1251, macintosh, shift_jis or gbk",
    )
}

/// A byte-order mark overrides `encoding`. UTF-8 is left as it is, so that each row can be checked by itself.
pub fn transcoded(bytes: impl Read + Send + 'static, encoding: Option<&'static Encoding>) -> Box<dyn Read + Send> {
    match encoding.filter(|&encoding| encoding != UTF_8) {
        None => Box::new(bytes),
        other => Box::new(DecodeReaderBytesBuilder::new().encoding(other).bom_override(true).build(bytes)),
    }
}

/// Transcoding puts U+FFFD in the place of bytes that the encoding lacks. Such a row fails, as it would in UTF-8.
pub fn check(fields: Vec<Field>, encoding: Option<&'static Encoding>) -> Fields {
    let is_damaged = |field: &Field| field.value.text().contains(char::REPLACEMENT_CHARACTER);
    match encoding.filter(|&encoding| encoding != UTF_8 && fields.iter().any(is_damaged)) {
        Some(encoding) => Err(format!("the row has bytes that are not {}; check --encoding", encoding.name())),
        None => Ok(fields),
    }
}
