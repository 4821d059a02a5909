//! The matrix product.
//!
//! Rows are first packed into tiles of up to six. A task is a band of tiles times 64 outputs. It takes the weights a
//! *stretch* of slabs at a time, which stays in the second-level cache while every tile passes over it, and meanwhile
//! prefetches the next stretch. So one loop serves decoding, where memory is the limit, and prefill, where arithmetic
//! is. An output is its stretches' sums, each taken in input order, added in order.

use std::ops::Range;

use super::Cpu;
pub use super::finish::Finish;
use super::formats::{Ahead, Multiply, SLAB_INPUTS, SLAB_OUTPUTS, TileSums, with_format};
use super::math::Activation;
use super::matrix::Matrix;
use super::memory::with_thread_buffer;
use super::simd::{Features, Isa, dispatch, dispatch_dot, enabled};
use super::tile::{TILE_ROWS, TILE_VECTORS, even_part, with_tile};
use super::window::Window;
use crate::error::Result;

/// Part of the order of summation: changing it changes results in their last bits.
const SLABS_PER_STRETCH: usize = 24;
const TILES_PER_BAND: usize = 48;
/// From this many tiles on, a stretch takes its form for many rows, in which each line is prefetched once.
const TILES_TO_SHARE: usize = 4;
/// The same where that form is a widened copy, which must repay its making.
const TILES_TO_WIDEN: usize = 20;
/// How far ahead a lone pass prefetches.
const NEAR_BYTES: usize = 4096;

/// `output[rows, outputs] = finish(input[rows, inputs] x weights)`.
pub fn matmul(cpu: &Cpu, input: &[f32], weights: &Matrix, finish: Finish, output: &mut [f32]) -> Result<()> {
    matmul_where(cpu, input, weights, finish, None, output)
}

/// For each row, and then each 64 outputs, whether they are wanted.
pub type Wanted<'a> = Option<&'a [bool]>;

/// As [`matmul`], but outputs that are not wanted may be left as they are.
pub fn matmul_where(
    cpu: &Cpu,
    input: &[f32],
    weights: &Matrix,
    finish: Finish,
    wanted: Wanted,
    output: &mut [f32],
) -> Result<()> {
    let rows = input.len() / weights.inputs;
    assert_eq!((input.len(), output.len()), (rows * weights.inputs, rows * weights.outputs));
    if rows == 0 {
        return Ok(());
    }
    with_format!(
        weights.width,
        |F| dispatch!(cpu.isa, |s| multiply::<F, _>(s, cpu, input, weights, finish, wanted, output)),
        dispatch_dot!(cpu.isa, |d| multiply::<F, _>(d, cpu, input, weights, finish, wanted, output))
    )
}

fn multiply<F: Multiply<S>, S: Features>(
    s: S,
    cpu: &Cpu,
    input: &[f32],
    weights: &Matrix,
    finish: Finish,
    wanted: Wanted,
    output: &mut [f32],
) -> Result<()> {
    let rows = input.len() / weights.inputs;
    let tiles = rows.div_ceil(TILE_ROWS);
    let bands_for_threads = cpu.pool.threads().div_ceil(weights.outputs.div_ceil(SLAB_OUTPUTS));
    let bands = tiles.div_ceil(TILES_PER_BAND).max(bands_for_threads).min(tiles);
    let row_cuts: Vec<_> = (0..=bands).map(|band| rows * (tiles * band / bands) / tiles).collect();

    let mut packed = cpu.scratch.take::<F::Inputs>(tiles * TILE_ROWS * weights.depth())?;
    cpu.pool.for_each(packed.get_mut().chunks_mut(TILE_ROWS * weights.depth()).enumerate(), |(tile, packed)| {
        let rows = even_part(rows, tiles, tile);
        let input = &input[rows.start * weights.inputs..rows.end * weights.inputs];
        enabled!(s, pack_tile::<F, S>(s, input, weights, packed));
    });
    let product = Product::<F, S> { s, isa: cpu.isa, weights, packed: packed.get(), rows, tiles, finish, wanted };
    cpu.pool.for_each_window(output, weights.outputs, (&row_cuts, SLAB_OUTPUTS), |mut window| {
        product.task(even_part(tiles, bands, window.band()), &mut window);
    });
    Ok(())
}

