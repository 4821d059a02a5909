//! Counts the memory that requests hold outside the KV cache: their bodies, their plans and their unsent answers.
//!
//! Requests that have not started, and streams, which can pause, may fill half of the budget. The other half is for
//! answers that must be whole before they are sent. A small request is never held back.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use axum::http::StatusCode;

use crate::error::byte_size;
use crate::openai::refusal::Refusal;

/// A request that holds no more than this is small. The limit on connections bounds how many there are.
pub const SMALL_BYTES: usize = 64 << 10;

pub struct Budget {
    limit: usize,
    used: AtomicUsize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }

    pub fn open_account(self: &Arc<Self>) -> Arc<Account> {
        Arc::new(Account { budget: Arc::clone(self), held: AtomicUsize::new(0) })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn is_half_spent(&self) -> bool {
        self.used() > self.limit / 2
    }

    pub fn is_spent(&self) -> bool {
        self.used() > self.limit
    }
}

/// What one request holds. Dropping it gives all of that back.
pub struct Account {
    budget: Arc<Budget>,
    held: AtomicUsize,
}

impl Account {
    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    pub fn charge(&self, bytes: usize) {
        self.budget.used.fetch_add(bytes, Relaxed);
        self.held.fetch_add(bytes, Relaxed);
    }

    /// Gives back so many bytes, or all that it holds if that is less.
    pub fn refund(&self, bytes: usize) {
        let (Ok(held) | Err(held)) = self.held.fetch_update(Relaxed, Relaxed, |held| Some(held.saturating_sub(bytes)));
        self.budget.used.fetch_sub(held.min(bytes), Relaxed);
    }

    /// Charges for a request that has not started, or refuses it.
    pub fn admit(&self, bytes: usize) -> Result<(), Refusal> {
        self.charge(bytes);
        match self.held() > SMALL_BYTES && self.budget.is_half_spent() {
            true => Err(self.evict()),
            false => Ok(()),
        }
    }

    /// Gives back all that it holds, and says why the request ends. One that holds more than half of the budget is at
    /// fault itself. Any other may fit later.
    pub fn evict(&self) -> Refusal {
        let (held, most) = (self.held(), self.budget.limit / 2);
        self.refund(held);
        if held > most {
            let message = format!(
                "the request and its answer need more than the server's limit of {} of memory; \
                 ask for fewer prompts, choices, tokens or log-probabilities, or stream the answer",
                byte_size(most)
            );
            return Refusal::new(StatusCode::BAD_REQUEST, "memory_limit_exceeded", message);
        }
        let message = "other requests hold the memory that this one needs; try again shortly";
        Refusal::new(StatusCode::TOO_MANY_REQUESTS, "memory_full", message)
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.refund(usize::MAX);
    }
}
