//! The matrix product.
//!
//! A [`Product`] first packs its rows as the weights' format wants them, and applies any norm on the way. Its tasks then
//! each compute one *window* of the output: a band of rows by some columns. A caller may do more with a window in the
//! same task, while it is in the cache, and so save a pass over memory and a parallel call.

mod finish;
mod group;
mod quant;
mod rotated;
mod slabs;

use std::ops::Range;

pub use finish::Finish;
pub use group::GroupProduct;

use super::Cpu;
use super::formats::{SLAB_OUTPUTS, with_format};
use super::math::Activation;
use super::matrix::Matrix;
use super::memory::{Scratch, with_thread_buffer};
use super::norm::LayerNorm;
use super::rowwise;
use super::rowwise::GATE_RUN;
use super::simd::{LANES, Simd, dispatch, dispatch_dot};
use super::window::Window;
use crate::error::Result;

const GATE_ROWS_AHEAD: usize = 12;

/// `output[rows, outputs] = finish(input[rows, inputs] x weights)`.
pub fn matmul(cpu: &Cpu, input: Input, weights: &Matrix, finish: Finish, output: &mut [f32]) -> Result<()> {
    let product = Product::new(cpu, input, weights)?;
    product.for_each_window(output, weights.outputs, product.window_width(), |mut window| {
        product.compute(finish, &mut window)
    });
    Ok(())
}

/// Each output is `activation(gate) * value`, from weights and a bias that alternate in runs of `GATE_RUN`.
pub fn gated_matmul(
    cpu: &Cpu,
    input: Input,
    weights: &Matrix,
    bias: Option<&[f32]>,
    activation: Activation,
    output: &mut [f32],
) -> Result<()> {
    let product = Product::new(cpu, input, weights)?;
    product.for_each_window(output, output.len() / product.rows, GATE_RUN, |mut window| {
        let first = 2 * window.columns().start;
        with_thread_buffer(window.rows().len(), |pairs: &mut [[[f32; GATE_RUN]; 2]]| {
            let both = &mut Window::over(bytemuck::cast_slice_mut(pairs), window.rows(), first..first + 2 * GATE_RUN);
            product.compute(Finish { bias, ..Finish::PLAIN }, both);
            dispatch!(cpu.isa, |s| for (row, [gates, values]) in window.rows().zip(&*pairs) {
                // Neighbouring rows are far apart, so the hardware does not see this coming.
                window.prefetch_row(s, row + GATE_ROWS_AHEAD);
                rowwise::gate(s, gates, values, activation, window.row(row));
            });
        });
    });
    Ok(())
}

/// The rows that are multiplied. There is at least one.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub values: &'a [f32],
    /// Applied to each row first.
    pub norm: Option<&'a LayerNorm>,
}

impl<'a> Input<'a> {
    pub fn plain(values: &'a [f32]) -> Self {
        Self { values, norm: None }
    }

    /// Row `row`, which is as long as `buffer`, and is put there if it has to be normalised.
    #[inline(always)]
    fn row<S: Simd>(self, s: S, row: usize, buffer: &'a mut [f32]) -> &'a [f32] {
        let values = &self.values[row * buffer.len()..][..buffer.len()];
        let Some(norm) = self.norm else { return values };
        norm.apply(s, values, buffer);
        buffer
    }
}

pub struct Product<'a> {
    cpu: &'a Cpu,
    weights: &'a Matrix,
    rows: usize,
    packed: Scratch,
    route: Route,
    /// For each row, and then each 64 outputs, whether they are wanted. The others may be left as they are.
    pub wanted: Option<&'a [bool]>,
}

#[derive(Clone, Copy)]
enum Route {
    Slabs,
    Rotated(rotated::Route),
    Quant(quant::Route),
}

impl<'a> Product<'a> {
    pub fn new(cpu: &'a Cpu, input: Input, weights: &'a Matrix) -> Result<Self> {
        let rows = input.values.len() / weights.inputs;
        assert!(rows > 0 && input.values.len() == rows * weights.inputs);
        let (packed, route) = with_format!(weights.format, |F|
            floats: (dispatch!(cpu.isa, |s| slabs::pack::<F, _>(s, s, cpu, input, weights))?, Route::Slabs),
            blocks: (dispatch_dot!(cpu.isa, |d| slabs::pack::<F, _>(d, super::simd::Dot::floats(d), cpu, input, weights))?, Route::Slabs),
            rotated: dispatch_dot!(cpu.isa, |d| {
                let route = rotated::Route::new::<F, _>(d, weights, rows);
                rotated::pack(d, cpu, input, weights, route).map(|packed| (packed, Route::Rotated(route)))
            })?,
            quant: dispatch_dot!(cpu.isa, |d| {
                let route = quant::Route::new(d, weights, rows);
                quant::pack(d, cpu, input, weights, route).map(|packed| (packed, Route::Quant(route)))
            })?,
        );
        Ok(Self { cpu, weights, rows, packed, route, wanted: None })
    }

    /// A window that is computed must start at a multiple of this many outputs.
    pub fn alignment(&self) -> usize {
        match self.route {
            Route::Rotated(route) if !route.is_by_group => LANES,
            Route::Quant(route) if !route.is_by_group => LANES,
            _ => SLAB_OUTPUTS,
        }
    }

    /// The widest windows that keep the threads about as evenly busy as the narrowest would.
    fn window_width(&self) -> usize {
        let busiest = |width: usize| self.weights.outputs.div_ceil(width).div_ceil(self.cpu.pool.threads()) * width;
        let least = busiest(self.alignment());
        let mut widths = [SLAB_OUTPUTS, SLAB_OUTPUTS / 2].into_iter();
        widths.find(|&width| busiest(width) <= least + least / 32).unwrap_or(LANES).max(self.alignment())
    }

    /// Cuts `output`, which has a row of `width` for each of the product's, into windows, and hands each to `task`.
    pub fn for_each_window(&self, output: &mut [f32], width: usize, window_width: usize, task: impl Fn(Window) + Sync) {
        assert_eq!(output.len(), self.rows * width);
        let least_bands = self.cpu.pool.threads().div_ceil(width.div_ceil(window_width));
        let row_cuts = match self.route {
            Route::Rotated(route) => route.row_cuts(self.rows, least_bands),
            Route::Quant(_) => quant::row_cuts(self.rows, least_bands),
            Route::Slabs => slabs::row_cuts(self.rows, least_bands),
        };
        self.cpu.pool.for_each_window(output, width, (&row_cuts, window_width), task);
    }

    /// Computes the outputs in `window`. For slabs, its rows must be a band that a product of slabs has cut.
    pub fn compute(&self, finish: Finish, window: &mut Window) {
        let Range { start, end } = window.columns();
        for first in (start..end).step_by(SLAB_OUTPUTS) {
            let window = &mut window.part(first..end.min(first + SLAB_OUTPUTS));
            with_format!(self.weights.format, |F|
                floats: dispatch!(self.cpu.isa, |s| slabs::compute::<F, _>(s, self, finish, window)),
                blocks: dispatch_dot!(self.cpu.isa, |d| slabs::compute::<F, _>(d, self, finish, window)),
                rotated: dispatch_dot!(self.cpu.isa, |d| rotated::compute::<F, _>(d, self, finish, window)),
                quant: dispatch_dot!(self.cpu.isa, |d| quant::compute(d, self, finish, window)),
            );
        }
    }
}
