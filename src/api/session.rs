//! Many requests on one engine. This is the only place that steps an engine.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use super::queue::{Queue, Ticket};
use super::{Prepared, Request, RequestId, ScoreRequest};
use crate::decode::{Completion, Event, Language, Scoring, Strategy, Timings};
use crate::engine::{Engine, Slot, Suspended};
use crate::error::{Error, Result, fail, fault};
use crate::runtime::Runtime;

/// Runs requests together, with continuous batching and a prefix cache.
///
/// The model runs only while the session is asked for events, on the caller's thread and the model's own. Requests may be
/// submitted and cancelled between any two events. On the CPU, a request's result does not depend on the others.
///
/// ```no_run
/// use nextok::{Event, Model};
///
/// let mut session = Model::load("gpt2")?.session();
/// for prompt in ["The sea", "The sky"] {
///     session.submit(prompt)?;
/// }
/// while let Some((id, event)) = session.next_event()? {
///     match event {
///         Event::Finished(completion) => println!("{id}: {}", completion.text()),
///         Event::Failed(why) => eprintln!("{id}: {why}"),
///         _ => {}
///     }
/// }
/// # Ok::<(), nextok::Error>(())
/// ```
pub struct Session {
    runtime: Arc<Runtime>,
    /// A prepared request must have been planned with this, or its tokens would mean nothing to the engine.
    language: Arc<Language>,
    pub(super) engine: Engine,
    batch_size: usize,
    /// The request in each of the engine's slots.
    running: BTreeMap<Slot, Ticket>,
    waiting: Queue<Work>,
    paused: Queue<Work>,
    unread: VecDeque<(RequestId, Event)>,
}

/// A request outside the batch. One that has not started is small: its filters and its text are made when it does.
enum Work {
    Generate(Prepared),
    Score(Scoring),
    Resume(Box<Suspended>),
}

/// Submitting.
impl Session {
    pub(super) fn new(runtime: &Arc<Runtime>, language: &Arc<Language>, engine: Engine, batch_size: usize) -> Self {
        Self {
            runtime: Arc::clone(runtime),
            language: Arc::clone(language),
            engine,
            batch_size,
            running: BTreeMap::new(),
            waiting: Queue::new(),
            paused: Queue::new(),
            unread: VecDeque::new(),
        }
    }

    /// Adds a request to generate. Its events are [`Event::Piece`]s, and then [`Event::Finished`] or [`Event::Failed`].
    /// One that is refused here leaves the session as it was.
    pub fn submit(&mut self, request: impl Into<Request>) -> Result<RequestId> {
        self.submit_prepared(&request.into().prepare(&self.runtime)?)
    }

    /// As [`submit`](Self::submit), for a request that this session's model has prepared.
    pub fn submit_prepared(&mut self, request: &Prepared) -> Result<RequestId> {
        if !Arc::ptr_eq(&request.plan().language, &self.language) {
            fail!(Input, "the request was prepared by another model; prepare it with this session's");
        }
        request.compile()?;
        self.engine.check_room(request.plan().footprint())?;
        Ok(self.add(request.group, Work::Generate(request.clone())))
    }

    /// Adds a request to score. Its events are [`Event::TokenScore`]s, and then [`Event::Scored`] or [`Event::Failed`].
    pub fn submit_score(&mut self, request: ScoreRequest) -> Result<RequestId> {
        let group = request.group;
        let scoring = request.strategy(&self.runtime)?;
        self.engine.check_room(scoring.footprint())?;
        Ok(self.add(group, Work::Score(scoring)))
    }

    fn add(&mut self, group: u64, work: Work) -> RequestId {
        let id = RequestId::new();
        self.waiting.push(Ticket { id, group }, work);
        self.fill_batch();
        id
    }

    /// Starts waiting requests while the batch has room.
    fn fill_batch(&mut self) {
        while self.running.len() < self.batch_size {
            let running_in = |group| self.running.values().filter(|ticket| ticket.group == group).count();
            let Some((ticket, work)) = self.waiting.pop(running_in) else { return };
            let started = match work {
                Work::Generate(request) => {
                    request.strategy().and_then(|strategy| self.engine.submit(ticket.group, strategy))
                }
                Work::Score(scoring) => self.engine.submit(ticket.group, Box::new(scoring)),
                Work::Resume(suspended) => Ok(self.engine.resume(*suspended)),
            };
            match started {
                Ok(slot) => drop(self.running.insert(slot, ticket)),
                Err(why) => self.unread.push_back((ticket.id, Event::Failed(why))),
            }
        }
    }
}

/// Reading events.
impl Session {
    /// The next event, for which the model runs as long as it must. `None` once no request is left but paused ones.
    ///
    /// # Errors
    ///
    /// As for [`step`](Self::step).
    pub fn next_event(&mut self) -> Result<Option<(RequestId, Event)>> {
        while self.unread.is_empty() && self.active_requests() > 0 {
            self.advance()?;
        }
        Ok(self.unread.pop_front())
    }

