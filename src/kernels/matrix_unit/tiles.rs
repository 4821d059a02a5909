//! The product on eight tile registers of 16 lines each, as AMX has them.
//!
//! It is written over the trait [`Tiles`], so that tests can run it on any CPU against a plain model of the registers.
//! One *step* computes 32 rows by 32 outputs, with the registers used like this:
//!
//! ```text
//!                    weights: │ 6 │ 7 │    16 outputs each, by one block of inputs
//! activations: 16 rows │ 4 │  │ 0 │ 1 │
//!              16 rows │ 5 │  │ 2 │ 3 │    integer sums
//! ```

use std::ops::Range;

use super::{AddGroup, MatrixUnit};
use crate::kernels::formats::rotated::{BLOCK_INPUTS, BLOCK_QUADS, Q8};
use crate::kernels::matmul::GroupProduct;
use crate::kernels::simd::{Dot, LANES, Sums, enabled};

pub const TILE_LINES: usize = 16;

/// A step's integer sums, by panel and then by row.
#[repr(align(64))]
struct StepSums([[Sums; 2 * TILE_LINES]; 2]);

/// A thread's tile registers. Each line of a tile is 16 words.
pub trait Tiles: Copy + Sync + std::fmt::Debug {
    /// What [`with_registers`](Self::with_registers) lends.
    type Registers: Registers;

    fn with_registers(self, work: impl FnOnce(&mut Self::Registers));
}

pub trait Registers {
    fn zero<const T: u8>(&mut self);
    /// Line `i` comes from `words[i * stride..]`.
    fn load<const T: u8>(&mut self, words: &[i32], stride: usize);
    fn store<const T: u8>(&mut self, into: &mut [Sums; TILE_LINES]);
    /// Adds to word `n` of line `m` of `SUMS` the products of the signed bytes in line `m` of `ROWS` with the unsigned
    /// bytes in word `n` of each line of `WEIGHTS`.
    fn multiply<const SUMS: u8, const ROWS: u8, const WEIGHTS: u8>(&mut self);
}

/// `vectors` scales the sums that `tiles` makes.
#[derive(Debug)]
pub struct TileUnit<T, D> {
    pub tiles: T,
    pub vectors: D,
}

impl<T: Tiles, D: Dot + std::fmt::Debug> MatrixUnit for TileUnit<T, D> {
    fn name(&self) -> &'static str {
        "amx"
    }

    fn lend(&self, work: &mut dyn FnMut(AddGroup)) {
        let d = self.vectors;
        let mut sums = StepSums([[[0; LANES]; 2 * TILE_LINES]; 2]);
        self.tiles.with_registers(|tiles| work(&mut |group| enabled!(d, add_group(d, tiles, group, &mut sums))));
    }

    fn spin(&self, rounds: usize) -> usize {
        self.tiles.with_registers(|tiles| {
            // Zeros would take less power, and so show a limit that real numbers cannot reach.
            let words: [i32; TILE_LINES * LANES] = std::array::from_fn(|at| (at as i32).wrapping_mul(0x2545_f491));
            tiles.load::<4>(&words, LANES);
            tiles.load::<5>(&words, LANES);
            tiles.load::<6>(&words, LANES);
            tiles.load::<7>(&words, LANES);
            for _ in 0..rounds {
                tiles.multiply::<0, 4, 6>();
                tiles.multiply::<1, 4, 7>();
                tiles.multiply::<2, 5, 6>();
                tiles.multiply::<3, 5, 7>();
            }
        });
        rounds * 4 * 2 * TILE_LINES * LANES * BLOCK_INPUTS
    }
}

/// Where a step's sums belong.
#[derive(Clone, Copy, Default)]
struct Step {
    first_row: usize,
    rows: usize,
    first_panel: usize,
}

/// The vectors scale the sums of one step while the tiles compute the next, so that both are busy at once.
#[inline(always)]
fn add_group<D: Dot>(d: D, tiles: &mut impl Registers, mut group: GroupProduct, sums: &mut StepSums) {
    let blocks = group.blocks.len();
    let activations = group.activations;
    let stride = activations.layout.stride;
    let rows_per_block = (2 * TILE_LINES).div_ceil(blocks);
    let mut unscaled = Step::default();
    for first_row in (0..group.rows()).step_by(2 * TILE_LINES) {
        let rows = (group.rows() - first_row).min(2 * TILE_LINES);
        for first_panel in [0, 2] {
            tiles.zero::<0>();
            tiles.zero::<1>();
            tiles.zero::<2>();
            tiles.zero::<3>();
            let left: &[i32] = bytemuck::cast_slice(Q8::split(group.weights[first_panel]).1);
            let right: &[i32] = bytemuck::cast_slice(Q8::split(group.weights[first_panel + 1]).1);
            for (index, block) in group.blocks.clone().enumerate() {
                let quads = activations.words_from(group.first_row + first_row, block);
                tiles.load::<4>(quads, stride);
                tiles.load::<6>(&left[index * BLOCK_QUADS * LANES..], LANES);
                tiles.multiply::<0, 4, 6>();
                tiles.load::<7>(&right[index * BLOCK_QUADS * LANES..], LANES);
                tiles.multiply::<1, 4, 7>();
                if rows > TILE_LINES {
                    tiles.load::<5>(&quads[TILE_LINES * stride..], stride);
                    tiles.multiply::<2, 5, 6>();
                    tiles.multiply::<3, 5, 7>();
                }
                group.prefetch(d.floats(), 2 * rows);
                scale(d, &mut group, sums, unscaled, index * rows_per_block..(index + 1) * rows_per_block);
            }
            let [left, right] = sums.0.each_mut().map(|panel| panel.as_chunks_mut().0);
            tiles.store::<0>(&mut left[0]);
            tiles.store::<1>(&mut right[0]);
            if rows > TILE_LINES {
                tiles.store::<2>(&mut left[1]);
                tiles.store::<3>(&mut right[1]);
            }
            unscaled = Step { first_row, rows, first_panel };
        }
    }
    scale(d, &mut group, sums, unscaled, 0..2 * TILE_LINES);
}

/// Adds the sums of some of a step's rows to their totals.
#[inline(always)]
fn scale<D: Dot>(d: D, group: &mut GroupProduct, StepSums(sums): &StepSums, step: Step, rows: Range<usize>) {
    let rows = rows.start.min(step.rows)..rows.end.min(step.rows);
    let left = &sums[0][rows.clone()];
    let right = &sums[1][rows.clone()];
    group.add(
        d,
        step.first_row + rows.start..step.first_row + rows.end,
        step.first_panel,
        #[inline(always)]
        |row, offset| {
            let offset = d.splat_int(offset);
            [d.add_ints(d.load_ints(&left[row]), offset), d.add_ints(d.load_ints(&right[row]), offset)]
        },
    );
}
