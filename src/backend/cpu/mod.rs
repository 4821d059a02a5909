//! The backend over our own kernels.

mod attend;
mod cache;
mod linear;
mod qkv;
mod recur;
mod shortcut;
mod source;
mod split;
mod states;
mod table;

use std::sync::Arc;

use cache::Cache;
pub use linear::Linear;
use parking_lot::Mutex;
pub use shortcut::STEPS_BEFORE_BUILDING;
pub use source::TensorSource;
pub(super) use table::Table;

use super::{Activation, Attention, Backend, CacheLayer, CacheShape, Cost, Layout, Logits, Meter, Normed, Qkv};
use super::{Recurrence, Recurring};
use crate::checkpoint::tensors::Tensor;
use crate::error::Result;
use crate::kernels::Cpu;
use crate::kernels::formats::Format;
use crate::kernels::matmul::{Finish, Input, gated_matmul, matmul};
use crate::kernels::matrix::{Matrix, Source};
use crate::kernels::memory::{Arena, Scratch, with_thread_buffer};
use crate::kernels::norm::LayerNorm;
use crate::kernels::rowwise;
use crate::kernels::simd::dispatch;
use crate::step::{Shortlist, Step};

/// For the operations that treat each row alone. Fewer rows are not worth handing to another thread.
const ROWS_PER_TASK: usize = 16;

pub struct CpuBackend {
    cpu: Arc<Cpu>,
    format: Format,
    /// Set for the second backend of a model, which multiplies by the 8-bit copies of its matrices.
    reads_narrow_copy: bool,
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

impl AsMut<[f32]> for Rows {
    fn as_mut(&mut self) -> &mut [f32] {
        self.values.get_mut()
    }
}

impl<'a> From<Normed<'a, CpuBackend>> for Input<'a> {
    fn from(Normed(norm, rows): Normed<'a, CpuBackend>) -> Self {
        Self { values: rows.as_ref(), norm }
    }
}

impl CpuBackend {
    pub fn new(cpu: Arc<Cpu>, format: Format) -> Self {
        Self { cpu, format, reads_narrow_copy: false, arena: Mutex::default(), meter: Meter::default() }
    }

    pub(super) fn rows(&self, count: usize, width: usize) -> Result<Rows> {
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

    fn matmul(&self, input: Input, weights: &Matrix, finish: Finish, y: &mut Rows) -> Result<()> {
        self.count_product(y.count(), weights);
        matmul(&self.cpu, input, weights, finish, y.values.get_mut())
    }

    /// Hands `task` each row of `x` with its index.
    pub(super) fn for_each_row(&self, x: &mut Rows, rows_per_task: usize, task: impl Fn(usize, &mut [f32]) + Sync) {
        let width = x.width;
        self.cpu.pool.for_each(x.values.get_mut().chunks_mut(rows_per_task * width).enumerate(), |(band, rows)| {
            (band * rows_per_task..).zip(rows.chunks_mut(width)).for_each(|(index, row)| task(index, row));
        });
    }

    fn head_logits(&self, head: &Table, Normed(norm, x): Normed<Self>, lists: Option<&[Shortlist]>) -> Result<Rows> {
        let Some(norm) = norm else { return head.logits(self, x, lists) };
        // The head takes its rows apart before it multiplies them, so it needs them normalised already.
        let mut normed = self.rows(x.count(), x.width)?;
        dispatch!(self.cpu.isa, |s| for (row, normed) in normed.values.get_mut().chunks_mut(x.width).enumerate() {
            norm.apply(s, x.row(row), normed);
        });
        head.logits(self, &normed, lists)
    }

    fn count_product(&self, rows: usize, weights: &Matrix) {
        self.meter.count(Cost::of_product(rows * weights.inputs * weights.outputs, weights.bytes(), weights.format));
    }
}

impl Backend for CpuBackend {
    type Rows = Rows;
    type Table = Table;
    type Linear = Linear;
    type Norm = LayerNorm;
    type Recurrence = Recurrence;
    type Cache = Cache;

