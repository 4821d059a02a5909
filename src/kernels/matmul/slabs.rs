//! The product with weights that are made of slabs.
//!
//! Rows are first packed into tiles of up to six. A task is a band of tiles times 64 outputs. It takes the weights a
//! *stretch* of slabs at a time, which stays in the second-level cache while every tile passes over it, and meanwhile
//! prefetches the next stretch. So one loop serves decoding, where memory is the limit, and prefill, where arithmetic
//! is. An output is its stretches' sums, each taken in input order, added in order.

use std::ops::Range;

use super::{Finish, Input, Product};
use crate::error::Result;
use crate::kernels::Cpu;
use crate::kernels::formats::{Multiply, SLAB_INPUTS, SLAB_OUTPUTS, TileSums};
use crate::kernels::math::Activation;
use crate::kernels::matrix::Matrix;
use crate::kernels::memory::{Scratch, with_thread_buffer};
use crate::kernels::prefetch::Prefetch;
use crate::kernels::simd::{Features, Isa, Simd, enabled};
use crate::kernels::tile::{TILE_ROWS, TILE_VECTORS, even_part, with_tile};
use crate::kernels::window::Window;

/// Part of the order of summation: changing it changes results in their last bits.
const SLABS_PER_STRETCH: usize = 24;
const TILES_PER_BAND: usize = 48;
/// From this many tiles on, a stretch takes its form for many rows.
const TILES_TO_SHARE: usize = 4;
/// The same where that form is a widened copy, which takes time to make.
const TILES_TO_WIDEN: usize = 20;

/// Up to this many tiles are limited by memory and not by arithmetic, so the order of their reads matters.
const FEW_TILES: usize = 3;
/// Those tiles take a stretch in pieces of this size, which stay in the first-level cache.
const PIECE_BYTES: usize = 16 << 10;

/// Where bands start and end, which is always between two tiles.
pub fn row_cuts(rows: usize, least_bands: usize) -> Vec<usize> {
    let tiles = rows.div_ceil(TILE_ROWS);
    let bands = tiles.div_ceil(TILES_PER_BAND).max(least_bands).min(tiles);
    (0..=bands).map(|band| rows * (tiles * band / bands) / tiles).collect()
}

/// Lays each tile's rows out by slab and then by row. `floats` are the vectors that go with `s`.
pub fn pack<F: Multiply<S>, S: Features>(
    s: S,
    floats: impl Simd,
    cpu: &Cpu,
    input: Input,
    weights: &Matrix,
) -> Result<Scratch> {
    let all_rows = input.values.len() / weights.inputs;
    let tiles = all_rows.div_ceil(TILE_ROWS);
    let mut packed = cpu.scratch.take::<F::Inputs>(tiles * TILE_ROWS * weights.depth())?;
    let tasks = packed.get_mut::<F::Inputs>().chunks_mut(TILE_ROWS * weights.depth());
    cpu.pool.for_each(tasks.enumerate(), |(tile, packed)| {
        let rows = even_part(all_rows, tiles, tile);
        with_thread_buffer(weights.inputs, |buffer| {
            enabled!(
                s,
                for (index, row) in rows.clone().enumerate() {
                    let (full, rest) = input.row(floats, row, buffer).as_chunks();
                    let mut padded = [0.0; SLAB_INPUTS];
                    padded[..rest.len()].copy_from_slice(rest);
                    for slab in 0..weights.depth() {
                        packed[slab * rows.len() + index] = F::prepare(s, full.get(slab).unwrap_or(&padded));
                    }
                }
            );
        });
    });
    Ok(packed)
}

/// `window` is a band by 64 outputs.
pub fn compute<F: Multiply<S>, S: Features>(s: S, product: &Product, finish: Finish, window: &mut Window) {
    let &Product { cpu, weights, rows, wanted, .. } = product;
    let tiles = rows.div_ceil(TILE_ROWS);
    let task = Task::<F, S> { s, isa: cpu.isa, weights, packed: product.packed.get(), rows, tiles, finish, wanted };
    if !task.is_skipped(window.rows(), window) {
        cpu.pool.report_read(weights.depth() * size_of::<F>());
        let tile_at = |row: usize| (row * tiles).div_ceil(rows);
        task.run(tile_at(window.rows().start)..tile_at(window.rows().end), window);
    }
}

struct Task<'a, F: Multiply<S>, S: Features> {
    s: S,
    isa: Isa,
    weights: &'a Matrix,
    packed: &'a [F::Inputs],
    rows: usize,
    tiles: usize,
    finish: Finish<'a>,
    wanted: Option<&'a [bool]>,
}

