//! `exp` and the activations, from operations that round the same way on every CPU.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::simd::Simd;

/// `exp` is exactly 0 below this. Stopping well short of the subnormal numbers keeps later products fast.
pub const EXP_FLOOR: f32 = -80.0;
const EXP_CEILING: f32 = 88.0;

/// Within two units in the last place from [`EXP_FLOOR`] to 88, and constant above that.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    // Adding this rounds to a whole number, and leaves it in the low bits with the exponent's bias.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    const LN_2_HIGH: f32 = std::f32::consts::LN_2;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    // exp(x) = 2^n exp(r), where |r| <= ln(2) / 2 is small enough for eight terms of Taylor's series.
    let clamped = s.min(s.splat(EXP_CEILING), s.max(s.splat(EXP_FLOOR), x));
    let rounded = s.mul_add(clamped, s.splat(LOG2_E), s.splat(ROUNDER));
    let n = s.sub(rounded, s.splat(ROUNDER));
    let r = s.mul_add(n, s.splat(-LN_2_LOW), s.mul_add(n, s.splat(-LN_2_HIGH), clamped));
    let mut series = s.splat(1.0 / 5040.0);
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = s.mul_add(series, r, s.splat(1.0 / factorial));
    }
    s.if_less(x, s.splat(EXP_FLOOR), s.zero(), s.mul(series, s.low_bits_to_exponent(rounded)))
}

/// The normal distribution function is `sigmoid(x * p(x^2))` to within 7e-8, where `p` has these coefficients, highest
/// first. They are a minimax fit from 0 to 6, and beyond that the sigmoid is flat.
const NORMAL_LOGIT: [f32; 7] =
    [3.618_161_5e-9, -2.672_71e-7, 7.945_896e-6, -1.105_537_1e-4, -6.591_604e-5, 7.266_783e-2, 1.595_768_9];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Identity,
    /// GELU as GPT-2 approximates it, with tanh.
    GeluTanh,
    /// GELU itself, to within a unit or two in the last place of its input.
    GeluErf,
    /// The same through `libm`, which is several times slower.
    GeluErfLibm,
    Relu,
    Silu,
}

impl Activation {
    #[inline(always)]
    pub fn apply<S: Simd, const N: usize>(self, s: S, values: &mut [S::Vector; N]) {
        macro_rules! each {
            (|$x:ident| $result:expr) => {
                for value in values {
                    let $x = *value;
                    *value = $result;
                }
            };
        }
        // (1 + tanh(u)) / 2 is sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
        const LINEAR: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
        match self {
            Self::Identity => {}
            Self::GeluTanh => each!(|x| {
                let slope = s.mul_add(s.mul(x, x), s.splat(LINEAR * 0.044715), s.splat(LINEAR));
                times_sigmoid(s, x, s.mul(x, slope))
            }),
            Self::GeluErf => each!(|x| {
                let (square, mut slope) = (s.mul(x, x), s.splat(NORMAL_LOGIT[0]));
                for coefficient in &NORMAL_LOGIT[1..] {
                    slope = s.mul_add(slope, square, s.splat(*coefficient));
                }
                times_sigmoid(s, x, s.mul(x, slope))
            }),
            Self::GeluErfLibm => {
                each!(|x| s.load(&s.lanes(x).map(|x| 0.5 * x * (1.0 + libm::erff(x * FRAC_1_SQRT_2)))))
            }
            Self::Relu => each!(|x| s.max(s.zero(), x)),
            Self::Silu => each!(|x| times_sigmoid(s, x, x)),
        }
    }
}

/// `x * sigmoid(gate)`.
#[inline(always)]
pub fn times_sigmoid<S: Simd>(s: S, x: S::Vector, gate: S::Vector) -> S::Vector {
    // The cap keeps the quotient, by then below 1e-21 of x, clear of the slow subnormal numbers.
    let exponent = s.min(s.splat(50.0), s.sub(s.zero(), gate));
    s.div(x, s.add(s.splat(1.0), exp(s, exponent)))
}
