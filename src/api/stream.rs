//! One request, run as it is read.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use super::runtime::Runtime;
use super::{Completion, Request};
use crate::decode::{Piece, Plan, Plugins, Report};
use crate::engine::{Engine, Event, RequestId, Timings};
use crate::error::Result;

/// The pieces of a request's output as they are made. Dropping it cancels the request.
pub struct Stream {
    engine: Engine,
    id: RequestId,
    plan: Arc<Plan>,
    ready: VecDeque<Piece>,
    outcome: Option<Result<Completion>>,
    failure_was_read: bool,
}

impl Stream {
    pub(super) fn start(runtime: &Runtime, request: Request) -> Result<Self> {
        let plan = runtime.plan(&request.prompt, &[&request.settings])?;
        Self::of_plan(runtime.engine(), plan, request.plugins)
    }

    #[doc(hidden)]
    pub fn of_plan(mut engine: Engine, plan: Arc<Plan>, plugins: Plugins) -> Result<Self> {
        let id = engine.submit(plan.strategy(plugins)?)?;
        Ok(Self { engine, id, plan, ready: VecDeque::new(), outcome: None, failure_was_read: false })
    }

    /// Runs what is left of the request, and gives its whole result.
    pub fn finish(mut self) -> Result<Completion> {
        loop {
            if let Some(outcome) = self.outcome {
                return outcome;
            }
            self.step();
        }
    }

    /// Runs one step, which may give no piece. `None` once the request has ended.
    #[doc(hidden)]
    pub fn poll(&mut self) -> Option<Vec<Piece>> {
        self.outcome.is_none().then(|| {
            self.step();
            self.ready.drain(..).collect()
        })
    }

    #[doc(hidden)]
    pub fn cancel(mut self) -> Timings {
        self.engine.cancel(self.id).unwrap_or_default()
    }

    fn step(&mut self) {
        let events = self.engine.step().unwrap_or_else(|why| vec![Event::Finished(self.id, Err(why))]);
        for event in events {
            match event {
                Event::Report(_, Report::Piece(piece)) => self.ready.push_back(piece),
                Event::Report(..) => {}
                Event::Finished(_, outcome) => {
                    self.outcome =
                        Some(outcome.map(|(choices, timings)| Completion::new(&self.plan, choices, timings)));
                }
            }
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Stream").field("seed", &self.plan.seed).finish_non_exhaustive()
    }
}

impl Iterator for Stream {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        while self.ready.is_empty() && self.outcome.is_none() {
            self.step();
        }
        self.ready.pop_front().map(Ok).or_else(|| {
            let failure = self.outcome.as_ref()?.as_ref().err()?;
            (!std::mem::replace(&mut self.failure_was_read, true)).then(|| Err(failure.clone()))
        })
    }
}
