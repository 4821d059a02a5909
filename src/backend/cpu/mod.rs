//! The backend over our own kernels.

mod cache;
mod shortcut;
mod source;
mod split;
mod table;

use std::sync::Arc;

use cache::Cache;
use parking_lot::Mutex;
pub use shortcut::STEPS_BEFORE_BUILDING;
pub use source::TensorSource;
use table::Table;

use super::equalise::input_scales;
use super::{Activation, Attention, AttentionShape, Backend, Effort, Layout, Logits, Rotation};
use crate::checkpoint::tensors::Tensor;
use crate::error::Result;
use crate::kernels::Cpu;
use crate::kernels::formats::Width;
use crate::kernels::matmul::{Finish, matmul};
use crate::kernels::matrix::{Matrix, Source};
use crate::kernels::memory::{Arena, Scratch};
use crate::kernels::norm::LayerNorm;
use crate::kernels::rowwise::{self, Heads};
use crate::step::Step;

pub struct CpuBackend {
    cpu: Arc<Cpu>,
    width: Width,
    arena: Mutex<Arena>,
    effort: Mutex<Effort>,
}

pub struct Rows {
    values: Scratch,
    width: usize,
}

impl Rows {
    fn count(&self) -> usize {
        self.values.get::<f32>().len() / self.width
    }

    fn row(&self, row: usize) -> &[f32] {
        &self.values.get()[row * self.width..][..self.width]
    }
}

impl AsRef<[f32]> for Rows {
    fn as_ref(&self) -> &[f32] {
        self.values.get()
    }
}

pub struct Linear {
    weights: Matrix,
    bias: Option<Vec<f32>>,
}

impl CpuBackend {
    pub fn new(cpu: Arc<Cpu>, width: Width) -> Self {
        Self { cpu, width, arena: Mutex::default(), effort: Mutex::default() }
    }

    fn rows(&self, count: usize, width: usize) -> Result<Rows> {
        Ok(Rows { values: self.cpu.scratch.take::<f32>(count * width)?, width })
    }

    fn pack(&self, source: &dyn Source, width: Width) -> Result<Matrix> {
        Matrix::pack(&self.cpu, &mut self.arena.lock(), source, width)
    }

    fn multiply(&self, x: &[f32], weights: &Matrix, finish: Finish, y: &mut Rows) -> Result<()> {
        let operations = 2 * x.len() as u64 * weights.outputs as u64;
        self.count(weights.bytes(), operations, weights.width);
        matmul(&self.cpu, x, weights, finish, y.values.get_mut())
    }

    fn count(&self, bytes: usize, operations: u64, width: Width) {
        let mut effort = self.effort.lock();
        effort.bytes += bytes as u64;
        *if width.is_integer() { &mut effort.integer_operations } else { &mut effort.float_operations } += operations;
    }
}

impl Backend for CpuBackend {
    type Rows = Rows;
    type Table = Table;
    type Linear = Linear;
    type Norm = LayerNorm;
    type Cache = Cache;

    fn load_table(&self, vectors: Tensor) -> Result<Table> {
        // Only one vector is read for a token, so four bits would cost quality and buy no speed.
        Table::whole(self, &vectors, if self.width == Width::Q4 { Width::Q8 } else { self.width })
    }

    fn load_exact_table(&self, vectors: Tensor) -> Result<Table> {
        Table::whole(self, &vectors, Width::F32)
    }

    fn load_head(&self, vectors: Tensor, norm: &LayerNorm, embeds: bool) -> Result<Table> {
        Table::head(self, &vectors, norm, embeds)
    }

    fn load_linear(&self, weights: Tensor, layout: Layout, bias: Option<Tensor>) -> Result<Linear> {
        let input_scales = input_scales(&weights, layout, self.width);
        let weights = self.pack(&TensorSource { tensor: &weights, layout, input_scales }, self.width)?;
        Ok(Linear { weights, bias: bias.map(|bias| bias.to_vec()) })
    }

