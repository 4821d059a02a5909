//! One group of four rotated panels, multiplied by a band of rows: by vectors here, or else by a matrix unit.

use std::ops::Range;

use crate::kernels::formats::rotated::{Activations, GroupScale, Q8, Rotated, add_scaled};
use crate::kernels::prefetch::Gather;
use crate::kernels::simd::{Codes, Dot, Lanes, Simd};
use crate::kernels::tile::{TILE_ROWS, TILE_VECTORS, even_part, with_tile};

/// One row's sums for a window.
pub type Totals = [Lanes; TILE_VECTORS];

pub struct GroupProduct<'a> {
    /// For each panel, [widened](Rotated::widen). A matrix unit gets them in the format of [`Q8`].
    pub weights: [&'a [Codes]; TILE_VECTORS],
    pub activations: Activations<'a>,
    pub first_row: usize,
    pub blocks: Range<usize>,
    /// This and `totals` have one entry for each row of the band.
    pub scales: &'a [GroupScale],
    pub(super) totals: &'a mut [Totals],
    /// The next group's weights, and some rows of the output. A unit of work is one row by one block of one panel.
    pub(super) ahead: [Gather<'a>; 2],
}

impl GroupProduct<'_> {
    pub fn rows(&self) -> usize {
        self.totals.len()
    }

    /// To be called as the work goes on, with how many rows by blocks by panels have been multiplied.
    #[inline(always)]
    pub fn prefetch<S: Simd>(&mut self, s: S, work: usize) {
        self.ahead[0].advance(s, work);
        self.ahead[1].advance(s, work);
    }

    /// Scales some rows' integer sums for `P` panels from `first` on, and adds them to their totals. `sums` gets the
    /// place of a row among these, and the offset that its sums need if they took the weights' bytes as unsigned.
    #[inline(always)]
    pub fn add<D: Dot, const P: usize>(
        &mut self,
        d: D,
        rows: Range<usize>,
        first: usize,
        sums: impl Fn(usize, i32) -> [D::Ints; P],
    ) {
        let s = d.floats();
        let is_first_group = self.blocks.start == 0;
        let mut weight_scales = [s.zero(); P];
        for p in 0..P {
            weight_scales[p] = s.load(Q8::split(self.weights[first + p]).0);
        }
        let scales = &self.scales[rows.start..][..rows.len()];
        let totals = &mut self.totals[rows.start..][..scales.len()];
        for index in 0..scales.len() {
            let GroupScale { scale, offset } = scales[index];
            let sums = sums(index, offset);
            let totals = &mut totals[index][first..first + P];
            for p in 0..P {
                let before = if is_first_group { s.zero() } else { s.load(&totals[p]) };
                s.store(add_scaled(d, before, sums[p], weight_scales[p], scale), &mut totals[p]);
            }
        }
    }

    pub(super) fn add_with_vectors<F: Rotated, D: Dot>(mut self, d: D) {
        let tiles = self.rows().div_ceil(TILE_ROWS);
        for tile in 0..tiles {
            let rows = even_part(self.rows(), tiles, tile);
            with_tile!(d, D::REGISTERS, rows.len(), |R, P| self.add_tile::<F, D, R, P>(d, rows.start));
        }
    }

    #[inline(always)]
    fn add_tile<F: Rotated, D: Dot, const R: usize, const P: usize>(&mut self, d: D, first_row: usize) {
        let mut inputs = [self.activations.group(self.first_row + first_row, &self.blocks, self.scales[first_row]); R];
        for row in 1..R {
            inputs[row] =
                self.activations.group(self.first_row + first_row + row, &self.blocks, self.scales[first_row + row]);
        }
        self.prefetch(d.floats(), R * TILE_VECTORS * self.blocks.len());
        for first in (0..TILE_VECTORS).step_by(P) {
            let sums = F::multiply_wide::<D, R, P>(d, std::array::from_fn(|p| self.weights[first + p]), &inputs);
            self.add(
                d,
                first_row..first_row + R,
                first,
                #[inline(always)]
                |row, _| sums[row],
            );
        }
    }
}
