//! Keeps an engine full from a stream of jobs, and hands their results back in the order in which they came.

use std::collections::VecDeque;

use super::{Engine, Event, RequestId, Timings};
use crate::decode::{Choice, Report, Scored, Strategy};
use crate::error::Result;

/// Finished jobs wait behind a slow one. This bounds them, and so the memory.
const BATCHES_HELD: usize = 32;

pub struct Done<T> {
    pub job: T,
    pub scores: Vec<Scored>,
    pub outcome: Result<(Vec<Choice>, Timings)>,
}

struct Slot<T> {
    /// `None` once it is done.
    running: Option<RequestId>,
    done: Done<T>,
}

pub struct InOrder<T> {
    engine: Engine,
    batch_size: usize,
    slots: VecDeque<Slot<T>>,
}

impl<T> InOrder<T> {
    pub fn new(engine: Engine, batch_size: usize) -> Self {
        Self { engine, batch_size, slots: VecDeque::new() }
    }

    pub fn has_room(&self) -> bool {
        self.engine.requests() < self.batch_size && self.slots.len() < self.batch_size * BATCHES_HELD
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// A job without a strategy only keeps its place.
    pub fn push(&mut self, job: T, strategy: Option<Box<dyn Strategy>>) -> Result<()> {
        let running = strategy.map(|strategy| self.engine.submit(strategy)).transpose()?;
        self.slots.push_back(Slot { running, done: Done { job, scores: Vec::new(), outcome: Ok(Default::default()) } });
        Ok(())
    }

    /// Runs one step, and gives the tokens that it generated or scored.
    pub fn step(&mut self) -> Result<usize> {
        let mut tokens = 0;
        for event in self.engine.step()? {
            let (Event::Report(id, _) | Event::Finished(id, _)) = event;
            let Some(slot) = self.slots.iter_mut().rfind(|slot| slot.running == Some(id)) else { continue };
            match event {
                Event::Report(_, Report::Piece(piece)) => tokens += piece.token_ids.len(),
                Event::Report(_, Report::Scored(scored)) => {
                    slot.done.scores.push(scored);
                    tokens += 1;
                }
                Event::Report(..) => {}
                Event::Finished(_, outcome) => (slot.running, slot.done.outcome) = (None, outcome),
            }
        }
        Ok(tokens)
    }

    /// The oldest job, if it is done.
    pub fn pop(&mut self) -> Option<Done<T>> {
        self.slots.pop_front_if(|slot| slot.running.is_none()).map(|slot| slot.done)
    }
}
