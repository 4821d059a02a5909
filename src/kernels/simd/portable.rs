//! Plain Rust, for any CPU. It is also the definition that the other instruction sets must match bit for bit.

use std::array::from_fn;

use half::{bf16, f16};

use super::dot::shift_to_top;
use super::{Codes, Dot, Features, LANES, Lanes, Multipliers, Quads, Simd, Sums};

#[derive(Debug, Clone, Copy)]
pub struct Portable;

macro_rules! lanewise {
    ($($name:ident($($vector:ident),+) => $lane:expr;)+) => {$(
        #[inline]
        fn $name(self, $($vector: Lanes),+) -> Lanes {
            from_fn(|lane| {
                $(let $vector = $vector[lane];)+
                $lane
            })
        }
    )+};
}

impl Features for Portable {
    const REGISTERS: usize = 8;

    #[inline]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
}

impl Simd for Portable {
    type Vector = Lanes;

    #[inline]
    fn splat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    #[inline]
    fn load(self, values: &Lanes) -> Lanes {
        *values
    }

    #[inline]
    fn load_f16(self, values: &[f16; LANES]) -> Lanes {
        values.map(f16::to_f32)
    }

    #[inline]
    fn load_bf16(self, values: &[bf16; LANES]) -> Lanes {
        values.map(bf16::to_f32)
    }

    #[inline]
    fn load_i8(self, values: &[i8; LANES]) -> Lanes {
        values.map(f32::from)
    }

    #[inline]
    fn store(self, vector: Lanes, into: &mut Lanes) {
        *into = vector;
    }

    #[inline]
    fn store_f16(self, vector: Lanes, into: &mut [f16; LANES]) {
        *into = vector.map(f16::from_f32);
    }

    lanewise! {
        add(a, b) => a + b;
        sub(a, b) => a - b;
        mul(a, b) => a * b;
        div(a, b) => a / b;
        mul_add(a, b, c) => a.mul_add(b, c);
        max(a, b) => if a > b { a } else { b };
        min(a, b) => if a < b { a } else { b };
        if_less(a, b, then, otherwise) => if a < b { then } else { otherwise };
        low_bits_to_exponent(a) => f32::from_bits(a.to_bits() << 23);
    }

    #[inline]
    fn swap_lanes(self, vector: Lanes, distance: usize) -> Lanes {
        from_fn(|lane| vector[lane ^ distance])
    }

    #[inline]
    fn low_bytes(self, vector: Lanes) -> [u8; LANES] {
        vector.map(|value| value.to_bits() as u8)
    }

    #[inline]
    fn at_least(self, a: Lanes, b: Lanes) -> u16 {
        (0..LANES).map(|lane| u16::from(a[lane] >= b[lane]) << lane).sum()
    }
}

impl Dot for Portable {
    type Floats = Self;
    type Ints = [i32; LANES];
    type Parts = [Quads; 1];

    #[inline]
    fn floats(self) -> Self {
        self
    }

    #[inline]
    fn parts(quads: Quads) -> [Quads; 1] {
        [quads]
    }

    #[inline]
    fn splat_int(self, value: i32) -> Self::Ints {
        [value; LANES]
    }

    #[inline]
    fn load_ints(self, sums: &Sums) -> Self::Ints {
        *sums
    }

    #[inline]
    fn store_ints(self, ints: Self::Ints, into: &mut Sums) {
        *into = ints;
    }

    #[inline]
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline]
    fn to_floats(self, sums: Self::Ints) -> Lanes {
        sums.map(|sum| sum as f32)
    }

    #[inline]
    fn load_bytes(self, codes: &Codes, _part: usize) -> Self::Ints {
        codes.map(u32::cast_signed)
    }

    #[inline]
    fn add_byte_products(self, sums: Self::Ints, bytes: Self::Ints, quad: i32) -> Self::Ints {
        let product = |bytes: i32, shift: i32| (bytes >> shift & 255) * i32::from((quad >> shift) as i8);
        from_fn(|lane| sums[lane] + [0, 8, 16, 24].iter().map(|&shift| product(bytes[lane], shift)).sum::<i32>())
    }

    #[inline]
    fn load_bits(self, codes: &Codes, shift: u32, mask: u8) -> Self::Ints {
        codes.map(|word| (word >> shift & u32::from_le_bytes([mask; 4])).cast_signed())
    }

    #[inline]
    fn look_up(self, nibbles: Self::Ints, table: &[u8; 16]) -> Self::Ints {
        nibbles.map(|word| i32::from_le_bytes(word.to_le_bytes().map(|nibble| table[usize::from(nibble)])))
    }

    #[inline]
    fn load_multipliers(self, words: &Multipliers, field: usize) -> Self::Ints {
        words.map(|word| i32::from(word.cast_signed() << shift_to_top(field) >> shift_to_top(0)))
    }

    #[inline]
    fn add_multiplied(self, totals: Self::Ints, run: Self::Ints, multipliers: Self::Ints) -> Self::Ints {
        from_fn(|lane| totals[lane] + run[lane] * multipliers[lane])
    }

    #[inline]
    fn widen_nibbles(self, nibbles: Self::Ints, multipliers: Self::Ints, into: &mut Codes) {
        *into = from_fn(|lane| {
            let widen = |nibble: u8| ((i32::from(nibble) - 8) * multipliers[lane] + 128) as u8;
            u32::from_le_bytes(nibbles[lane].to_le_bytes().map(widen))
        });
    }
}