    fn load_norm(&self, gain: Tensor, bias: Option<Tensor>, epsilon: f32) -> Result<LayerNorm> {
        Ok(LayerNorm { gain: gain.to_vec(), bias: bias.map(|bias| bias.to_vec()), epsilon })
    }

    fn effort(&self) -> Effort {
        *self.effort.lock()
    }

    fn new_cache(&self, shape: AttentionShape, _: usize) -> Cache {
        Cache::new(shape)
    }

    fn prepare_cache(&self, cache: &mut Cache, step: &Step) -> Result<()> {
        cache.prepare(&self.cpu, step)
    }

    fn rows_from(&self, values: Vec<f32>, width: usize) -> Result<Rows> {
        let mut rows = self.rows(values.len() / width, width)?;
        rows.values.get_mut().copy_from_slice(&values);
        Ok(rows)
    }

    fn embed(&self, lookups: &[(&Table, &[u32])]) -> Result<Rows> {
        let (count, width) = (lookups[0].1.len(), lookups[0].0.shape().0);
        let mut sums = self.rows(count, width)?;
        self.cpu.pool.for_each(sums.values.get_mut::<f32>().chunks_mut(width).enumerate(), |(row, sum)| {
            let mut vector = vec![0.0; width];
            sum.fill(0.0);
            for (table, ids) in lookups {
                table.vector(ids[row] as usize, &mut vector);
                sum.iter_mut().zip(&vector).for_each(|(sum, value)| *sum += value);
            }
        });
        Ok(sums)
    }

    fn norm(&self, norm: &LayerNorm, x: &Rows) -> Result<Rows> {
        let mut y = self.rows(x.count(), x.width)?;
        norm.apply(&self.cpu, x.as_ref(), y.values.get_mut());
        Ok(y)
    }

    fn project(&self, linear: &Linear, x: &Rows, activation: Activation) -> Result<Rows> {
        let mut y = self.rows(x.count(), linear.weights.outputs)?;
        let finish = Finish { bias: linear.bias.as_deref(), accumulate: false, activation };
        self.multiply(x.as_ref(), &linear.weights, finish, &mut y)?;
        Ok(y)
    }

    fn project_onto(&self, linear: &Linear, x: Rows, residual: &mut Rows) -> Result<()> {
        let finish = Finish { bias: linear.bias.as_deref(), accumulate: true, activation: Activation::Identity };
        self.multiply(x.as_ref(), &linear.weights, finish, residual)
    }

    fn gate(&self, x: Rows, activation: Activation) -> Result<Rows> {
        let mut y = self.rows(x.count(), x.width / 2)?;
        rowwise::gate(&self.cpu, x.as_ref(), activation, y.values.get_mut(), y.width);
        Ok(y)
    }

    fn rotate(&self, mut qkv: Rows, Rotation { shape, angles, norms }: Rotation<Self>) -> Result<Rows> {
        let heads = Heads { size: shape.head_size, counts: [shape.heads, shape.kv_heads], norms };
        rowwise::rotate(&self.cpu, qkv.values.get_mut(), qkv.width, heads, angles.each_ref().map(Rows::as_ref));
        Ok(qkv)
    }

    fn attend(&self, cache: &mut Cache, attention: Attention, qkv: Rows) -> Result<Rows> {
        let mut mixed = self.rows(attention.rows.len(), cache.shape.heads * cache.shape.head_size)?;
        cache.store(&self.cpu, attention, &qkv);
        cache.attend(&self.cpu, attention, &qkv, &mut mixed);
        *self.effort.lock() += attention.effort(cache.shape);
        Ok(mixed)
    }

    fn select(&self, x: Rows, rows: &[usize]) -> Result<Rows> {
        if rows.len() == x.count() {
            return Ok(x);
        }
        let mut selected = self.rows(rows.len(), x.width)?;
        for (into, &row) in selected.values.get_mut().chunks_mut(x.width).zip(rows) {
            into.copy_from_slice(x.row(row));
        }
        Ok(selected)
    }

    fn logits(&self, head: &Table, x: &Rows, best: Option<usize>) -> Result<Logits> {
        Ok(Box::new(head.logits(self, x, best)?))
    }
}
