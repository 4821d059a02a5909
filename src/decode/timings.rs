//! Where one request's time went.

use serde::Serialize;

/// Where a request's time went. Prefill ends with the first token, and decoding is the steps after it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Timings {
    /// Prompt tokens that were found in the cache.
    pub cached_tokens: usize,
    /// Prompt tokens that were computed.
    pub prefill_tokens: usize,
    /// The time from when the request entered the batch to its first token.
    pub prefill_ms: f64,
    /// The rate of the prompt tokens that were computed.
    pub prefill_tokens_per_s: f64,
    /// Passes of the model. Each adds a token to every sample or beam that is still going, or more if guesses hold.
    pub decode_steps: usize,
    /// The number of those steps, plus for each step the most guesses that one sample had accepted.
    pub decode_tokens: usize,
    /// Guesses that were checked, for all samples.
    pub drafted_tokens: usize,
    /// The guesses that were right.
    pub accepted_tokens: usize,
    /// The time from the first token to the last.
    pub decode_ms: f64,
    /// The rate of `decode_tokens`, or 0 if there was no step.
    pub decode_tokens_per_s: f64,
    /// The part of both phases that went into choosing tokens.
    pub sampling_ms: f64,
}
