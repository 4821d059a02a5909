//! Weights as bytes, with a scale for each 32 inputs of each output: 8.5 bits a weight. Activations are rounded alike.

use bytemuck::{Pod, Zeroable};
use half::bf16;

use super::rounding::{AWAY_FROM_ZERO, ROUNDER, from_bf16, insert, inverse, round_activations, to_bf16};
use super::{Multiply, SLAB_INPUTS, Slab, TileSums};
use crate::kernels::prefetch::Prefetch;
use crate::kernels::simd::{Codes, Dot, LANES, Lanes, QUADS, Simd};
use crate::kernels::tile::TILE_VECTORS;

/// A weight is its scale times its byte less 128.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ8 {
    codes: [[Codes; TILE_VECTORS]; QUADS],
    scales: [[bf16; LANES]; TILE_VECTORS],
}

impl Slab for BlockQ8 {
    /// Each output needs an integer sum for the current slab, and a float for its total.
    const REGISTERS_PER_SUM: usize = 2;

    #[inline(always)]
    fn encode<'a, S: Simd>(&mut self, s: S, panel: usize, weights: impl Fn(usize) -> &'a Lanes) {
        // `zero_or_nan` becomes NaN if a weight is not finite.
        let (mut largest, mut zero_or_nan) = (s.zero(), s.zero());
        for input in 0..SLAB_INPUTS {
            let weights = s.load(weights(input));
            largest = s.max(largest, s.max(weights, s.sub(s.zero(), weights)));
            zero_or_nan = s.mul_add(weights, s.zero(), zero_or_nan);
        }
        self.scales[panel] = to_bf16(s.lanes(s.mul_add(largest, s.splat(1.0 / 127.0), zero_or_nan)), AWAY_FROM_ZERO);
        let inverse = inverse(s, s.load_bf16(&self.scales[panel]));
        for (quad, stored) in self.codes.iter_mut().enumerate() {
            let mut codes = [0; LANES];
            for byte in 0..4 {
                let rounded = s.mul_add(s.load(weights(4 * quad + byte)), inverse, s.splat(ROUNDER + 128.0));
                insert(&mut codes, s.lanes(rounded), 255, 8 * byte);
            }
            stored[panel] = codes;
        }
    }

    #[inline(always)]
    fn decode(&self, panel: usize, input: usize, lane: usize) -> f32 {
        let byte = self.codes[input / 4][panel][lane] >> (input % 4 * 8) & 255;
        from_bf16(self.scales[panel][lane]) * (byte.cast_signed() - 128) as f32
    }
}

/// One row's 32 rounded activations. It is packed, since only then can a generic struct be shown to have no padding.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Inputs<Parts> {
    parts: Parts,
    scale: f32,
    offset: i32,
}

impl<D: Dot> Multiply<D> for BlockQ8 {
    type Inputs = Inputs<D::Parts>;
    type Wide = Self;

    #[inline(always)]
    fn prepare(d: D, activations: &[f32; SLAB_INPUTS]) -> Self::Inputs {
        let rounded = round_activations(d.floats(), activations);
        Inputs { parts: D::parts(rounded.quads), scale: rounded.scale, offset: (-128.0 * rounded.sum) as i32 }
    }

    #[inline(always)]
    fn multiply<const R: usize, const P: usize>(
        d: D,
        slabs: &[Self],
        first: usize,
        inputs: &[[Self::Inputs; R]],
        ahead: &mut Prefetch,
        into: &mut TileSums,
    ) {
        let s = d.floats();
        let mut totals = into.get::<_, R, P>(s, first);
        for (slab, inputs) in slabs.iter().zip(inputs) {
            let scales = &slab.scales[first..first + P];
            let mut sums = [[d.splat_int(0); P]; R];
            for row in 0..R {
                sums[row] = [d.start_byte_sums(inputs[row].offset); P];
            }
            for quad in 0..QUADS {
                if quad % 4 == 0 {
                    ahead.advance(s, size_of::<Self>() / 2 * P / TILE_VECTORS);
                }
                for part in 0..D::PARTS {
                    let mut bytes = [d.splat_int(0); P];
                    for p in 0..P {
                        bytes[p] = d.load_bytes(&slab.codes[quad][first..first + P][p], part);
                    }
                    for row in 0..R {
                        let word = inputs[row].word(part * QUADS + quad);
                        for p in 0..P {
                            sums[row][p] = d.add_byte_products(sums[row][p], bytes[p], word);
                        }
                    }
                }
            }
            for p in 0..P {
                let scales = s.load_bf16(&scales[p]);
                for row in 0..R {
                    let scales = s.mul(scales, s.splat(inputs[row].scale));
                    totals[row][p] = s.mul_add(d.to_floats(sums[row][p]), scales, totals[row][p]);
                }
            }
        }
        into.set(s, first, &totals);
    }
}

impl<Parts: Pod> Inputs<Parts> {
    #[inline(always)]
    fn word(&self, index: usize) -> i32 {
        bytemuck::pod_read_unaligned(&bytemuck::bytes_of(self)[4 * index..][..4])
    }
}
