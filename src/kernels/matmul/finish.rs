//! The end of a matrix product: its bias, residual and activation, applied while a tile is still in the cache.

use std::ops::Range;

use crate::kernels::math::Activation;
use crate::kernels::simd::{Isa, LANES, Lanes, Simd, dispatch};
use crate::kernels::tile::TILE_VECTORS;
use crate::kernels::window::Window;

/// A product's epilogue: what is applied to its sums before they are stored.
#[derive(Clone, Copy)]
pub struct Finish<'a> {
    pub bias: Option<&'a [f32]>,
    /// Add to what the output holds, rather than replace it.
    pub accumulate: bool,
    /// Applied last.
    pub activation: Activation,
}

impl Finish<'_> {
    pub const PLAIN: Self = Self { bias: None, accumulate: false, activation: Activation::Identity };

    /// Prefetches the bias and the outputs that `write` will touch, so that they arrive while the tile is multiplied.
    pub(super) fn prefetch(self, isa: Isa, rows: Range<usize>, window: &mut Window) {
        dispatch!(isa, |s| {
            let fetch = |values: &[f32]| values.chunks(LANES).for_each(|line| s.prefetch_near(line.as_ptr().cast()));
            fetch(self.bias.map_or(&[], |bias| &bias[window.columns()]));
            rows.for_each(|row| fetch(window.row(row)));
        });
    }

    pub(super) fn write(self, isa: Isa, sums: &[[Lanes; TILE_VECTORS]], rows: Range<usize>, window: &mut Window) {
        dispatch!(isa, |s| self.write_with(s, sums, rows, window));
    }

    #[inline(always)]
    fn write_with<S: Simd>(self, s: S, sums: &[[Lanes; TILE_VECTORS]], rows: Range<usize>, window: &mut Window) {
        // Adding -0 changes nothing, not even the sign of a zero.
        let mut bias = [s.splat(-0.0); TILE_VECTORS];
        let given = self.bias.map_or(&[][..], |bias| &bias[window.columns()]);
        for (bias, given) in bias.iter_mut().zip(given.chunks(LANES)) {
            *bias = s.load_padded(given, 0.0);
        }
        for (row, sums) in rows.zip(sums) {
            let output = window.row(row);
            if let Some(full) = output.as_chunks_mut().0.first_chunk_mut() {
                self.write_row(s, sums, &bias, full);
                continue;
            }
            let mut padded = [[0.0; LANES]; TILE_VECTORS];
            padded.as_flattened_mut()[..output.len()].copy_from_slice(output);
            self.write_row(s, sums, &bias, &mut padded);
            output.copy_from_slice(&padded.as_flattened()[..output.len()]);
        }
    }

    #[inline(always)]
    fn write_row<S: Simd>(
        self,
        s: S,
        sums: &[Lanes; TILE_VECTORS],
        bias: &[S::Vector; TILE_VECTORS],
        output: &mut [Lanes; TILE_VECTORS],
    ) {
        let mut values = *bias;
        for p in 0..TILE_VECTORS {
            values[p] = s.add(s.load(&sums[p]), values[p]);
            if self.accumulate {
                values[p] = s.add(values[p], s.load(&output[p]));
            }
        }
        self.activation.apply(s, &mut values);
        for (value, output) in values.into_iter().zip(output) {
            s.store(value, output);
        }
    }
}
