//! Checks the rows that an earlier run finished against what this run would write for them.

use std::io::{BufRead, BufReader, Read, Write};

use serde_json::{Map, Value};

use super::{Batch, OutputFile};
use crate::api::pipeline::{Tally, Work};
use crate::encoding::MIB;
use crate::engine::{Done, InOrder};
use crate::error::{Result, cannot, fail, fault};
use crate::rows::{Feed, Next, Row};

const LINE_START: &[u8] = br#"{"id":"#;
const MENDED: &str = "mended rows can be run from a file of their own, with their ids";
const LINE_LIMIT: u64 = 1024 * MIB as u64;
/// The fields that say how a result was made. Later releases may add others, which older files lack.
const COMPARED: [&str; 11] = [
    "id",
    "prompt",
    "messages",
    "model",
    "checkpoint",
    "weights",
    "device",
    "settings",
    "seed",
    "prompt_tokens",
    "extra",
];

type Object = Map<String, Value>;

impl Batch<'_> {
    /// Takes the finished rows from `feed`. Only if they all agree is the file changed, by dropping a torn last line.
    pub fn resume(&mut self, output: &mut OutputFile, feed: &Feed) -> Result<Tally> {
        let (mut stored, mut tally, mut whole_bytes) = (BufReader::new(&output.file), Tally::default(), 0);
        let (unreadable, mut lacks_line_end) = (cannot("read", &output.path), false);
        for number in 1u64.. {
            let refusal = |why: String| {
                let name = output.path.display();
                fault!(Input, "cannot resume {name}: its line {number} {why}; run as before, or write to another file")
            };
            let mut line = Vec::new();
            let length = stored.by_ref().take(LINE_LIMIT).read_until(b'\n', &mut line).map_err(&unreadable)?;
            let is_last = stored.fill_buf().map_err(&unreadable)?.is_empty();
            let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            match serde_json::from_slice::<Object>(text).ok() {
                Some(result) if result.contains_key("choices") || result.contains_key("error") => {
                    let Some(row) = self.next_row(feed)? else {
                        return Err(refusal("comes after the input's last row".into()));
                    };
                    if let Some(difference) = self.difference(&result, row, &mut tally)? {
                        return Err(refusal(difference));
                    }
                    lacks_line_end = !line.ends_with(b"\n");
                }
                None if is_last && is_torn(text) => break,
                None if text.is_empty() => {}
                _ => return Err(refusal("is not a result of nextok batch in UTF-8".into())),
            }
            whole_bytes += length as u64;
        }
        drop(unreadable);
        output.keep(whole_bytes)?;
        if lacks_line_end {
            output.write_all(b"\n").map_err(cannot("write", &output.path))?;
        }
        Ok(tally)
    }

    fn next_row(&self, feed: &Feed) -> Result<Option<Row>> {
        loop {
            match feed.next(true)? {
                Next::Row(row) if self.wants(&row) => return Ok(Some(row)),
                Next::End => return Ok(None),
                _ => {}
            }
        }
    }

    fn difference(&mut self, stored: &Object, mut row: Row, tally: &mut Tally) -> Result<Option<String>> {
        let (id, line) = (row.take_id(), row.line);
        let started = self.start(&id, row);
        let failure = stored.get("error").map(|why| why.as_str().unwrap_or_default());
        tally.rows += 1;
        let expected = match (failure, started) {
            (None, Err(why)) => {
                return Ok(Some(format!("is a result, but line {line} of the input now fails ({why})")));
            }
            (None, Ok((job, _))) => {
                self.finish(&id.json(), Done { job, scores: Vec::new(), outcome: Ok(Default::default()) })?
            }
            (Some(why), started) => {
                // Some rows fail only while decoding, and only running them again can tell.
                let mut again = InOrder::new(self.runtime.engine(), 1);
                if let Ok((_, strategy)) = started {
                    again.push((), Some(strategy))?;
                }
                while !again.is_empty() {
                    again.step()?;
                    if again.pop().is_some_and(|done| done.outcome.is_ok()) {
                        return Ok(Some(format!("is an error, but line {line} of the input now works ({MENDED})")));
                    }
                }
                tally.count_failure(line, why);
                format!(r#"{{"id":{},"line":{line}}}"#, id.json())
            }
        };
        let Ok(expected) = serde_json::from_str::<Object>(&expected) else {
            fail!(Input, "line {line} of the input is nested too deeply to be compared with its result");
        };
        let compared = if failure.is_some() { &["id", "line"][..] } else { &COMPARED };
        Ok(compared.iter().find_map(|&field| describe(field, stored.get(field), expected.get(field))))
    }
}

/// Whether this is the start of one of our lines. After a power cut, zeros may stand for what was not yet on disk.
fn is_torn(line: &[u8]) -> bool {
    line.iter().take_while(|&&byte| byte != 0).zip(LINE_START).all(|(byte, expected)| byte == expected)
}

/// Names the innermost field that differs.
fn describe(field: &str, stored: Option<&Value>, expected: Option<&Value>) -> Option<String> {
    if let (Some(Value::Object(stored)), Some(Value::Object(expected))) = (stored, expected) {
        let mut names = stored.keys().chain(expected.keys());
        return names.find_map(|name| describe(name, stored.get(name), expected.get(name)));
    }
    let brief = |value: Option<&Value>| value.map_or("unset".into(), |value| format!("{:.60}", value.to_string()));
    (stored != expected).then(|| format!("has {field} {}, where this run has {}", brief(stored), brief(expected)))
}
