//! Plain Rust, for any CPU. It is also the definition that the other instruction sets must match bit for bit.

use std::array::from_fn;

use half::{bf16, f16};

use super::{LANES, Lanes, Simd};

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

impl Simd for Portable {
    type Vector = Lanes;
    const REGISTERS: usize = 8;

    #[inline]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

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
    fn store(self, vector: Lanes, into: &mut Lanes) {
        *into = vector;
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
    fn at_least(self, a: Lanes, b: Lanes) -> u16 {
        (0..LANES).map(|lane| u16::from(a[lane] >= b[lane]) << lane).sum()
    }
}
