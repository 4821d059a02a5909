//! One group of four rotated panels, multiplied by a band of rows: by vectors here, or else by a matrix unit.

use std::ops::Range;

use crate::kernels::formats::rotated::{Activations, BLOCK_QUADS, GroupScale, Q8, add_scaled};
use crate::kernels::prefetch::Gather;
use crate::kernels::simd::{Codes, Dot, Lanes, QUADS, Simd};
use crate::kernels::tile::{TILE_ROWS, TILE_VECTORS, even_part, with_tile};

/// One row's sums for a window.
pub type Totals = [Lanes; TILE_VECTORS];

pub struct GroupProduct<'a> {
    /// For each panel, in the format of [`Q8`].
    pub weights: [&'a [Codes]; TILE_VECTORS],
    pub activations: Activations<'a>,
    pub first_row: usize,
    pub blocks: Range<usize>,
    /// One for each row of the band, and so are the totals.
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

    pub(super) fn add_with_vectors<D: Dot>(mut self, d: D) {
        let tiles = self.rows().div_ceil(TILE_ROWS);
        for tile in 0..tiles {
            let rows = even_part(self.rows(), tiles, tile);
            with_tile!(d, D::REGISTERS, rows.len(), |R, P| for first in (0..TILE_VECTORS).step_by(P) {
                self.add_tile::<D, R, P>(d, rows.start, first);
            });
        }
    }

    #[inline(always)]
    fn add_tile<D: Dot, const R: usize, const P: usize>(&mut self, d: D, first_row: usize, first: usize) {
        const STEPS_PER_BLOCK: usize = BLOCK_QUADS / QUADS;
        let steps = self.blocks.len() * STEPS_PER_BLOCK;
        let mut lines = [&[][..]; P];
        for p in 0..P {
            lines[p] = &Q8::split(self.weights[first + p]).1.as_chunks::<QUADS>().0[..steps];
        }
        let mut words = [&[][..]; R];
        let mut sums = [[d.splat_int(0); P]; R];
        for row in 0..R {
            let all = self.activations.from(self.first_row + first_row + row, self.blocks.start);
            words[row] = &all.as_chunks::<QUADS>().0[..steps * D::PARTS];
            sums[row] = [d.start_byte_sums(self.scales[first_row + row].offset); P];
        }
        self.prefetch(d.floats(), R * P * self.blocks.len());
        for step in 0..steps {
            for quad in 0..QUADS {
                for part in 0..D::PARTS {
                    let mut bytes = [d.splat_int(0); P];
                    for p in 0..P {
                        bytes[p] = d.load_bytes(&lines[p][step][quad], part);
                    }
                    for row in 0..R {
                        let word = words[row][step * D::PARTS + part][quad];
                        for p in 0..P {
                            sums[row][p] = d.add_byte_products(sums[row][p], bytes[p], word);
                        }
                    }
                }
            }
        }
        self.add(
            d,
            first_row..first_row + R,
            first,
            #[inline(always)]
            |row, _| sums[row],
        );
    }
}
