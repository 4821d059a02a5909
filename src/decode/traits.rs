//! The two steps that a library user can plug in.

use dyn_clone::DynClone;
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::error::Result;
use crate::kernels::simd::Isa;
use crate::text::Vocabulary;

/// Edits one step's logits. Setting one to `f32::NEG_INFINITY` bans its token.
///
/// Plugged-in filters run in the order given, after the logit bias, the bans and the penalties and before the temperature.
/// They get a logit for every token of the vocabulary; under beam search, a log-probability.
///
/// Each sample and each beam has its own clone, so derive [`Clone`].
pub trait Filter: DynClone + Send {
    /// Names the filter in errors and traces.
    fn name(&self) -> &str;

    /// Edits the logits, which are indexed by token id. An error ends the request.
    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()>;

    /// Called with each token that is added to the output.
    fn accept(&mut self, _token: u32) {}
}

/// Picks one token, in place of the greedy choice or the random draw.
///
/// It gets a logit for every token of the vocabulary, after all filters. Tokens that were cut are at
/// `f32::NEG_INFINITY`, and at least one is not. A temperature above 0 also moves the best logit to 0, before the cuts.
///
/// Each sample has its own clone, so derive [`Clone`].
pub trait Chooser: DynClone + Send {
    /// Gives the id of a token that was not cut. An error ends the request.
    fn choose(&mut self, logits: &[f32], context: &Context) -> Result<u32>;
}

dyn_clone::clone_trait_object!(Filter);
dyn_clone::clone_trait_object!(Chooser);

/// What a [`Filter`] or [`Chooser`] knows besides the logits.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub(crate) tokens: &'a [u32],
    pub(crate) prompt_len: usize,
    pub(crate) seed: u64,
    pub(crate) sample: usize,
    pub(crate) vocabulary: &'a Vocabulary,
    pub(crate) isa: Isa,
}

impl<'a> Context<'a> {
    /// The prompt and then the output so far.
    pub fn tokens(&self) -> &'a [u32] {
        self.tokens
    }

    /// The prompt's tokens.
    pub fn prompt(&self) -> &'a [u32] {
        &self.tokens[..self.prompt_len]
    }

    /// The output so far.
    pub fn generated(&self) -> &'a [u32] {
        &self.tokens[self.prompt_len..]
    }

    /// A token's bytes, which may be part of a character. Empty for an id without text.
    pub fn token_bytes(&self, token: u32) -> &'a [u8] {
        self.vocabulary.bytes(token)
    }

    /// This step's random number, at least 0 and below 1. It depends only on the seed, the sample's index and the
    /// position, so a step that uses no other randomness is as repeatable as the built-in ones.
    pub fn random(&self) -> f64 {
        self.random_of_stream(0)
    }

    /// Each stream gives the step another number, independent of the others.
    pub(crate) fn random_of_stream(&self, stream: u64) -> f64 {
        let key = [self.seed, self.sample as u64, self.tokens.len() as u64, stream].map(u64::to_le_bytes);
        (ChaCha8Rng::from_seed(bytemuck::cast(key)).next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }
}
