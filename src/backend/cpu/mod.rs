//! The backend over our own kernels.

mod attend;
mod cache;
mod qkv;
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

use super::{Activation, Attention, AttentionShape, Backend, Cost, Layout, Logits, Meter, Normed, Rotation};
use crate::checkpoint::tensors::Tensor;
use crate::error::Result;
use crate::kernels::Cpu;
use crate::kernels::formats::Format;
use crate::kernels::matmul::{Finish, Input, gated_matmul, matmul};
use crate::kernels::matrix::{Matrix, Source};
use crate::kernels::memory::{Arena, Scratch};
use crate::kernels::norm::LayerNorm;
use crate::kernels::simd::dispatch;
use crate::step::{Shortlist, Step};

pub struct CpuBackend {
    cpu: Arc<Cpu>,
    format: Format,
    arena: Mutex<Arena>,
    meter: Meter,
}

/// The tensor that a matrix is packed from. `None` for one that is made while the model runs.
type Origin<'a> = Option<&'a Tensor>;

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
    /// How many outputs it has once any gate has been applied.
    outputs: usize,
}

impl<'a> From<Normed<'a, CpuBackend>> for Input<'a> {
    fn from(Normed(norm, rows): Normed<'a, CpuBackend>) -> Self {
        Self { values: rows.as_ref(), norm: Some(norm) }
    }
}

impl CpuBackend {
    pub fn new(cpu: Arc<Cpu>, format: Format) -> Self {
        Self { cpu, format, arena: Mutex::default(), meter: Meter::default() }
    }

    fn rows(&self, count: usize, width: usize) -> Result<Rows> {
        Ok(Rows { values: self.cpu.scratch.take::<f32>(count * width)?, width })
    }

    /// Packs `source`, unless the packed copy has it as this `part` of the tensor that it comes from.
    fn pack(&self, source: &dyn Source, format: Format, origin: Origin, part: &str) -> Result<Matrix> {
        let matrix = Matrix::without_weights(self.cpu.isa, source, format);
        let pack = || matrix.pack_columns(&self.cpu, &mut self.arena.lock(), source);
        let columns = origin.map_or_else(pack, |tensor| tensor.derived(part, pack))?;
        Ok(matrix.with_columns(columns))
    }

    fn pack_whole(&self, source: &TensorSource, format: Format) -> Result<Matrix> {
        self.pack(source, source.format_within(format), Some(source.tensor), "packed")
    }

    fn multiply(&self, input: Input, weights: &Matrix, finish: Finish, y: &mut Rows) -> Result<()> {
        self.count_product(y.count(), weights);
        matmul(&self.cpu, input, weights, finish, y.values.get_mut())
    }

    fn count_product(&self, rows: usize, weights: &Matrix) {
        self.count(weights.bytes(), 2 * (rows * weights.inputs) as u64 * weights.outputs as u64, weights.format);
    }

    fn count(&self, bytes: usize, operations: u64, format: Format) {
        let mut cost = Cost { bytes: bytes as u64, ..Cost::default() };
        *if format.is_integer() { &mut cost.integer_operations } else { &mut cost.float_operations } = operations;
        self.meter.count(cost);
    }
}

impl Backend for CpuBackend {
    type Rows = Rows;
    type Table = Table;
    type Linear = Linear;
    type Norm = LayerNorm;
    type Cache = Cache;

    fn load_table(&self, vectors: Tensor) -> Result<Table> {
        // Only one vector is read for a token, so four bits would cost quality and buy no speed, and so would a rotation.
        Table::whole(self, &vectors, if self.format.is_rotated() { Format::BlockQ8 } else { self.format })
    }

    fn load_exact_table(&self, vectors: Tensor) -> Result<Table> {
        Table::whole(self, &vectors, Format::F32)
    }

    fn load_head(&self, vectors: Tensor, norm: &LayerNorm, embeds: bool) -> Result<Table> {
        Table::head(self, &vectors, norm, embeds)
    }

    fn load_linear(&self, weights: Tensor, layout: Layout, bias: Option<Tensor>) -> Result<Linear> {
        let source = TensorSource::new(&weights, layout).equalised(self.format)?;
        Ok(Linear {
            weights: self.pack_whole(&source, self.format)?,
            bias: bias.map(|bias| bias.to_vec()),
            outputs: source.outputs(),
        })
    }

    fn load_gated(&self, weights: Tensor, bias: Option<Tensor>) -> Result<Linear> {
        let source = TensorSource::gated(&weights).equalised(self.format)?;
        let bias = bias.map(|bias| source.in_packed_order(&bias.to_vec()));
        Ok(Linear { weights: self.pack_whole(&source, self.format)?, bias, outputs: weights.shape[0] / 2 })
    }

    fn load_norm(&self, gain: Tensor, bias: Option<Tensor>, epsilon: f32) -> Result<LayerNorm> {
        Ok(LayerNorm { gain: gain.to_vec(), bias: bias.map(|bias| bias.to_vec()), epsilon })
    }

    fn meter(&self) -> &Meter {
        &self.meter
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

    fn project(&self, linear: &Linear, x: Normed<Self>, activation: Activation) -> Result<Rows> {
        let mut y = self.rows(x.1.count(), linear.outputs)?;
        let finish = Finish { bias: linear.bias.as_deref(), accumulate: false, activation };
        self.multiply(x.into(), &linear.weights, finish, &mut y)?;
        Ok(y)
    }

    fn project_gated(&self, linear: &Linear, x: Normed<Self>, activation: Activation) -> Result<Rows> {
        let mut y = self.rows(x.1.count(), linear.outputs)?;
        self.count_product(y.count(), &linear.weights);
        gated_matmul(&self.cpu, x.into(), &linear.weights, linear.bias.as_deref(), activation, y.values.get_mut())?;
        Ok(y)
    }

    fn project_qkv(
        &self,
        linear: &Linear,
        x: Normed<Self>,
        rotation: Option<Rotation<Self>>,
        cache_layer: (&mut Cache, usize),
    ) -> Result<Rows> {
        let mut qkv = self.rows(x.1.count(), linear.outputs)?;
        self.count_product(qkv.count(), &linear.weights);
        qkv::project(self, linear, x.into(), rotation, cache_layer, &mut qkv)?;
        Ok(qkv)
    }

    fn project_onto(&self, linear: &Linear, x: Rows, residual: &mut Rows) -> Result<()> {
        let finish = Finish { bias: linear.bias.as_deref(), accumulate: true, activation: Activation::Identity };
        self.multiply(Input::plain(x.as_ref()), &linear.weights, finish, residual)
    }

    fn attend(&self, cache: &mut Cache, attention: Attention, qkv: Rows) -> Result<Rows> {
        let mut mixed = self.rows(attention.rows.len(), cache.shape.heads * cache.shape.head_size)?;
        self.meter.count(attention.cost(cache.shape));
        attend::attend(&self.cpu, cache, attention, &qkv, &mut mixed)?;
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

    fn logits(&self, head: &Table, Normed(norm, x): Normed<Self>, shortlists: Option<&[Shortlist]>) -> Result<Logits> {
        // The head takes its rows apart before it multiplies them, so it needs them normalised already.
        let mut normed = self.rows(x.count(), x.width)?;
        dispatch!(self.cpu.isa, |s| for (row, normed) in normed.values.get_mut().chunks_mut(x.width).enumerate() {
            norm.apply(s, x.row(row), normed);
        });
        Ok(Box::new(head.logits(self, &normed, shortlists)?))
    }
}
