//! The [quantized types](crate::quant) of GGUF files, with their codes and scales as they are, in another order.
//!
//! A matrix is its *panels* of 16 outputs, one after another. Each has a type of its own, since the queries, keys and
//! values of one product may differ. A panel is its *groups* of up to eight blocks:
//!
//! ```text
//! ┌─ group 0 ─────────────────────────────────────────────┬─ group 1 ─
//! │ scales │ floors │ block 0 │ block 1 │   …   │ block 7 │ scales │ …
//! └───────────────────────────────────────────────────────┴───────────
//! ```
//!
//! A *run* is the inputs that share a scale: a block, or half of one. The scales are 16 f16 numbers for each run. For a
//! type with super-blocks they are 16 f16 bases, and then 16 bytes of multipliers for each run. Floors, if the type has
//! them, are stored alike. The codes have one of five [packings](packing), and the [product](multiply) is written once
//! for all of them.

mod multiply;
pub mod packing;

use half::f16;
pub use multiply::{Row, RowLayout, add_products};
use packing::{Levels, Packing, with_packing};

use crate::kernels::simd::{Codes, Dot, LANES, Lanes, QUADS, Simd};
use crate::kernels::tile::unrolled;
use crate::quant::{BLOCK_WEIGHTS, Factor, Quant, SUPER_BLOCKS};

pub const GROUP_BLOCKS: usize = SUPER_BLOCKS;
const LINE: usize = size_of::<Codes>();
const BASES: usize = LANES * size_of::<f16>();

/// Where the parts of one group lie.
#[derive(Clone, Copy)]
pub struct Group {
    pub quant: Quant,
    pub first_block: usize,
    pub blocks: usize,
    runs: usize,
    /// The bytes that the scales take. Any floors take as many.
    factor_bytes: usize,
    header_lines: usize,
    /// Where it starts in its panel.
    first_line: usize,
    pub lines: usize,
}

/// A group's scales and floors as f32, for each run.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Factors {
    scales: [Lanes; 2 * GROUP_BLOCKS],
    /// The weight of the code that the product counts as 0. They are set only if the group [needs](needs_floors) them.
    floors: [Lanes; 2 * GROUP_BLOCKS],
}

/// How many lines a panel with this many blocks has.
pub fn panel_lines(quant: Quant, blocks: usize) -> usize {
    let last = Group::new(quant, blocks, (blocks - 1) / GROUP_BLOCKS);
    last.first_line + last.lines
}

/// The level of the code that the product counts as 0.
#[inline(always)]
fn centre_level(quant: Quant) -> f32 {
    match with_packing!(quant, |P| P::LEVELS) {
        Levels::Small { centre } => quant.level(centre),
        Levels::Bytes | Levels::Table => 0.0,
    }
}

#[inline(always)]
pub fn needs_floors(quant: Quant) -> bool {
    quant.has_floors() || centre_level(quant) != 0.0
}

impl Group {
    /// Group `index` of a panel that has `panel_blocks`.
    #[inline(always)]
    pub fn new(quant: Quant, panel_blocks: usize, index: usize) -> Self {
        let (block_runs, block_lines) = with_packing!(quant, |P| (P::RUNS, P::LINES));
        let of_size = |blocks: usize| {
            let runs = blocks * block_runs;
            let factor_bytes = if quant.has_super_blocks() { BASES + runs * LANES } else { runs * BASES };
            let header_lines = (factor_bytes * (1 + usize::from(quant.has_floors()))).div_ceil(LINE);
            let lines = header_lines + blocks * block_lines;
            Self {
                quant,
                first_block: index * GROUP_BLOCKS,
                blocks,
                runs,
                factor_bytes,
                header_lines,
                first_line: 0,
                lines,
            }
        };
        let first_line = index * of_size(GROUP_BLOCKS).lines;
        Self { first_line, ..of_size(GROUP_BLOCKS.min(panel_blocks - index * GROUP_BLOCKS)) }
    }

    #[inline(always)]
    pub fn all(quant: Quant, panel_blocks: usize) -> impl Iterator<Item = Self> {
        (0..panel_blocks.div_ceil(GROUP_BLOCKS)).map(move |index| Self::new(quant, panel_blocks, index))
    }

