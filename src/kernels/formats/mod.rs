//! How weights are stored, and the innermost loop of the matrix product for each way.
//!
//! Every format has the same layout. A *panel* is 64 inputs by 16 outputs, and a *slab* is four panels side by side.
//! A matrix is its slabs in the order in which a product reads them: all inputs of the first 64 outputs, and so on.

mod float;

use bytemuck::Pod;
pub use float::Float;

use super::simd::{LANES, Lanes, Simd};
use super::tile::{TILE_ROWS, TILE_VECTORS};

pub const SLAB_INPUTS: usize = 64;
pub const SLAB_OUTPUTS: usize = TILE_VECTORS * LANES;

pub type Slab<F> = [<F as Format>::Panel; TILE_VECTORS];
pub type TileSums = [[Lanes; TILE_VECTORS]; TILE_ROWS];

pub trait Format {
    type Panel: Pod + Send + Sync;
    /// One row's 64 activations, as `multiply` wants them.
    type Inputs: Pod + Send + Sync;

    /// `weight(input)` gives that input's weights for the panel's 16 outputs.
    fn encode<'a, S: Simd>(s: S, weights: impl Fn(usize) -> &'a Lanes, panel: &mut Self::Panel);

    fn decode(panel: &Self::Panel, input: usize, output: usize) -> f32;

    fn prepare<S: Simd>(s: S, activations: &[f32; SLAB_INPUTS], inputs: &mut Self::Inputs);

    /// Sets `sums[..R][first..first + P]` to the products of `inputs` and those panels of `slabs`.
    fn multiply<S: Simd, const R: usize, const P: usize>(
        s: S,
        slabs: &[Slab<Self>],
        first: usize,
        inputs: &[[Self::Inputs; R]],
        ahead: Ahead,
        sums: &mut TileSums,
    );
}

/// The weights to prefetch while multiplying: a run of slabs, of which each tile of rows fetches its own share.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub start: *const u8,
    /// How far to move on for each slab that is multiplied.
    pub bytes_per_slab: usize,
}

impl Ahead {
    /// Where panel `panel` of slab `slab` starts prefetching, and how far each of its `touches` moves on.
    #[inline(always)]
    fn cursor(self, slab: usize, panel: usize, touches: usize) -> (*const u8, usize) {
        let per_panel = self.bytes_per_slab / TILE_VECTORS;
        (self.start.wrapping_add(slab * self.bytes_per_slab + panel * per_panel), per_panel.div_ceil(touches))
    }
}

/// The stored width of a matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Width {
    F32,
    F16,
    Bf16,
}

impl Width {
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        }
    }
}

/// `with_format!(width, |F| body)` runs `body` with `F` as that width's [`Format`].
macro_rules! with_format {
    ($width:expr, |$format:ident| $body:expr) => {{
        use $crate::kernels::formats::{Float, Width};
        with_format!(@ $width, $format, $body, F32 => Float<f32>, F16 => Float<half::f16>, Bf16 => Float<half::bf16>)
    }};
    (@ $width:expr, $format:ident, $body:expr, $($variant:ident => $type:ty),+) => {
        match $width {
            $(Width::$variant => {
                type $format = $type;
                $body
            })+
        }
    };
}

pub(super) use with_format;
