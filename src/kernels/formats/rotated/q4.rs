//! Rotated weights as nibbles: about 4.45 bits a weight.
//!
//! Each *run* of 16 inputs has a multiplier from -15 to 15, and a weight is `scale × multiplier × (nibble - 8)`. The
//! last two factors always fit in a byte, so a group widens exactly to the 8-bit format, and shares its kernels.
//!
//! ```text
//! │ 16 scales in bf16 │ multipliers of runs 0-2 │ of runs 3-5 │ … │ quads 0 and 1 │ quads 2 and 3 │ … │
//!        32 bytes              32 bytes                              64 bytes
//! ```
//!
//! A line of two quads has the first in the low halves of its bytes, and the second in the high halves.

use half::bf16;

use super::activations::{BLOCK_RUNS, RUN_INPUTS};
use super::{BLOCK_INPUTS, GroupInputs, Prefetch, Q8, Rotated, Vector, WIDE_LINES, keeps_nibbles, largest_magnitudes};
use crate::kernels::formats::rounding::{ROUNDER, TINY, TO_NEAREST, from_bf16, insert, inverse, to_bf16};
use crate::kernels::memory::LineAligned;
use crate::kernels::simd::{Codes, Dot, LANES, Lanes, MULTIPLIER_BITS, Multipliers, Portable, QUADS, Simd, Sums};
use crate::kernels::tile::unrolled;

const RUNS_PER_WORD: usize = 3;
const TOP_MULTIPLIER: f32 = 15.0;
const HALF_LINE: usize = LANES / 2;

/// The nibbles of one run.
type Run = [Codes; 2];

/// Two runs that are widened but keep their nibbles, one to a byte. Each word has the first run in its low half and the
/// second in its high half. Without VNNI the two halves are summed apart, so one instruction then multiplies both sums.
///
/// ```text
/// │ inputs 0 1, 16 17 │ inputs 2 3, 18 19 │ … │ inputs 14 15, 30 31 │ the two multipliers │
/// ```
type RunPair = [Sums; QUADS + 1];

pub struct Q4;

/// How many words a group's scales and multipliers take.
#[inline(always)]
fn header_words(blocks: usize) -> usize {
    (1 + (blocks * BLOCK_RUNS).div_ceil(RUNS_PER_WORD)) * HALF_LINE
}

/// A group's scales, multipliers and runs.
#[inline(always)]
fn split(group: &[u32], blocks: usize) -> (&[bf16; LANES], &[Multipliers], &[Run]) {
    let (header, runs) = group.split_at(header_words(blocks));
    let header: &[Multipliers] = bytemuck::cast_slice(header);
    (bytemuck::cast_ref(&header[0]), &header[1..], runs.as_chunks().0.as_chunks().0)
}

/// How many blocks a group has. The division drops the header, which is always shorter than a block's nibbles.
#[inline(always)]
fn blocks_in(group: &[u32]) -> usize {
    size_of_val(group) / (BLOCK_RUNS * size_of::<Run>())
}

#[inline(always)]
fn multipliers_of<D: Dot>(d: D, words: &[Multipliers], run: usize) -> D::Ints {
    // A byte is divided with one short multiplication.
    let word = usize::from(run as u8 / RUNS_PER_WORD as u8);
    d.load_multipliers(&words[word], run - word * RUNS_PER_WORD)
}

/// Where one of a line's eight inputs lies in its word.
#[inline(always)]
fn shift(input: usize) -> usize {
    input % 4 * 8 + input / 4 * 4
}

/// The whole number from -8 to 7 that is nearest to `weights * inverse`.
#[inline(always)]
fn nearest_level<S: Simd>(s: S, weights: S::Vector, inverse: S::Vector) -> S::Vector {
    let rounded = s.mul_add(weights, inverse, s.splat(ROUNDER));
    s.sub(s.min(s.max(rounded, s.splat(ROUNDER - 8.0)), s.splat(ROUNDER + 7.0)), s.splat(ROUNDER))
}

/// The multiplier that rounds a run best, of a few that bring its extreme weight near to the level -8. `per_scale` is
/// the inverse of the group's scale.
#[inline(always)]
fn best_multiplier<S: Simd>(s: S, run: &[Lanes; RUN_INPUTS], per_scale: S::Vector) -> S::Vector {
    let mut highest = s.zero();
    let mut lowest = s.zero();
    for weights in run {
        highest = s.max(highest, s.load(weights));
        lowest = s.min(lowest, s.load(weights));
    }
    let minus_lowest = s.sub(s.zero(), lowest);
    let sign = s.if_less(minus_lowest, highest, s.splat(-1.0), s.splat(1.0));
    let extreme = s.mul(s.max(highest, minus_lowest), per_scale);
    let nearest = s.sub(s.mul_add(extreme, s.splat(1.0 / 8.0), s.splat(ROUNDER)), s.splat(ROUNDER));

    let mut best = s.splat(1.0);
    let mut least_error = s.splat(f32::INFINITY);
    for offset in [0.0, 1.0, -1.0, 2.0] {
        let size = s.min(s.max(s.add(nearest, s.splat(offset)), s.splat(1.0)), s.splat(TOP_MULTIPLIER));
        let multiplier = s.mul(size, sign);
        let inverse = s.div(per_scale, multiplier);
        let mut squares = s.zero();
        for weights in run {
            let residual = s.sub(s.mul(s.load(weights), inverse), nearest_level(s, s.load(weights), inverse));
            squares = s.mul_add(residual, residual, squares);
        }
        let error = s.mul(squares, s.mul(size, size));
        best = s.if_less(error, least_error, multiplier, best);
        least_error = s.min(error, least_error);
    }
    best
}

