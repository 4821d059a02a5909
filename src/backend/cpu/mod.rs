//! The backend over our own kernels.

mod cache;
mod source;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cache::Cache;
use parking_lot::Mutex;
pub use source::TensorSource;

use super::{Activation, Attention, AttentionShape, Backend, Layout, Logits};
use crate::checkpoint::tensors::Tensor;
use crate::error::Result;
use crate::kernels::Cpu;
use crate::kernels::formats::Width;
use crate::kernels::matmul::{Finish, matmul};
use crate::kernels::matrix::Matrix;
use crate::kernels::memory::{Arena, Scratch};
use crate::kernels::norm::LayerNorm;
use crate::step::Step;

pub struct CpuBackend {
    cpu: Arc<Cpu>,
    width: Width,
    arena: Mutex<Arena>,
    weight_bytes: AtomicUsize,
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
        Self { cpu, width, arena: Mutex::default(), weight_bytes: AtomicUsize::new(0) }
    }

    fn rows(&self, count: usize, width: usize) -> Result<Rows> {
        Ok(Rows { values: self.cpu.scratch.take::<f32>(count * width)?, width })
    }

    fn pack(&self, tensor: &Tensor, layout: Layout, width: Width) -> Result<Matrix> {
        let matrix = Matrix::pack(&self.cpu, &mut self.arena.lock(), &TensorSource { tensor, layout }, width)?;
        self.weight_bytes.fetch_add(matrix.bytes(), Relaxed);
        Ok(matrix)
    }

    fn vector(&self, tensor: Tensor) -> Vec<f32> {
        self.weight_bytes.fetch_add(tensor.element_count() * size_of::<f32>(), Relaxed);
        tensor.to_vec()
    }
}

impl Backend for CpuBackend {
    type Rows = Rows;
    type Table = Matrix;
    type Linear = Linear;
    type Norm = LayerNorm;
    type Cache = Cache;

    fn load_table(&self, vectors: Tensor) -> Result<Matrix> {
        self.pack(&vectors, Layout::OutputsFirst, self.width)
    }

    fn load_exact_table(&self, vectors: Tensor) -> Result<Matrix> {
        self.pack(&vectors, Layout::OutputsFirst, Width::F32)
    }

    fn load_linear(&self, weights: Tensor, layout: Layout, bias: Option<Tensor>) -> Result<Linear> {
        Ok(Linear { weights: self.pack(&weights, layout, self.width)?, bias: bias.map(|bias| self.vector(bias)) })
    }

    fn load_layer_norm(&self, gain: Tensor, bias: Tensor, epsilon: f32) -> Result<LayerNorm> {
        Ok(LayerNorm { gain: self.vector(gain), bias: self.vector(bias), epsilon })
    }

    fn weight_bytes(&self) -> usize {
        self.weight_bytes.load(Relaxed)
    }

    fn new_cache(&self, shape: AttentionShape) -> Cache {
        Cache::new(shape)
    }

    fn prepare_cache(&self, cache: &mut Cache, step: &Step) -> Result<()> {
        cache.prepare(&self.cpu, step)
    }

    fn embed(&self, lookups: &[(&Matrix, &[u32])]) -> Result<Rows> {
        let (count, width) = (lookups[0].1.len(), lookups[0].0.inputs);
        let mut sums = self.rows(count, width)?;
        self.cpu.pool.for_each(sums.values.get_mut::<f32>().chunks_mut(width).enumerate(), |(row, sum)| {
            let mut vector = vec![0.0; width];
            sum.fill(0.0);
            for (table, ids) in lookups {
                table.unpack_output(ids[row] as usize, &mut vector);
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
        matmul(&self.cpu, x.as_ref(), &linear.weights, finish, y.values.get_mut())?;
        Ok(y)
    }

    fn project_onto(&self, linear: &Linear, x: &Rows, residual: &mut Rows) -> Result<()> {
        let finish = Finish { bias: linear.bias.as_deref(), accumulate: true, activation: Activation::Identity };
        matmul(&self.cpu, x.as_ref(), &linear.weights, finish, residual.values.get_mut())
    }

    fn attend(&self, cache: &mut Cache, attention: Attention, qkv: &Rows) -> Result<Rows> {
        let mut mixed = self.rows(attention.rows.len(), cache.shape.heads * cache.shape.head_size)?;
        cache.store(&self.cpu, attention, qkv);
        cache.attend(&self.cpu, attention, qkv, &mut mixed);
        Ok(mixed)
    }

    fn select(&self, x: &Rows, rows: &[usize]) -> Result<Rows> {
        let mut selected = self.rows(rows.len(), x.width)?;
        for (into, &row) in selected.values.get_mut().chunks_mut(x.width).zip(rows) {
            into.copy_from_slice(x.row(row));
        }
        Ok(selected)
    }

    fn logits(&self, head: &Matrix, x: &Rows) -> Result<Logits> {
        let mut logits = self.rows(x.count(), head.outputs)?;
        let finish = Finish { bias: None, accumulate: false, activation: Activation::Identity };
        matmul(&self.cpu, x.as_ref(), head, finish, logits.values.get_mut())?;
        Ok(Box::new(logits))
    }
}
