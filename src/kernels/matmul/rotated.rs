//! The product with weights in a [rotated](crate::kernels::formats::rotated) format, by one of two routes.
//!
//! Up to six rows wait for memory, so they go *by panel*, and read the weights once in address order. Many rows wait for
//! arithmetic, so they go *by group*: one group of four panels, widened to bytes if need be, stays in the first-level
//! cache while all the rows pass over it. That is the route on which a matrix unit can take over.

use std::ops::Range;

use super::group::{GroupProduct, Totals};
use super::{Finish, Input, Product};
use crate::error::Result;
use crate::kernels::Cpu;
use crate::kernels::formats::rotated::{
    Activations, GroupScale, PanelLayout, Rotated, RowLayout, WIDE_LINES, add_scaled,
};
use crate::kernels::matrix::Matrix;
use crate::kernels::matrix_unit::AddGroup;
use crate::kernels::memory::{CACHE_LINE, Scratch, with_thread_buffer};
use crate::kernels::prefetch::{Gather, Prefetch};
use crate::kernels::simd::{Codes, Dot, LANES, Simd, enabled};
use crate::kernels::tile::{TILE_ROWS, TILE_VECTORS, even_part, with_tile};
use crate::kernels::window::Window;

/// A band's packed rows and its totals must stay in the second-level cache.
const MOST_BAND_ROWS: usize = 288;
const MOST_BAND_BYTES: usize = 512 << 10;
/// Bands are cut at multiples of this, which is what a matrix unit takes at once.
const BAND_STEP: usize = 32;

#[derive(Clone, Copy)]
pub struct Route {
    pub is_by_group: bool,
    layout: RowLayout,
}

impl Route {
    pub fn new<F: Rotated, D: Dot>(_: D, weights: &Matrix, rows: usize) -> Self {
        let is_by_group = rows > TILE_ROWS;
        Self { is_by_group, layout: RowLayout::new::<F, D>(&weights.panel_layout, is_by_group) }
    }

    pub fn row_cuts(self, rows: usize, least_bands: usize) -> Vec<usize> {
        let most_rows = (MOST_BAND_BYTES / (self.layout.stride * size_of::<i32>())).clamp(BAND_STEP, MOST_BAND_ROWS);
        let steps = rows.div_ceil(BAND_STEP);
        let bands = steps.div_ceil(most_rows / BAND_STEP).max(least_bands).min(steps);
        (0..=bands).map(|band| rows.min(steps * band / bands * BAND_STEP)).collect()
    }
}

pub fn pack<D: Dot>(d: D, cpu: &Cpu, input: Input, weights: &Matrix, Route { layout, .. }: Route) -> Result<Scratch> {
    let rows = input.values.len() / weights.inputs;
    let mut packed = cpu.scratch.take::<i32>((rows + Activations::SPARE_ROWS) * layout.stride)?;
    let tasks = packed.get_mut()[..rows * layout.stride].chunks_mut(TILE_ROWS * layout.stride);
    cpu.pool.for_each(tasks.enumerate(), |(task, packed)| {
        let first_row = task * TILE_ROWS;
        let values = &input.values[first_row * weights.inputs..];
        let mut prefetch = Prefetch::after(values, 1, true);
        with_thread_buffer(weights.inputs, |buffer| {
            enabled!(
                d,
                for (row, packed) in (first_row..).zip(packed.chunks_mut(layout.stride)) {
                    let row = input.row(d.floats(), row, buffer);
                    layout.pack(d, row, weights, packed, (rows > BAND_STEP).then_some(&mut prefetch));
                }
            );
        });
    });
    Ok(packed)
}

/// `window` has at most 64 columns.
pub fn compute<F: Rotated, D: Dot>(d: D, product: &Product, finish: Finish, window: &mut Window) {
    let super::Route::Rotated(route) = product.route else { unreachable!("the matrix is rotated") };
    let isa = product.cpu.isa;
    let layout = &product.weights.panel_layout;
    let count = if route.is_by_group { TILE_VECTORS } else { window.columns().len().div_ceil(LANES) };
    let panels = product.weights.panels(window.columns().start, count);
    product.cpu.pool.report_read(size_of_val(panels));
    let activations = Activations { words: product.packed.get(), layout: route.layout };
    let rows = window.rows();
    let pass = Pass { panels, layout, activations, rows: rows.clone() };

    with_thread_buffer(rows.len(), |totals: &mut [Totals]| {
        if !route.is_by_group {
            finish.prefetch(isa, rows.clone(), window);
        }
        match (route.is_by_group, isa.matrix_unit) {
            (false, _) => pass.by_panel::<F, D>(d, totals),
            (true, None) => pass.by_group::<F, D>(d, totals, window, &mut |group| group.add_with_vectors::<F, D>(d)),
            (true, Some(unit)) => unit.lend(&mut |add| pass.by_group::<F, D>(d, totals, window, add)),
        }
        finish.write(isa, totals, rows, window);
    });
}

