//! The integer formats `q8` and `q4`, in which up to 256 inputs share a float scale.
//!
//! A matrix unit is fast only while it sums integers, so scales must be rare. But one large value would coarsen all the
//! others that share its scale. So each *block* of 64 inputs is first [rotated](hadamard), in the weights and in the
//! activations alike, which changes no product and spreads an outlier evenly over its block. Up to four blocks then
//! make a *group*, which has one scale for each output, and one for each row of activations.
//!
//! A matrix is its *panels* of 16 outputs, one after another, and a panel is its groups:
//!
//! ```text
//! ┌─ panel 0: outputs 0..16 ───────────────────────────────────────┬─ panel 1: outputs 16..32 ─
//! │ scales │ block 0 │ block 1 │ block 2 │ scales │ block 3 │  …   │ scales │ block 0 │  …
//! └─ group 0 ────────────────────────────┴─ group 1 ───────────────┴─ group 0 ─────────────────
//! ```
//!
//! An output is the sum, in order, of each group's exact integer sum times its two scales. Integers may be added in any
//! order, so vectors of any width and matrix units all give the same bits.

mod activations;
mod hadamard;
mod q4;
mod q8;

use std::ops::Range;

pub use activations::{Activations, GroupInputs, GroupScale, RowLayout};
pub use hadamard::{Multipliers as InputMultipliers, input_multipliers, rotate_weights, unrotate};
pub use q4::Q4;
pub use q8::Q8;

use crate::kernels::prefetch::Prefetch;
use crate::kernels::simd::{Codes, Dot, LANES, Lanes, Simd};
use crate::kernels::tile::even_part;

pub const BLOCK_INPUTS: usize = 64;
/// A *quad* is four neighbouring inputs, whose bytes fill one word.
pub const BLOCK_QUADS: usize = BLOCK_INPUTS / 4;
/// Part of the format: changing it changes results.
pub const GROUP_BLOCKS: usize = 4;

/// The most lines that a widened group has.
pub const WIDE_LINES: usize = 1 + GROUP_BLOCKS * (BLOCK_QUADS + activations::BLOCK_RUNS / 2);

type Vector<D> = <<D as Dot>::Floats as Simd>::Vector;

/// One group of one panel is a slice of words, whose meaning is the format's.
pub trait Rotated {
    /// Whether the weights are nibbles, and not whole bytes.
    const HAS_NIBBLES: bool;

    fn group_words(blocks: usize) -> usize;

    /// `weights` are rotated already, and have one vector for each input.
    fn encode<S: Simd>(s: S, weights: &[Lanes], group: &mut [u32]);

    /// The rotated weights of output `lane`.
    fn decode(group: &[u32], lane: usize, into: &mut [f32]);

    /// For a few rows: each row's integer sums, and the weights' scales. `P` sums for each row fit in the registers.
    fn multiply<D: Dot, const R: usize, const P: usize>(
        d: D,
        group: &[u32],
        inputs: &[GroupInputs; R],
        prefetch: &mut Prefetch,
    ) -> ([D::Ints; R], Vector<D>);

    /// The group's form for many rows, which may be a larger copy in `buffer`. Its first line is the scales in f32.
    /// Unless it [keeps its nibbles](keeps_nibbles), it is in the format of [`Q8`].
    fn widen<'a, D: Dot>(d: D, group: &'a [u32], buffer: &'a mut [Codes; WIDE_LINES]) -> &'a [Codes];

    /// For many rows: the integer sums of `R` of them with `P` widened groups.
    fn multiply_wide<D: Dot, const R: usize, const P: usize>(
        d: D,
        groups: [&[Codes]; P],
        inputs: &[GroupInputs; R],
    ) -> [[D::Ints; P]; R];
}

/// Where whole bytes are multiplied in two [parts](Dot::Parts), nibbles are faster than they would be as bytes.
pub const fn keeps_nibbles<F: Rotated, D: Dot>() -> bool {
    F::HAS_NIBBLES && D::PARTS > 1
}

/// `total + sums * weight_scales * input_scale`. Every kernel ends a group with this, and so they agree.
#[inline(always)]
pub fn add_scaled<D: Dot>(
    d: D,
    total: Vector<D>,
    sums: D::Ints,
    weight_scales: Vector<D>,
    input_scale: f32,
) -> Vector<D> {
    let s = d.floats();
    s.mul_add(d.to_floats(sums), s.mul(weight_scales, s.splat(input_scale)), total)
}

/// Where the groups lie in each panel of a matrix.
#[derive(Default)]
pub struct PanelLayout {
    pub groups: Vec<Group>,
    pub blocks: usize,
    pub words: usize,
}

pub struct Group {
    pub blocks: Range<usize>,
    pub words: Range<usize>,
}

impl Group {
    pub fn inputs(&self) -> Range<usize> {
        self.blocks.start * BLOCK_INPUTS..self.blocks.end * BLOCK_INPUTS
    }
}

impl PanelLayout {
    /// The inputs are padded with zeros to whole blocks, which are shared evenly among as few groups as will do.
    pub fn new<F: Rotated>(inputs: usize) -> Self {
        let mut layout = Self { blocks: inputs.div_ceil(BLOCK_INPUTS), ..Self::default() };
        let count = layout.blocks.div_ceil(GROUP_BLOCKS);
        for index in 0..count {
            let blocks = even_part(layout.blocks, count, index);
            let words = layout.words..layout.words + F::group_words(blocks.len());
            layout.words = words.end;
            layout.groups.push(Group { blocks, words });
        }
        layout
    }
}

/// The largest magnitude in each lane, or NaN if a weight is not finite.
#[inline(always)]
fn largest_magnitudes<S: Simd>(s: S, weights: &[Lanes]) -> S::Vector {
    let mut largest = s.zero();
    let mut zero_or_nan = s.zero();
    for weights in weights {
        let weights = s.load(weights);
        largest = s.max(largest, s.max(weights, s.sub(s.zero(), weights)));
        zero_or_nan = s.mul_add(weights, s.zero(), zero_or_nan);
    }
    s.add(largest, zero_or_nan)
}

const _: () = assert!(BLOCK_QUADS == LANES, "a block of a row's activations is one line of words");
