//! Runs a file's rows through one engine, and writes a line for each, in order, as soon as it is ready.

use std::io::Write;

use serde::Serialize;
use serde_json::value::RawValue;

use super::runtime::Runtime;
use crate::decode::Strategy;
use crate::engine::{Done, InOrder};
use crate::error::{Error, Result, error};
use crate::rows::{Cell, Feed, Next, Row};

/// What a command does with each row.
pub trait Work {
    type Job;

    /// Whether the row is this run's to do.
    fn wants(&self, _row: &Row) -> bool {
        true
    }

    /// An error spoils only this row.
    fn start(&mut self, id: &Cell, row: Row) -> Result<(Self::Job, Box<dyn Strategy>), String>;

    /// The row's line of JSON.
    fn finish(&self, id: &RawValue, done: Done<Self::Job>) -> Result<String>;
}

/// The line of a row that failed.
#[derive(Serialize)]
pub struct Failure<'a> {
    pub id: &'a RawValue,
    pub line: u64,
    pub error: &'a str,
}

#[derive(Debug, Clone, Default)]
pub struct Tally {
    /// Written, whether they failed or not.
    pub rows: u64,
    pub failed: u64,
    /// The line and the cause.
    pub first_failure: Option<(u64, String)>,
    /// Generated or scored.
    pub tokens: u64,
}

impl Tally {
    pub fn count_failure(&mut self, line: u64, why: &str) {
        self.failed += 1;
        self.first_failure.get_or_insert_with(|| (line, why.to_owned()));
    }
}

/// Why a run ended early. Every line before that point is whole, unless writing failed.
#[derive(Debug)]
pub enum Halt {
    Failed(Error),
    Writing(std::io::Error),
    Asked,
}

impl From<Error> for Halt {
    fn from(why: Error) -> Self {
        Self::Failed(why)
    }
}

pub struct Pipeline<'a> {
    pub runtime: &'a Runtime,
    pub batch_size: usize,
    pub output: &'a mut dyn Write,
    pub tally: &'a mut Tally,
    /// Called after each step. The run goes on while it says so.
    pub watch: &'a mut dyn FnMut(&Tally) -> bool,
}

struct Ticket<J> {
    id: Box<RawValue>,
    line: u64,
    job: Result<J, String>,
}

impl Pipeline<'_> {
    pub fn run<W: Work>(mut self, feed: &Feed, work: &mut W) -> Result<(), Halt> {
        let mut jobs = InOrder::new(self.runtime.engine_for(self.batch_size), self.batch_size);
        // The rows before a fault in the file are still finished.
        let mut input_end = None;
        loop {
            if input_end.is_none() {
                input_end = admit(feed, work, &mut jobs).transpose();
            }
            self.tally.tokens += jobs.step()? as u64;
            self.write_ready(work, &mut jobs)?;
            if let Some(end) = input_end.take_if(|_| jobs.is_empty()) {
                return Ok(end.and_then(|()| feed.confirm_unchanged())?);
            }
            if !(self.watch)(self.tally) {
                return Err(Halt::Asked);
            }
        }
    }

    fn write_ready<W: Work>(&mut self, work: &W, jobs: &mut InOrder<Ticket<W::Job>>) -> Result<(), Halt> {
        while let Some(Done { job: Ticket { id, line, job }, scores, outcome }) = jobs.pop() {
            let finished =
                job.and_then(|job| work.finish(&id, Done { job, scores, outcome }).map_err(|why| why.to_string()));
            let text = finished.unwrap_or_else(|why| {
                let error = &why.replace('`', "");
                self.tally.count_failure(line, error);
                json_line(&Failure { id: &id, line, error })
            });
            self.output.write_all(text.as_bytes()).and_then(|()| self.output.flush()).map_err(Halt::Writing)?;
            self.tally.rows += 1;
        }
        Ok(())
    }
}

/// Starts rows while there is room. `Some` at the end of the input.
fn admit<W: Work>(feed: &Feed, work: &mut W, jobs: &mut InOrder<Ticket<W::Job>>) -> Result<Option<()>> {
    while jobs.has_room() {
        let mut row = match feed.next(jobs.is_empty())? {
            Next::Row(row) if work.wants(&row) => row,
            Next::Row(_) => continue,
            Next::NotYet => break,
            Next::End => return Ok(Some(())),
        };
        let (id, line) = (row.take_id(), row.line);
        let (job, strategy) = match work.start(&id, row) {
            Ok((job, strategy)) => (Ok(job), Some(strategy)),
            Err(why) => (Err(why), None),
        };
        // A row beyond the cache's budget ends the run: an error row would make the output depend on the budget.
        let pushed = jobs.push(Ticket { id: id.json(), line, job }, strategy);
        pushed.map_err(|why| error(why.kind(), format!("line {line}: {why}")))?;
    }
    Ok(None)
}

pub fn json_line(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("results have text keys and cannot fail to serialise") + "\n"
}
