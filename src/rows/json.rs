//! Rows from JSON Lines, or from a JSON array that is read an element at a time.

use std::borrow::Cow;

use serde_json::Value;
use serde_json::value::to_raw_value;

use super::lines::{Line, Lines, ROW_LIMIT, SKIP_LIMIT, row_text};
use super::row::Members;
use super::{Cell, Field, Fields, Reader, Reading, Row, Rules};
use crate::error::{Result, fail};
use crate::non_finite::replace_non_finite;

pub fn reader(mut lines: Lines, one_per_line: bool, reading: Reading) -> Reader {
    let mut is_array = None;
    Box::new(move || {
        let in_array = match is_array {
            Some(known) => known,
            None => *is_array.insert(open_array(&mut lines)?),
        };
        let line = if one_per_line && !in_array { lines.next_non_blank()? } else { next_value(&mut lines, in_array)? };
        let parse = |text: String| match reading.rules {
            Rules::Current => members(&without_non_finite(&text), &reading.main_field),
            Rules::FirstRelease => members(&text, &reading.main_field),
        };
        Ok(line.map(|line| {
            let members = line.text.and_then(parse);
            let names = members.iter().flat_map(|members| &members.0).map(|(name, _)| name.clone()).collect();
            Row::new(line.number, names, members.and_then(fields))
        }))
    })
}

fn skip_while(lines: &mut Lines, skipped: impl Fn(u8) -> bool) -> Result<Option<u8>> {
    loop {
        match lines.peek_byte()? {
            Some(byte) if skipped(byte) => lines.skip_byte(byte),
            other => return Ok(other),
        }
    }
}

fn open_array(lines: &mut Lines) -> Result<bool> {
    let opens = skip_while(lines, |byte| byte.is_ascii_whitespace())? == Some(b'[');
    if opens {
        lines.skip_byte(b'[');
    }
    Ok(opens)
}

/// Finds where the next value ends without parsing it, so that a fault inside it spoils no other.
fn next_value(lines: &mut Lines, in_array: bool) -> Result<Option<Line>> {
    match skip_while(lines, |byte| byte.is_ascii_whitespace() || byte == b',')? {
        None if in_array => fail!(Input, "{} ends before its array does; is it cut short?", lines.name.display()),
        None => return Ok(None),
        Some(b']') if in_array => {
            lines.skip_byte(b']');
            if skip_while(lines, |byte| byte.is_ascii_whitespace())?.is_some() {
                let (name, line) = (lines.name.display(), lines.number());
                fail!(Input, "{name} goes on after its array, at line {line}; make it one array, or one object a line");
            }
            return Ok(None);
        }
        Some(_) => {}
    }
    let (number, mut bytes, mut length) = (lines.number(), Vec::new(), 0);
    // Outside an array, a huge value is most likely the whole file.
    let longest = if in_array { SKIP_LIMIT } else { ROW_LIMIT };
    let (mut depth, mut in_string, mut escaped) = (0usize, false, false);
    while let Some(byte) = lines.peek_byte()? {
        if depth == 0 && !in_string && !bytes.is_empty() && b",]\n".contains(&byte) {
            break;
        }
        if length > longest {
            let (name, why) = (lines.name.display(), row_text(&bytes).err().unwrap_or_default());
            fail!(Input, "{name}, line {number}: {why}; the file must be an array of rows, or one object a line");
        }
        lines.skip_byte(byte);
        bytes.extend((length <= ROW_LIMIT).then_some(byte));
        length += 1;
        match byte {
            b'\n' => in_string = false,
            b'"' if !escaped => in_string = !in_string,
            b'{' | b'[' if !in_string => depth += 1,
            b'}' | b']' if !in_string && depth <= 1 => break,
            b'}' | b']' if !in_string => depth -= 1,
            _ => {}
        }
        escaped = in_string && byte == b'\\' && !escaped;
    }
    Ok(Some(Line { number, text: row_text(&bytes) }))
}

/// Python's `json` writes three numbers that JSON lacks. `NaN` is a missing value, so it becomes null. The infinities
/// become strings, which loses nothing and is how `logit_bias` spells a ban.
fn without_non_finite(row: &str) -> Cow<'_, str> {
    // A line of plain text that starts with one of these words must not become a prompt by accident.
    let has_members = row.trim_start().starts_with(['{', '[']);
    if has_members { replace_non_finite(row, ["null", r#""Infinity""#, r#""-Infinity""#]) } else { row.into() }
}

fn members(row: &str, main_field: &str) -> Result<Members, String> {
    let invalid = |why: serde_json::Error| {
        let why = why.to_string().replace(" at line 1 column ", " at column ");
        let is_attempt = row.trim_start().starts_with(['{', '[', '"']);
        let fix = if is_attempt { "" } else { "; for CSV or plain text, give --input-format" };
        format!("the row is not valid JSON: {why}{fix}")
    };
    // Parsing it whole also bounds the nesting that `compact` recurses through.
    match serde_json::from_str(row).map_err(invalid)? {
        Value::Object(_) => serde_json::from_str(row).map_err(invalid),
        text @ Value::String(_) => Ok(Members(vec![(main_field.to_owned(), to_raw_value(&text).map_err(invalid)?)])),
        _ => Err(format!(r#"the row must be an object, such as {{"{main_field}": "..."}}"#)),
    }
}

fn fields(members: Members) -> Fields {
    let set = members.0.into_iter().filter(|(_, value)| value.get() != "null");
    let fields = set.map(|(name, value)| Ok(Field { name, value: Cell::of_json(value)? }));
    fields.collect::<serde_json::Result<_>>().map_err(|why| format!("the row is not valid JSON: {why}"))
}
