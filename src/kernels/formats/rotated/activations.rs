//! Rows of activations, rotated and rounded to bytes. Each row is one run of words:
//!
//! ```text
//! │ quads, 16 words a block │ run starts, 4 words a block │ scale and offset, 2 words a group │ padding │
//! ```
//!
//! A matrix unit loads the quads of 16 such rows as they are.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::hadamard::rotate_activations;
use super::{BLOCK_INPUTS, BLOCK_QUADS, GROUP_BLOCKS, PanelLayout, Rotated, keeps_nibbles};
use crate::kernels::formats::rounding::{ROUNDER, TINY};
use crate::kernels::matrix::Matrix;
use crate::kernels::prefetch::Prefetch;
use crate::kernels::simd::{Dot, LANES, Lanes, QUADS, Quads, Simd};

/// The inputs that share one of `q4`'s multipliers.
pub const RUN_INPUTS: usize = 16;
pub const BLOCK_RUNS: usize = BLOCK_INPUTS / RUN_INPUTS;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct GroupScale {
    /// An activation is this times its byte. It is NaN if any activation of the group is.
    pub scale: f32,
    /// -128 times the sum of the bytes, which corrects for weights that are stored 128 too high.
    pub offset: i32,
}

#[derive(Clone, Copy)]
pub struct RowLayout {
    /// The words of quads in a block. They double where whole bytes are multiplied in two [parts](Dot::Parts).
    block_words: usize,
    /// Only the kernel that multiplies nibbles needs the run starts.
    has_runs: bool,
    /// Whether the quads and run starts are interleaved for widened weights that keep their nibbles.
    is_paired: bool,
    runs_at: usize,
    scales_at: usize,
    /// The words from one row to the next.
    pub stride: usize,
}

impl RowLayout {
    pub fn new<F: Rotated, D: Dot>(panel: &PanelLayout, is_widened: bool) -> Self {
        let is_paired = is_widened && keeps_nibbles::<F, D>();
        let has_runs = is_paired || F::HAS_NIBBLES && !is_widened;
        let block_words = BLOCK_QUADS * if F::HAS_NIBBLES { 1 } else { D::PARTS };
        let runs_at = panel.blocks * block_words;
        let scales_at = runs_at + if has_runs { panel.blocks * BLOCK_RUNS } else { 0 };
        // With an odd number of cache lines to a row, neighbouring rows do not compete for one set of the cache.
        let lines = (scales_at + 2 * panel.groups.len()).div_ceil(LANES) | 1;
        Self { block_words, has_runs, is_paired, runs_at, scales_at, stride: lines * LANES }
    }

    #[inline(always)]
    pub(in crate::kernels) fn pack<D: Dot>(
        &self,
        d: D,
        row: &[f32],
        weights: &Matrix,
        into: &mut [i32],
        mut ahead: Option<&mut Prefetch>,
    ) {
        let s = d.floats();
        let (quads, rest) = into.split_at_mut(self.runs_at);
        let (runs, scales) = rest.split_at_mut(self.scales_at - self.runs_at);
        let (whole_blocks, tail) = row.as_chunks::<BLOCK_INPUTS>();
        let mut padded = [0.0; BLOCK_INPUTS];
        padded[..tail.len()].copy_from_slice(tail);
        let mut rotated = [[[0.0; LANES]; BLOCK_RUNS]; GROUP_BLOCKS];

        for (group, group_scale) in weights.panel_layout.groups.iter().zip(scales.as_chunks_mut::<2>().0) {
            let mut highest = s.zero();
            let mut lowest = s.zero();
            for (block, rotated) in group.blocks.clone().zip(&mut rotated) {
                if let Some(ahead) = &mut ahead {
                    ahead.advance(s, size_of::<[f32; BLOCK_INPUTS]>());
                }
                let values = bytemuck::cast_ref(whole_blocks.get(block).unwrap_or(&padded));
                let [a, b, c, d] = rotate_activations(s, values, &weights.input_multipliers[block]);
                highest = s.max(highest, s.max(s.max(a, b), s.max(c, d)));
                lowest = s.min(lowest, s.min(s.min(a, b), s.min(c, d)));
                *rotated = [s.lanes(a), s.lanes(b), s.lanes(c), s.lanes(d)];
            }
            let largest = s.max_lane(s.max(highest, s.sub(s.zero(), lowest)));
            let inverse = if largest < TINY { 0.0 } else { 127.0 / largest };

            let mut sums = s.zero();
            for (block, rotated) in group.blocks.clone().zip(&rotated) {
                let runs = if self.has_runs { &mut runs[block * BLOCK_RUNS..][..BLOCK_RUNS] } else { &mut [] };
                let quads = &mut quads[block * self.block_words..][..self.block_words];
                sums = s.add(sums, round_block(d, rotated, inverse, quads, runs));
                if self.is_paired {
                    pair_activations(quads, runs);
                }
            }
            let sum = s.sum_lanes(sums);
            let scale = if sum.is_nan() { sum } else { largest * (1.0 / 127.0) };
            *group_scale = bytemuck::cast(GroupScale { scale, offset: (-128.0 * sum) as i32 });
        }
    }
}

