//! Weights as f32, f16 or bf16. They are widened in registers, and the arithmetic is f32.

use std::marker::PhantomData;

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Ahead, Format, SLAB_INPUTS, Slab, TileSums};
use crate::kernels::simd::{LANES, Lanes, Simd};
use crate::kernels::tile::add_products;

pub struct Float<T>(PhantomData<T>);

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

impl<T: Element> Format for Float<T> {
    type Panel = [[T; LANES]; SLAB_INPUTS];
    type Inputs = [f32; SLAB_INPUTS];

    #[inline(always)]
    fn encode<'a, S: Simd>(_: S, weights: impl Fn(usize) -> &'a Lanes, panel: &mut Self::Panel) {
        for (input, stored) in panel.iter_mut().enumerate() {
            T::narrow(weights(input), stored);
        }
    }

    fn decode(panel: &Self::Panel, input: usize, output: usize) -> f32 {
        panel[input][output].into()
    }

    #[inline(always)]
    fn prepare<S: Simd>(_: S, activations: &[f32; SLAB_INPUTS], inputs: &mut Self::Inputs) {
        *inputs = *activations;
    }

    #[inline(always)]
    fn multiply<S: Simd, const R: usize, const P: usize>(
        s: S,
        slabs: &[Slab<Self>],
        first: usize,
        inputs: &[[Self::Inputs; R]],
        ahead: Ahead,
        into: &mut TileSums,
    ) {
        let mut sums = [[s.zero(); P]; R];
        for (index, (slab, inputs)) in slabs.iter().zip(inputs).enumerate() {
            let panels = &slab[first..first + P];
            for input in 0..SLAB_INPUTS {
                let mut weights = [s.zero(); P];
                for (p, weights) in weights.iter_mut().enumerate() {
                    let (start, stride) = ahead.cursor(index, first + p, SLAB_INPUTS);
                    s.prefetch(start.wrapping_add(input * stride));
                    *weights = T::widen(s, &panels[p][input]);
                }
                add_products(s, &mut sums, |row| inputs[row][input], &weights);
            }
        }
        for row in 0..R {
            for p in 0..P {
                s.store(sums[row][p], &mut into[row][first + p]);
            }
        }
    }
}