impl Rotated for Q4 {
    const HAS_NIBBLES: bool = true;

    fn group_words(blocks: usize) -> usize {
        header_words(blocks) + blocks * BLOCK_RUNS * size_of::<Run>() / size_of::<u32>()
    }

    #[inline(always)]
    fn encode<S: Simd>(s: S, weights: &[Lanes], group: &mut [u32]) {
        let (header, runs) = group.split_at_mut(header_words(weights.len() / BLOCK_INPUTS));
        header.fill(0);
        let header: &mut [Multipliers] = bytemuck::cast_slice_mut(header);
        let runs: &mut [Run] = runs.as_chunks_mut().0.as_chunks_mut().0;
        let scale = s.mul(largest_magnitudes(s, weights), s.splat(1.0 / (8.0 * TOP_MULTIPLIER)));
        let per_scale = inverse(s, scale);

        let mut dot = s.zero();
        let mut squares = s.zero();
        for (index, (weights, run)) in weights.as_chunks::<RUN_INPUTS>().0.iter().zip(runs).enumerate() {
            let multiplier = best_multiplier(s, weights, per_scale);
            let mut field = [0; LANES];
            let shift_of_field = index % RUNS_PER_WORD * MULTIPLIER_BITS;
            insert(
                &mut field,
                s.lanes(s.add(multiplier, s.splat(ROUNDER))),
                (1 << MULTIPLIER_BITS) - 1,
                shift_of_field,
            );
            for (word, field) in header[1 + index / RUNS_PER_WORD].iter_mut().zip(field) {
                *word |= field as u16;
            }
            let inverse = s.div(per_scale, multiplier);
            for (weights, line) in weights.as_chunks::<8>().0.iter().zip(run) {
                let mut codes = [0; LANES];
                for input in 0..8 {
                    let level = nearest_level(s, s.load(&weights[input]), inverse);
                    insert(&mut codes, s.lanes(s.add(level, s.splat(ROUNDER + 8.0))), 15, shift(input));
                    let rounded = s.mul(level, multiplier);
                    dot = s.mul_add(rounded, s.load(&weights[input]), dot);
                    squares = s.mul_add(rounded, rounded, squares);
                }
                *line = codes;
            }
        }
        // The scale is refitted by least squares to the levels that were chosen.
        let refitted = s.if_less(s.splat(TINY), scale, s.div(dot, squares), scale);
        header[0] = bytemuck::cast(to_bf16(s.lanes(refitted), TO_NEAREST));
    }

    fn decode(group: &[u32], lane: usize, into: &mut [f32]) {
        let (scales, multipliers, runs) = split(group, blocks_in(group));
        for (index, (run, into)) in runs.iter().zip(into.as_chunks_mut::<RUN_INPUTS>().0).enumerate() {
            let multiplier = multipliers_of(Portable, multipliers, index)[lane];
            for (input, weight) in into.iter_mut().enumerate() {
                let nibble = run[input / 8][lane] >> shift(input % 8) & 15;
                *weight = from_bf16(scales[lane]) * (multiplier * (nibble.cast_signed() - 8)) as f32;
            }
        }
    }

    #[inline(always)]
    fn multiply<D: Dot, const R: usize, const P: usize>(
        d: D,
        group: &[u32],
        inputs: &[GroupInputs; R],
        prefetch: &mut Prefetch,
    ) -> ([D::Ints; R], Vector<D>) {
        let s = d.floats();
        let (scales, multipliers, runs) = split(group, blocks_in(group));
        let mut quads = [&[][..]; R];
        let mut run_starts = [&[][..]; R];
        for row in 0..R {
            quads[row] = &inputs[row].quads.as_chunks::<4>().0[..runs.len()];
            run_starts[row] = &inputs[row].run_starts.as_flattened()[..runs.len()];
        }
        let mut totals = [d.splat_int(0); R];
        prefetch.advance(s, size_of_val(group) - size_of_val(runs));
        for (word, multipliers) in multipliers.iter().enumerate() {
            let first = word * RUNS_PER_WORD;
            prefetch.advance(s, RUNS_PER_WORD.min(runs.len() - first) * size_of::<Run>());
            unrolled!(for field in [0, 1, 2] {
                let index = first + field;
                let Some(run) = runs.get(index) else { break };
                let mut sums = [d.splat_int(0); R];
                for row in 0..R {
                    sums[row] = d.splat_int(run_starts[row][index]);
                }
                unrolled!(for quad in [0, 1, 2, 3] {
                    let nibbles = d.load_nibbles(&run[quad / 2], quad % 2);
                    for row in 0..R {
                        sums[row] = d.add_small_products(sums[row], nibbles, quads[row][index][quad]);
                    }
                });
                let multipliers = d.load_multipliers(multipliers, field);
                for row in 0..R {
                    totals[row] = d.add_multiplied(totals[row], sums[row], multipliers);
                }
            });
        }
        (totals, s.load_bf16(scales))
    }

