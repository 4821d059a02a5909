//! The product of a group with rows of activations, which are rounded to bytes with a scale for each block.
//!
//! An output is the sum, in order, over its runs: the exact integer sum of codes times activations, scaled by the run's
//! scale and the activations', and then the run's floor times the sum of the activations.

use bytemuck::{Pod, Zeroable};

use super::Factors;
use super::packing::{Levels, Packing};
use crate::kernels::formats::rounding::round_activations;
use crate::kernels::prefetch::Prefetch;
use crate::kernels::simd::{Codes, Dot, Lanes, QUADS, Quads, Simd};
use crate::kernels::tile::{TILE_VECTORS, unrolled};
use crate::quant::BLOCK_WEIGHTS;

/// One block of one row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Inputs {
    quads: Quads,
    scale: f32,
    /// The sums of the rounded activations: the whole block's, and then each half's.
    sums: [f32; 3],
    /// Codes are stored with a centre added, so each integer sum starts from minus the centre times the activations' sum.
    /// That also keeps it within 16 bits. The first is for five-bit codes, and the others for the halves of six-bit ones.
    starts: [i32; 3],
    /// The same for whole bytes.
    byte_start: i32,
}

/// A row is one line of [`Inputs`] for each block. Where whole bytes are multiplied in two [parts](Dot::Parts), and the
/// matrix has such codes, one line of parts for each block follows.
#[derive(Clone, Copy)]
pub struct RowLayout {
    blocks: usize,
    has_parts: bool,
    pub lines: usize,
}

/// Some blocks of one row.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    inputs: &'a [Inputs],
    parts: &'a [Codes],
}

impl RowLayout {
    pub fn new<D: Dot>(_: D, blocks: usize, has_bytes: bool) -> Self {
        let has_parts = has_bytes && D::PARTS > 1;
        // An odd number of lines keeps the same block of neighbouring rows in different sets of the cache.
        Self { blocks, has_parts, lines: (blocks * (1 + usize::from(has_parts))) | 1 }
    }

    #[inline(always)]
    pub fn pack<D: Dot>(self, d: D, activations: &[f32], into: &mut [Codes]) {
        let (inputs, parts) = into.split_at_mut(self.blocks);
        for (block, activations) in activations.as_chunks::<BLOCK_WEIGHTS>().0.iter().enumerate() {
            let rounded = round_activations(d.floats(), activations);
            let [first, second] = rounded.pair_sums;
            let whole = [first[0] + second[0], first[1] + second[1]];
            let scaled = |[even, odd]: [i32; 2]| rounded.scale * (even + odd) as f32;
            inputs[block] = bytemuck::cast(Inputs {
                quads: rounded.quads,
                scale: rounded.scale,
                sums: [scaled(whole), scaled(first), scaled(second)],
                starts: [start::<D>(whole, 16), start::<D>(first, 32), start::<D>(second, 32)],
                byte_start: -128 * (whole[0] + whole[1]),
            });
            if const { D::PARTS > 1 } && self.has_parts {
                parts[block] = bytemuck::pod_read_unaligned(bytemuck::bytes_of(&D::parts(rounded.quads)));
            }
        }
    }

    /// `count` blocks of a packed row, from `first` on.
    #[inline(always)]
    pub fn row(self, packed: &[Codes], row: usize, first: usize, count: usize) -> Row<'_> {
        let start = row * self.lines + first;
        let parts = if self.has_parts { start + self.blocks } else { start };
        Row { inputs: bytemuck::cast_slice(&packed[start..][..count]), parts: &packed[parts..][..count] }
    }
}

/// With two parts, each half of a word sums two bytes of each quad, and so needs a start of its own.
#[inline(always)]
fn start<D: Dot>([first, second]: [i32; 2], centre: i32) -> i32 {
    if D::PARTS > 1 { (-centre * first) & 0xffff | (-centre * second) << 16 } else { -centre * (first + second) }
}

