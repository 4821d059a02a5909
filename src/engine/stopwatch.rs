//! Measures one request's [`Timings`].

use std::ops::Range;
use std::time::Duration;

use crate::decode::Timings;

#[derive(Default)]
pub struct Stopwatch {
    started: Duration,
    /// When the first and the latest token came.
    tokens_at: Option<(Duration, Duration)>,
    sampling: Duration,
    /// How far into its prompt the request has ever come. What it finds again after a preemption was not a cache hit.
    reached: usize,
    cached_tokens: usize,
    prefill_tokens: usize,
    decode_steps: usize,
    decode_tokens: usize,
    drafted_tokens: usize,
    accepted_tokens: usize,
    most_accepted_in_step: usize,
}

impl Stopwatch {
    pub fn start(now: Duration) -> Self {
        Self { started: now, ..Self::default() }
    }

    pub fn has_prefilled(&self) -> bool {
        self.tokens_at.is_some()
    }

    /// These positions are computed, and those before them are in the cache.
    pub fn count(&mut self, computed: Range<usize>) {
        if !self.has_prefilled() {
            self.cached_tokens += computed.start.saturating_sub(self.reached);
            self.prefill_tokens += computed.len();
            self.reached = self.reached.max(computed.end);
        }
    }

    pub fn count_draft(&mut self, drafted: usize, accepted: usize) {
        self.drafted_tokens += drafted;
        self.accepted_tokens += accepted;
        self.most_accepted_in_step = self.most_accepted_in_step.max(accepted);
    }

    /// A step gave the request logits.
    pub fn lap(&mut self, now: Duration, sampling: Duration) {
        self.decode_steps += usize::from(self.has_prefilled());
        self.decode_tokens += usize::from(self.has_prefilled()) + std::mem::take(&mut self.most_accepted_in_step);
        self.tokens_at.get_or_insert((now, now)).1 = now;
        self.sampling += sampling;
    }

    pub fn read(&self) -> Timings {
        let (first, last) = self.tokens_at.unwrap_or((self.started, self.started));
        let (prefill, decode) = (first - self.started, last - first);
        let milliseconds = |time: Duration| time.as_nanos() as f64 / 1e6;
        let rate =
            |count: usize, time: Duration| if time.is_zero() { 0.0 } else { count as f64 * 1e3 / milliseconds(time) };
        Timings {
            cached_tokens: self.cached_tokens,
            prefill_tokens: self.prefill_tokens,
            prefill_ms: milliseconds(prefill),
            prefill_tokens_per_s: rate(self.prefill_tokens, prefill),
            decode_steps: self.decode_steps,
            decode_tokens: self.decode_tokens,
            drafted_tokens: self.drafted_tokens,
            accepted_tokens: self.accepted_tokens,
            decode_ms: milliseconds(decode),
            decode_tokens_per_s: rate(self.decode_tokens, decode),
            sampling_ms: milliseconds(self.sampling),
        }
    }
}
