//! Checks the rows that an earlier run finished against the input, and finds where to go on.
//!
//! A result does not say which release wrote it. So the input is read both as it is now and as the first release read
//! it, and a stored line must fit the next row of one of the two. The run goes on from the line of the input after that
//! row, since the two readings may count rows differently.

mod compare;
mod corrections;
mod differences;
mod retry;

use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::iter::Peekable;

use compare::Verdict;
use corrections::{Correction, Kept};
use serde_json::{Map, Value};

use super::{Batch, OutputFile, Shard};
use crate::encoding::{BOM, MIB};
use crate::error::{Error, Result, cannot, fault};
use crate::rows::pipeline::{Tally, Work};
use crate::rows::{Feed, Input, Row, Rows, Rules};

const LINE_START: &[u8] = br#"{"id":"#;
const LINE_LIMIT: u64 = 1024 * MIB as u64;

/// A line of the output.
type Stored = Map<String, Value>;

pub struct Resumed {
    /// What the earlier run finished.
    pub tally: Tally,
    /// The rows that are left.
    pub feed: Feed,
    /// Which results were kept although this release would write others.
    pub warnings: Vec<String>,
}

/// An output whose lines have all been accepted.
struct Checked {
    tally: Tally,
    failures: Vec<Failure>,
    /// The rows that have no line in it yet.
    rest: Rows,
    warnings: Vec<String>,
}

/// A stored line whose row failed.
struct Failure {
    row_number: u64,
    /// Where the line starts in the output.
    offset: u64,
}

/// Keeps the rows whose numbers are wanted, and any error.
fn with_numbers(rows: Rows, is_wanted: impl Fn(u64) -> bool + Send + 'static) -> Rows {
    Box::new(rows.filter(move |row| row.as_ref().map_or(true, |row| is_wanted(row.number))))
}

/// This shard's rows, in one reading of the input, that no stored line has been matched with yet.
struct Unmatched(Peekable<Rows>);

impl Unmatched {
    fn new(rows: Rows, shard: Shard) -> Self {
        Self(with_numbers(rows, move |number| shard.holds(number)).peekable())
    }

    fn peek(&mut self) -> Result<Option<Row>> {
        self.0.peek().cloned().transpose()
    }

    /// Takes the row that starts on `line`, if there is one. Also counts the rows that were passed over to reach it.
    fn take_at(&mut self, line: u64) -> (Option<Row>, usize) {
        let before = std::iter::from_fn(|| self.0.next_if(|row| row.as_ref().is_ok_and(|row| row.line < line))).count();
        (self.0.next_if(|row| row.as_ref().is_ok_and(|row| row.line == line)).and_then(Result::ok), before)
    }
}

struct Check<'a, 'b> {
    batch: &'a mut Batch<'b>,
    now: Unmatched,
    earlier: Unmatched,
    /// The reading that the last stored line fitted.
    rules: Rules,
    /// The number of this run's last row. Stored lines after it are checked, but not counted.
    limit: u64,
    tally: Tally,
    /// The stored failures. It stays empty unless they are to be run again.
    failures: Vec<Failure>,
    has_seen_result: bool,
    kept: Kept,
    /// Whether the last stored result has an earlier arithmetic than this run.
    has_earlier_arithmetic: bool,
}

impl Check<'_, '_> {
    /// Matches the next stored line with its row. Gives the reason to refuse it, if there is one.
    fn line(&mut self, stored: &Stored, text: &str, offset: u64) -> Result<Option<String>> {
        let failure = stored.get("error").map(|why| why.as_str().unwrap_or_default());
        let is_first_result = !self.has_seen_result;
        self.has_seen_result |= failure.is_none();
        let is_retried = failure.is_some() && self.batch.retries_failures;
        let judge = |row: Option<Row>, rules| match row {
            Some(row) => Ok::<_, Error>((row.line, self.batch.judge(stored, row, rules, is_first_result)?)),
            None => Ok((0, Verdict::Refused("comes after the input's last row".into()))),
        };
        let (line, verdict, rules) = match judge(self.now.peek()?, Rules::Current)? {
            (line, verdict @ Verdict::Kept(_)) => (line, verdict, Rules::Current),
            (line, refusal) => match judge(self.earlier.peek().unwrap_or_default(), Rules::FirstRelease)? {
                (line, Verdict::Kept(_)) => (line, Verdict::Kept(Some(Correction::Reading)), Rules::FirstRelease),
                // Mending a row may have changed its id, or the lines on which it and the later rows start.
                _ if is_retried && line > 0 => (line, Verdict::Kept(None), Rules::Current),
                (line, verdict) if self.rules == Rules::FirstRelease => (line, verdict, self.rules),
                _ => (line, refusal, self.rules),
            },
        };

        let (now, passed_over) = self.now.take_at(line);
        let (earlier, _) = self.earlier.take_at(line);
        now.iter().for_each(|row| (self.batch.on_row)(row));
        self.rules = rules;
        let correction = match verdict {
            Verdict::Kept(correction) => correction,
            Verdict::Refused(why) => return Ok(Some(why)),
        };
        let matched = if rules == Rules::Current { &now } else { &earlier };
        if let Some(row) = matched.as_ref().filter(|row| row.number <= self.limit) {
            self.tally.rows += 1;
            failure.inspect(|why| self.tally.count_failure(line, why));
            self.batch.written(row, text)?;
            self.failures
                .extend(now.as_ref().filter(|_| is_retried).map(|row| Failure { row_number: row.number, offset }));
        }
        if failure.is_none() {
            self.has_earlier_arithmetic = self.batch.has_earlier_arithmetic(stored);
        }
        self.kept.add(correction, line);
        self.kept.rows_without_result += passed_over;
        self.kept.is_renumbered |=
            rules == Rules::FirstRelease && now.map(|row| row.number) != earlier.map(|row| row.number);
        Ok(None)
    }
}