/// Lays a tile's rows out by slab and then by row.
#[inline(always)]
fn pack_tile<F: Multiply<S>, S: Features>(s: S, input: &[f32], weights: &Matrix, packed: &mut [F::Inputs]) {
    let (width, rows) = (weights.inputs, input.len() / weights.inputs);
    for (r, row) in input.chunks(width).enumerate() {
        let (full, rest) = row.as_chunks();
        let mut padded = [0.0; SLAB_INPUTS];
        padded[..rest.len()].copy_from_slice(rest);
        for slab in 0..width.div_ceil(SLAB_INPUTS) {
            let mut values = *full.get(slab).unwrap_or(&padded);
            if let Some(scales) = &weights.input_scales {
                for (value, scale) in values.iter_mut().zip(&scales[slab]) {
                    *value *= scale;
                }
            }
            packed[slab * rows + r] = F::prepare(s, &values);
        }
    }
}

struct Product<'a, F: Multiply<S>, S: Features> {
    s: S,
    isa: Isa,
    weights: &'a Matrix,
    packed: &'a [F::Inputs],
    rows: usize,
    tiles: usize,
    finish: Finish<'a>,
    wanted: Wanted<'a>,
}

impl<F: Multiply<S>, S: Features> Product<'_, F, S> {
    fn task(&self, band: Range<usize>, window: &mut Window) {
        if self.is_skipped(0..self.rows, window) {
            return;
        }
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
            if !is_shared {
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

    /// Takes each tile of the band over `slabs`, which are the stretch's own or their widened copies.
    fn pass<G>(&self, slabs: &[G], stretch: &Stretch<F>, band: Range<usize>, window: &mut Window)
    where
        G: Multiply<S, Inputs = F::Inputs>,
    {
        let (mut sums, sharers) = (TileSums::default(), if self.wanted.is_some() { 1 } else { band.len() });
        for tile in band.clone() {
            let rows = even_part(self.rows, self.tiles, tile);
            if self.is_skipped(rows.clone(), window) {
                continue;
            }
            let inputs = &self.packed[tile * TILE_ROWS * self.weights.depth() + stretch.first * rows.len()..];
            let ahead = |pass, passes| {
                share_of_prefetching(stretch.stored, (tile - band.start) % sharers * passes + pass, sharers * passes)
            };
            stretch.finish.prefetch(self.isa, rows.clone(), window);
            multiply_tile(self.s, slabs, rows.len(), inputs, ahead, &mut sums);
            stretch.finish.write(self.isa, &sums, rows, window);
        }
    }
}

struct Stretch<'a, F> {
    /// The index of its first slab.
    first: usize,
    stored: &'a [F],
    finish: Finish<'a>,
}

/// It takes a pass for each group of panels that fits the registers. `ahead` gets which pass, of how many.
fn multiply_tile<F: Multiply<S>, S: Features>(
    s: S,
    slabs: &[F],
    rows: usize,
    inputs: &[F::Inputs],
    ahead: impl Fn(usize, usize) -> Ahead,
    sums: &mut TileSums,
) {
    with_tile!(s, S::REGISTERS / F::REGISTERS_PER_SUM, rows, |R, P| for first in (0..TILE_VECTORS).step_by(P) {
        F::multiply::<R, P>(s, slabs, first, inputs.as_chunks().0, ahead(first / P, TILE_VECTORS / P), sums);
    });
}

/// The passes over a stretch share out the next one, which follows it in memory.
#[inline(always)]
fn share_of_prefetching<F>(slabs: &[F], pass: usize, passes: usize) -> Ahead {
    let (start, slab) = (slabs.as_ptr().cast::<u8>(), size_of::<F>());
    let distance = match passes {
        1 => NEAR_BYTES,
        _ => size_of_val(slabs) + size_of_val(slabs) * pass / passes,
    };
    Ahead { start: start.wrapping_add(distance), bytes_per_slab: slab.div_ceil(passes) }
}