    #[inline(always)]
    fn widen<'a, D: Dot>(d: D, group: &'a [u32], buffer: &'a mut [Codes; WIDE_LINES]) -> &'a [Codes] {
        let s = d.floats();
        let (scales, multipliers, runs) = split(group, blocks_in(group));
        let pair_lines = QUADS + usize::from(keeps_nibbles::<Self, D>());
        let wide = &mut buffer[..1 + runs.len() / 2 * pair_lines];
        wide[0] = bytemuck::cast(s.lanes(s.load_bf16(scales)));
        for (index, (runs, lines)) in
            runs.as_chunks::<2>().0.iter().zip(wide[1..].chunks_exact_mut(pair_lines)).enumerate()
        {
            let multipliers =
                [multipliers_of(d, multipliers, 2 * index), multipliers_of(d, multipliers, 2 * index + 1)];
            if keeps_nibbles::<Self, D>() {
                pair_runs(d, runs, multipliers, bytemuck::cast_slice_mut(lines));
                continue;
            }
            unrolled!(for run in [0, 1] {
                for quad in 0..4 {
                    let nibbles = d.load_nibbles(&runs[run][quad / 2], quad % 2);
                    d.widen_nibbles(nibbles, multipliers[run], &mut lines[4 * run + quad]);
                }
            });
        }
        wide
    }

    #[inline(always)]
    fn multiply_wide<D: Dot, const R: usize, const P: usize>(
        d: D,
        groups: [&[Codes]; P],
        inputs: &[GroupInputs; R],
    ) -> [[D::Ints; P]; R] {
        if const { !keeps_nibbles::<Self, D>() } {
            return Q8::multiply_wide(d, groups, inputs);
        }
        let count = inputs[0].run_starts.len() * BLOCK_RUNS / 2;
        let mut pairs: [&[RunPair]; P] = [&[]; P];
        for p in 0..P {
            pairs[p] = &bytemuck::cast_slice::<_, Sums>(&groups[p][1..]).as_chunks().0[..count];
        }
        let mut quads = [&[][..]; R];
        let mut starts = [&[][..]; R];
        for row in 0..R {
            quads[row] = &inputs[row].quads.as_chunks::<QUADS>().0[..count];
            starts[row] = &inputs[row].run_starts.as_flattened().as_chunks::<2>().0[..count];
        }
        // The sums of a pair take all the registers, so the totals stay in memory.
        let mut totals = LineAligned([[[0; LANES]; P]; R]);
        let totals = std::hint::black_box(&mut totals.0);
        for index in 0..count {
            let mut sums = [[d.splat_int(0); P]; R];
            for row in 0..R {
                sums[row] = [d.splat_int(starts[row][index][0]); P];
            }
            unrolled!(for quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                for row in 0..R {
                    for p in 0..P {
                        let nibbles = d.load_ints(&pairs[p][index][quad]);
                        sums[row][p] = d.add_small_products(sums[row][p], nibbles, quads[row][index][quad]);
                    }
                }
            });
            for row in 0..R {
                for p in 0..P {
                    let total = &mut totals[row][p];
                    let multipliers = d.load_ints(&pairs[p][index][QUADS]);
                    d.store_ints(d.add_multiplied(d.load_ints(total), sums[row][p], multipliers), total);
                }
            }
        }
        let mut sums = [[d.splat_int(0); P]; R];
        for row in 0..R {
            for p in 0..P {
                sums[row][p] = d.load_ints(&totals[row][p]);
            }
        }
        sums
    }
}

/// Fills the lines of a [`RunPair`].
#[inline(always)]
fn pair_runs<D: Dot>(d: D, [first, second]: &[Run; 2], multipliers: [D::Ints; 2], lines: &mut [Sums]) {
    unrolled!(for line in [0, 1] {
        let halves = pair_halves(&first[line], &second[line]);
        unrolled!(for at in [0, 1, 2, 3] {
            d.store_ints(d.load_nibbles(&halves[at % 2], at / 2), &mut lines[4 * line + at]);
        });
    });
    let mut both = [[0; LANES]; 2];
    d.store_ints(multipliers[0], &mut both[0]);
    d.store_ints(multipliers[1], &mut both[1]);
    let [first, second] = bytemuck::cast(both);
    lines[QUADS] = bytemuck::cast(pair_halves(&first, &second)[0]);
}

/// The low halves of two lines' words side by side, and then their high halves.
#[inline(always)]
fn pair_halves(first: &Codes, second: &Codes) -> [Codes; 2] {
    let mut pairs = [[0; LANES]; 2];
    for lane in 0..LANES {
        pairs[0][lane] = first[lane] & 0xffff | second[lane] << 16;
        pairs[1][lane] = first[lane] >> 16 | second[lane] & 0xffff_0000;
    }
    pairs
}
