//! The requests that wait for a place in a session's batch.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

/// Names a request. No two in a program are equal, and later requests have greater ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(u64);

impl RequestId {
    pub(super) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A request and its group.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub id: RequestId,
    pub group: u64,
}

pub struct Queue<T> {
    /// No group in here is empty.
    groups: BTreeMap<u64, BTreeMap<RequestId, T>>,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self { groups: BTreeMap::new() }
    }

    pub fn len(&self) -> usize {
        self.groups.values().map(BTreeMap::len).sum()
    }

    pub fn push(&mut self, Ticket { id, group }: Ticket, work: T) {
        self.groups.entry(group).or_default().insert(id, work);
    }

    /// Takes the oldest request among the groups that have the fewest `running`.
    pub fn pop(&mut self, running: impl Fn(u64) -> usize) -> Option<(Ticket, T)> {
        let oldest = self.groups.iter().filter_map(|(&group, own)| Some(Ticket { id: *own.keys().next()?, group }));
        self.take(oldest.min_by_key(|ticket| (running(ticket.group), ticket.id))?)
    }

    pub fn remove(&mut self, id: RequestId) -> Option<(Ticket, T)> {
        let (&group, _) = self.groups.iter().find(|(_, own)| own.contains_key(&id))?;
        self.take(Ticket { id, group })
    }

    fn take(&mut self, ticket: Ticket) -> Option<(Ticket, T)> {
        let own = self.groups.get_mut(&ticket.group)?;
        let work = own.remove(&ticket.id)?;
        if own.is_empty() {
            self.groups.remove(&ticket.group);
        }
        Some((ticket, work))
    }
}
