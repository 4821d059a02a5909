//! A token's log-probability and its alternatives, as ids and numbers.
//!
//! A [`TokenLogprob`] also spells every token, which takes about fifteen times the memory. So decoding keeps this form,
//! and spells it only for a caller that wants it spelled.

use std::sync::Arc;

use super::cuts::best;
use super::{Alternative, TokenLogprob, log_sum_exp};
use crate::kernels::simd::Isa;
use crate::text::Vocabulary;

#[derive(Debug, Clone, PartialEq)]
pub struct CompactLogprob {
    pub id: u32,
    pub logprob: f32,
    /// The likeliest tokens of that step, best first. Beams with one parent share it.
    pub top: Arc<[(u32, f32)]>,
}

/// A function that describes any token under these logits, with the best `alternatives`.
pub fn describer(isa: Isa, logits: &[f32], alternatives: usize) -> impl Fn(u32) -> CompactLogprob {
    let total = log_sum_exp(isa, logits);
    let logprob = move |id: u32| (f64::from(logits[id as usize]) - total) as f32;
    let top: Arc<[_]> = best(isa, logits, alternatives).into_iter().map(|(id, _)| (id, logprob(id))).collect();
    move |id| CompactLogprob { id, logprob: logprob(id), top: Arc::clone(&top) }
}

impl CompactLogprob {
    pub fn spell(&self, vocabulary: &Vocabulary) -> TokenLogprob {
        let spell = |(id, logprob): (u32, f32)| Alternative {
            id,
            text: vocabulary.text(&[id]),
            bytes: vocabulary.bytes(id).to_vec(),
            logprob,
        };
        let Alternative { id, text, bytes, logprob } = spell((self.id, self.logprob));
        TokenLogprob { id, text, bytes, logprob, top: self.top.iter().copied().map(spell).collect() }
    }

    /// About the bytes that it takes, with the headers of its allocation.
    pub fn memory(&self) -> usize {
        size_of::<Self>() + 4 * size_of::<usize>() + size_of_val(&*self.top)
    }
}
