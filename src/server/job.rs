//! One HTTP request's prompts on the session's thread: those that wait, and those in the batch.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;

use super::channel::Outbox;
use super::log::Entry;
use super::memory;
use super::metrics::Metrics;
use crate::openai::refusal::Refusal;
use crate::{Event, Prepared, RequestId, Result, ScoreRequest, Session, Timings};

/// A job that may generate no more tokens than this is short.
const SHORT_TOKENS: usize = 8;

/// What is to be done with a prompt.
pub enum Task {
    Generate(Prepared),
    /// Gives the log-probabilities of the prompt's own tokens, for an echo.
    Score(Prepared),
    /// Goes on with a prompt that is paused in the session.
    Resume(RequestId),
}

pub struct Job {
    pub(super) group: u64,
    pub(super) outbox: Outbox,
    /// The tasks that are not in the batch, each with the index of its prompt.
    waiting: VecDeque<(usize, Task)>,
    running: BTreeMap<RequestId, usize>,
    /// What the account is charged for each prompt that has started, since it then has its own copy of the grammar.
    constraint_bytes: usize,
    /// The request's place in the queue. It is given up when the job ends, or when its reader makes it pause.
    pub permit: Option<Arc<OwnedSemaphorePermit>>,
    /// When the request arrived. It is cleared at the first token.
    pub arrived: Option<Instant>,
    pub(super) log: Option<Arc<Entry>>,
    pub(super) is_short: bool,
    pub(super) is_paused: bool,
    has_failed: bool,
}

impl Job {
    pub fn new(tasks: Vec<(usize, Task)>, outbox: Outbox) -> Self {
        let new_tokens = tasks.iter().map(|(_, task)| match task {
            Task::Generate(request) => request.max_tokens() * request.branches(),
            Task::Score(_) | Task::Resume(_) => 1,
        });
        Self {
            group: 0,
            outbox,
            is_short: new_tokens.sum::<usize>() <= SHORT_TOKENS,
            waiting: tasks.into(),
            running: BTreeMap::new(),
            constraint_bytes: 0,
            permit: None,
            arrived: None,
            log: None,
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

    pub(super) fn unfinished(&self) -> usize {
        self.waiting() + self.running()
    }

    pub(super) fn is_over(&self) -> bool {
        self.has_failed || self.outbox.is_closed() || self.unfinished() == 0
    }

    pub(super) fn runs(&self, id: RequestId) -> bool {
        self.running.contains_key(&id)
    }

    /// Pauses its youngest prompts, or starts more, until `slots` of them run.
    pub(super) fn resize(&mut self, slots: usize, session: &mut Session) {
        while self.running.len() > slots
            && let Some((id, prompt)) = self.running.pop_last()
        {
            session.pause(id);
            self.waiting.push_front((prompt, Task::Resume(id)));
        }
        while self.running.len() < slots
            && !self.has_failed
            && let Some((prompt, task)) = self.waiting.pop_front()
        {
            match self.start(task, session) {
                Ok(id) => drop(self.running.insert(id, prompt)),
                Err(why) => self.fail(why.into()),
            }
        }
    }

    fn start(&mut self, task: Task, session: &mut Session) -> Result<RequestId> {
        match task {
            Task::Resume(id) => {
                session.resume(id);
                Ok(id)
            }
            Task::Generate(request) => {
                self.constraint_bytes = memory::of_grammar(&request);
                self.outbox.account().charge(self.constraint_bytes);
                session.submit_prepared(&request.group(self.group))
            }
            Task::Score(request) => {
                let (first, rest) = request.prompt().split_at(1);
                let alternatives = request.settings().logprobs.unwrap_or(0);
                session.submit_score(ScoreRequest::tokens(first, rest).alternatives(alternatives).group(self.group))
            }
        }
    }

    /// Takes all its prompts out of the session, the paused ones too.
    pub(super) fn cancel(self, session: &mut Session) {
        if let Some(entry) = self.log.as_ref().filter(|_| !self.has_failed && self.unfinished() > 0) {
            entry.facts.lock().reason = Some("the client left".into());
        }
        let paused =
            self.waiting.iter().filter_map(|(_, task)| if let Task::Resume(id) = task { Some(id) } else { None });
        self.running.keys().chain(paused).for_each(|&id| _ = session.cancel(id));
    }

    pub(super) fn fail(&mut self, refusal: Refusal) {
        self.has_failed = true;
        self.permit = None;
        self.log.iter().for_each(|entry| entry.facts.lock().reason = Some(refusal.reason()));
        self.outbox.refuse(refusal);
    }

    /// Passes on an event of one of its running prompts.
    pub(super) fn deliver(&mut self, id: RequestId, event: Event, metrics: &Metrics) {
        let prompt = self.running[&id];
        if event.is_last() {
            self.running.remove(&id);
        }
        match &event {
            Event::Piece(piece) => {
                if let Some(arrived) = self.arrived.take() {
                    metrics.first_token.observe(arrived.elapsed().as_secs_f64());
                }
                metrics.generated_tokens.inc_by(piece.token_ids.len() as u64);
                self.log.iter().for_each(|entry| entry.add_tokens(piece.token_ids.len()));
                // The choice keeps its tokens and its text to its end, in vectors that may be half empty.
                self.outbox.account().charge(2 * (size_of_val(&piece.token_ids[..]) + memory::of_text(piece)));
                let has_text_to_stream = self.outbox.streams() && memory::of_text(piece) > 0;
                if !has_text_to_stream && piece.compact_logprobs.is_empty() {
                    return;
                }
            }
            Event::Finished(completion) => self.end_prompt(&completion.timings, metrics),
            Event::Scored(score) => self.end_prompt(&score.timings, metrics),
            Event::Failed(why) => return self.fail(why.clone().into()),
            _ => {}
        }
        self.outbox.send(prompt, event);
    }

    fn end_prompt(&mut self, timings: &Timings, metrics: &Metrics) {
        self.outbox.account().refund(self.constraint_bytes);
        // A client that has its answer may ask again at once, and must find its place free.
        if self.is_over() {
            self.permit = None;
        }
        self.log.iter().for_each(|entry| entry.facts.lock().cached_tokens += timings.cached_tokens);
        metrics.prompt_tokens.inc_by(timings.prefill_tokens as u64);
        metrics.cached_tokens.inc_by(timings.cached_tokens as u64);
    }
}
