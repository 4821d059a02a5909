//! Arm's i8mm. Its instruction multiplies two outputs by two rows over eight inputs, which is twice the work of a dot
//! product. Each operand must have its two halves side by side, so weights and activations are first interleaved:
//!
//! ```text
//! weights      │ output 0: inputs 0..8 │ output 1: inputs 0..8 │
//! activations  │ row 0: inputs 0..8    │ row 1: inputs 0..8    │
//! sums         │ output 0, row 0 │ output 0, row 1 │ output 1, row 0 │ output 1, row 1 │
//! ```
#![allow(unsafe_code)]

use std::arch::aarch64::*;
use std::arch::asm;
use std::sync::OnceLock;

use bytemuck::cast;

use super::{AddGroup, MatrixUnit};
use crate::kernels::formats::rotated::{BLOCK_QUADS, GROUP_BLOCKS, Q8};
use crate::kernels::matmul::GroupProduct;
use crate::kernels::memory::with_thread_buffer;
use crate::kernels::simd::{Codes, Dot, LANES, NeonI8mm, Sums};
use crate::kernels::tile::TILE_VECTORS;

/// A tile is four pairs of rows by four pairs of outputs, whose sums take half of the registers.
const PAIRS: usize = 4;
const TILE_ROWS: usize = 2 * PAIRS;
/// A *step* is eight inputs.
const MOST_STEPS: usize = GROUP_BLOCKS * BLOCK_QUADS / 2;

/// Eight rows or eight outputs, by step and then by pair.
type Interleaved = [[int32x4_t; PAIRS]; MOST_STEPS];

#[derive(Debug)]
struct I8mm(NeonI8mm);

pub fn detect() -> Option<&'static dyn MatrixUnit> {
    static UNIT: OnceLock<Option<I8mm>> = OnceLock::new();
    Some(UNIT.get_or_init(|| NeonI8mm::detect().map(I8mm)).as_ref()?)
}

impl MatrixUnit for I8mm {
    fn name(&self) -> &'static str {
        "neon-i8mm"
    }

    fn lend(&self, work: &mut dyn FnMut(AddGroup)) {
        with_thread_buffer(1 + 2 * TILE_VECTORS, |room: &mut [Interleaved]| {
            // SAFETY: `self.0` proves the features.
            work(&mut |group| unsafe { add_group(self.0, group, room) });
        });
    }

    fn spin(&self, rounds: usize) -> usize {
        let operands: Interleaved = [[cast([0x2545_f491; 4]); PAIRS]; MOST_STEPS];
        for _ in 0..rounds {
            let operands = std::hint::black_box(&operands);
            // SAFETY: `self.0` proves the features.
            std::hint::black_box(unsafe { multiply(operands, operands, MOST_STEPS) });
        }
        rounds * MOST_STEPS * 2 * TILE_ROWS * TILE_ROWS * 8
    }
}

#[target_feature(enable = "neon,i8mm")]
fn add_group(d: NeonI8mm, mut group: GroupProduct, room: &mut [Interleaved]) {
    let steps = group.blocks.len() * BLOCK_QUADS / 2;
    let (activations, weights) = room.split_first_mut().expect("there is room for the activations");
    let weights = weights.as_chunks_mut::<2>().0;
    for (panel, halves) in group.weights.iter().zip(&mut *weights) {
        interleave_weights(Q8::split(panel).1, halves);
    }
    for first_row in (0..group.rows()).step_by(TILE_ROWS) {
        let rows = first_row..group.rows().min(first_row + TILE_ROWS);
        for pair in 0..PAIRS {
            let quads = |row| group.activations.words_from(group.first_row + first_row + row, group.blocks.start);
            let both = quads(2 * pair).as_chunks::<2>().0.iter().zip(quads(2 * pair + 1).as_chunks::<2>().0);
            for (step, (upper, lower)) in activations[..steps].iter_mut().zip(both) {
                step[pair] = cast([*upper, *lower]);
            }
        }
        for (panel, halves) in weights.iter().enumerate() {
            group.prefetch(d.floats(), rows.len() * group.blocks.len());
            let halves = [multiply(activations, &halves[0], steps), multiply(activations, &halves[1], steps)];
            group.add(d, rows.clone(), panel, |row, offset| {
                let sums: Sums = cast([halves[0][row], halves[1][row]]);
                [d.add_ints(d.load_ints(&sums), d.splat_int(offset))]
            });
        }
    }
}

/// Splits a panel's lines of quads into its first eight outputs and its last eight.
#[inline]
#[target_feature(enable = "neon")]
fn interleave_weights(lines: &[Codes], halves: &mut [Interleaved; 2]) {
    for (step, [first, second]) in lines.as_chunks().0.iter().enumerate() {
        let first: [int32x4_t; LANES / 4] = cast(*first);
        let second: [int32x4_t; LANES / 4] = cast(*second);
        for quarter in 0..LANES / 4 {
            let pairs = &mut halves[quarter / 2][step][quarter % 2 * 2..];
            pairs[0] = vzip1q_s32(first[quarter], second[quarter]);
            pairs[1] = vzip2q_s32(first[quarter], second[quarter]);
        }
    }
}

/// For each of eight rows, the sums of eight outputs.
#[inline]
#[target_feature(enable = "neon,i8mm")]
fn multiply(activations: &Interleaved, weights: &Interleaved, steps: usize) -> [[int32x4_t; 2]; TILE_ROWS] {
    let mut sums = [[vdupq_n_s32(0); PAIRS]; PAIRS];
    for (rows, outputs) in activations[..steps].iter().zip(weights) {
        for r in 0..PAIRS {
            for o in 0..PAIRS {
                // SAFETY: it touches only these registers. The intrinsic for it is not yet stable.
                unsafe {
                    asm!(
                        "usmmla {:v}.4s, {:v}.16b, {:v}.16b",
                        inout(vreg) sums[r][o],
                        in(vreg) outputs[o],
                        in(vreg) rows[r],
                        options(pure, nomem, nostack),
                    );
                }
            }
        }
    }
    let mut by_row = [[vdupq_n_s32(0); 2]; TILE_ROWS];
    for (r, [a, b, c, d]) in sums.into_iter().enumerate() {
        by_row[2 * r] = [vuzp1q_s32(a, b), vuzp1q_s32(c, d)];
        by_row[2 * r + 1] = [vuzp2q_s32(a, b), vuzp2q_s32(c, d)];
    }
    by_row
}
