//! The roundings that the integer formats share. The loops are plain so that the compiler vectorises them.

use half::bf16;

use super::SLAB_INPUTS;
use crate::kernels::simd::{Codes, LANES, Lanes, Quads, Simd};

/// Adding this rounds to a whole number, and leaves it in the low bits.
pub const ROUNDER: f32 = (3 << 22) as f32;
/// A scale below this counts as 0, so that its inverse is finite.
pub const TINY: f32 = 1e-30;

/// 32 activations as multiples of one scale.
pub struct Rounded {
    pub quads: Quads,
    /// NaN if any activation is.
    pub scale: f32,
    /// Of the multiples.
    pub sum: i32,
}

#[inline(always)]
pub fn round_activations(activations: &[f32; SLAB_INPUTS]) -> Rounded {
    // Compared as bits, a NaN is the largest of all.
    let largest = f32::from_bits(activations.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
    let inverse = if largest < TINY { 0.0 } else { 127.0 / largest };
    let (mut bytes, mut sum) = ([0i8; SLAB_INPUTS], 0);
    for (byte, value) in bytes.iter_mut().zip(activations) {
        *byte = value.mul_add(inverse, ROUNDER).to_bits() as i8;
        sum += i32::from(*byte);
    }
    Rounded { quads: bytemuck::cast::<_, Quads>(bytes).map(i32::from_le), scale: largest * (1.0 / 127.0), sum }
}

/// Cuts each value to 16 bits. Its magnitude goes up if `carry` is 0xffff, and to the nearest if it is 0x8000.
#[inline(always)]
pub fn to_bf16(values: Lanes, carry: u32) -> [bf16; LANES] {
    let mut narrow = [bf16::ZERO; LANES];
    for (narrow, value) in narrow.iter_mut().zip(values) {
        *narrow = if value.is_nan() { bf16::NAN } else { bf16::from_bits(((value.to_bits() + carry) >> 16) as u16) };
    }
    narrow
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
