//! Gated DeltaNet (Yang et al., 2024). Each head remembers a matrix `m` that maps keys to values. A token fades it,
//! corrects what it says of the token's own key, and asks it the token's query:
//!
//! ```text
//!  delta  = beta * (value - decay * key × m)       [value size]
//!  m      = decay * m + key ⊗ delta                [key size, value size]
//!  output = query × m                              [value size]
//! ```
//!
//! No column of `m` depends on another, so the columns are the lanes. A *strip* of them stays in the first-level cache
//! while a chunk of tokens passes, and a token goes over it once: each element is updated, and at once added to this
//! token's output and to the next token's `key × m`.
//!
//! A part is one head of values. Its state is its strips, and then the convolution's history of its query, key and value.
//! Heads that share a key each convolve it for themselves, and so never wait for each other.

use std::ops::Range;

use super::convolution::pad;
use super::{Convolution, Inputs, ROWS_AHEAD};
use crate::kernels::math::Activation;
use crate::kernels::memory::with_thread_buffer;
use crate::kernels::norm::LayerNorm;
use crate::kernels::simd::{Isa, LANES, Lanes, Simd, dispatch};
use crate::kernels::window::Window;

/// Added to the square of a query's or a key's length, before it is divided by that.
pub const LENGTH_EPSILON: f32 = 1e-6;
/// A smaller decay counts as 0, which keeps its products clear of the slow subnormal numbers.
const LEAST_DECAY: f32 = 1e-20;
/// The vectors across a strip, where there are registers for that.
const STRIP_VECTORS: usize = 4;

#[derive(Debug, Clone, Copy)]
pub struct DeltaHeads {
    /// How many heads of keys there are, and as many of queries.
    pub keys: usize,
    pub key_size: usize,
    /// A multiple of `keys`.
    pub values: usize,
    pub value_size: usize,
    /// Whether the heads of values take the heads of keys in turn, as in GGUF. Otherwise neighbours share one.
    pub take_keys_in_turn: bool,
}

impl DeltaHeads {
    /// The queries, keys and values together.
    pub fn channels(&self) -> usize {
        2 * self.keys * self.key_size + self.values * self.value_size
    }

    pub fn key_of(&self, value_head: usize) -> usize {
        if self.take_keys_in_turn { value_head % self.keys } else { value_head / (self.values / self.keys) }
    }

    /// How many values the state of one head has, behind a convolution of so many taps.
    pub fn state_of_one(&self, taps: usize) -> usize {
        let [key, value] = [self.key_size, self.value_size].map(|size| size.next_multiple_of(LANES));
        self.key_size * value + (taps - 1) * (2 * key + value)
    }
}

/// A token's [`Inputs`] are its queries, keys, values and output gates. Its rates are a `b` for each head, and then an `a`.
pub struct DeltaRule {
    pub heads: DeltaHeads,
    /// The queries, keys and values first pass this, and then the activation.
    pub convolution: Convolution,
    pub activation: Activation,
    /// For each head, `decay = exp(-decay_rate * softplus(a + step_bias))`, and `beta = sigmoid(b)`.
    pub decay_rates: Vec<f32>,
    pub step_biases: Vec<f32>,
    /// A head's output passes this, and is then multiplied by the SiLU of its gates.
    pub norm: LayerNorm,
}

/// One head's share of a chunk of tokens.
struct Chunk<'a> {
    /// Each has a row of whole vectors for each token.
    queries: &'a [Lanes],
    keys: &'a [Lanes],
    /// Each value is replaced by the token's output.
    values: &'a mut [Lanes],
    /// The decay and the beta of each token.
    rates: &'a [[f32; 2]],
}

impl DeltaRule {
    pub(super) fn advance(
        &self,
        isa: Isa,
        inputs: Inputs,
        rows: Range<usize>,
        state: &mut [Lanes],
        output: &mut Window,
    ) {
        let DeltaHeads { keys, key_size, values, value_size, .. } = self.heads;
        let head = output.columns().start / value_size;
        let stride = self.heads.channels() + values * value_size;
        let [key_width, value_width] = [key_size, value_size].map(|size| size.div_ceil(LANES));
        let (matrix, mut histories) = state.split_at_mut(key_size * value_width);
        let rates: Vec<_> = rows.clone().map(|row| self.rates(head, &inputs.rates[row * 2 * values..])).collect();

        with_thread_buffer(rows.len() * (2 * key_width + value_width), |buffer: &mut [Lanes]| {
            let (queries, rest) = buffer.split_at_mut(rows.len() * key_width);
            let (own_keys, own_values) = rest.split_at_mut(queries.len());
            let mut convolve = |first: usize, size: usize, into: &mut [Lanes]| {
                let width = size.div_ceil(LANES);
                dispatch!(isa, |s| for (row, into) in rows.clone().zip(into.chunks_mut(width)) {
                    pad(s, inputs.values_at(row, stride, first..first + size), into);
                });
                let history = histories.split_off_mut(..(self.convolution.taps() - 1) * width);
                self.convolution.apply(isa, first..first + size, history.expect("the state has all three"), into);
                dispatch!(isa, |s| activate(s, self.activation, into));
            };
            let key_head = self.heads.key_of(head);
            convolve(key_head * key_size, key_size, queries);
            convolve((keys + key_head) * key_size, key_size, own_keys);
            convolve(2 * keys * key_size + head * value_size, value_size, own_values);

            dispatch!(isa, |s| {
                set_lengths(s, queries, key_width, 1.0 / (key_size as f32).sqrt());
                set_lengths(s, own_keys, key_width, 1.0);
            });
            let mut chunk = Chunk { queries, keys: own_keys, values: own_values, rates: &rates };
            dispatch!(isa, |s| chunk.pass(s, matrix, key_size));

            let first_gate = self.heads.channels() + head * value_size;
            dispatch!(isa, |s| for (row, result) in rows.clone().zip(own_values.chunks(value_width)) {
                output.prefetch_row(s, row + ROWS_AHEAD);
                let (output, gates) =
                    (output.row(row), inputs.values_at(row, stride, first_gate..first_gate + value_size));
                self.norm.apply(s, &result.as_flattened()[..value_size], output);
                for (output, gates) in output.chunks_mut(LANES).zip(gates.chunks(LANES)) {
                    let mut gates = [s.load_padded(gates, 0.0)];
                    Activation::Silu.apply(s, &mut gates);
                    s.store_clipped(s.mul(s.load_padded(output, 0.0), gates[0]), output);
                }
            });
        });
    }

