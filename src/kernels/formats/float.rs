//! Weights as f32, f16 or bf16. The arithmetic is f32.

use bytemuck::{Pod, Zeroable};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Multiply, SLAB_INPUTS, Slab, TileSums};
use crate::kernels::memory::CACHE_LINE;
use crate::kernels::prefetch::{Prefetch, STRIPE};
use crate::kernels::simd::{LANES, Lanes, Simd};
use crate::kernels::tile::{TILE_VECTORS, add_products};

/// A slab of floats, indexed by input and then panel. `SHARED` says that many tiles pass over it, so that each has
/// little to prefetch.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Float<T, const SHARED: bool = false>([[[T; LANES]; TILE_VECTORS]; SLAB_INPUTS]);

pub trait Element: Pod + Send + Sync + Into<f32> {
    fn narrow(values: &Lanes, into: &mut [Self; LANES]);
    fn widen<S: Simd>(s: S, values: &[Self; LANES]) -> S::Vector;
}

impl Element for f32 {
    #[inline(always)]
    fn narrow(values: &Lanes, into: &mut Lanes) {
        *into = *values;
    }

    #[inline(always)]
    fn widen<S: Simd>(s: S, values: &Lanes) -> S::Vector {
        s.load(values)
    }
}

macro_rules! half_element {
    ($type:ty, $load:ident) => {
        impl Element for $type {
            #[inline(always)]
            fn narrow(values: &Lanes, into: &mut [Self; LANES]) {
                into.convert_from_f32_slice(values);
            }

            #[inline(always)]
            fn widen<S: Simd>(s: S, values: &[Self; LANES]) -> S::Vector {
                s.$load(values)
            }
        }
    };
}

half_element!(f16, load_f16);
half_element!(bf16, load_bf16);

impl<T: Element, const SHARED: bool> Slab for Float<T, SHARED> {
    const REGISTERS_PER_SUM: usize = 1;

    #[inline(always)]
    fn encode<'a, S: Simd>(&mut self, _: S, panel: usize, weights: impl Fn(usize) -> &'a Lanes) {
        for (input, stored) in self.0.iter_mut().enumerate() {
            T::narrow(weights(input), &mut stored[panel]);
        }
    }

    #[inline(always)]
    fn decode(&self, panel: usize, input: usize, lane: usize) -> f32 {
        self.0[input][panel][lane].into()
    }

    #[inline(always)]
    fn decode_lanes<S: Simd>(&self, s: S, panel: usize, input: usize, into: &mut Lanes) {
        s.store(T::widen(s, &self.0[input][panel]), into);
    }
}

impl<T: Element, S: Simd, const SHARED: bool> Multiply<S> for Float<T, SHARED> {
    type Inputs = [f32; SLAB_INPUTS];
    type Wide = Float<f32, true>;

    #[inline(always)]
    fn widen(&self, s: S, into: &mut Self::Wide) {
        for (narrow, wide) in self.0.as_flattened().iter().zip(into.0.as_flattened_mut()) {
            s.store(T::widen(s, narrow), wide);
        }
    }

    #[inline(always)]
    fn prepare(_: S, activations: &[f32; SLAB_INPUTS]) -> Self::Inputs {
        *activations
    }

    #[inline(always)]
    fn multiply<const R: usize, const P: usize>(
        s: S,
        slabs: &[Self],
        first: usize,
        inputs: &[[Self::Inputs; R]],
        ahead: &mut Prefetch,
        into: &mut TileSums,
    ) {
        let mut sums = into.get::<S, R, P>(s, first);
        let input_bytes = size_of::<[[T; LANES]; P]>();
        let parts = if SHARED { 2 } else { SLAB_INPUTS * input_bytes / STRIPE };
        for (slab, inputs) in slabs.iter().zip(inputs) {
            for part in 0..parts {
                ahead.advance(s, SLAB_INPUTS / parts * input_bytes);
                for within in 0..SLAB_INPUTS / parts {
                    let input = part * (SLAB_INPUTS / parts) + within;
                    let mut weights = [s.zero(); P];
                    for (p, weights) in weights.iter_mut().enumerate() {
                        let stored = &slab.0[input][first..first + P][p];
                        if SHARED && input_bytes >= 4 * CACHE_LINE {
                            // At this rate the second-level cache must be asked a slab early.
                            s.prefetch_near(stored.as_ptr().cast::<u8>().wrapping_add(size_of::<Self>()));
                        }
                        *weights = T::widen(s, stored);
                    }
                    add_products(s, &mut sums, |row| inputs[row][input], &weights);
                }
            }
        }
        into.set(s, first, &sums);
    }
}
