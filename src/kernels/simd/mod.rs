//! One logical vector of 16 floats, on each instruction set.
//!
//! A value of a [`Simd`] type proves that the CPU has its features, so its methods are safe. A kernel is written once,
//! generic over the trait and `#[inline(always)]`, and entered through [`dispatch`]: code gets the features of the
//! function that it is inlined into, so dispatch inside a worker's task, not around it.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

use half::{bf16, f16};

use crate::error::{Result, fail};

pub const LANES: usize = 16;

pub type Lanes = [f32; LANES];

pub trait Simd: Copy + Send + Sync {
    type Vector: Copy;
    /// How many logical vectors fit in the registers.
    const REGISTERS: usize;

    /// Runs `kernel`, which must be `#[inline(always)]`, compiled with this set's features.
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, values: &Lanes) -> Self::Vector;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Vector;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Vector;
    fn store(self, vector: Self::Vector, into: &mut Lanes);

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

    /// A hint that the line at `address` will be read soon. Any address is allowed.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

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
        fold_halves(self.lanes(vector), |a, b| a + b)
    }

    #[inline(always)]
    fn max_lane(self, vector: Self::Vector) -> f32 {
        fold_halves(self.lanes(vector), |a, b| if a > b { a } else { b })
    }
}

#[inline(always)]
fn fold_halves(mut lanes: Lanes, combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

/// An instruction set that this CPU has.
#[derive(Debug, Clone, Copy)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    Portable(portable::Portable),
}

impl Isa {
    /// Fastest first.
    pub fn available() -> Vec<Isa> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Isa::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Isa::Avx2),
            Some(Isa::Portable(portable::Portable)),
        ];
        detected.into_iter().flatten().collect()
    }

    /// The one that `NEXTOK_ISA` names, or else the fastest.
    pub fn from_environment() -> Result<Isa> {
        let available = Self::available();
        let wanted = std::env::var_os("NEXTOK_ISA").unwrap_or_default();
        if let Some(&isa) = available.iter().find(|isa| wanted.is_empty() || wanted.eq_ignore_ascii_case(isa.name())) {
            return Ok(isa);
        }
        let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
        fail!(Device, "NEXTOK_ISA is {wanted:?}, but this CPU offers only {}; name one or unset it", names.join(", "))
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => "avx2",
            Isa::Portable(_) => "portable",
        }
    }
}

/// `dispatch!(isa, |s| body)` compiles `body` once for each instruction set, and runs the one that `isa` names.
macro_rules! dispatch {
    ($isa:expr, |$s:ident| $body:expr) => {{
        use $crate::kernels::simd::Isa;
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($s) => $crate::kernels::simd::enabled!($s, $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($s) => $crate::kernels::simd::enabled!($s, $body),
            Isa::Portable($s) => $crate::kernels::simd::enabled!($s, $body),
        }
    }};
}

/// Runs `body` in a function of its own with the features of `s`.
macro_rules! enabled {
    ($s:ident, $body:expr) => {
        $crate::kernels::simd::Simd::enable(
            $s,
            #[inline(always)]
            || $body,
        )
    };
}

/// Methods whose bodies are intrinsics. The file that uses this states why they are safe.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($($name:ident($($argument:ident: $type:ty),+) $(-> $result:ty)? = $body:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),+) $(-> $result)? {
            // SAFETY: see the top of the calling file.
            unsafe { $body }
        }
    )+};
}

#[cfg(target_arch = "x86_64")]
use intrinsics;
pub(crate) use {dispatch, enabled};