    /// Its header, and the lines of its codes.
    #[inline(always)]
    pub fn split<'a>(&self, panel: &'a [Codes]) -> (&'a [u8], &'a [Codes]) {
        let (header, codes) = panel[self.first_line..][..self.lines].split_at(self.header_lines);
        (bytemuck::cast_slice(header), codes)
    }

    /// Sets the weights of output `lane` from its whole row, as the file stores it.
    #[inline(always)]
    pub fn encode(&self, row: &[u8], lane: usize, panel: &mut [Codes]) {
        let (header, codes) = panel[self.first_line..][..self.lines].split_at_mut(self.header_lines);
        let (scales, floors) = bytemuck::cast_slice_mut(header).split_at_mut(self.factor_bytes);
        with_packing!(self.quant, |P| for (index, lines) in codes.chunks_exact_mut(P::LINES).enumerate() {
            let block = self.quant.block(row, self.first_block + index);
            P::encode(block.codes, lane, lines);
            self.store_factor::<P>(block.scale, index, lane, scales);
            if self.quant.has_floors() {
                self.store_factor::<P>(block.floor, index, lane, floors);
            }
        });
    }

    #[inline(always)]
    fn store_factor<P: Packing>(&self, factor: Factor, block: usize, lane: usize, into: &mut [u8]) {
        let bases = if self.quant.has_super_blocks() { 0 } else { block };
        bytemuck::cast_slice_mut(into)[bases * LANES + lane] = factor.base;
        if self.quant.has_super_blocks() {
            for run in 0..P::RUNS {
                into[BASES + (block * P::RUNS + run) * LANES + lane] = factor.multipliers[run].cast_unsigned();
            }
        }
    }

    #[inline(always)]
    pub fn load_factors<S: Simd>(&self, s: S, header: &[u8], into: &mut Factors) {
        let (scales, floors) = (&mut into.scales[..self.runs], &mut into.floors[..self.runs]);
        self.load_factor(s, header, scales);
        if self.quant.has_floors() {
            self.load_factor(s, &header[self.factor_bytes..], floors);
        }
        let centre = centre_level(self.quant);
        if centre != 0.0 {
            for (scales, floors) in scales.iter().zip(floors) {
                let own = if self.quant.has_floors() { s.load(floors) } else { s.zero() };
                s.store(s.mul_add(s.load(scales), s.splat(centre), own), floors);
            }
        }
    }

    #[inline(always)]
    fn load_factor<S: Simd>(&self, s: S, stored: &[u8], into: &mut [Lanes]) {
        let stored = &stored[..self.factor_bytes];
        if self.quant.has_super_blocks() {
            let (bases, multipliers) = stored.split_at(BASES);
            let bases = s.load_f16(bytemuck::from_bytes(bases));
            for (multipliers, into) in bytemuck::cast_slice(multipliers).iter().zip(into) {
                s.store(s.mul(bases, s.load_i8(multipliers)), into);
            }
        } else {
            for (bases, into) in bytemuck::cast_slice(stored).iter().zip(into) {
                s.store(s.load_f16(bases), into);
            }
        }
    }

    /// The weights of output `lane`. `into` has room for its whole row.
    pub fn decode<S: Simd>(&self, s: S, panel: &[Codes], lane: usize, into: &mut [f32]) {
        let (header, codes) = self.split(panel);
        let mut factors: Factors = bytemuck::Zeroable::zeroed();
        self.load_factor(s, header, &mut factors.scales);
        if self.quant.has_floors() {
            self.load_factor(s, &header[self.factor_bytes..], &mut factors.floors);
        }
        let blocks = into.chunks_mut(BLOCK_WEIGHTS).skip(self.first_block).enumerate();
        with_packing!(self.quant, |P| for (lines, (block, weights)) in codes.chunks(P::LINES).zip(blocks) {
            for (input, (weight, code)) in weights.iter_mut().zip(P::decode(lines, lane)).enumerate() {
                let run = (block * BLOCK_WEIGHTS + input) * P::RUNS / BLOCK_WEIGHTS;
                *weight = factors.scales[run][lane] * self.quant.level(code) + factors.floors[run][lane];
            }
        });
    }
}

/// Copies a group's codes into the form of `P::Wide`.
#[inline(always)]
pub fn widen<P: Packing, D: Dot>(d: D, codes: &[Codes], into: &mut [Codes]) {
    for (lines, into) in codes.chunks_exact(P::LINES).zip(into.as_chunks_mut::<QUADS>().0) {
        unrolled!(for quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            P::widen_quad(d, lines, quad, &mut into[quad]);
        });
    }
}
