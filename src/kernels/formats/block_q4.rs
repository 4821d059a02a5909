//! Weights as 16 evenly spaced levels, with a scale and a floor for each 32 inputs of each output: 5 bits a weight.
//! Activations are rounded to bytes.

use bytemuck::{Pod, Zeroable};
use half::bf16;

use super::rounding::{ROUNDER, TINY, from_bf16, insert, inverse, round_activations, to_bf16};
use super::{Multiply, SLAB_INPUTS, Slab, TileSums};
use crate::kernels::prefetch::Prefetch;
use crate::kernels::simd::{Codes, Dot, LANES, Lanes, QUADS, Quads, Simd};
use crate::kernels::tile::TILE_VECTORS;

const TOP_LEVEL: f32 = 15.0;
const REFITS: usize = 2;
/// Each of these has one quad's levels in the low halves of its bytes, and the next quad's in the high halves.
const PAIRS: usize = QUADS / 2;

/// A weight is its floor plus its scale times its level.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ4 {
    codes: [[Codes; TILE_VECTORS]; PAIRS],
    scales: [[bf16; LANES]; TILE_VECTORS],
    floors: [[bf16; LANES]; TILE_VECTORS],
}

/// The nearest level plus [`ROUNDER`].
#[inline(always)]
fn nearest_level<S: Simd>(s: S, weights: S::Vector, floor: S::Vector, inverse: S::Vector) -> S::Vector {
    let rounded = s.mul_add(s.sub(weights, floor), inverse, s.splat(ROUNDER));
    s.min(s.max(rounded, s.splat(ROUNDER)), s.splat(ROUNDER + TOP_LEVEL))
}

/// The scale and the floor. They start from the extremes, and then are refitted by least squares to the levels chosen.
#[inline(always)]
fn fit<'a, S: Simd>(s: S, weights: &impl Fn(usize) -> &'a Lanes) -> (S::Vector, S::Vector) {
    let (mut floor, mut ceiling, mut sum) = (s.load(weights(0)), s.load(weights(0)), s.zero());
    for input in 0..SLAB_INPUTS {
        let weights = s.load(weights(input));
        (floor, ceiling, sum) = (s.min(floor, weights), s.max(ceiling, weights), s.add(sum, weights));
    }
    let share = s.splat(1.0 / SLAB_INPUTS as f32);
    let (mut scale, mean) = (s.mul(s.sub(ceiling, floor), s.splat(1.0 / TOP_LEVEL)), s.mul(sum, share));
    for _ in 0..REFITS {
        let (inverse, [mut levels, mut squares, mut covariance]) = (inverse(s, scale), [s.zero(); 3]);
        for input in 0..SLAB_INPUTS {
            let weights = s.load(weights(input));
            let level = s.sub(nearest_level(s, weights, floor, inverse), s.splat(ROUNDER));
            (levels, squares) = (s.add(levels, level), s.mul_add(level, level, squares));
            covariance = s.mul_add(level, s.sub(weights, mean), covariance);
        }
        let mean_level = s.mul(levels, share);
        let variance = s.sub(squares, s.mul(levels, mean_level));
        scale = s.if_less(variance, s.splat(TINY), s.zero(), s.div(covariance, variance));
        floor = s.sub(mean, s.mul(scale, mean_level));
    }
    (scale, floor)
}

impl Slab for BlockQ4 {
    /// An integer for the slab, and a float for the whole.
    const REGISTERS_PER_SUM: usize = 2;

    #[inline(always)]
    fn encode<'a, S: Simd>(&mut self, s: S, panel: usize, weights: impl Fn(usize) -> &'a Lanes) {
        let (scale, floor) = fit(s, &weights);
        (self.scales[panel], self.floors[panel]) = (to_bf16(s.lanes(scale), 0x8000), to_bf16(s.lanes(floor), 0x8000));
        let (inverse, floor) = (inverse(s, s.load_bf16(&self.scales[panel])), s.load_bf16(&self.floors[panel]));
        for (pair, stored) in self.codes.iter_mut().enumerate() {
            let mut codes = [0; LANES];
            for input in 0..8 {
                let level = nearest_level(s, s.load(weights(8 * pair + input)), floor, inverse);
                insert(&mut codes, s.lanes(level), 15, shift(input));
            }
            stored[panel] = codes;
        }
    }

    #[inline(always)]
    fn decode(&self, panel: usize, input: usize, lane: usize) -> f32 {
        let level = self.codes[input / 8][panel][lane] >> shift(input % 8) & 15;
        from_bf16(self.floors[panel][lane]) + from_bf16(self.scales[panel][lane]) * level as f32
    }
}

/// Where one of a pair's eight inputs lies in its word.
#[inline(always)]
fn shift(input: usize) -> usize {
    input % 4 * 8 + input / 4 * 4
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Inputs {
    quads: Quads,
    scale: f32,
    /// Of the rounded activations, which is what the floor multiplies.
    sum: f32,
}

impl<D: Dot> Multiply<D> for BlockQ4 {
    type Inputs = Inputs;
    type Wide = Self;

    #[inline(always)]
    fn prepare(d: D, activations: &[f32; SLAB_INPUTS]) -> Inputs {
        let rounded = round_activations(d.floats(), activations);
        Inputs { quads: rounded.quads, scale: rounded.scale, sum: rounded.scale * rounded.sum }
    }

    #[inline(always)]
    fn multiply<const R: usize, const P: usize>(
        d: D,
        slabs: &[Self],
        first: usize,
        inputs: &[[Inputs; R]],
        ahead: &mut Prefetch,
        into: &mut TileSums,
    ) {
        let s = d.floats();
        let mut totals = [[s.zero(); P]; R];
        for (slab, inputs) in slabs.iter().zip(inputs) {
            ahead.advance(s, size_of::<Self>() * P / TILE_VECTORS);
            let mut sums = [[d.splat_int(0); P]; R];
            for pair in 0..PAIRS {
                for half in 0..2 {
                    let mut levels = [d.splat_int(0); P];
                    for p in 0..P {
                        levels[p] = d.load_nibbles(&slab.codes[pair][first..first + P][p], half);
                    }
                    for row in 0..R {
                        for p in 0..P {
                            sums[row][p] =
                                d.add_nibble_products(sums[row][p], levels[p], inputs[row].quads[2 * pair + half]);
                        }
                    }
                }
            }
            for p in 0..P {
                let (scales, floors) = (s.load_bf16(&slab.scales[first + p]), s.load_bf16(&slab.floors[first + p]));
                for row in 0..R {
                    let scales = s.mul(scales, s.splat(inputs[row].scale));
                    let with_floors = s.mul_add(floors, s.splat(inputs[row].sum), totals[row][p]);
                    totals[row][p] = s.mul_add(d.to_floats(d.end_nibble_sums(sums[row][p])), scales, with_floors);
                }
            }
        }
        into.set(s, first, &totals);
    }
}