impl<F: Multiply<S>, S: Features> Task<'_, F, S> {
    fn run(&self, band: Range<usize>, window: &mut Window) {
        let (s, column) = (self.s, self.weights.column::<F>(window.columns().start));
        let stretches = column.len().div_ceil(SLABS_PER_STRETCH);
        let is_copied = size_of::<F::Wide>() != size_of::<F>();
        let is_shared = band.len() >= if is_copied { TILES_TO_WIDEN } else { TILES_TO_SHARE } && self.wanted.is_none();
        for stretch in 0..stretches {
            let part = even_part(column.len(), stretches, stretch);
            let (first, stored) = (part.start, &column[part]);
            let finish = Finish {
                bias: self.finish.bias.filter(|_| stretch == 0),
                accumulate: self.finish.accumulate || stretch > 0,
                activation: if stretch + 1 == stretches { self.finish.activation } else { Activation::Identity },
            };
            let stretch = Stretch { first, stored, finish };
            if band.len() <= FEW_TILES && !self.reads_in_order::<F>() && self.wanted.is_none() {
                self.pass_in_pieces(&stretch, band.clone(), window);
            } else if !is_shared {
                self.pass(stored, &stretch, band.clone(), window);
            } else if !is_copied {
                self.pass::<F::Wide>(bytemuck::cast_slice(stored), &stretch, band.clone(), window);
            } else {
                with_thread_buffer(stored.len(), |wide: &mut [F::Wide]| {
                    enabled!(
                        s,
                        for (slab, wide) in stored.iter().zip(&mut *wide) {
                            slab.widen(s, wide);
                        }
                    );
                    self.pass(wide, &stretch, band.clone(), window);
                });
            }
        }
    }

    fn is_skipped(&self, mut rows: Range<usize>, window: &Window) -> bool {
        let (index, columns) = (window.columns().start / SLAB_OUTPUTS, self.weights.outputs.div_ceil(SLAB_OUTPUTS));
        self.wanted.is_some_and(|wanted| !rows.any(|row| wanted[row * columns + index]))
    }

    /// Whether the registers hold a tile's sums for all four panels, so that it reads each slab once, in address order.
    fn reads_in_order<G: Multiply<S>>(&self) -> bool {
        let s = self.s;
        with_tile!(s, S::REGISTERS / G::REGISTERS_PER_SUM, self.rows.div_ceil(self.tiles), |_R, P| P == TILE_VECTORS)
    }

    /// A tile's rows, and their packed inputs from this slab on.
    fn tile(&self, tile: usize, first_slab: usize) -> (Range<usize>, &[F::Inputs]) {
        let rows = even_part(self.rows, self.tiles, tile);
        let inputs = &self.packed[tile * TILE_ROWS * self.weights.depth() + first_slab * rows.len()..];
        (rows, inputs)
    }

    /// Takes few tiles over a stretch that each must read several times. They finish one piece of it before the next, so
    /// that memory is still read nearly in address order. Their sums wait in between, which changes no bit.
    fn pass_in_pieces(&self, stretch: &Stretch<F>, band: Range<usize>, window: &mut Window) {
        let slabs_per_piece = stretch.stored.len().min(PIECE_BYTES / size_of::<F>());
        let mut ahead = Prefetch::after(&stretch.stored[..slabs_per_piece], band.len(), false);
        let mut sums: [TileSums; FEW_TILES] = Default::default();
        band.clone().for_each(|tile| stretch.finish.prefetch(self.isa, self.tile(tile, 0).0, window));
        for (first, piece) in (stretch.first..).step_by(slabs_per_piece).zip(stretch.stored.chunks(slabs_per_piece)) {
            for (tile, sums) in band.clone().zip(&mut sums) {
                let (rows, inputs) = self.tile(tile, first);
                multiply_tile(self.s, piece, rows.len(), inputs, &mut ahead, sums);
            }
        }
        for (tile, sums) in band.zip(&sums) {
            stretch.finish.write(self.isa, &sums.0, self.tile(tile, 0).0, window);
        }
    }

    /// Takes each tile of the band over `slabs`, which are the stretch's own or their widened copies.
    fn pass<G>(&self, slabs: &[G], stretch: &Stretch<F>, band: Range<usize>, window: &mut Window)
    where
        G: Multiply<S, Inputs = F::Inputs>,
    {
        // The tiles share out the prefetching of the next stretch, unless most of them are skipped.
        let sharers = if self.wanted.is_some() { 1 } else { band.len() };
        let is_in_order = self.reads_in_order::<G>();
        let first_ahead = Prefetch::after(stretch.stored, sharers * size_of::<G>() / size_of::<F>(), is_in_order);
        let mut ahead = first_ahead;
        for tile in band.clone() {
            let (rows, inputs) = self.tile(tile, stretch.first);
            if self.is_skipped(rows.clone(), window) {
                continue;
            }
            if self.wanted.is_some() {
                ahead = first_ahead;
            }
            stretch.finish.prefetch(self.isa, rows.clone(), window);
            let mut sums = TileSums::default();
            multiply_tile(self.s, slabs, rows.len(), inputs, &mut ahead, &mut sums);
            stretch.finish.write(self.isa, &sums.0, rows, window);
        }
    }
}

struct Stretch<'a, F> {
    /// The index of its first slab.
    first: usize,
    stored: &'a [F],
    finish: Finish<'a>,
}

/// Adds to `sums` the product of one tile of rows and `slabs`, as many panels at a time as fit in the registers.
fn multiply_tile<F: Multiply<S>, S: Features>(
    s: S,
    slabs: &[F],
    rows: usize,
    inputs: &[F::Inputs],
    ahead: &mut Prefetch,
    sums: &mut TileSums,
) {
    with_tile!(s, S::REGISTERS / F::REGISTERS_PER_SUM, rows, |R, P| {
        // A copy can stay in registers.
        let mut copy = *ahead;
        let inputs = inputs.as_chunks().0;
        // Weights that are widened as they are loaded need registers of their own, which three rows would not leave.
        if const { R == 3 && P < TILE_VECTORS && size_of::<F>() < size_of::<F::Wide>() } {
            for first in 0..TILE_VECTORS {
                F::multiply::<R, 1>(s, slabs, first, inputs, &mut copy, sums);
            }
        } else {
            for first in (0..TILE_VECTORS).step_by(P) {
                F::multiply::<R, P>(s, slabs, first, inputs, &mut copy, sums);
            }
        }
        *ahead = copy;
    });
}
