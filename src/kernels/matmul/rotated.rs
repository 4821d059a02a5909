//! The product with weights in a [rotated](crate::kernels::formats::rotated) format, by one of two routes.
//!
//! A few rows wait for memory, so they go *by panel*, and read the weights once in address order. Many rows wait for
//! arithmetic, so they go *by group*: one group of four panels, widened to bytes if need be, stays in the first-level
//! cache while all the rows pass over it. That is the route on which a matrix unit can take over.

use std::ops::Range;

use super::{Finish, Input, Product};
use crate::error::Result;
use crate::kernels::Cpu;
use crate::kernels::formats::rotated::{
    Activations, BLOCK_QUADS, GROUP_BLOCKS, PanelLayout, Prefetch, Q8, Rotated, RowLayout, add_scaled,
};
use crate::kernels::matrix::Matrix;
use crate::kernels::memory::{CACHE_LINE, Scratch, with_thread_buffer};
use crate::kernels::simd::{Codes, Dot, Isa, LANES, Lanes, QUADS, Simd, enabled};
use crate::kernels::tile::{TILE_ROWS, TILE_VECTORS, even_part, with_tile};
use crate::kernels::window::Window;

macro_rules! knob {
    ($n:ident, $v:expr) => {
        static $n: std::sync::LazyLock<usize> =
            std::sync::LazyLock::new(|| std::env::var(stringify!($n)).map_or($v, |v| v.parse().unwrap()));
    };
}
knob!(ROWS_FOR_GROUPS, 19);
knob!(ROWS_FOR_UNIT, 7);
knob!(MOST_BAND_ROWS, 288);
knob!(MOST_BAND_BYTES, 512 << 10);
knob!(NEAR_BYTES, 4096);
knob!(SUB, 1024);
/// Bands are cut at multiples of this, which is what a matrix unit takes at once.
const BAND_STEP: usize = 32;

/// One row's sums for a window.
type Totals = [Lanes; TILE_VECTORS];

#[derive(Clone, Copy)]
pub struct Route {
    pub is_by_group: bool,
    layout: RowLayout,
}

impl Route {
    pub fn new<F: Rotated, D: Dot>(_: D, isa: Isa, weights: &Matrix, rows: usize) -> Self {
        let many = if isa.matrix_unit.is_some() { *ROWS_FOR_UNIT } else { *ROWS_FOR_GROUPS };
        // Where bytes are multiplied in two parts, nibbles are twice as fast as they would be once widened.
        let is_by_group = rows >= many && (F::IS_WIDE || D::PARTS == 1);
        Self { is_by_group, layout: RowLayout::new::<F, D>(&weights.panel_layout, !F::IS_WIDE && !is_by_group) }
    }

    pub fn row_cuts(self, rows: usize, least_bands: usize) -> Vec<usize> {
        let most_rows = (*MOST_BAND_BYTES / (self.layout.stride * size_of::<i32>())).clamp(BAND_STEP, *MOST_BAND_ROWS);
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
        with_thread_buffer(weights.inputs, |room| {
            enabled!(
                d,
                for (row, packed) in (task * TILE_ROWS..).zip(packed.chunks_mut(layout.stride)) {
                    layout.pack(
                        d,
                        input.row(d.floats(), row, room),
                        &weights.panel_layout,
                        &weights.input_multipliers,
                        packed,
                    );
                }
            );
        });
    });
    Ok(packed)
}