/// Writes a block's quads and any run starts, and gives each lane's sum of the rounded values.
#[inline(always)]
fn round_block<D: Dot>(
    d: D,
    block: &[Lanes; BLOCK_RUNS],
    inverse: f32,
    quads: &mut [i32],
    runs: &mut [i32],
) -> super::Vector<D> {
    let s = d.floats();
    let mut bytes = [[0; LANES]; BLOCK_RUNS];
    let mut sums = s.zero();
    for run in 0..BLOCK_RUNS {
        let rounded = s.mul_add(s.load(&block[run]), s.splat(inverse), s.splat(ROUNDER));
        let whole = s.sub(rounded, s.splat(ROUNDER));
        bytes[run] = s.low_bytes(rounded);
        sums = s.add(sums, whole);
        if let Some(start) = runs.get_mut(run) {
            // A nibble is stored 8 too high.
            *start = D::run_start((-8.0 * s.sum_lanes(whole)) as i16);
        }
    }
    let words: [i32; BLOCK_QUADS] = bytemuck::cast(bytes);
    if D::PARTS == 1 || quads.len() == BLOCK_QUADS {
        quads[..BLOCK_QUADS].copy_from_slice(&words);
        return sums;
    }
    let halves: [Quads; BLOCK_QUADS / QUADS] = bytemuck::cast(words);
    quads.copy_from_slice(bytemuck::cast_slice(&[D::parts(halves[0]), D::parts(halves[1])]));
    sums
}

/// Packed rows.
#[derive(Clone, Copy)]
pub struct Activations<'a> {
    pub words: &'a [i32],
    pub layout: RowLayout,
}

/// One group of one row.
#[derive(Clone, Copy)]
pub struct GroupInputs<'a> {
    pub quads: &'a [i32],
    /// What the sum of each run of 16 inputs starts from.
    pub run_starts: &'a [[i32; BLOCK_RUNS]],
    pub scale: GroupScale,
}

impl<'a> Activations<'a> {
    /// A matrix unit loads whole tiles, so this many rows of anything must follow the last one.
    pub const SPARE_ROWS: usize = 15;

    /// The words from a block's first quad on, through all later rows.
    #[inline(always)]
    pub fn words_from(&self, row: usize, block: usize) -> &'a [i32] {
        &self.words[row * self.layout.stride + block * self.layout.block_words..]
    }

    #[inline(always)]
    pub fn scale(&self, row: usize, group: usize) -> GroupScale {
        let words = &self.words[row * self.layout.stride + self.layout.scales_at + 2 * group..][..2];
        GroupScale { scale: f32::from_bits(words[0].cast_unsigned()), offset: words[1] }
    }

    /// The scales of these rows in the first group, then in the second, and so on.
    pub fn scales_by_group(&self, rows: Range<usize>, groups: usize) -> Vec<GroupScale> {
        let mut scales = vec![GroupScale::zeroed(); groups * rows.len()];
        for (index, row) in rows.clone().enumerate() {
            for group in 0..groups {
                scales[group * rows.len() + index] = self.scale(row, group);
            }
        }
        scales
    }

    #[inline(always)]
    pub fn group(&self, row: usize, blocks: &Range<usize>, scale: GroupScale) -> GroupInputs<'a> {
        let runs = &self.words[row * self.layout.stride..][self.layout.runs_at..self.layout.scales_at];
        GroupInputs {
            quads: &self.words_from(row, blocks.start)[..blocks.len() * self.layout.block_words],
            run_starts: runs.as_chunks().0.get(blocks.clone()).unwrap_or_default(),
            scale,
        }
    }
}

/// Puts one block of a row's activations, and its run starts, in the order of `q4`'s pairs of runs.
#[inline(always)]
fn pair_activations(quads: &mut [i32], run_starts: &mut [i32]) {
    for (words, starts) in quads.as_chunks_mut::<QUADS>().0.iter_mut().zip(run_starts.as_chunks_mut::<2>().0) {
        let [first, second]: [[u16; QUADS]; 2] = bytemuck::cast(*words);
        for at in 0..QUADS {
            words[at] = i32::from(first[at]) | i32::from(second[at]) << 16;
        }
        starts[0] |= starts[1] << 16;
    }
}
