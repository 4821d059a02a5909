//! The one thread that runs the engine. It never waits for a client.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use super::metrics::Metrics;
use super::refusal::Refusal;
use crate::api::runtime::Runtime;
use crate::decode::{Choice, Piece, Report, Strategy, TokenLogprob};
use crate::engine::{Engine, Event, RequestId, Timings};
use crate::error::{Error, ErrorKind};

pub enum Update {
    Piece(Piece),
    /// Of a prompt's token.
    Scored(TokenLogprob),
    Finished(Vec<Choice>, Timings),
}

/// An update, and the index of the prompt that it is for.
pub type Delivery = Result<(usize, Update), Refusal>;

/// Where one prompt's updates go. A client that has left has closed it.
pub struct Ticket {
    pub prompt: usize,
    pub updates: UnboundedSender<Delivery>,
    pub wants_pieces: bool,
    /// Cleared at its first token.
    pub arrived: Option<Instant>,
    /// The request's place in the queue, which is free once its last prompt is done.
    pub _place: Arc<OwnedSemaphorePermit>,
}

pub type Job = (Ticket, Box<dyn Strategy>);

impl Ticket {
    fn send(&self, update: Result<Update, Refusal>) {
        self.updates.send(update.map(|update| (self.prompt, update))).ok();
    }
}

struct Worker<'a> {
    engine: Engine,
    metrics: &'a Metrics,
    waiting: VecDeque<Job>,
    running: BTreeMap<RequestId, Ticket>,
}

/// Returns once every sender is gone and nothing is left to do.
pub fn run(runtime: &Runtime, batch_size: usize, jobs: &Receiver<Job>, metrics: &Metrics) {
    let engine = runtime.engine_for(batch_size);
    let mut worker = Worker { engine, metrics, waiting: VecDeque::new(), running: BTreeMap::new() };
    loop {
        if worker.running.is_empty() && worker.waiting.is_empty() {
            let Ok(job) = jobs.recv() else { return };
            worker.waiting.push_back(job);
        }
        worker.waiting.extend(jobs.try_iter());
        worker.admit(batch_size);
        worker.publish();
        let events = worker.engine.step().unwrap_or_else(|why| {
            worker.engine = runtime.engine_for(batch_size);
            std::mem::take(&mut worker.running).values().for_each(|ticket| ticket.send(Err(broken(&why))));
            Vec::new()
        });
        worker.deliver(events);
    }
}

fn broken(why: &Error) -> Refusal {
    let code = if why.kind() == ErrorKind::Memory { "out_of_memory" } else { "device_failed" };
    Refusal::new(axum::http::StatusCode::INTERNAL_SERVER_ERROR, code, why.to_string().replace('`', ""))
}

impl Worker<'_> {
    fn admit(&mut self, batch_size: usize) {
        self.waiting.retain(|(ticket, _)| !ticket.updates.is_closed());
        self.running.retain(|&id, ticket| !ticket.updates.is_closed() || self.engine.cancel(id).is_none());
        while self.running.len() < batch_size
            && let Some((ticket, strategy)) = self.waiting.pop_front()
        {
            match self.engine.submit(strategy) {
                Ok(id) => drop(self.running.insert(id, ticket)),
                Err(why) => ticket.send(Err(why.into())),
            }
        }
    }

    fn publish(&self) {
        self.metrics.waiting.set(self.waiting.len() as i64);
        self.metrics.running.set(self.engine.requests() as i64);
        self.metrics.cache_bytes.set(self.engine.cache_bytes_in_use() as i64);
    }

    fn deliver(&mut self, events: Vec<Event>) {
        // First, so that a client that has its answer sees its blocks free.
        self.publish();
        for event in events {
            let (Event::Report(id, _) | Event::Finished(id, _)) = event;
            let Some(ticket) = self.running.get_mut(&id) else { continue };
            match event {
                Event::Report(_, Report::Piece(piece)) => {
                    ticket
                        .arrived
                        .take()
                        .inspect(|arrived| self.metrics.first_token.observe(arrived.elapsed().as_secs_f64()));
                    self.metrics.generated_tokens.inc_by(piece.token_ids.len() as u64);
                    if ticket.wants_pieces {
                        ticket.send(Ok(Update::Piece(piece)));
                    }
                }
                Event::Report(_, Report::Scored(scored)) => {
                    scored.described.into_iter().for_each(|token| ticket.send(Ok(Update::Scored(token))))
                }
                Event::Report(..) => {}
                Event::Finished(_, outcome) => {
                    if let Ok((_, timings)) = &outcome {
                        self.metrics.prompt_tokens.inc_by(timings.prefill_tokens as u64);
                        self.metrics.cached_tokens.inc_by(timings.cached_tokens as u64);
                    }
                    ticket.send(
                        outcome.map(|(choices, timings)| Update::Finished(choices, timings)).map_err(Refusal::from),
                    );
                    self.running.remove(&id);
                }
            }
        }
    }
}
