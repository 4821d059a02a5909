//! The roundings that the integer formats share.

use half::bf16;

use super::SLAB_INPUTS;
use crate::kernels::simd::{Codes, Isa, LANES, Lanes, Quads, Simd, dispatch};

/// Adding this rounds to a whole number, and leaves it in the low bits.
pub const ROUNDER: f32 = (3 << 22) as f32;
/// A scale below this counts as 0, so that its inverse is finite.
pub const TINY: f32 = 1e-30;

// The rounding modes of `to_bf16`.
pub const AWAY_FROM_ZERO: u32 = 0xffff;
pub const TO_NEAREST: u32 = 0x8000;

/// 32 activations, rounded to 8-bit integers with one scale.
pub struct Rounded {
    pub quads: Quads,
    /// NaN if any activation is.
    pub scale: f32,
    /// The sum of the 32 integers in `quads`.
    pub sum: f32,
    /// For each half of the block, that sum over the first two bytes of each quad, and over the last two.
    pub pair_sums: [[i32; 2]; 2],
}

#[inline(always)]
pub fn round_activations<S: Simd>(s: S, activations: &[f32; SLAB_INPUTS]) -> Rounded {
    let [low, high]: &[Lanes; 2] = bytemuck::cast_ref(activations);
    let (low, high, rounder) = (s.load(low), s.load(high), s.splat(ROUNDER));
    let largest = s.max_lane(s.max(s.max(low, high), s.sub(s.zero(), s.min(low, high))));
    let inverse = s.splat(if largest < TINY { 0.0 } else { 127.0 / largest });
    let (low, high) = (s.mul_add(low, inverse, rounder), s.mul_add(high, inverse, rounder));
    let multiples = [s.sub(low, rounder), s.sub(high, rounder)];
    let sum = s.sum_lanes(s.add(multiples[0], multiples[1]));
    let pair_sums = [pair_sums(s, multiples[0]), pair_sums(s, multiples[1])];
    let quads = bytemuck::cast::<_, Quads>([s.low_bytes(low), s.low_bytes(high)]).map(i32::from_le);
    Rounded { quads, scale: if sum.is_nan() { sum } else { largest * (1.0 / 127.0) }, sum, pair_sums }
}

#[inline(always)]
fn pair_sums<S: Simd>(s: S, multiples: S::Vector) -> [i32; 2] {
    let eight = s.add(multiples, s.swap_lanes(multiples, 8));
    let four = s.add(eight, s.swap_lanes(eight, 4));
    let sums = s.lanes(s.add(s.add(four, s.swap_lanes(four, 1)), s.splat(ROUNDER)));
    // The low 16 bits hold the sum. Those of a NaN mean nothing, but cannot overflow anything either.
    [(sums[0].to_bits() as i16).into(), (sums[2].to_bits() as i16).into()]
}

/// The L2 norm of the error that rounding a row of activations makes.
pub fn rounding_error(isa: Isa, row: &[f32]) -> f32 {
    let squares = row.chunks(SLAB_INPUTS).map(|group| {
        let mut padded = [0.0; SLAB_INPUTS];
        padded[..group.len()].copy_from_slice(group);
        let Rounded { quads, scale, .. } = dispatch!(isa, |s| round_activations(s, &padded));
        let multiples = quads.into_iter().flat_map(i32::to_le_bytes).map(|byte| f32::from(byte.cast_signed()));
        multiples.zip(padded).map(|(multiple, value)| multiple * scale - value).map(|error| error * error).sum::<f32>()
    });
    squares.sum::<f32>().sqrt()
}

/// Cuts each value to 16 bits, after adding `carry`: [`AWAY_FROM_ZERO`] or [`TO_NEAREST`].
#[inline(always)]
pub fn to_bf16(values: Lanes, carry: u32) -> [bf16; LANES] {
    let mut narrow = [bf16::ZERO; LANES];
    for (narrow, value) in narrow.iter_mut().zip(values) {
        *narrow = if value.is_nan() { bf16::NAN } else { bf16::from_bits(((value.to_bits() + carry) >> 16) as u16) };
    }
    narrow
}

/// Unlike `bf16::to_f32`, this has no branch for NaN.
#[inline(always)]
pub fn from_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

#[inline(always)]
pub fn inverse<S: Simd>(s: S, scales: S::Vector) -> S::Vector {
    s.if_less(scales, s.splat(TINY), s.zero(), s.div(s.splat(1.0), scales))
}

/// Puts the low bits of each of `rounded`, to which [`ROUNDER`] was added, at `shift` in its word.
#[inline(always)]
pub fn insert(codes: &mut Codes, rounded: Lanes, mask: u32, shift: usize) {
    for (word, value) in codes.iter_mut().zip(rounded) {
        *word |= (value.to_bits() & mask) << shift;
    }
}
