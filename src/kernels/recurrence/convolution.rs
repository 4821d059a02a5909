//! A causal convolution that takes each channel alone. Its state is the inputs of the last few tokens.

use std::ops::Range;

use super::Inputs;
use crate::kernels::memory::with_thread_buffer;
use crate::kernels::simd::{Isa, LANES, Lanes, Simd, dispatch};
use crate::kernels::window::Window;

/// The channels in one part of a short convolution.
pub const SHORT_CHANNELS: usize = 128;

pub struct Convolution {
    pub channels: usize,
    /// `[taps, channels]`. The last tap is for the token itself, and the others are for those before it.
    pub weights: Vec<f32>,
    pub bias: Option<Vec<f32>>,
}

impl Convolution {
    /// `by_channel` is `[channels, taps]`, as checkpoints have it.
    pub fn new(by_channel: &[f32], taps: usize, bias: Option<Vec<f32>>) -> Self {
        let weights = (0..taps).flat_map(|tap| by_channel.iter().skip(tap).step_by(taps).copied()).collect();
        Self { channels: by_channel.len() / taps, weights, bias }
    }

    pub fn taps(&self) -> usize {
        self.weights.len() / self.channels
    }

    /// Convolves some channels, in place. `rows` has a row of vectors for each token, and `history` the same for the
    /// tokens before those, oldest first. Afterwards `history` ends with the last token's inputs.
    pub fn apply(&self, isa: Isa, channels: Range<usize>, history: &mut [Lanes], rows: &mut [Lanes]) {
        let width = channels.len().div_ceil(LANES);
        with_thread_buffer(history.len() + rows.len(), |inputs: &mut [Lanes]| {
            inputs[..history.len()].copy_from_slice(history);
            inputs[history.len()..].copy_from_slice(rows);
            history.copy_from_slice(&inputs[rows.len()..]);
            dispatch!(isa, |s| for (token, sums) in rows.chunks_mut(width).enumerate() {
                match &self.bias {
                    Some(bias) => pad(s, &bias[channels.clone()], sums),
                    None => sums.fill([0.0; LANES]),
                }
                for (weights, inputs) in self.weights.chunks(self.channels).zip(inputs[token * width..].chunks(width)) {
                    for ((weights, input), sum) in weights[channels.clone()].chunks(LANES).zip(inputs).zip(&mut *sums) {
                        s.store(s.mul_add(s.load_padded(weights, 0.0), s.load(input), s.load(sum)), sum);
                    }
                }
            });
        });
    }
}

/// Copies values into whole vectors, and fills the last one up with zeros.
#[inline(always)]
pub fn pad<S: Simd>(s: S, values: &[f32], into: &mut [Lanes]) {
    for (values, into) in values.chunks(LANES).zip(into) {
        s.store(s.load_padded(values, 0.0), into);
    }
}

/// See [`Recurrence::ShortConvolution`](super::Recurrence::ShortConvolution).
pub fn short_convolution(
    isa: Isa,
    convolution: &Convolution,
    inputs: Inputs,
    rows: Range<usize>,
    state: &mut [Lanes],
    output: &mut Window,
) {
    let channels = output.columns();
    let width = channels.len().div_ceil(LANES);
    let history = &mut state[..(convolution.taps() - 1) * width];
    let input = |row: usize, third: usize| {
        let first = third * convolution.channels + channels.start;
        inputs.values_at(row, 3 * convolution.channels, first..first + channels.len())
    };
    with_thread_buffer(rows.len() * width, |mixed: &mut [Lanes]| {
        dispatch!(isa, |s| for (row, mixed) in rows.clone().zip(mixed.chunks_mut(width)) {
            for ((b, x), mixed) in input(row, 0).chunks(LANES).zip(input(row, 2).chunks(LANES)).zip(mixed) {
                s.store(s.mul(s.load_padded(b, 0.0), s.load_padded(x, 0.0)), mixed);
            }
        });
        convolution.apply(isa, channels.clone(), history, mixed);
        dispatch!(isa, |s| for (row, mixed) in rows.clone().zip(mixed.chunks(width)) {
            for ((c, mixed), output) in input(row, 1).chunks(LANES).zip(mixed).zip(output.row(row).chunks_mut(LANES)) {
                s.store_clipped(s.mul(s.load_padded(c, 0.0), s.load(mixed)), output);
            }
        });
    });
}
