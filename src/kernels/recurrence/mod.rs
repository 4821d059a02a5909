//! The mixers that keep a running state in place of keys and values.
//!
//! They take a sequence's tokens strictly in order, so a state has the same bits however its tokens were cut into steps.
//! The speed comes from elsewhere: a layer falls into *parts* that know nothing of each other, which threads share, and
//! within a part the channels fill the lanes of a vector.

mod convolution;
mod delta_rule;

use std::ops::Range;

pub use convolution::Convolution;
use convolution::{SHORT_CHANNELS, short_convolution};
pub use delta_rule::{DeltaHeads, DeltaRule, LENGTH_EPSILON};

use super::prefetch;
use super::simd::{Isa, Lanes};
use super::window::Window;

/// This many tokens go through one stage before the next begins, so that what lies between stays in the cache.
const CHUNK_TOKENS: usize = 64;
/// A part reads a short run of each row. The hardware does not foresee that, so it is asked for this many rows ahead.
const ROWS_AHEAD: usize = 8;

pub enum Recurrence {
    /// LFM2's. A token's inputs are `b`, `c` and `x`, side by side, and its output is `c * convolution(b * x)`.
    ShortConvolution(Convolution),
    DeltaRule(DeltaRule),
}

/// The rows of a step that a recurrence reads.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub values: &'a [f32],
    /// Only the delta rule has them.
    pub rates: &'a [f32],
}

impl<'a> Inputs<'a> {
    /// Some columns of one row, where a row has `stride` values.
    #[inline(always)]
    fn values_at(self, row: usize, stride: usize, columns: Range<usize>) -> &'a [f32] {
        if let Some(later) = self.values.get((row + ROWS_AHEAD) * stride + columns.start..) {
            prefetch::span(later.as_ptr().cast(), columns.len() * size_of::<f32>());
        }
        &self.values[row * stride..][columns]
    }
}

impl Recurrence {
    /// How many values the state of a short convolution has.
    pub fn short_convolution_state(channels: usize, taps: usize) -> usize {
        channels.next_multiple_of(SHORT_CHANNELS) * (taps - 1)
    }

    /// How many outputs it has for a token.
    pub fn outputs(&self) -> usize {
        match self {
            Self::ShortConvolution(convolution) => convolution.channels,
            Self::DeltaRule(rule) => rule.heads.values * rule.heads.value_size,
        }
    }

    /// How many of those one part gives. The last part may give fewer.
    pub fn part_outputs(&self) -> usize {
        match self {
            Self::ShortConvolution(_) => SHORT_CHANNELS,
            Self::DeltaRule(rule) => rule.heads.value_size,
        }
    }

    /// How many values the state of one part has. It is a whole number of vectors.
    pub fn part_state(&self) -> usize {
        match self {
            Self::ShortConvolution(convolution) => Self::short_convolution_state(1, convolution.taps()),
            Self::DeltaRule(rule) => rule.heads.state_of_one(rule.convolution.taps()),
        }
    }

    /// About how many operations one token takes.
    pub fn operations(&self) -> usize {
        match self {
            Self::ShortConvolution(convolution) => 2 * convolution.channels * (convolution.taps() + 1),
            Self::DeltaRule(rule) => 7 * self.outputs() * rule.heads.key_size,
        }
    }

    /// Takes `rows`, which are consecutive tokens, into the state of the part whose columns `output` has.
    pub fn advance(&self, isa: Isa, inputs: Inputs, rows: Range<usize>, state: &mut [Lanes], output: &mut Window) {
        for first in rows.clone().step_by(CHUNK_TOKENS) {
            let rows = first..rows.end.min(first + CHUNK_TOKENS);
            match self {
                Self::ShortConvolution(convolution) => short_convolution(isa, convolution, inputs, rows, state, output),
                Self::DeltaRule(rule) => rule.advance(isa, inputs, rows, state, output),
            }
        }
    }
}
