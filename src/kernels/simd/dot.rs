//! Dot products of small integers, 16 at a time. The sums are exact, so any route to them gives the same bits.

use bytemuck::Pod;

use super::{Features, LANES, Simd};

/// Four bytes for each of 16 outputs, the first in the low bits.
pub type Codes = [u32; LANES];

/// A *quad* is four consecutive activations, each from -127 to 127, as the bytes of one word.
pub const QUADS: usize = 8;
pub type Quads = [i32; QUADS];

/// One whole number for each of 16 outputs.
pub type Sums = [i32; LANES];

/// A word for each of 16 outputs. Each holds three signed fields of [`MULTIPLIER_BITS`], the first in the low bits.
pub type Multipliers = [u16; LANES];
pub const MULTIPLIER_BITS: usize = 5;

pub trait Dot: Features + 'static {
    type Floats: Simd;
    /// 16 words.
    type Ints: Copy;
    /// One [`Quads`] for each *part* that a product with whole bytes takes. Where 16-bit products would overflow,
    /// there are two: the even bytes and the odd ones, each widened to 16 bits.
    type Parts: Pod + Send + Sync;

    const PARTS: usize = size_of::<Self::Parts>() / size_of::<Quads>();

    fn floats(self) -> Self::Floats;
    fn parts(quads: Quads) -> Self::Parts;
    fn splat_int(self, value: i32) -> Self::Ints;
    fn load_ints(self, sums: &Sums) -> Self::Ints;
    fn store_ints(self, ints: Self::Ints, into: &mut Sums);
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn to_floats(self, sums: Self::Ints) -> <Self::Floats as Simd>::Vector;

    /// A byte stands for its value less 128. `offset` is -128 times the sum of the activations, which corrects the
    /// instructions that take it as unsigned.
    #[inline(always)]
    fn start_byte_sums(self, offset: i32) -> Self::Ints {
        self.splat_int(offset)
    }
    fn load_bytes(self, codes: &Codes, part: usize) -> Self::Ints;
    fn add_byte_products(self, sums: Self::Ints, bytes: Self::Ints, word: i32) -> Self::Ints;

    /// The low (0) or the high (1) half of each byte.
    #[inline(always)]
    fn load_nibbles(self, codes: &Codes, half: usize) -> Self::Ints {
        self.load_bits(codes, 4 * half as u32, 15)
    }
    /// Shifts each word right, and keeps the bits of `mask` in each byte.
    fn load_bits(self, codes: &Codes, shift: u32, mask: u8) -> Self::Ints;
    /// Replaces each byte, which must be below 16, with that entry of the table.
    fn look_up(self, nibbles: Self::Ints, table: &[u8; 16]) -> Self::Ints;
    /// Adds the products of codes below 64. With two [parts](Self::Parts), each half of a word is a sum of its own, which
    /// must be within 16 bits when [`end_small_sums`](Self::end_small_sums) is called.
    #[inline(always)]
    fn add_small_products(self, sums: Self::Ints, codes: Self::Ints, quad: i32) -> Self::Ints {
        self.add_byte_products(sums, codes, quad)
    }
    #[inline(always)]
    fn end_small_sums(self, sums: Self::Ints) -> Self::Ints {
        sums
    }

    /// Turns an offset into the word that [`splat_int`](Self::splat_int) makes the start of a run's nibble sums.
    #[inline(always)]
    fn run_start(offset: i16) -> i32 {
        offset.into()
    }
    /// Field 0, 1 or 2 of each word, in the form that the next two methods take.
    fn load_multipliers(self, words: &Multipliers, field: usize) -> Self::Ints;
    /// `totals + run * multipliers`, where `run` is the nibble sums of 16 inputs, which have not been ended. With two
    /// [parts](Self::Parts), each half of a word is a sum of its own, and has its own multiplier.
    fn add_multiplied(self, totals: Self::Ints, run: Self::Ints, multipliers: Self::Ints) -> Self::Ints;
    /// Makes each nibble `n` the byte `(n - 8) * multiplier + 128`.
    fn widen_nibbles(self, nibbles: Self::Ints, multipliers: Self::Ints, into: &mut Codes);
}

/// How far to shift a 16-bit word left to bring one of its multipliers to the top.
#[inline(always)]
pub(super) const fn shift_to_top(field: usize) -> i32 {
    // With a table, broadcasting the shift to a vector takes one load.
    const SHIFTS: &[i32; 4] = &[11, 6, 1, 0];
    SHIFTS[field % 4]
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn even_and_odd_bytes(quads: Quads) -> [Quads; 2] {
    let (mut even, mut odd): ([i16; 2 * QUADS], [i16; 2 * QUADS]) = (bytemuck::cast(quads), bytemuck::cast(quads));
    for at in 0..2 * QUADS {
        (even[at], odd[at]) = (even[at] << 8 >> 8, odd[at] >> 8);
    }
    bytemuck::cast([even, odd])
}
