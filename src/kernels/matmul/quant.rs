//! The product with weights in the [types of GGUF](crate::kernels::formats::quant), by one of two routes.
//!
//! A few rows wait for memory, so they go *by panel*, and read the weights once in address order. Many rows wait for
//! arithmetic, so they go *by group*: one group of four panels is unpacked to bytes, and stays in the first-level cache
//! while all the rows pass over it. Both add the same terms in the same order.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::group::Totals;
use super::{Finish, Input, Product};
use crate::error::Result;
use crate::kernels::Cpu;
use crate::kernels::formats::quant::packing::{Levels, Packing, with_packing};
use crate::kernels::formats::quant::{Factors, GROUP_BLOCKS, Group, Row, RowLayout, add_products, needs_floors, widen};
use crate::kernels::matrix::Matrix;
use crate::kernels::memory::{Scratch, with_thread_buffer};
use crate::kernels::prefetch::{Gather, Prefetch};
use crate::kernels::simd::{Codes, Dot, LANES, QUADS, enabled};
use crate::kernels::tile::{TILE_VECTORS, even_part};
use crate::kernels::window::Window;
use crate::quant::Quant;

const MOST_ROWS_BY_PANEL: usize = 12;
/// The most rows of a tile by panel.
const PANEL_TILE_ROWS: usize = 4;
/// The most rows of a tile by group. A band's last tile may reach past its end, so there are as many spare rows.
const GROUP_TILE_ROWS: usize = 8;
/// A band's packed rows and its totals should stay in the second-level cache.
const MOST_BAND_ROWS: usize = 128;

#[derive(Clone, Copy)]
pub struct Route {
    pub is_by_group: bool,
    layout: RowLayout,
}

impl Route {
    pub fn new<D: Dot>(d: D, weights: &Matrix, rows: usize) -> Self {
        let has_bytes = weights.quants.iter().copied().any(has_byte_levels);
        Self { is_by_group: rows > MOST_ROWS_BY_PANEL, layout: RowLayout::new(d, weights.depth(), has_bytes) }
    }
}

pub fn row_cuts(rows: usize, least_bands: usize) -> Vec<usize> {
    let tiles = rows.div_ceil(GROUP_TILE_ROWS);
    let bands = rows.div_ceil(MOST_BAND_ROWS).max(least_bands).min(tiles);
    (0..=bands).map(|band| rows.min(tiles * band / bands * GROUP_TILE_ROWS)).collect()
}

fn has_byte_levels(quant: Quant) -> bool {
    with_packing!(quant, |P| !matches!(P::LEVELS, Levels::Small { .. }))
}

pub fn pack<D: Dot>(d: D, cpu: &Cpu, input: Input, weights: &Matrix, route: Route) -> Result<Scratch> {
    let Route { is_by_group, layout } = route;
    let rows = input.values.len() / weights.inputs;
    let mut packed = cpu.scratch.take::<Codes>((rows + 2 * GROUP_TILE_ROWS) * layout.lines)?;
    let (used, spare) = packed.get_mut::<Codes>().split_at_mut(rows * layout.lines);
    if is_by_group {
        // Arbitrary bits could be subnormal numbers, which are slow to multiply.
        spare.fill([0; LANES]);
    }
    cpu.pool.for_each(used.chunks_mut(PANEL_TILE_ROWS * layout.lines).enumerate(), |(task, packed)| {
        with_thread_buffer(weights.inputs, |buffer| {
            enabled!(
                d,
                for (row, packed) in (task * PANEL_TILE_ROWS..).zip(packed.chunks_mut(layout.lines)) {
                    layout.pack(d, input.row(d.floats(), row, buffer), packed);
                }
            );
        });
    });
    Ok(packed)
}