impl Batch<'_> {
    pub fn resume(&mut self, output: &mut OutputFile, input: &Input) -> Result<Resumed> {
        let Checked { tally, rest, warnings, .. } = self.check(output, input)?;
        Ok(Resumed { tally, feed: input.feed_from(rest)?, warnings })
    }

    /// Only if every finished line is accepted is the file changed, by dropping a torn last line.
    fn check(&mut self, output: &mut OutputFile, input: &Input) -> Result<Checked> {
        let (now, earlier) = input.rows_now_and_earlier()?;
        let [mut now, mut earlier] = [now, earlier].map(|rows| Unmatched::new(rows, self.shard));
        let mut warnings = Vec::new();
        if !output.is_empty()
            && let Err(why) = now.peek()
            && earlier.peek().is_ok()
        {
            warnings.push(format!(
                "the input is read as the earlier release read it, but a new run would refuse it: {why}"
            ));
            now = std::mem::replace(&mut earlier, Unmatched::new(Box::new(std::iter::empty()), self.shard));
        }
        let mut check = Check {
            batch: self,
            now,
            earlier,
            rules: Rules::Current,
            limit: input.limit,
            tally: Tally::default(),
            failures: Vec::new(),
            has_seen_result: false,
            kept: Kept::default(),
            has_earlier_arithmetic: false,
        };
        let (whole_bytes, lacks_line_end) = check_lines(output, &mut check)?;

        let Check { mut now, earlier, tally, failures, kept, has_earlier_arithmetic, .. } = check;
        drop(earlier);
        output.keep(whole_bytes)?;
        if lacks_line_end {
            output.write_all(b"\n").map_err(cannot("write", &output.path))?;
        }
        warnings.extend(kept.warnings(self.shard));
        if has_earlier_arithmetic && let Ok(Some(row)) = now.peek() {
            warnings.push(format!(
                "the kept results have an earlier release's {} arithmetic; arithmetic {} applies from row {} of the output \
                 (line {} of the input) on; for one arithmetic throughout, run with `overwrite`",
                self.provenance.weights,
                self.provenance.numerics.arithmetic,
                tally.rows + 1,
                row.line
            ));
        }
        Ok(Checked { tally, failures, rest: Box::new(now.0), warnings })
    }
}

/// Gives how many bytes to keep, and whether they lack their last line end.
fn check_lines(output: &OutputFile, check: &mut Check) -> Result<(u64, bool)> {
    let (mut file, unreadable) = (BufReader::new(&output.file), cannot("read", &output.path));
    file.rewind().map_err(&unreadable)?;
    let (mut whole_bytes, mut lacks_line_end) = (0, false);
    // A failed row does not record the flags. So its refusal waits for the next result, which may name the real cause.
    let mut deferred = None;
    for number in 1u64.. {
        let refusal = |why: String| {
            let name = output.path.display();
            fault!(Input, "cannot resume {name}: its line {number} {why}; run as before, or write to another file")
        };
        let mut line = Vec::new();
        let length = file.by_ref().take(LINE_LIMIT).read_until(b'\n', &mut line).map_err(&unreadable)?;
        let is_last = file.fill_buf().map_err(&unreadable)?.is_empty();
        let text = line.strip_prefix(BOM).unwrap_or(&line).trim_ascii();
        let stored = serde_json::from_slice::<Stored>(text).ok();
        match &stored {
            Some(stored) if stored.contains_key("error") || stored.contains_key("choices") => {
                let refused = check.line(stored, &String::from_utf8_lossy(text), whole_bytes)?.map(refusal);
                if stored.contains_key("error") {
                    deferred = deferred.or(refused);
                } else if let Some(refusal) = refused.or(deferred.take()) {
                    return Err(refusal);
                }
                lacks_line_end = !line.ends_with(b"\n");
            }
            None if is_last && is_torn(text) => break,
            None if text.is_empty() => {}
            _ => return Err(refusal("is not a result of nextok batch in UTF-8".into())),
        }
        whole_bytes += length as u64;
    }
    deferred.map_or(Ok((whole_bytes, lacks_line_end)), Err)
}

/// Whether this is the start of one of our lines. After a power cut, zeros may stand for what was not yet on disk.
fn is_torn(line: &[u8]) -> bool {
    line.iter().take_while(|&&byte| byte != 0).zip(LINE_START).all(|(byte, expected)| byte == expected)
}
