//! Picks the kernel and the grid of a matrix product.

use super::CudaBackend;
use super::launch::{Launch, Product, activation_code};
use super::queue::Queue;
use super::rows::Rows;
use super::weights::{Linear, Norm, address_or_null};
use crate::backend::{Activation, Backend, Cost, Normed};
use crate::kernels::formats::{Format, SLAB_OUTPUTS};
use crate::kernels::simd::LANES;

/// Up to this many rows each get blocks of their own. They read the weights once each, but from the second-level cache,
/// and keep more of the device busy than a tile would.
pub const MOST_UNTILED_ROWS: usize = 8;
/// The most bands of rows whose blocks can be counted as they finish.
pub const MOST_BANDS: usize = 4096;

/// A product's epilogue: what is applied to its sums before they are stored.
#[derive(Clone, Copy)]
pub struct Finish {
    /// Add to what the output holds, rather than replace it.
    pub accumulates: bool,
    pub activation: Activation,
    pub soft_cap: Option<f32>,
}

impl Finish {
    pub const PLAIN: Self = Self { accumulates: false, activation: Activation::Identity, soft_cap: None };
}

/// The part of the output that one block computes.
#[derive(Clone, Copy, PartialEq)]
enum Tile {
    OneRow,
    Small,
    Large,
}

impl Tile {
    fn grid(self, rows: usize, linear: &Linear) -> [usize; 2] {
        let (tile_rows, columns) = match self {
            Self::OneRow => (1, LANES),
            Self::Small => (16, SLAB_OUTPUTS),
            Self::Large => (64, SLAB_OUTPUTS),
        };
        [rows.div_ceil(tile_rows), linear.columns.div_ceil(columns)]
    }

    fn kernel(self, format: Format) -> &'static str {
        let kernels = match format {
            Format::F32 => ["product_f32_1", "product_f32_16", "product_f32_64"],
            Format::F16 => ["product_f16_1", "product_f16_16", "product_f16_64"],
            Format::Bf16 => ["product_bf16_1", "product_bf16_16", "product_bf16_64"],
            Format::Q8 => ["product_q8_1", "product_q8_16", "product_q8_64"],
            Format::Q4 => ["product_q4_1", "product_q4_16", "product_q4_64"],
            Format::BlockQ8 | Format::Quant => unreachable!("only tables and unsupported models have {format:?}"),
        };
        kernels[self as usize]
    }
}

impl CudaBackend {
    /// A large tile does the most work for each load, but only pays if it is mostly full and leaves no part of the
    /// device idle.
    fn tile(&self, rows: usize, linear: &Linear) -> Tile {
        let large_tiles: usize = Tile::Large.grid(rows, linear).iter().product();
        match rows {
            ..=MOST_UNTILED_ROWS => Tile::OneRow,
            33.. if large_tiles >= self.driver.multiprocessors() => Tile::Large,
            _ => Tile::Small,
        }
    }

    /// Queues `y = finish(linear(norm(x)))`.
    pub(super) fn product(&self, queue: &mut Queue, linear: &Linear, x: Normed<Self>, finish: Finish, y: &Rows) {
        let Normed(norm, x) = x;
        let arguments = Product {
            weights: linear.weights.address(),
            multipliers: address_or_null(&linear.multipliers),
            bias: address_or_null(&linear.bias),
            norm: norm.map(Norm::arguments).unwrap_or_default(),
            x: x.all(),
            y: y.all(),
            rows: x.count as u32,
            is_gated: linear.is_gated.into(),
            accumulates: finish.accumulates.into(),
            activation: activation_code(finish.activation),
            soft_cap: finish.soft_cap.unwrap_or(0.0),
            finished_blocks: self.finished_blocks.address(),
            ..Product::default()
        };
        let tile = self.tile(x.count, linear);
        let grid = tile.grid(x.count, linear);
        // One block would be slow to go over the 64 rows of a large tile again, so what follows gets its own launch.
        let can_fuse = tile != Tile::Large && grid[0] <= MOST_BANDS;
        queue.launch(Launch::new(tile.kernel(linear.format), grid, arguments), can_fuse.then_some(x.count));
        self.meter().count(Cost::of_product(x.count * x.width * linear.columns, linear.weights.bytes(), linear.format));
    }
}