    /// A head's decay and beta, from one token's rates.
    fn rates(&self, head: usize, rates: &[f32]) -> [f32; 2] {
        let (b, a) = (rates[head], rates[self.heads.values + head] + self.step_biases[head]);
        let softplus = if a > 20.0 { a } else { libm::log1pf(libm::expf(a)) };
        let decay = libm::expf(-self.decay_rates[head] * softplus);
        [if decay < LEAST_DECAY { 0.0 } else { decay }, 1.0 / (1.0 + libm::expf(-b))]
    }
}

#[inline(always)]
fn activate<S: Simd>(s: S, activation: Activation, vectors: &mut [Lanes]) {
    // An exponential is a long chain of operations, so several go side by side.
    for run in vectors.chunks_mut(4) {
        let mut values = [s.zero(); 4];
        for (value, lanes) in values.iter_mut().zip(&*run) {
            *value = s.load(lanes);
        }
        activation.apply(s, &mut values);
        for (value, lanes) in values.into_iter().zip(run) {
            s.store(value, lanes);
        }
    }
}

/// Scales each row of `width` vectors to this length.
#[inline(always)]
fn set_lengths<S: Simd>(s: S, rows: &mut [Lanes], width: usize, length: f32) {
    for row in rows.chunks_mut(width) {
        let mut squares = s.zero();
        for lanes in &*row {
            squares = s.mul_add(s.load(lanes), s.load(lanes), squares);
        }
        let factor = s.splat(length / (s.sum_lanes(squares) + LENGTH_EPSILON).sqrt());
        for lanes in row {
            s.store(s.mul(s.load(lanes), factor), lanes);
        }
    }
}

impl Chunk<'_> {
    #[inline(always)]
    fn pass<S: Simd>(&mut self, s: S, matrix: &mut [Lanes], key_size: usize) {
        if S::REGISTERS >= 4 * STRIP_VECTORS && (matrix.len() / key_size).is_multiple_of(STRIP_VECTORS) {
            self.pass_by_strips::<S, STRIP_VECTORS>(s, matrix, key_size);
        } else {
            self.pass_by_strips::<S, 1>(s, matrix, key_size);
        }
    }

    #[inline(always)]
    fn pass_by_strips<S: Simd, const N: usize>(&mut self, s: S, matrix: &mut [Lanes], key_size: usize) {
        let (tokens, strips) = (self.rates.len(), matrix.len() / key_size / N);
        let padded_size = key_size.next_multiple_of(LANES);
        let key = |token: usize| &self.keys.as_flattened()[token * padded_size..][..key_size];
        let values = self.values.as_chunks_mut::<N>().0;
        for (index, strip) in matrix.as_chunks_mut::<N>().0.chunks_mut(key_size).enumerate() {
            // What the matrix says of the coming token's key.
            let mut recalled = [s.zero(); N];
            for (row, &key) in strip.iter().zip(key(0)) {
                for n in 0..N {
                    recalled[n] = s.mul_add(s.splat(key), s.load(&row[n]), recalled[n]);
                }
            }
            for (token, &[decay, beta]) in self.rates.iter().enumerate() {
                let value = &mut values[token * strips + index];
                let mut delta = [s.zero(); N];
                for n in 0..N {
                    delta[n] = s.mul(s.splat(beta), s.mul_add(s.splat(-decay), recalled[n], s.load(&value[n])));
                }
                let query = &self.queries.as_flattened()[token * padded_size..][..key_size];
                // The chunk's last token has no next one, and its sum goes unused.
                let next_key = key((token + 1).min(tokens - 1));
                let mut output = [s.zero(); N];
                recalled = [s.zero(); N];
                for (((row, &key), &query), &next_key) in strip.iter_mut().zip(key(token)).zip(query).zip(next_key) {
                    for n in 0..N {
                        let element = s.mul_add(s.splat(key), delta[n], s.mul(s.splat(decay), s.load(&row[n])));
                        s.store(element, &mut row[n]);
                        output[n] = s.mul_add(s.splat(query), element, output[n]);
                        recalled[n] = s.mul_add(s.splat(next_key), element, recalled[n]);
                    }
                }
                for n in 0..N {
                    s.store(output[n], &mut value[n]);
                }
            }
        }
    }
}
