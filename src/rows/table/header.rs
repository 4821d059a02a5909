//! Finds a table's header: the first record that names the main field, or all that a template uses. It settles the separator.

use std::cmp::Reverse;

use super::ambiguity::Ambiguity;
use super::names::{missing, unknown_name};
use super::record::{BROKEN_QUOTE, Dialect, Quotes};
use crate::encoding::MIB;
use crate::error::{Result, fail};
use crate::rows::lines::{Lines, ROW_LIMIT, without_bom};
use crate::rows::{MESSAGES, Reading, Rules, key};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The header must be among this many first records.
const WITHIN_RECORDS: usize = 100;
/// How far a quoted line break may carry a header or a title.
const REACH: usize = MIB;
/// The start of a skipped record is enough to tell whether it looks like a header.
const KEPT_OF_A_TITLE: usize = 64 << 10;

pub struct Header {
    pub dialect: Dialect,
    pub names: Vec<String>,
    /// Every name is in quotes, so the writer quotes, and a stray quote in a row is a fault even in TSV.
    pub is_quoted: bool,
}

/// A record as one of the separators splits it.
struct Candidate {
    separator: u8,
    length: usize,
    quotes: Quotes,
    /// The cells with their padding.
    cells: Vec<String>,
    /// The cells without padding or quotes.
    names: Vec<String>,
    /// No quote is left over, as one would be if a quoted cell had been split at another separator.
    is_clean: bool,
}

/// A record above the header.
struct Skipped {
    line: u64,
    text: Result<String, String>,
}

/// A name without the padding and quotes around it.
pub fn bare(name: &str) -> &str {
    name.trim().trim_matches('"')
}

fn filled(cells: &[String]) -> usize {
    cells.iter().filter(|cell| !cell.trim().is_empty()).count()
}

fn is_blank(line: &[u8]) -> bool {
    line.iter().all(|byte| byte.is_ascii_whitespace() || SEPARATORS.contains(byte))
}

