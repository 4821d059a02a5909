//! How weights are stored, and the innermost loop of the matrix product for each way.
//!
//! Every format has the same layout. A *panel* is 32 inputs by 16 outputs, and a *slab* is four panels side by side,
//! stored by input. A matrix is its slabs: all inputs of the first 64 outputs, and so on. So decoding reads every byte
//! in address order. On Zen 4, even a detour within 2 KiB costs a third of the memory's rate.

mod float;
mod q4;
mod q8;
mod rounding;

use bytemuck::Pod;
pub use float::Float;
pub use q4::Q4;
pub use q8::Q8;
pub use rounding::rounding_error;

use super::memory::CACHE_LINE;
use super::simd::{Features, LANES, Lanes, Simd};
use super::tile::{TILE_ROWS, TILE_VECTORS};

pub const SLAB_INPUTS: usize = 32;
pub const SLAB_OUTPUTS: usize = TILE_VECTORS * LANES;

/// One slab's weights before they are encoded, by input and then output.
pub type Staging = [[f32; SLAB_OUTPUTS]; SLAB_INPUTS];

#[derive(Default)]
#[repr(align(64))]
pub struct TileSums(pub [[Lanes; TILE_VECTORS]; TILE_ROWS]);

impl TileSums {
    #[inline(always)]
    fn set<S: Simd, const R: usize, const P: usize>(&mut self, s: S, first: usize, sums: &[[S::Vector; P]; R]) {
        for row in 0..R {
            for p in 0..P {
                s.store(sums[row][p], &mut self.0[row][first + p]);
            }
        }
    }
}

/// A slab in one format.
pub trait Slab: Pod + Send + Sync {
    const REGISTERS_PER_SUM: usize;

    /// Sets one panel. `weights(input)` gives that input's weights for its 16 outputs.
    fn encode<'a, S: Simd>(&mut self, s: S, panel: usize, weights: impl Fn(usize) -> &'a Lanes);

    fn decode(&self, panel: usize, input: usize, lane: usize) -> f32;

    /// One input's weights for a panel's 16 outputs.
    #[inline(always)]
    fn decode_lanes<S: Simd>(&self, _: S, panel: usize, input: usize, into: &mut Lanes) {
        for (lane, weight) in into.iter_mut().enumerate() {
            *weight = self.decode(panel, input, lane);
        }
    }
}

/// A format's product on the instructions `S`.
pub trait Multiply<S: Features>: Slab {
    /// One row's 32 activations, as `multiply` wants them.
    type Inputs: Pod + Send + Sync;

    /// Its form when many rows pass over it: the same bytes, or else a larger copy that `widen` makes.
    type Wide: Multiply<S, Inputs = Self::Inputs>;

    #[inline(always)]
    fn widen(&self, _: S, _into: &mut Self::Wide) {}

    fn prepare(s: S, activations: &[f32; SLAB_INPUTS]) -> Self::Inputs;

    /// Sets `sums[..R][first..first + P]` to the products of `inputs` and those panels of `slabs`.
    fn multiply<const R: usize, const P: usize>(
        s: S,
        slabs: &[Self],
        first: usize,
        inputs: &[[Self::Inputs; R]],
        ahead: Ahead,
        sums: &mut TileSums,
    );
}

/// The weights that one pass over a run of slabs prefetches, at an even pace.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub start: *const u8,
    /// How far to move on for each slab that is multiplied.
    pub bytes_per_slab: usize,
}

impl Ahead {
    /// Step `touch` of the `touches` that slab `slab` takes.
    #[inline(always)]
    fn fetch<S: Simd>(self, s: S, slab: usize, (touch, touches): (usize, usize)) {
        s.prefetch(self.start.wrapping_add(slab * self.bytes_per_slab + touch * self.bytes_per_slab.div_ceil(touches)));
    }

    /// The same in a few `parts`, with each line asked for once. Asking again costs as much as a load.
    #[inline(always)]
    fn fetch_lines<S: Simd>(self, s: S, slab: usize, (part, parts): (usize, usize)) {
        let (start, mut offset) = (self.start.wrapping_add(slab * self.bytes_per_slab), part * CACHE_LINE);
        while offset < self.bytes_per_slab {
            s.prefetch(start.wrapping_add(offset));
            offset += parts * CACHE_LINE;
        }
    }
}

/// The stored width of a matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Width {
    F32,
    F16,
    Bf16,
    Q8,
    Q4,
}

impl Width {
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Q8 => "q8",
            Self::Q4 => "q4",
        }
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::Q8 | Self::Q4)
    }
}

/// `with_format!(width, |F| body)` runs `body` with `F` as that width's [`Slab`]. A second body is for integer formats.
macro_rules! with_format {
    ($width:expr, |$format:ident| $body:expr) => {
        with_format!($width, |$format| $body, $body)
    };
    ($width:expr, |$format:ident| $float:expr, $integer:expr) => {{
        use $crate::kernels::formats::{Float, Q4, Q8, Width};
        with_format!(@ $width, $format,
            F32: Float<f32> => $float, F16: Float<half::f16> => $float, Bf16: Float<half::bf16> => $float,
            Q8: Q8 => $integer, Q4: Q4 => $integer)
    }};
    (@ $width:expr, $format:ident, $($variant:ident: $type:ty => $body:expr),+) => {
        match $width {
            $(Width::$variant => {
                type $format = $type;
                $body
            })+
        }
    };
}

pub(super) use with_format;
