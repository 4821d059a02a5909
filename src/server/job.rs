//! One HTTP request's prompts on the engine's thread: those that wait, and those in the batch.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;

use super::metrics::Metrics;
use super::refusal::Refusal;
use super::request::grammar_memory;
use super::updates::{Outbox, Update};
use crate::decode::{Constraint, Plan, Plugins, Report, Scoring, Strategy};
use crate::engine::{Engine, Event, GroupId, RequestId, Suspended};
use crate::error::Result;

/// A job that may generate no more tokens than this is short.
const SHORT_TOKENS: usize = 8;

/// What is to be done with a prompt.
pub enum Task {
    Generate(Arc<Plan>),
    /// Gives the log-probabilities of the prompt's own tokens, for an echo.
    Score(Arc<Plan>),
    Resume(Box<Suspended>),
}

pub struct Job {
    pub(super) group: GroupId,
    pub(super) outbox: Outbox,
    /// Each with the index of its prompt.
    waiting: VecDeque<(usize, Task)>,
    running: BTreeMap<RequestId, usize>,
    /// A copy can take megabytes, so a prompt gets its own only when it starts.
    pub constraint: Option<Constraint>,
    /// What the account is charged for each such copy.
    constraint_bytes: usize,
    /// The request's place in the queue. It is given up when the job ends, or when its reader makes it pause.
    pub place: Option<Arc<OwnedSemaphorePermit>>,
    /// Cleared at its first token.
    pub arrived: Option<Instant>,
    pub(super) is_short: bool,
    pub(super) is_paused: bool,
    has_failed: bool,
}

impl Job {
    pub fn new(tasks: Vec<(usize, Task)>, outbox: Outbox) -> Self {
        let new_tokens = tasks.iter().map(|(_, task)| match task {
            Task::Generate(plan) => plan.limit.0 * plan.settings.beams.or(plan.settings.samples).unwrap_or(1),
            Task::Score(_) | Task::Resume(_) => 1,
        });
        Self {
            group: 0,
            outbox,
            is_short: new_tokens.sum::<usize>() <= SHORT_TOKENS,
            waiting: tasks.into(),
            running: BTreeMap::new(),
            constraint: None,
            constraint_bytes: 0,
            place: None,
            arrived: None,
            is_paused: false,
            has_failed: false,
        }
    }

    pub(super) fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub(super) fn running(&self) -> usize {
        self.running.len()
    }

    pub(super) fn is_over(&self) -> bool {
        self.has_failed || self.outbox.is_closed() || self.waiting() + self.running() == 0
    }

    pub(super) fn runs(&self, id: RequestId) -> bool {
        self.running.contains_key(&id)
    }

    /// Suspends its youngest prompts, or starts more, until `slots` of them run.
    pub(super) fn resize(&mut self, slots: usize, engine: &mut Engine) {
        while self.running.len() > slots
            && let Some((id, prompt)) = self.running.pop_last()
        {
            if let Some(suspended) = engine.suspend(id) {
                self.waiting.push_front((prompt, Task::Resume(Box::new(suspended))));
            }
        }
        while self.running.len() < slots
            && !self.has_failed
            && let Some((prompt, task)) = self.waiting.pop_front()
        {
            match self.start(task, engine) {
                Ok(id) => drop(self.running.insert(id, prompt)),
                Err(why) => self.fail(why.into()),
            }
        }
    }

    fn start(&mut self, task: Task, engine: &mut Engine) -> Result<RequestId> {
        let mut strategy: Box<dyn Strategy> = match task {
            Task::Resume(suspended) => return Ok(engine.resume(*suspended)),
            Task::Generate(plan) => {
                self.constraint_bytes = grammar_memory(&plan);
                self.outbox.account().charge(self.constraint_bytes);
                plan.strategy_under(self.constraint.as_ref().map(Constraint::deep_clone), Plugins::default())
            }
            Task::Score(plan) => {
                let scoring = Scoring::new(plan.language.isa, plan.prompt.clone(), 1, false);
                Box::new(scoring.describing(plan.settings.logprobs.unwrap_or(0)))
            }
        };
        strategy.keep_logprobs_compact();
        engine.submit_in(self.group, strategy)
    }

    pub(super) fn fail(&mut self, refusal: Refusal) {
        self.has_failed = true;
        self.place = None;
        self.outbox.refuse(refusal);
    }

    /// Passes on an event of one of its running prompts.
    pub(super) fn deliver(&mut self, event: Event, metrics: &Metrics) {
        match event {
            Event::Report(id, Report::Piece(piece)) => {
                if let Some(arrived) = self.arrived.take() {
                    metrics.first_token.observe(arrived.elapsed().as_secs_f64());
                }
                metrics.generated_tokens.inc_by(piece.token_ids.len() as u64);
                // The choice keeps its tokens and its text to its end, in vectors that may be half empty.
                self.outbox.account().charge(2 * (size_of_val(&piece.token_ids[..]) + piece.text.len()));
                if (self.outbox.streams() || !piece.compact_logprobs.is_empty())
                    && let Some(update) = Update::of_piece(piece)
                {
                    self.outbox.send(self.running[&id], update);
                }
            }
            Event::Report(id, Report::Scored(scored)) => {
                scored
                    .described
                    .into_iter()
                    .for_each(|token| self.outbox.send(self.running[&id], Update::Scored(token)));
            }
            Event::Report(..) => {}
            Event::Finished(id, outcome) => match (self.running.remove(&id), outcome) {
                (Some(prompt), Ok((choices, timings))) => {
                    self.outbox.account().refund(self.constraint_bytes);
                    // A client that has its answer may ask again at once, and must find its place free.
                    if self.is_over() {
                        self.place = None;
                    }
                    metrics.prompt_tokens.inc_by(timings.prefill_tokens as u64);
                    metrics.cached_tokens.inc_by(timings.cached_tokens as u64);
                    self.outbox.send(prompt, Update::Finished(choices, Box::new(timings)));
                }
                (_, Err(why)) => self.fail(why.into()),
                (None, Ok(_)) => {}
            },
        }
    }
}