    fn load_table(&self, vectors: Tensor) -> Result<Table> {
        // Only one vector is read for a token, so four bits would cost quality and buy no speed, and so would a rotation.
        Table::whole(self, &vectors, if self.format.is_rotated() { Format::BlockQ8 } else { self.format })
    }

    fn load_exact_table(&self, vectors: Tensor) -> Result<Table> {
        Table::whole(self, &vectors, Format::F32)
    }

    fn load_head(&self, vectors: Tensor, norm: Option<&LayerNorm>, embeds: bool) -> Result<Table> {
        Table::head(self, &vectors, norm, embeds)
    }

    fn load_linear(&self, weights: Tensor, layout: Layout, bias: Option<Tensor>) -> Result<Linear> {
        let source = TensorSource::new(&weights, layout).equalised(self.format)?;
        Ok(Linear::new(self.pack_whole(&source, self.format)?, bias.map(|bias| bias.to_vec()), source.outputs()))
    }

    fn load_exact_linear(&self, weights: Tensor) -> Result<Linear> {
        let source = TensorSource::new(&weights, Layout::OutputsFirst);
        Ok(Linear::new(self.pack_whole(&source, Format::F32)?, None, source.outputs()))
    }

    fn load_gated(&self, weights: Tensor, bias: Option<Tensor>) -> Result<Linear> {
        let source = TensorSource::gated(&weights).equalised(self.format)?;
        let bias = bias.map(|bias| source.in_packed_order(&bias.to_vec()));
        Ok(Linear::new(self.pack_whole(&source, self.format)?, bias, weights.shape[0] / 2))
    }

    fn load_norm(&self, norm: LayerNorm) -> Result<LayerNorm> {
        Ok(norm)
    }

    fn load_recurrence(&self, recurrence: Recurrence) -> Result<Recurrence> {
        Ok(recurrence)
    }

    fn narrowed(&self) -> Option<Self> {
        let narrowed = || Self { reads_narrow_copy: true, ..Self::new(Arc::clone(&self.cpu), Format::Q8) };
        (!self.format.is_integer()).then(narrowed)
    }

    fn narrow_linear(&self, linear: &Linear) -> Result<()> {
        linear.narrow(self)
    }

    fn narrow_head(&self, head: &Table) -> Result<()> {
        head.narrow(self)
    }

    fn meter(&self) -> &Meter {
        &self.meter
    }