/// `window` has at most 64 columns.
pub fn compute<F: Rotated, D: Dot>(d: D, product: &Product, finish: Finish, window: &mut Window) {
    let route = product.route.expect("a rotated matrix has a route");
    let isa = product.cpu.isa;
    let layout = &product.weights.panel_layout;
    let count = if route.is_by_group { TILE_VECTORS } else { window.columns().len().div_ceil(LANES) };
    let panels = product.weights.panels(window.columns().start, count);
    product.cpu.pool.report_read(size_of_val(panels));
    let activations = Activations { words: product.packed.get(), layout: route.layout };
    let rows = window.rows();
    let pass = Pass { panels, layout, activations, rows: rows.clone() };

    with_thread_buffer(rows.len(), |totals: &mut [Totals]| {
        if rows.len() <= TILE_ROWS {
            finish.prefetch(isa, rows.clone(), window);
        }
        match (route.is_by_group, isa.matrix_unit) {
            (false, _) => pass.by_panel::<F, D>(d, totals),
            (true, None) => pass.by_group::<F, D>(d, totals, &mut |group| group.add_with_vectors(d)),
            (true, Some(unit)) => unit.lend(&mut |add| pass.by_group::<F, D>(d, totals, add)),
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
        let tiles = self.rows.len().div_ceil(TILE_ROWS);
        let panel_bytes = self.layout.words * size_of::<u32>();
        let step = panel_bytes.div_ceil(tiles * self.layout.blocks * F::FETCHES_PER_BLOCK);
        for (index, panel) in self.panels.chunks(self.layout.words).enumerate() {
            // Several tiles share out the prefetching of the next panel.
            let distance = if tiles == 1 { *NEAR_BYTES } else { panel_bytes.max(*NEAR_BYTES) };
            let mut prefetch = Prefetch { next: panel.as_ptr().cast::<u8>().wrapping_add(distance), step };
            for tile in 0..tiles {
                let rows = even_part(self.rows.len(), tiles, tile);
                with_tile!(d, D::REGISTERS / 2, rows.len(), |R, P| {
                    let sums = self.multiply_panel::<F, D, R, P>(d, panel, self.rows.start + rows.start, &mut prefetch);
                    for (totals, sums) in totals[rows].iter_mut().zip(sums) {
                        totals[index] = sums;
                    }
                });
            }
        }
    }

    #[inline(always)]
    fn multiply_panel<F: Rotated, D: Dot, const R: usize, const P: usize>(
        &self,
        d: D,
        panel: &[u32],
        first_row: usize,
        prefetch: &mut Prefetch,
    ) -> [Lanes; R] {
        let s = d.floats();
        let mut totals = [[0.0; LANES]; R];
        let mut ahead = Prefetch { ..*prefetch };
        for (index, group) in self.layout.groups.iter().enumerate() {
            let mut inputs = [self.activations.group(first_row, self.layout, index); R];
            for row in 1..R {
                inputs[row] = self.activations.group(first_row + row, self.layout, index);
            }
            let (sums, scales) = F::multiply::<D, R, P>(d, &panel[group.words.clone()], &inputs, &mut ahead);
            for row in 0..R {
                s.store(
                    add_scaled(d, s.load(&totals[row]), sums[row], scales, inputs[row].scale.scale),
                    &mut totals[row],
                );
            }
        }
        *prefetch = ahead;
        totals
    }

    fn by_group<F: Rotated, D: Dot>(&self, d: D, totals: &mut [Totals], add: &mut dyn FnMut(GroupProduct)) {
        const GROUP_LINES: usize = 1 + GROUP_BLOCKS * BLOCK_QUADS;
        let words = self.layout.words;
        with_thread_buffer(if F::IS_WIDE { 0 } else { TILE_VECTORS }, |room: &mut [[Codes; GROUP_LINES]]| {
            for (sub, totals) in totals.chunks_mut(*SUB).enumerate() {
                for (index, group) in self.layout.groups.iter().enumerate() {
                    let mut weights = [&[][..]; TILE_VECTORS];
                    let mut rooms = room.iter_mut();
                    enabled!(
                        d,
                        for (weights, panel) in weights.iter_mut().zip(self.panels.chunks(words)) {
                            *weights =
                                F::widen(d, &panel[group.words.clone()], rooms.next().map_or(&mut [], |room| room));
                        }
                    );
                    // After the last group comes the first of the next window.
                    let (skip, next) = self
                        .layout
                        .groups
                        .get(index + 1)
                        .map_or((self.panels.len(), &self.layout.groups[0]), |next| (0, next));
                    let next = NextGroup {
                        start: self.panels.as_ptr().wrapping_add(skip + next.words.start).cast(),
                        panel_bytes: words * size_of::<u32>(),
                        lines: next.words.len().div_ceil(LANES) + 1,
                        lines_per_step: 0,
                    };
                    add(GroupProduct {
                        weights,
                        activations: self.activations,
                        first_row: self.rows.start + sub * *SUB,
                        group: index,
                        blocks: group.blocks.clone(),
                        totals,
                        next,
                    });
                }
            }
        });
    }
}

/// One group of four panels, to be multiplied by a band of rows and added to their totals.
pub struct GroupProduct<'a> {
    /// For each panel, in the format of [`Q8`].
    pub weights: [&'a [Codes]; TILE_VECTORS],
    pub activations: Activations<'a>,
    pub first_row: usize,
    pub blocks: Range<usize>,
    group: usize,
    totals: &'a mut [Totals],
    next: NextGroup,
}

/// The part of the next group's four panels that has not been prefetched yet.
struct NextGroup {
    start: *const u8,
    panel_bytes: usize,
    lines: usize,
    lines_per_step: usize,
}

impl GroupProduct<'_> {
    pub fn rows(&self) -> usize {
        self.totals.len()
    }

    /// Spreads the prefetching of the next group over this many calls of [`prefetch`](Self::prefetch).
    pub fn plan_prefetching(&mut self, steps: usize) {
        self.next.lines_per_step = self.next.lines.div_ceil(steps);
    }

    #[inline(always)]
    pub fn prefetch<S: Simd>(&mut self, s: S) {
        let next = &mut self.next;
        let lines = next.lines_per_step.min(next.lines);
        for line in 0..lines {
            for panel in 0..TILE_VECTORS {
                s.prefetch(next.start.wrapping_add(panel * next.panel_bytes + line * CACHE_LINE));
            }
        }
        next.start = next.start.wrapping_add(lines * CACHE_LINE);
        next.lines -= lines;
    }

    /// The offset that a row's integer sums need if they took the weights' bytes as unsigned.
    #[inline(always)]
    pub fn offset(&self, row: usize) -> i32 {
        self.activations.scale(self.first_row + row, self.group).offset
    }

    /// Scales one row's integer sums for `P` panels from `first` on, and adds them to its totals.
    #[inline(always)]
    pub fn add<D: Dot, const P: usize>(&mut self, d: D, row: usize, first: usize, sums: [D::Ints; P]) {
        let s = d.floats();
        let scale = self.activations.scale(self.first_row + row, self.group).scale;
        let totals = &mut self.totals[row][first..first + P];
        for p in 0..P {
            let before = if self.group == 0 { s.zero() } else { s.load(&totals[p]) };
            let weight_scales = s.load(Q8::split(self.weights[first + p]).0);
            s.store(add_scaled(d, before, sums[p], weight_scales, scale), &mut totals[p]);
        }
    }

    fn add_with_vectors<D: Dot>(mut self, d: D) {
        let tiles = self.rows().div_ceil(TILE_ROWS);
        self.plan_prefetching(tiles * self.blocks.len() * BLOCK_QUADS / QUADS);
        for tile in 0..tiles {
            let rows = even_part(self.rows(), tiles, tile);
            with_tile!(d, D::REGISTERS, rows.len(), |R, P| for first in (0..TILE_VECTORS).step_by(P) {
                self.add_tile::<D, R, P>(d, rows.start, first);
            });
        }
    }

    #[inline(always)]
    fn add_tile<D: Dot, const R: usize, const P: usize>(&mut self, d: D, first_row: usize, first: usize) {
        let steps = self.blocks.len() * BLOCK_QUADS / QUADS;
        let mut lines = [&[][..]; P];
        for p in 0..P {
            lines[p] = &Q8::split(self.weights[first + p]).1.as_chunks::<QUADS>().0[..steps];
        }
        let mut words = [&[][..]; R];
        let mut sums = [[d.splat_int(0); P]; R];
        for row in 0..R {
            let all = self.activations.from(self.first_row + first_row + row, self.blocks.start);
            words[row] = &all.as_chunks::<QUADS>().0[..steps * D::PARTS];
            sums[row] = [d.start_byte_sums(self.offset(first_row + row)); P];
        }
        for step in 0..steps {
            if first == 0 {
                self.prefetch(d.floats());
            }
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
        for row in 0..R {
            self.add(d, first_row + row, first, sums[row]);
        }
    }
}