impl Row<'_> {
    #[inline(always)]
    pub fn prefetch<S: Simd>(self, s: S, block: usize, with_parts: bool) {
        s.prefetch_near(self.inputs.as_ptr().wrapping_add(block).cast());
        if with_parts {
            s.prefetch_near(self.parts.as_ptr().wrapping_add(block).cast());
        }
    }
}

/// Adds the products of `rows` with one group to `totals[row][panel]`. `ahead` follows the reading of `codes`.
#[inline(always)]
pub fn add_products<P: Packing, D: Dot, const R: usize>(
    d: D,
    (codes, factors, has_floors): (&[Codes], &Factors, bool),
    rows: &[Row; R],
    (totals, panel): (&mut [[Lanes; TILE_VECTORS]; R], usize),
    mut ahead: Option<&mut Prefetch>,
) {
    let s = d.floats();
    let blocks = (codes.len() / P::LINES).min(super::GROUP_BLOCKS);
    let mut rows = *rows;
    for row in &mut rows {
        *row = Row { inputs: &row.inputs[..blocks], parts: &row.parts[..blocks] };
    }
    for block in 0..blocks {
        let lines = &codes[block * P::LINES..][..P::LINES];
        if let Some(ahead) = &mut ahead {
            ahead.advance(s, size_of_val(lines));
        }
        unrolled!(for half in [0, 1] {
            if half < P::RUNS {
                let sums = match P::LEVELS {
                    Levels::Small { centre } => small_sums::<P, D, R>(d, lines, &rows, (block, half), centre),
                    Levels::Bytes | Levels::Table => byte_sums::<P, D, R>(d, lines, &rows, block),
                };
                let run = block * P::RUNS + half;
                let scales = s.load(&factors.scales[run]);
                for row in 0..R {
                    let inputs = &rows[row].inputs[block];
                    let total = &mut totals[row][panel % TILE_VECTORS];
                    let scales = s.mul(scales, s.splat(inputs.scale));
                    let mut sum = s.mul_add(d.to_floats(sums[row]), scales, s.load(total));
                    if has_floors {
                        sum = s.mul_add(s.load(&factors.floors[run]), s.splat(inputs.sums[P::RUNS - 1 + half]), sum);
                    }
                    s.store(sum, total);
                }
            }
        });
    }
}

/// The integer sums of one run.
#[inline(always)]
fn small_sums<P: Packing, D: Dot, const R: usize>(
    d: D,
    lines: &[Codes],
    rows: &[Row; R],
    (block, half): (usize, usize),
    centre: u8,
) -> [D::Ints; R] {
    let mut sums = [d.splat_int(0); R];
    if centre != 0 {
        for row in 0..R {
            sums[row] = d.splat_int(rows[row].inputs[block].starts[P::RUNS - 1 + half]);
        }
    }
    unrolled!(for quad in [0, 1, 2, 3, 4, 5, 6, 7] {
        if quad * P::RUNS / QUADS == half {
            let codes = P::load_quad(d, lines, quad);
            for row in 0..R {
                sums[row] = d.add_small_products(sums[row], codes, rows[row].inputs[block].quads[quad]);
            }
        }
    });
    for sums in &mut sums {
        *sums = d.end_small_sums(*sums);
    }
    sums
}

#[inline(always)]
fn byte_sums<P: Packing, D: Dot, const R: usize>(d: D, lines: &[Codes], rows: &[Row; R], block: usize) -> [D::Ints; R] {
    let mut sums = [d.splat_int(0); R];
    for row in 0..R {
        sums[row] = d.start_byte_sums(rows[row].inputs[block].byte_start);
    }
    unrolled!(for quad in [0, 1, 2, 3, 4, 5, 6, 7] {
        let mut line = [0; _];
        P::widen_quad(d, lines, quad, &mut line);
        for part in 0..D::PARTS {
            let bytes = d.load_bytes(&line, part);
            for row in 0..R {
                let word = match D::PARTS {
                    1 => rows[row].inputs[block].quads[quad],
                    _ => rows[row].parts[block][part * QUADS + quad].cast_signed(),
                };
                sums[row] = d.add_byte_products(sums[row], bytes, word);
            }
        }
    });
    sums
}