/// `window` has at most 64 columns.
pub fn compute<D: Dot>(d: D, product: &Product, finish: Finish, window: &mut Window) {
    let super::Route::Quant(route) = product.route else { unreachable!("the matrix has the types of GGUF") };
    let (isa, rows) = (product.cpu.isa, window.rows());
    let mut panels = [(Quant::Q8_0, &[][..]); TILE_VECTORS];
    let panels = &mut panels[..window.columns().len().div_ceil(LANES)];
    for (panel, output) in panels.iter_mut().zip(window.columns().step_by(LANES)) {
        *panel = product.weights.quant_panel(output);
        product.cpu.pool.report_read(size_of_val(panel.1));
    }
    let blocks = product.weights.depth();
    let pass = Pass { d, panels, blocks, packed: product.packed.get(), layout: route.layout, rows: rows.clone() };

    with_thread_buffer(rows.len().next_multiple_of(GROUP_TILE_ROWS), |totals: &mut [Totals]| {
        with_thread_buffer(TILE_VECTORS, |buffers: &mut [WideGroup]| {
            if !route.is_by_group {
                finish.prefetch(isa, rows.clone(), window);
                pass.by_panel(&mut buffers[0].factors, &mut totals[..rows.len()]);
            } else if const { D::REGISTERS >= 32 } {
                pass.by_group::<GROUP_TILE_ROWS>(buffers, totals, window);
            } else {
                pass.by_group::<{ GROUP_TILE_ROWS / 2 }>(buffers, totals, window);
            }
        });
        finish.write(isa, totals, rows, window);
    });
}

/// One panel's group in its form for many rows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WideGroup {
    codes: [Codes; GROUP_BLOCKS * QUADS],
    factors: Factors,
}

/// The operands of one window.
struct Pass<'a, D> {
    d: D,
    panels: &'a [(Quant, &'a [Codes])],
    blocks: usize,
    packed: &'a [Codes],
    layout: RowLayout,
    rows: Range<usize>,
}