    /// Runs one pass of the model over the batch, and gives all the events that are unread. A pass is short, so this
    /// suits a caller that has other work to do between passes. A pass that only reads long prompts gives no event.
    ///
    /// # Errors
    ///
    /// A request's own failure is an event. An error here is the pass's, as when the device is out of memory. Each
    /// request that was in the batch then gets [`Event::Failed`], and the session goes on with those that were not. The
    /// same holds after a panic while a plugged-in step filters or chooses, which reaches the caller.
    pub fn step(&mut self) -> Result<Vec<(RequestId, Event)>> {
        self.advance()?;
        Ok(self.unread.drain(..).collect())
    }

    /// Submits a request and runs until it ends. Other requests go on too, and their events stay unread.
    ///
    /// After each pass, `on_step` gets the request's new pieces. If it returns false, the request is cancelled, and its
    /// completion has no choices.
    pub fn run(&mut self, request: &Prepared, on_step: impl FnMut(Vec<Event>) -> bool) -> Result<Completion> {
        let id = self.submit_prepared(request)?;
        // The caller has no id to cancel it by, so not even a panic may leave the request behind.
        let outcome = catch_unwind(AssertUnwindSafe(|| self.follow(id, on_step)));
        let timings = self.cancel(id).unwrap_or_default();
        let completion = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        Ok(completion.unwrap_or_else(|| request.without_choices(timings)))
    }

    /// Steps until the request ends, and gives its completion. `None` if `on_step` stopped it.
    fn follow(&mut self, id: RequestId, mut on_step: impl FnMut(Vec<Event>) -> bool) -> Result<Option<Completion>> {
        // The unread events before this index are known to be of other requests.
        let mut checked = 0;
        loop {
            self.advance()?;
            let (own, others): (Vec<_>, Vec<_>) = self.unread.drain(checked..).partition(|(owner, _)| *owner == id);
            self.unread.extend(others);
            checked = self.unread.len();
            let mut events = Vec::from_iter(own.into_iter().map(|(_, event)| event));
            let last = events.pop_if(|event| event.is_last());
            match (on_step(events), last) {
                (_, Some(Event::Finished(completion))) => return Ok(Some(*completion)),
                (_, Some(Event::Failed(why))) => return Err(why),
                (false, _) => return Ok(None),
                (true, _) => {}
            }
        }
    }

    fn advance(&mut self) -> Result<()> {
        self.fill_batch();
        let events = match catch_unwind(AssertUnwindSafe(|| self.engine.step())) {
            Ok(events) => events.inspect_err(|why| self.fail_batch(why))?,
            Err(panic) => {
                self.fail_batch(&fault!(Decoding, "a step panicked while this request was in the batch"));
                resume_unwind(panic)
            }
        };
        for (slot, event) in events {
            let id = self.running[&slot].id;
            if event.is_last() {
                self.running.remove(&slot);
            }
            self.unread.push_back((id, event));
        }
        Ok(())
    }

    /// After a failed pass, neither the cache nor the requests in the batch can be trusted.
    fn fail_batch(&mut self, why: &Error) {
        self.engine.restart();
        let failed = std::mem::take(&mut self.running).into_values();
        self.unread.extend(failed.map(|ticket| (ticket.id, Event::Failed(why.clone()))));
    }
}

/// Controlling requests.
impl Session {
    /// Drops a request and its unread events, and gives its timings so far. `None` if it had ended.
    pub fn cancel(&mut self, id: RequestId) -> Option<Timings> {
        self.unread.retain(|(owner, _)| *owner != id);
        match self.paused.remove(id).or_else(|| self.take_out(id))?.1 {
            Work::Resume(suspended) => Some(suspended.timings()),
            Work::Generate(_) | Work::Score(_) => Some(Timings::default()),
        }
    }

    /// Sets a request aside, as when its reader has fallen behind. It gives up its place in the batch and its cache. An
    /// id that has ended is ignored.
    pub fn pause(&mut self, id: RequestId) {
        if let Some((ticket, work)) = self.take_out(id) {
            self.paused.push(ticket, work);
        }
    }

    /// Lets a paused request go on, ahead of its group's later ones. Its result is the same as without the pause.
    pub fn resume(&mut self, id: RequestId) {
        if let Some((ticket, work)) = self.paused.remove(id) {
            self.waiting.push(ticket, work);
        }
    }

    /// Removes a request that is waiting or running.
    fn take_out(&mut self, id: RequestId) -> Option<(Ticket, Work)> {
        self.waiting.remove(id).or_else(|| {
            let (slot, ticket) = self.running.extract_if(.., |_, ticket| ticket.id == id).next()?;
            Some((ticket, Work::Resume(Box::new(self.engine.suspend(slot)?))))
        })
    }

    /// How many requests are running, or are waiting for a place in the batch. Paused ones do not count.
    pub fn active_requests(&self) -> usize {
        self.running.len() + self.waiting.len()
    }

    /// The bytes of KV cache that the running requests hold.
    pub fn cache_in_use(&self) -> usize {
        self.engine.cache_bytes_in_use()
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = f.debug_struct("Session");
        fields.field("model", &self.runtime.checkpoint.name).field("running", &self.running.len());
        fields.field("waiting", &self.waiting.len()).field("paused", &self.paused.len()).finish_non_exhaustive()
    }
}