/// The record that starts `offset` bytes ahead, under each separator.
fn candidates(lines: &mut Lines, offset: usize, rules: Rules) -> Result<Vec<Candidate>> {
    // The first release took a header from one line, and saw no quote after a space.
    let is_current = rules == Rules::Current;
    let mut candidates = Vec::new();
    for separator in SEPARATORS {
        let dialect = Dialect { separator: Some(separator), is_padded: is_current };
        let extent = dialect.extent(lines, offset, if is_current { REACH } else { 0 }, rules)?;
        let bytes = without_bom(&lines.peeked(offset + extent.length)[offset..]);
        if bytes.len() > ROW_LIMIT {
            continue;
        }
        let text = String::from_utf8_lossy(bytes.strip_suffix(b"\n").unwrap_or(bytes));
        let names = dialect.cells(&text);
        candidates.push(Candidate {
            separator,
            length: extent.length,
            quotes: extent.quotes,
            cells: Dialect { is_padded: false, ..dialect }.cells(&text),
            is_clean: extent.quotes == Quotes::WellFormed
                && (text.contains(r#""""#) || !names.iter().any(|name| name.contains('"'))),
            names: names.iter().map(|name| bare(name).to_owned()).collect(),
        });
    }
    // If one separator reads a quoted line break here, drop those that see only a broken quote on the first line.
    let whole_length = candidates.iter().map(|one| one.length).max().unwrap_or(0);
    candidates.retain(|one| one.quotes == Quotes::WellFormed || one.length == whole_length);
    Ok(candidates)
}

impl Candidate {
    /// The likeliest of those that have the names which mark a header.
    fn best(candidates: Vec<Self>, reading: &Reading) -> Option<Self> {
        let wanted = [key(&reading.main_field), MESSAGES.to_owned()];
        let named = candidates.into_iter().filter(|one| match &reading.template_names {
            Some(names) => filled(&one.names) > 0 && missing(names, &one.names).is_empty(),
            None => one.names.iter().any(|name| wanted.contains(&key(name))),
        });
        // A name such as "Notes (id, prompt, stop)" has a space after each of its commas.
        let is_tight = |one: &Self| reading.rules == Rules::Current && one.names.len() > 1 && !one.is_padded();
        named.max_by_key(|one| (one.is_clean, is_tight(one), one.names.len()))
    }

    /// Whether a space follows each separator.
    fn is_padded(&self) -> bool {
        self.names.len() > 1 && self.cells.iter().take(self.names.len()).skip(1).all(|cell| cell.starts_with(' '))
    }

    /// Whether this record is only a title, such as "Prompt", above a header with more names.
    fn is_title(&self, lines: &mut Lines, reading: &Reading) -> Result<bool> {
        if filled(&self.names) > 1 {
            return Ok(false);
        }
        let mut offset = self.length;
        for _ in 0..WITHIN_RECORDS {
            match lines.peek_line(offset)? {
                line if is_blank(line) => offset += line.len(),
                _ => break,
            }
        }
        let below = Self::best(candidates(lines, offset, reading.rules)?, reading);
        let is_title = below.is_some_and(|below| filled(&below.names) > 1);
        if is_title && self.names.len() == 1 {
            let number = lines.number() + lines.peeked(offset).iter().filter(|&&byte| byte == b'\n').count() as u64;
            fail!(
                Input,
                "line {number} of {} may be the header or a text; remove the title above it, or put the text in quotes",
                lines.name.display()
            );
        }
        Ok(is_title)
    }

    /// Whether `above` could be the table's real header, which would make this a row of data. The first name may be
    /// missing, as it is above pandas' index.
    fn may_be_row_under(&self, above: &str) -> bool {
        let above = Dialect { separator: Some(self.separator), is_padded: false }.cells(above);
        let is_padded = |cells: &[String]| cells.iter().skip(1).any(|cell| cell.starts_with(' '));
        let has_name = |column: usize| above.get(column).is_some_and(|name| !name.trim().is_empty());
        // A title such as "Prompts, March" has a space after its comma.
        let is_prose = is_padded(&above) && !is_padded(&self.cells);
        // Titles have dates, labels such as "Author:", and one name above several columns.
        let is_title = above.iter().enumerate().any(|(column, cell)| {
            let has_number = cell.split(' ').any(|word| word.starts_with(|letter: char| letter.is_ascii_digit()));
            has_number || cell.ends_with(':') || (has_name(column) && above[..column].last() == Some(cell))
        });
        filled(&above) > 1
            && !is_prose
            && !is_title
            && (1..self.names.len()).all(|at| self.names[at].is_empty() || has_name(at))
    }

    /// A cell of data may happen to read "prompt". Taking its row as the header would lose the rows above it.
    fn check_not_data(&self, skipped: &[Skipped], lines: &mut Lines, reading: &Reading) -> Result<()> {
        let (Some(first), Some(last)) = (skipped.first(), skipped.last()) else { return Ok(()) };
        let (main_field, fix) = match reading.template_names.as_deref() {
            None => (&reading.main_field, "name the column with `prompt_field`"),
            Some([only]) => (only, "correct the name in the template"),
            // A row of data will hardly spell several names.
            Some(_) => return Ok(()),
        };
        let (number, name) = (lines.number(), lines.name.display().to_string());
        let is_known = |name: String| name != key(main_field) && (name == "id" || (reading.hooks.is_known)(&name));
        if reading.rules == Rules::FirstRelease || self.names.iter().map(|name| key(name)).any(is_known) {
            return Ok(());
        }
        let follows_blank = last
            .text
            .as_ref()
            .is_ok_and(|text| is_blank(text.as_bytes()) || last.line + (text.lines().count() as u64) < number);
        let is_set_apart = follows_blank && !is_blank(lines.peek_line(self.length)?);
        let may_be_header = |above: &&Skipped| above.text.as_ref().is_ok_and(|text| self.may_be_row_under(text));
        if !is_set_apart && let Some(above) = skipped.iter().find(may_be_header) {
            let above = above.line;
            fail!(
                Input,
                "{name} has no column named {main_field} on line {above}, which looks like its header; {fix}, or \
                 if line {number} is the header, remove the lines above it"
            );
        }
        (reading.hooks.warn)(&format!(
            "line {number} of {name} is taken as the header, and what stands above it from line {} as a title",
            first.line
        ));
        Ok(())
    }

    fn into_header(self, lines: &mut Lines, reading: &Reading) -> Result<(Header, Ambiguity)> {
        let (columns, is_padded) = (self.names.len(), self.is_padded());
        let dialect = Dialect { separator: (columns > 1).then_some(self.separator), is_padded };
        let mut ambiguity = Ambiguity::new(dialect, columns, reading);
        ambiguity.see_header(lines, self.length);
        // Like a row, a header may have several lines and broken quotes. Its later lines must not become rows.
        let is_broken = reading.rules == Rules::Current
            && self.quotes != Quotes::WellFormed
            && dialect.broken_length(lines, self.length, columns)? > self.length;
        let line = lines.take(self.length)?;
        let name = lines.name.display();
        let is_quoted = line.text.as_ref().is_ok_and(|text| {
            dialect.plain_cells(text).iter().all(|name| name.starts_with('"') && name.ends_with('"'))
        });
        if let Some(why) = line.text.err().or(is_broken.then(|| BROKEN_QUOTE.into())) {
            fail!(Input, "cannot read the header of {name}, on line {}: {why}", line.number);
        }
        let mut keys: Vec<_> = self.names.iter().map(|name| key(name)).filter(|key| !key.is_empty()).collect();
        keys.sort_unstable();
        if let Some([twice, _]) = keys.array_windows().find(|[a, b]| a == b) {
            fail!(Input, "{name} has two columns named {twice}; rename one");
        }
        if is_padded {
            (reading.hooks.warn)(&format!(
                "the header of {name} has a space after each separator, so the spaces around every cell are dropped; \
                 to keep them, as a continuation needs, quote the cell or remove the spaces from the header"
            ));
        }
        Ok((Header { dialect, names: self.names, is_quoted }, ambiguity))
    }
}

impl Header {
    /// `None` for an empty file.
    pub fn find(lines: &mut Lines, reading: &Reading) -> Result<Option<(Self, Ambiguity)>> {
        let mut skipped = Vec::new();
        while skipped.len() < WITHIN_RECORDS
            && let Some(line_length) = lines.skip_blank()?
        {
            let candidates = candidates(lines, 0, reading.rules)?;
            let length = candidates.iter().map(|candidate| candidate.length).max().unwrap_or(line_length);
            if let Some(header) = Candidate::best(candidates, reading)
                && !header.is_title(lines, reading)?
            {
                header.check_not_data(&skipped, lines, reading)?;
                return header.into_header(lines, reading).map(Some);
            }
            let line = lines.take(length)?;
            let start = line.text.map(|text| text[..text.floor_char_boundary(KEPT_OF_A_TITLE)].to_owned());
            skipped.push(Skipped { line: line.number, text: start });
        }
        let (name, main_field) = (lines.name.display(), &reading.main_field);
        match (skipped.first().map(|first| &first.text), &reading.template_names) {
            (None, _) => Ok(None),
            (Some(Err(why)), _) => fail!(Input, "cannot find the header of {name}: {why}"),
            (_, Some(wanted)) => {
                let header = nearest_header(&skipped, wanted);
                let unknown = missing(wanted, &header).first().map_or("a column", |name| name.as_str());
                Err(unknown_name(unknown, &lines.name, &header))
            }
            (Some(Ok(text)), None) => fail!(
                Input,
                "{name} has no column named {main_field} (it starts with {:?}); add a header, name the column with \
                 `prompt_field`, make the prompt with `template`, or read each line whole with `input_format` text",
                text.chars().take(80).collect::<String>()
            ),
        }
    }
}

/// The names of the record that was most likely meant as the header: the first with several cells that lacks the fewest
/// of the `wanted` names.
fn nearest_header(skipped: &[Skipped], wanted: &[String]) -> Vec<String> {
    let records = skipped.iter().filter_map(|record| Some((record.line, record.text.as_ref().ok()?)));
    let readings = records.flat_map(|(line, text)| {
        SEPARATORS.map(|separator| (line, Dialect { separator: Some(separator), is_padded: true }.cells(text)))
    });
    let nearest = readings
        .min_by_key(|(line, names)| (missing(wanted, names).len(), filled(names) < 2, *line, Reverse(filled(names))));
    nearest.unwrap_or_default().1
}
