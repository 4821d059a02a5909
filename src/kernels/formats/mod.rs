//! How weights are stored, and the innermost loop of the matrix product for each way.
//!
//! Every layout lets decoding read its bytes in address order. On Zen 4, even a detour within 2 KiB costs a third of
//! the memory's rate. The [`rotated`] and [`quant`] formats have layouts of their own. The others are made of *slabs*:
//!
//! ```text
//!               outputs 0..16   16..32    32..48    48..64     64..80
//!             ┌───────────────────────────────────────────┐┌──────────
//! inputs  0   │    panel 0     panel 1   panel 2   panel 3││
//!         ⋮   │ slab 0: one input's 64 weights, the next's ││ slab 2
//!        31   ├───────────────────────────────────────────┤├──────────
//!        32   │ slab 1                                    ││ slab 3
//!         ⋮   └───────────────────────────────────────────┘└──────────
//! ```

mod block_q8;
mod float;
pub mod quant;
pub mod rotated;
mod rounding;

pub use block_q8::BlockQ8;
use bytemuck::Pod;
pub use float::{Element, Float};
pub use rounding::rounding_error;

use super::prefetch::Prefetch;
use super::simd::{Features, LANES, Lanes, Simd};
use super::tile::{TILE_ROWS, TILE_VECTORS};
use crate::checkpoint::tensors::Stored;

pub const SLAB_INPUTS: usize = 32;
pub const SLAB_OUTPUTS: usize = TILE_VECTORS * LANES;

/// One slab's weights before they are encoded, by input and then output.
pub type Staging = [[f32; SLAB_OUTPUTS]; SLAB_INPUTS];

#[derive(Default)]
#[repr(align(64))]
pub struct TileSums(pub [[Lanes; TILE_VECTORS]; TILE_ROWS]);

impl TileSums {
    #[inline(always)]
    fn get<S: Simd, const R: usize, const P: usize>(&self, s: S, first: usize) -> [[S::Vector; P]; R] {
        let mut sums = [[s.zero(); P]; R];
        for row in 0..R {
            for p in 0..P {
                sums[row][p] = s.load(&self.0[row][first + p]);
            }
        }
        sums
    }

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

    /// Adds to `sums[..R][first..first + P]` the products of `inputs` and those panels of `slabs`, one term after another.
    fn multiply<const R: usize, const P: usize>(
        s: S,
        slabs: &[Self],
        first: usize,
        inputs: &[[Self::Inputs; R]],
        ahead: &mut Prefetch,
        sums: &mut TileSums,
    );
}

/// How a matrix's weights are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    F32,
    F16,
    Bf16,
    /// Rotated, at eight bits.
    Q8,
    /// Rotated, at four bits.
    Q4,
    /// Eight bits, with a scale for each 32 inputs.
    BlockQ8,
    /// The quantized types of a GGUF file, as they are.
    Quant,
}

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Q8 => "q8",
            Self::Q4 => "q4",
            Self::BlockQ8 => "block-q8",
            Self::Quant => "quant",
        }
    }

    /// The floats that hold such a tensor.
    pub fn of_floats(stored: Stored) -> Self {
        match stored {
            Stored::F32 => Self::F32,
            Stored::F16 | Stored::Quant(_) => Self::F16,
            Stored::Bf16 => Self::Bf16,
        }
    }

    pub fn is_integer(self) -> bool {
        !matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }

    pub fn is_rotated(self) -> bool {
        matches!(self, Self::Q8 | Self::Q4)
    }
}

/// Runs the body for a format's kind, with `F` as its type: a [`Slab`], or a [`Rotated`](rotated::Rotated).
macro_rules! with_format {
    ($format:expr, |$type:ident| slabs: $slabs:expr, rotated: $rotated:expr, quant: $quant:expr $(,)?) => {
        with_format!($format, |$type| floats: $slabs, blocks: $slabs, rotated: $rotated, quant: $quant)
    };
    ($format:expr, |$type:ident| floats: $floats:expr, blocks: $blocks:expr, rotated: $rotated:expr,
        quant: $quant:expr $(,)?) => {{
        use $crate::kernels::formats::{BlockQ8, Float, Format};
        with_format!(@ $format, $type,
            F32: Float<f32> => $floats, F16: Float<half::f16> => $floats, Bf16: Float<half::bf16> => $floats,
            BlockQ8: BlockQ8 => $blocks,
            Q8: $crate::kernels::formats::rotated::Q8 => $rotated,
            Q4: $crate::kernels::formats::rotated::Q4 => $rotated,
            Quant: () => $quant)
    }};
    (@ $format:expr, $alias:ident, $($variant:ident: $type:ty => $body:expr),+) => {
        match $format {
            $(Format::$variant => {
                #[allow(dead_code, reason = "a body need not use the type")]
                type $alias = $type;
                $body
            })+
        }
    };
}

pub(super) use with_format;
