//! Hands back the outcomes of a session's requests in the order in which they came.

use std::collections::VecDeque;

use crate::{Event, RequestId};

pub struct InOrder<T> {
    entries: VecDeque<Entry<T>>,
}

struct Entry<T> {
    ticket: T,
    state: State,
}

enum State {
    Running(RequestId),
    /// It holds the request's last event.
    Ended(Event),
}

impl<T> InOrder<T> {
    pub fn new() -> Self {
        Self { entries: VecDeque::new() }
    }

    /// Counts those that have ended too, until they are taken.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// A request that was refused keeps its place too.
    pub fn push(&mut self, ticket: T, submitted: crate::Result<RequestId>) {
        let state = submitted.map_or_else(|why| State::Ended(Event::Failed(why)), State::Running);
        self.entries.push_back(Entry { ticket, state });
    }

    pub fn end(&mut self, id: RequestId, last: Event) {
        let is_its = |entry: &&mut Entry<T>| matches!(entry.state, State::Running(running) if running == id);
        if let Some(entry) = self.entries.iter_mut().rfind(is_its) {
            entry.state = State::Ended(last);
        }
    }

    /// The oldest request's ticket and last event, if it has ended.
    pub fn pop(&mut self) -> Option<(T, Event)> {
        match self.entries.pop_front()? {
            Entry { ticket, state: State::Ended(last) } => Some((ticket, last)),
            running => {
                self.entries.push_front(running);
                None
            }
        }
    }
}
