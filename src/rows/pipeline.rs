//! Runs a file's rows through one session, and writes a line for each, in order, as soon as it is ready.

use std::collections::VecDeque;
use std::io::Write;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::{Cell, Feed, Next, Row};
use crate::error::error;
use crate::record::json_line;
use crate::{Error, ErrorKind, Event, Model, RequestId, Result, Session, SessionOptions};

/// Finished rows wait in memory behind a slow one. At most this many batches of rows are held.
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
    /// The first failed row's line in the input, and why it failed.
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
    /// Called after each step. The run stops if it returns false.
    pub watch: &'a mut dyn FnMut(&Tally) -> bool,
}

/// A row whose line has not been written yet.
struct Pending<J> {
    id: Box<RawValue>,
    row: Row,
    /// Its job and its request, or why it was refused.
    started: Result<(J, RequestId)>,
    last_event: Option<Event>,
}

impl<J> Pending<J> {
    fn has_request(&self, id: RequestId) -> bool {
        matches!(self.started, Ok((_, request)) if request == id)
    }

    fn has_ended(&self) -> bool {
        self.started.is_err() || self.last_event.is_some()
    }
}

impl Pipeline<'_> {
    pub fn run<W: Work>(mut self, feed: &Feed, work: &mut W) -> Result<(), Halt> {
        let mut session = self.model.session_with(&SessionOptions::default().batch_size(self.batch_size));
        let mut queue = VecDeque::<Pending<W::Job>>::new();
        // Set at the end of the input, or at an error in it. Either way, the rows before that are finished first.
        let mut input_end = None;
        loop {
            if input_end.is_none() {
                input_end = self.admit(feed, work, &mut session, &mut queue).transpose();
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
                if event.is_last()
                    && let Some(pending) = queue.iter_mut().rfind(|pending| pending.has_request(id))
                {
                    pending.last_event = Some(event);
                }
            }
            self.write_ready(work, &mut queue)?;
            if let Some(end) = input_end.take_if(|_| queue.is_empty()) {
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
        queue: &mut VecDeque<Pending<W::Job>>,
    ) -> Result<Option<()>> {
        while session.active_requests() < self.batch_size && queue.len() < self.batch_size * BATCHES_HELD {
            let row = match feed.next(queue.is_empty())? {
                Next::Row(row) if work.wants(&row) => row,
                Next::Row(_) => continue,
                Next::NotYet => break,
                Next::End => return Ok(Some(())),
            };
            let (mut rest, line) = (row.clone(), row.line);
            let id = rest.take_id();
            let started = match work.start(session, &id, rest) {
                // A row beyond the cache's budget ends the run: an error row would make the output depend on the budget.
                Err(why) if why.kind() == ErrorKind::Memory => return Err(why.prefixed(format!("line {line}: "))),
                started => started,
            };
            queue.push_back(Pending { id: id.json(), row, started, last_event: None });
        }
        Ok(None)
    }

    /// Writes the lines of the rows that have ended, up to the first that has not.
    fn write_ready<W: Work>(&mut self, work: &mut W, queue: &mut VecDeque<Pending<W::Job>>) -> Result<(), Halt> {
        while let Some(Pending { id, row, started, last_event }) = queue.pop_front_if(|first| first.has_ended()) {
            let outcome = started.and_then(|(job, _)| match last_event.expect("its request has ended") {
                Event::Failed(why) => Err(why),
                last => Ok(work.line(&id, job, last)),
            });
            let text = outcome.unwrap_or_else(|why| {
                let error = &why.with_bare_options();
                self.tally.count_failure(row.line, error);
                json_line(&Failure { id: &id, line: row.line, error, others: work.failure_fields(&row, error) })
            });
            self.output.write_all(text.as_bytes()).and_then(|()| self.output.flush()).map_err(Halt::Writing)?;
            self.tally.rows += 1;
            work.written(&row, &text)?;
        }
        Ok(())
    }
}
