//! CSV that a spreadsheet opens as it was meant, and in which no cell is a formula.

use std::io::{self, Write};
use std::sync::LazyLock;

use regex::Regex;

use crate::encoding::BOM;

pub struct Writer<W> {
    file: W,
    separator: u8,
}

impl<W: Write> Writer<W> {
    /// Without the byte-order mark, Excel would read the file in the system's older encoding.
    pub fn new(mut file: W, separator: u8) -> io::Result<Self> {
        file.write_all(BOM)?;
        Ok(Self { file, separator })
    }

    pub fn write<'a>(&mut self, cells: impl Iterator<Item = &'a str>) -> io::Result<()> {
        for (index, cell) in cells.enumerate() {
            if index > 0 {
                self.file.write_all(&[self.separator])?;
            }
            let guard = if is_formula(cell) { "'" } else { "" };
            // A spreadsheet may split at any of these separators, whichever the file has, and the second half of a cell
            // could be a formula. The `csv` crate would quote only for the file's own.
            match cell.contains(['"', '\n', '\r', ',', ';', '\t', char::from(self.separator)]) {
                true => write!(self.file, "\"{guard}{}\"", cell.replace('"', "\"\""))?,
                false => write!(self.file, "{guard}{cell}")?,
            }
        }
        self.file.write_all(b"\r\n")
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Whether a spreadsheet might evaluate the cell. Some pass over tabs and line ends at its start.
pub fn is_formula(cell: &str) -> bool {
    /// With a decimal point or comma, and perhaps separators of thousands, an exponent or a percent sign.
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        let digits = r"[0-9]+([.,][0-9]*)?|[.,][0-9]+|[0-9]{1,3}([.,][0-9]{3})+([.,][0-9]+)?";
        Regex::new(&format!("^[+-]({digits})([eE][+-]?[0-9]+)?%?$")).expect("the expression is valid")
    });
    cell.trim_start_matches(['\t', '\r', '\n']).starts_with(['=', '+', '-', '@']) && !NUMBER.is_match(cell)
}