/// The operands of one window.
struct Pass<'a> {
    panels: &'a [u32],
    layout: &'a PanelLayout,
    activations: Activations<'a>,
    rows: Range<usize>,
}

impl Pass<'_> {
    fn by_panel<F: Rotated, D: Dot>(&self, d: D, totals: &mut [Totals]) {
        with_tile!(d, D::REGISTERS / 2, self.rows.len(), |R, P| self.multiply_panels::<F, D, R, P>(d, totals));
    }

    #[inline(always)]
    fn multiply_panels<F: Rotated, D: Dot, const R: usize, const P: usize>(&self, d: D, totals: &mut [Totals]) {
        let s = d.floats();
        let totals = &mut totals[..R];
        totals.fill(Totals::default());
        let mut ahead = Prefetch::after(self.panels, 1, true);
        for (p, panel) in self.panels.chunks(self.layout.words).enumerate() {
            for (index, group) in self.layout.groups.iter().enumerate() {
                let inputs_of =
                    |row: usize| self.activations.group(row, &group.blocks, self.activations.scale(row, index));
                let mut inputs = [inputs_of(self.rows.start); R];
                for row in 1..R {
                    inputs[row] = inputs_of(self.rows.start + row);
                }
                let (sums, scales) = F::multiply::<D, R, P>(d, &panel[group.words.clone()], &inputs, &mut ahead);
                for row in 0..R {
                    let total = &mut totals[row][p];
                    s.store(add_scaled(d, s.load(total), sums[row], scales, inputs[row].scale.scale), total);
                }
            }
        }
    }

    fn by_group<F: Rotated, D: Dot>(&self, d: D, totals: &mut [Totals], window: &Window, add: AddGroup) {
        let groups = &self.layout.groups;
        let rows = self.rows.len();
        let output_rows: Vec<_> = self.rows.clone().map(|row| window.address(row)).collect();
        let scales: Vec<GroupScale> = self.activations.scales_by_group(self.rows.clone(), groups.len());

        with_thread_buffer(TILE_VECTORS, |buffers: &mut [[Codes; WIDE_LINES]]| {
            for (index, group) in groups.iter().enumerate() {
                let mut weights = [&[][..]; TILE_VECTORS];
                let panels = self.panels.chunks(self.layout.words).zip(&mut *buffers);
                enabled!(
                    d,
                    for (weights, (panel, buffer)) in weights.iter_mut().zip(panels) {
                        *weights = F::widen(d, &panel[group.words.clone()], buffer);
                    }
                );
                let work = rows * group.blocks.len() * TILE_VECTORS;
                let (next_panels, next_bytes) = self.group_after(index);
                let ahead = [
                    Gather::new(&next_panels, next_bytes, work),
                    Gather::new(&output_rows[even_part(rows, groups.len(), index)], size_of::<Totals>(), work),
                ];
                add(GroupProduct {
                    weights,
                    activations: self.activations,
                    first_row: self.rows.start,
                    blocks: group.blocks.clone(),
                    scales: &scales[index * rows..][..rows],
                    totals,
                    ahead,
                });
            }
        });
    }

    /// Where the next group starts in each panel, and its bytes. After the last comes the first of the next window.
    fn group_after(&self, index: usize) -> ([*const u8; TILE_VECTORS], usize) {
        let groups = &self.layout.groups;
        let words = &groups[(index + 1) % groups.len()].words;
        let first = self.panels.as_ptr().wrapping_add((index + 1) / groups.len() * self.panels.len() + words.start);
        let starts = std::array::from_fn(|panel| first.wrapping_add(panel * self.layout.words).cast());
        // A group need not start on a cache line.
        (starts, words.len() * size_of::<u32>() + CACHE_LINE / 2)
    }
}
