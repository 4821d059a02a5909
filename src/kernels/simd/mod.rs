//! One logical vector of 16 floats, on each instruction set.
//!
//! A value of a [`Simd`] type proves that the CPU has its features, so its methods are safe. A kernel is written once,
//! generic over the trait and `#[inline(always)]`, and entered through [`dispatch`]: code gets the features of the
//! function that it is inlined into, so dispatch inside a worker's task, not around it.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod dot;
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512Vnni;
pub use dot::{Codes, Dot, MULTIPLIER_BITS, Multipliers, QUADS, Quads, Sums};
use half::{bf16, f16};
pub use isa::{Isa, Vectors};
pub(crate) use isa::{dispatch, dispatch_dot};
#[cfg(target_arch = "aarch64")]
pub use neon::NeonI8mm;
pub use portable::Portable;

pub const LANES: usize = 16;

pub type Lanes = [f32; LANES];

/// Proof that the CPU has some features.
pub trait Features: Copy + Send + Sync {
    /// How many logical vectors fit in the registers.
    const REGISTERS: usize;

    /// Runs `kernel`, which must be `#[inline(always)]`, compiled with these features.
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;
}

/// Combines the lanes in one fixed order.
macro_rules! fold_halves {
    ($s:ident, $combine:ident, $vector:ident) => {{
        let eight = $s.$combine($vector, $s.swap_lanes($vector, 8));
        let four = $s.$combine(eight, $s.swap_lanes(eight, 4));
        let two = $s.$combine(four, $s.swap_lanes(four, 2));
        $s.lanes($s.$combine(two, $s.swap_lanes(two, 1)))[0]
    }};
}

pub trait Simd: Features {
    type Vector: Copy;

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, values: &Lanes) -> Self::Vector;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Vector;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Vector;
    fn load_i8(self, values: &[i8; LANES]) -> Self::Vector;
    fn store(self, vector: Self::Vector, into: &mut Lanes);
    /// Rounds to the nearest, and a tie to the even one.
    fn store_f16(self, vector: Self::Vector, into: &mut [f16; LANES]);

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `if a > b { a } else { b }`, so a NaN in `b` is kept.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `if a < b { a } else { b }`, so a NaN in `b` is kept.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `if a < b { then } else { otherwise }`.
    fn if_less(self, a: Self::Vector, b: Self::Vector, then: Self::Vector, otherwise: Self::Vector) -> Self::Vector;
    /// Bit `i` is set where `a[i] >= b[i]`.
    fn at_least(self, a: Self::Vector, b: Self::Vector) -> u16;
    /// Shifts each lane's bits left, so that its lowest ones become the exponent.
    fn low_bits_to_exponent(self, vector: Self::Vector) -> Self::Vector;
    /// Exchanges lane `i` with lane `i ^ distance`, for a `distance` of 8, 4, 2 or 1.
    fn swap_lanes(self, vector: Self::Vector, distance: usize) -> Self::Vector;
    /// The lowest eight bits of each lane.
    fn low_bytes(self, vector: Self::Vector) -> [u8; LANES];

    /// A hint to bring the line at `address` to the second-level cache. Any address is allowed.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// The same, to the first level.
    #[inline(always)]
    fn prefetch_near(self, _address: *const u8) {}

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }

    #[inline(always)]
    fn lanes(self, vector: Self::Vector) -> Lanes {
        let mut lanes = [0.0; LANES];
        self.store(vector, &mut lanes);
        lanes
    }

    /// Loads the first 16 values, or all there are followed by `padding`.
    #[inline(always)]
    fn load_padded(self, values: &[f32], padding: f32) -> Self::Vector {
        if let Some(full) = values.first_chunk() {
            return self.load(full);
        }
        let mut lanes = [padding; LANES];
        lanes[..values.len()].copy_from_slice(values);
        self.load(&lanes)
    }

    /// Stores 16 values, or as many as there is room for.
    #[inline(always)]
    fn store_clipped(self, vector: Self::Vector, into: &mut [f32]) {
        match into.first_chunk_mut() {
            Some(full) => self.store(vector, full),
            None => into.copy_from_slice(&self.lanes(vector)[..into.len()]),
        }
    }

    #[inline(always)]
    fn sum_lanes(self, vector: Self::Vector) -> f32 {
        fold_halves!(self, add, vector)
    }

    #[inline(always)]
    fn max_lane(self, vector: Self::Vector) -> f32 {
        fold_halves!(self, max, vector)
    }
}

/// Runs `body` in a function of its own with the features of `s`.
macro_rules! enabled {
    ($s:ident, $body:expr) => {
        $crate::kernels::simd::Features::enable(
            $s,
            #[inline(always)]
            || $body,
        )
    };
}

/// Declares a type whose only source is `detect`, which checks the very features that `enable` turns on.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! features {
    ($name:ident, $registers:literal, $detected:ident, $($feature:tt),+) => {
        #[derive(Debug, Clone, Copy)]
        pub struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                ($(std::arch::$detected!($feature))&&+).then_some(Self(()))
            }
        }

        impl super::Features for $name {
            const REGISTERS: usize = $registers;

            #[inline(always)]
            fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
                $(#[target_feature(enable = $feature)])+
                fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
                    kernel()
                }
                // SAFETY: `self` proves these features.
                unsafe { enabled(kernel) }
            }
        }
    };
}

/// Methods whose bodies are intrinsics. The file that uses this states why they are safe.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($($name:ident($($argument:ident: $type:ty),+) $(-> $result:ty)? = $body:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),+) $(-> $result)? {
            // SAFETY: see the top of the calling file.
            unsafe { $body }
        }
    )+};
}

pub(crate) use enabled;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use {features, intrinsics};