impl<D: Dot> Pass<'_, D> {
    /// One group's blocks of `R` rows, from row `first` of the band on.
    #[inline(always)]
    fn tile<const R: usize>(&self, first: usize, group: &Group) -> [Row<'_>; R] {
        let mut rows = [self.layout.row(self.packed, 0, 0, 0); R];
        for row in 0..R {
            rows[row] = self.layout.row(self.packed, self.rows.start + first + row, group.first_block, group.blocks);
        }
        rows
    }

    fn by_panel(&self, factors: &mut Factors, totals: &mut [Totals]) {
        totals.fill(Totals::default());
        let tiles = totals.len().div_ceil(PANEL_TILE_ROWS);
        let mut ahead = Prefetch::after(self.panels[0].1, 1, true);
        for (panel, &(quant, _)) in self.panels.iter().enumerate() {
            for tile in 0..tiles {
                let rows = even_part(totals.len(), tiles, tile);
                // Only the first tile reads the panel from memory.
                let ahead = (tile == 0).then_some(&mut ahead);
                let place = (&mut totals[rows.clone()], rows.start, panel);
                with_packing!(quant, |P| match rows.len() {
                    1 => self.multiply_panel::<P, 1>(factors, place, ahead),
                    2 => self.multiply_panel::<P, 2>(factors, place, ahead),
                    3 => self.multiply_panel::<P, 3>(factors, place, ahead),
                    _ => self.multiply_panel::<P, PANEL_TILE_ROWS>(factors, place, ahead),
                });
            }
        }
    }

    fn multiply_panel<P: Packing, const R: usize>(
        &self,
        factors: &mut Factors,
        (totals, first_row, panel): (&mut [Totals], usize, usize),
        ahead: Option<&mut Prefetch>,
    ) {
        let (d, (quant, lines)) = (self.d, self.panels[panel]);
        let totals = totals.first_chunk_mut::<R>().expect("the tile has this many rows");
        enabled!(d, {
            // Behind its reference the prefetcher would be stored at each step. A local copy stays in registers.
            let mut copy = ahead.as_deref().copied().unwrap_or(Prefetch::NONE);
            for group in Group::all(quant, self.blocks) {
                let (header, codes) = group.split(lines);
                copy.advance(d.floats(), header.len());
                group.load_factors(d.floats(), header, factors);
                let weights = (codes, &*factors, needs_floors(quant));
                add_products::<P, D, R>(d, weights, &self.tile(first_row, &group), (totals, panel), Some(&mut copy));
            }
            if let Some(ahead) = ahead {
                *ahead = copy;
            }
        });
    }

    fn by_group<const R: usize>(&self, buffers: &mut [WideGroup], totals: &mut [Totals], window: &Window) {
        let d = self.d;
        totals.fill(Totals::default());
        let tiles = &mut totals.as_chunks_mut::<R>().0[..self.rows.len().div_ceil(R)];
        let output_rows: Vec<_> = self.rows.clone().map(|row| window.address(row)).collect();
        let with_parts = self.panels.iter().any(|&(quant, _)| has_byte_levels(quant));
        let groups = self.blocks.div_ceil(GROUP_BLOCKS);

        for index in 0..groups {
            for (&(quant, lines), buffer) in self.panels.iter().zip(&mut *buffers) {
                let group = Group::new(quant, self.blocks, index);
                let (header, codes) = group.split(lines);
                enabled!(d, {
                    group.load_factors(d.floats(), header, &mut buffer.factors);
                    with_packing!(quant, |P| widen::<P, D>(d, codes, &mut buffer.codes));
                });
            }
            let group = Group::new(self.panels[0].0, self.blocks, index);
            let (next_panels, next_bytes) = self.group_after(index);
            let mut ahead = [
                Gather::new(&next_panels[..self.panels.len()], next_bytes, tiles.len()),
                Gather::new(
                    &output_rows[even_part(output_rows.len(), groups, index)],
                    size_of::<Totals>(),
                    tiles.len(),
                ),
            ];
            enabled!(
                d,
                for (tile, totals) in tiles.iter_mut().enumerate() {
                    ahead[0].advance(d.floats(), 1);
                    ahead[1].advance(d.floats(), 1);
                    let rows = self.tile::<R>(tile * R, &group);
                    let next_rows = self.tile::<R>((tile + 1) * R, &group);
                    for (panel, (&(quant, _), buffer)) in self.panels.iter().zip(&*buffers).enumerate() {
                        for row in next_rows {
                            row.prefetch(d.floats(), 2 * panel, with_parts);
                            row.prefetch(d.floats(), 2 * panel + 1, with_parts);
                        }
                        let weights = (&buffer.codes[..group.blocks * QUADS], &buffer.factors, needs_floors(quant));
                        with_packing!(quant, |P| multiply_wide::<<P as Packing>::Wide, D, R>(
                            d, weights, &rows, totals, panel
                        ));
                    }
                }
            );
        }
    }

    /// Where the next group starts in each panel, and its bytes. After the last comes the first of the next window.
    fn group_after(&self, index: usize) -> ([*const u8; TILE_VECTORS], usize) {
        let is_last = (index + 1) * GROUP_BLOCKS >= self.blocks;
        let window_bytes: usize = self.panels.iter().map(|(_, lines)| size_of_val(*lines)).sum();
        let mut starts = [std::ptr::null(); TILE_VECTORS];
        let mut most_lines = 0;
        for (start, &(quant, lines)) in starts.iter_mut().zip(self.panels) {
            let next = Group::new(quant, self.blocks, if is_last { 0 } else { index + 1 });
            *start = next.split(lines).0.as_ptr().wrapping_add(if is_last { window_bytes } else { 0 });
            most_lines = most_lines.max(next.lines);
        }
        (starts, most_lines * size_of::<Codes>())
    }
}

/// It is a function of its own, so that the loop has all the registers.
#[inline(never)]
fn multiply_wide<P: Packing, D: Dot, const R: usize>(
    d: D,
    (codes, factors, has_floors): (&[Codes], &Factors, bool),
    rows: &[Row; R],
    totals: &mut [Totals; R],
    panel: usize,
) {
    enabled!(d, add_products::<P, D, R>(d, (codes, factors, has_floors), rows, (totals, panel), None));
}
