//! A token's log-probability and its alternatives.
//!
//! A [`TokenLogprob`] holds every token's text, which takes about fifteen times the memory of a [`CompactLogprob`]. So
//! decoding keeps the compact form, and adds the texts only for a caller that wants them.

use std::sync::Arc;

use serde::Serialize;

use super::ranking::best;
use crate::kernels::scan;
use crate::kernels::simd::Isa;
use crate::text::Vocabulary;

/// A chosen token under the model's own distribution, before any filter.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TokenLogprob {
    /// The token's id.
    pub id: u32,
    /// Its bytes as text, with U+FFFD for part of a character.
    pub text: String,
    /// Its exact bytes.
    pub bytes: Vec<u8>,
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// The likeliest tokens of that step, best first.
    pub top: Vec<Alternative>,
}

/// A token that could have been chosen.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Alternative {
    /// The token's id.
    pub id: u32,
    /// Its bytes as text, with U+FFFD for part of a character.
    pub text: String,
    /// Its exact bytes.
    pub bytes: Vec<u8>,
    /// The natural logarithm of its probability.
    pub logprob: f32,
}

/// A [`TokenLogprob`] without the tokens' texts. See [`Request::compact_logprobs`](crate::Request::compact_logprobs).
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct CompactLogprob {
    /// The token's id.
    pub id: u32,
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// The ids and log-probabilities of that step's likeliest tokens, best first. Beams with one parent share them.
    pub top: Arc<[(u32, f32)]>,
}

/// The logarithm of the softmax's denominator.
pub fn log_sum_exp(isa: Isa, logits: &[f32]) -> f64 {
    let best = scan::max(isa, logits);
    f64::from(best) + libm::log(scan::run_masses(isa, logits, best).sum())
}

/// The ids and log-probabilities of the `count` best tokens, best first. `total` is the logits' [`log_sum_exp`].
pub fn top_logprobs(isa: Isa, logits: &[f32], total: f64, count: usize) -> impl Iterator<Item = (u32, f32)> {
    best(isa, logits, count).into_iter().map(move |(id, logit)| (id, (f64::from(logit) - total) as f32))
}

/// A function that describes any token under these logits, with the best `alternatives`.
pub fn describer(isa: Isa, logits: &[f32], alternatives: usize) -> impl Fn(u32) -> CompactLogprob {
    let total = log_sum_exp(isa, logits);
    let top: Arc<[_]> = top_logprobs(isa, logits, total, alternatives).collect();
    move |id| CompactLogprob { id, logprob: (f64::from(logits[id as usize]) - total) as f32, top: Arc::clone(&top) }
}

impl CompactLogprob {
    pub(super) fn spell(&self, vocabulary: &Vocabulary) -> TokenLogprob {
        let spell = |(id, logprob): (u32, f32)| Alternative {
            id,
            text: vocabulary.text(&[id]),
            bytes: vocabulary.bytes(id).to_vec(),
            logprob,
        };
        let Alternative { id, text, bytes, logprob } = spell((self.id, self.logprob));
        TokenLogprob { id, text, bytes, logprob, top: self.top.iter().copied().map(spell).collect() }
    }
}