    fn new_cache(&self, shape: &CacheShape, _: usize) -> Cache {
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

    fn look_up(&self, table: &Table, ids: &[u32]) -> Result<Rows> {
        let mut vectors = self.rows(ids.len(), table.shape().0)?;
        let rows = vectors.values.get_mut().chunks_mut(vectors.width);
        self.cpu.pool.for_each(rows.zip(ids), |(vector, &id)| table.vector(id as usize, vector));
        Ok(vectors)
    }

    fn keep_rows(&self, x: &mut Rows, rows: &[usize]) -> Result<()> {
        let mut kept = self.rows(rows.len(), x.width)?;
        for (into, &row) in kept.values.get_mut().chunks_mut(x.width).zip(rows) {
            into.copy_from_slice(x.row(row));
        }
        *x = kept;
        Ok(())
    }

    fn normalise(&self, norm: &LayerNorm, x: &mut Rows) -> Result<()> {
        self.for_each_row(x, ROWS_PER_TASK, |_, row| {
            with_thread_buffer(norm.gain.len(), |room| dispatch!(self.cpu.isa, |s| norm.apply_in_place(s, row, room)));
        });
        Ok(())
    }

    fn scale(&self, factor: f32, x: &mut Rows) -> Result<()> {
        self.for_each_row(x, ROWS_PER_TASK, |_, row| row.iter_mut().for_each(|x| *x *= factor));
        Ok(())
    }

    fn multiply(&self, factors: &Rows, first_column: usize, x: &mut Rows) -> Result<()> {
        self.for_each_row(x, ROWS_PER_TASK, |index, row| {
            row.iter_mut().zip(&factors.row(index)[first_column..]).for_each(|(x, factor)| *x *= factor);
        });
        Ok(())
    }

    fn gate(&self, gates: &Rows, x: &mut Rows) -> Result<()> {
        self.for_each_row(x, ROWS_PER_TASK, |index, row| {
            dispatch!(self.cpu.isa, |s| rowwise::sigmoid_gate(s, gates.row(index), row));
        });
        Ok(())
    }

    fn add(&self, factor: f32, y: &Rows, x: &mut Rows) -> Result<()> {
        self.for_each_row(x, ROWS_PER_TASK, |index, row| {
            row.iter_mut().zip(y.row(index)).for_each(|(x, y)| *x += factor * y)
        });
        Ok(())
    }

    fn project(&self, linear: &Linear, x: Normed<Self>, activation: Activation) -> Result<Rows> {
        let mut y = self.rows(x.1.count(), linear.outputs)?;
        let finish = Finish { bias: linear.bias.as_deref(), accumulate: false, activation };
        self.matmul(x.into(), linear.matrix(self), finish, &mut y)?;
        Ok(y)
    }

    fn project_gated(&self, linear: &Linear, x: Normed<Self>, activation: Activation) -> Result<Rows> {
        let mut y = self.rows(x.1.count(), linear.outputs)?;
        self.count_product(y.count(), linear.matrix(self));
        gated_matmul(&self.cpu, x.into(), linear.matrix(self), linear.bias.as_deref(), activation, y.values.get_mut())?;
        Ok(y)
    }

    fn project_qkv(
        &self,
        linear: &Linear,
        x: Normed<Self>,
        qkv: Qkv<Self>,
        cache_layer: (&mut Cache, CacheLayer),
    ) -> Result<Rows> {
        let mut y = self.rows(x.1.count(), linear.outputs)?;
        self.count_product(y.count(), linear.matrix(self));
        qkv::project(self, linear, x.into(), qkv, cache_layer, &mut y)?;
        Ok(y)
    }

    fn project_onto(&self, linear: &Linear, x: Rows, residual: &mut Rows) -> Result<()> {
        let finish = Finish { bias: linear.bias.as_deref(), accumulate: true, activation: Activation::Identity };
        self.matmul(Input::plain(x.as_ref()), linear.matrix(self), finish, residual)
    }

    fn attend(&self, cache: &mut Cache, attention: Attention, qkv: Rows) -> Result<Rows> {
        let mut mixed = self.rows(attention.rows.len(), attention.query_heads * attention.layer.shape.head_size)?;
        self.meter.count(attention.cost(cache.kv));
        attend::attend(&self.cpu, cache, attention, &qkv, &mut mixed)?;
        Ok(mixed)
    }

    fn recur(&self, cache: &mut Cache, recurrence: &Recurrence, rows: Recurring<Self>) -> Result<Rows> {
        let mut mixed = self.rows(rows.inputs.count(), recurrence.outputs())?;
        self.meter.count(rows.cost(recurrence.operations()));
        recur::recur(&self.cpu, cache, recurrence, &rows, &mut mixed);
        Ok(mixed)
    }

    fn logits(
        &self,
        head: &Table,
        x: Normed<Self>,
        soft_cap: Option<f32>,
        shortlists: Option<&[Shortlist]>,
    ) -> Result<Logits> {
        const LOGITS_PER_TASK: usize = 1 << 14;
        let Some(cap) = soft_cap else { return Ok(Box::new(self.head_logits(head, x, shortlists)?)) };
        // The shortcut is not taken, since capping can make a logit that it left out tie with the best.
        let mut logits = self.head_logits(head, x, None)?;
        self.cpu.pool.for_each(logits.values.get_mut().chunks_mut(LOGITS_PER_TASK), |logits| {
            dispatch!(self.cpu.isa, |s| rowwise::soft_cap(s, logits, cap));
        });
        Ok(Box::new(logits))
    }
}
