//! Runs a file's rows through one session, and writes a line for each, in order, as soon as it is ready.

use std::io::Write;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::in_order::InOrder;
use super::{Cell, Feed, Next, Row};
use crate::error::error;
use crate::record::json_line;
use crate::{Error, ErrorKind, Event, Model, RequestId, Result, Session, SessionOptions};

/// Finished rows wait behind a slow one. This bounds them, and so the memory.
const BATCHES_HELD: usize = 32;

/// What a command does with each row.
pub trait Work {
    /// What it needs of a row to write the row's line.
    type Job;

    /// Whether the row is this run's to do.
    fn wants(&self, _row: &Row) -> bool {
        true
    }

    /// Submits the row's request.
    fn start(&mut self, session: &mut Session, id: &Cell, row: Row) -> Result<(Self::Job, RequestId)>;

    /// The line of JSON for a row whose request ended with this event, which is not a failure.
    fn line(&self, id: &RawValue, job: Self::Job, last: Event) -> String;

    /// Further fields for the line of a row that failed.
    fn failure_fields(&self, _row: &Row, _why: &str) -> Map<String, Value> {
        Map::new()
    }

    /// Sees each row as it was read, with the line that has been written for it.
    fn written(&mut self, _row: &Row, _line: &str) -> Result<()> {
        Ok(())
    }

    /// What the summary says after its counts of rows and failures.
    fn summary(&self) -> String {
        String::new()
    }
}

/// For `map_err`: why a row cannot be used.
pub fn bad_row(why: String) -> Error {
    error(ErrorKind::Input, why)
}

/// The line of a row that failed.
#[derive(Serialize)]
struct Failure<'a> {
    id: &'a RawValue,
    line: u64,
    error: &'a str,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Debug, Clone, Default)]
pub struct Tally {
    /// The rows that were written, whether they failed or not.
    pub rows: u64,
    pub failed: u64,
    /// Its line in the input, and its cause.
    pub first_failure: Option<(u64, String)>,
    /// The tokens that were generated or scored. For labels, those of the prompts that were computed.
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
    /// `watch` said to stop.
    Asked,
}

impl From<Error> for Halt {
    fn from(why: Error) -> Self {
        Self::Failed(why)
    }
}

pub struct Pipeline<'a> {
    pub model: &'a Model,
    pub batch_size: usize,
    pub output: &'a mut dyn Write,
    pub tally: &'a mut Tally,
    /// Called after each step. The run goes on while it says so.
    pub watch: &'a mut dyn FnMut(&Tally) -> bool,
}

struct Ticket<J> {
    id: Box<RawValue>,
    row: Row,
    /// `None` if the row was refused.
    job: Option<J>,
}

impl Pipeline<'_> {
    pub fn run<W: Work>(mut self, feed: &Feed, work: &mut W) -> Result<(), Halt> {
        let mut session = self.model.session_with(&SessionOptions::default().batch_size(self.batch_size));
        let mut tickets = InOrder::new();
        // The rows before a fault in the file are still finished.
        let mut input_end = None;
        loop {
            if input_end.is_none() {
                input_end = self.admit(feed, work, &mut session, &mut tickets).transpose();
            }
            for (id, event) in session.step()? {
                self.tally.tokens += match &event {
                    Event::Piece(piece) => piece.token_ids.len() as u64,
                    Event::TokenScore(_) => 1,
                    Event::Finished(labelled) if labelled.label_mass.is_some() => {
                        labelled.timings.prefill_tokens as u64
                    }
                    _ => 0,
                };
                if event.is_last() {
                    tickets.end(id, event);
                }
            }
            self.write_ready(work, &mut tickets)?;
            if let Some(end) = input_end.take_if(|_| tickets.is_empty()) {
                return Ok(end.and_then(|()| feed.confirm_unchanged())?);
            }
            if !(self.watch)(self.tally) {
                return Err(Halt::Asked);
            }
        }
    }

    /// Starts rows while there is room. `Some` at the end of the input.
    fn admit<W: Work>(
        &self,
        feed: &Feed,
        work: &mut W,
        session: &mut Session,
        tickets: &mut InOrder<Ticket<W::Job>>,
    ) -> Result<Option<()>> {
        while session.active_requests() < self.batch_size && tickets.len() < self.batch_size * BATCHES_HELD {
            let row = match feed.next(tickets.is_empty())? {
                Next::Row(row) if work.wants(&row) => row,
                Next::Row(_) => continue,
                Next::NotYet => break,
                Next::End => return Ok(Some(())),
            };
            let (mut rest, line) = (row.clone(), row.line);
            let id = rest.take_id();
            let (job, submitted) = match work.start(session, &id, rest) {
                Ok((job, request)) => (Some(job), Ok(request)),
                // A row beyond the cache's budget ends the run: an error row would make the output depend on the budget.
                Err(why) if why.kind() == ErrorKind::Memory => return Err(why.prefixed(format!("line {line}: "))),
                Err(why) => (None, Err(why)),
            };
            tickets.push(Ticket { id: id.json(), row, job }, submitted);
        }
        Ok(None)
    }

    fn write_ready<W: Work>(&mut self, work: &mut W, tickets: &mut InOrder<Ticket<W::Job>>) -> Result<(), Halt> {
        while let Some((Ticket { id, row, job }, last)) = tickets.pop() {
            let text = match last {
                Event::Failed(why) => {
                    let error = &why.with_bare_options();
                    self.tally.count_failure(row.line, error);
                    json_line(&Failure { id: &id, line: row.line, error, others: work.failure_fields(&row, error) })
                }
                last => work.line(&id, job.expect("a row that was refused has failed"), last),
            };
            self.output.write_all(text.as_bytes()).and_then(|()| self.output.flush()).map_err(Halt::Writing)?;
            self.tally.rows += 1;
            work.written(&row, &text)?;
        }
        Ok(())
    }
}
