//! The backend over our own CUDA kernels, which give the CPU's bits.
//!
//! The CPU's backend packs the weights, and the kernels in `kernels/` read them in that layout and sum in that order.
//! An operation here only adds to the step's [queue](Queue). The device gets the whole step when its logits are wanted.

mod cache;
mod driver;
mod gpu;
mod head;
pub mod launch;
mod product;
mod queue;
mod rows;
mod weights;

use std::convert::Infallible;
use std::sync::Arc;

use cache::Cache;
#[cfg(feature = "cuda-emulated")]
pub use driver::emulated::{Calls, Emulator};
pub use driver::{Buffer, Driver};
use gpu::STATES_AND_GATES;
pub use gpu::{Gpu, unsupported};
use launch::{Add, Launch, Multiply, Operands, Rotate, Scale};
use parking_lot::Mutex;
use product::{Finish, MOST_BANDS, MOST_UNTILED_ROWS};
use queue::Queue;
use rows::Rows;
use weights::{Head, Linear, Norm, Table};

use super::cpu::{self, CpuBackend};
use super::{
    Activation, Attention, Backend, CacheLayer, CacheShape, KvFormat, LayerNorm, Layout, Logits, Meter, Normed, Part,
    Qkv, Recurrence, Recurring,
};
use crate::checkpoint::tensors::Tensor;
use crate::error::{Error, Result, fault};
use crate::step::{Shortlist, Step};

pub struct CudaBackend {
    /// It packs the weights, looks up embeddings, and keeps the meter.
    host: CpuBackend,
    driver: Arc<dyn Driver>,
    queue: Mutex<Queue>,
    /// Held for a whole step, since all engines of the model share the queue.
    step_lock: Mutex<()>,
    /// One counter for each band of rows, by which the last block of a product knows that it is the last.
    finished_blocks: Buffer,
}

impl CudaBackend {
    /// `host` must have a format that is not [`unsupported`].
    pub fn new(gpu: &Gpu, host: CpuBackend) -> Result<Self> {
        Ok(Self {
            host,
            driver: Arc::clone(&gpu.driver),
            queue: Mutex::new(Queue::new(Arc::clone(&gpu.driver))),
            step_lock: Mutex::default(),
            finished_blocks: Buffer::with(&gpu.driver, &[0u32; MOST_BANDS])?,
        })
    }

    /// Sends the queued work. Profiling cuts a step into many small parts, so it uses no graphs.
    fn send(&self, queue: &mut Queue) -> Result<()> {
        queue.send(!self.meter().is_profiling())
    }

    fn change_rows(&self, x: &Rows, operands: impl Operands) -> Result<()> {
        self.queue.lock().for_each_row(x.count, operands.on(x.all()));
        Ok(())
    }

    fn embeddings(table: cpu::Table) -> Table {
        Table { embeddings: Some(table), head: None }
    }
}

fn lacks_states_and_gates() -> Error {
    fault!(Device, "our CUDA kernels lack {STATES_AND_GATES}; use `device` candle-cuda")
}

impl Backend for CudaBackend {
    type Rows = Rows;
    type Table = Table;
    type Linear = Linear;
    type Norm = Norm;
    type Recurrence = Infallible;
    type Cache = Cache;

    fn load_table(&self, vectors: Tensor) -> Result<Table> {
        self.host.load_table(vectors).map(Self::embeddings)
    }

    fn load_exact_table(&self, vectors: Tensor) -> Result<Table> {
        self.host.load_exact_table(vectors).map(Self::embeddings)
    }

    fn load_head(&self, vectors: Tensor, norm: Option<&Norm>, embeds: bool) -> Result<Table> {
        let table = self.host.load_head(vectors, norm.map(|norm| &norm.on_host), embeds)?;
        Ok(Table { head: Some(Head::upload(&self.driver, &table)?), embeddings: embeds.then_some(table) })
    }

    fn load_linear(&self, weights: Tensor, layout: Layout, bias: Option<Tensor>) -> Result<Linear> {
        Linear::upload(&self.driver, &self.host.load_linear(weights, layout, bias)?, false)
    }

    fn load_exact_linear(&self, weights: Tensor) -> Result<Linear> {
        Linear::upload(&self.driver, &self.host.load_exact_linear(weights)?, false)
    }

    fn load_gated(&self, weights: Tensor, bias: Option<Tensor>) -> Result<Linear> {
        Linear::upload(&self.driver, &self.host.load_gated(weights, bias)?, true)
    }

    fn load_norm(&self, norm: LayerNorm) -> Result<Norm> {
        Norm::upload(&self.driver, norm)
    }

    fn load_recurrence(&self, _: Recurrence) -> Result<Infallible> {
        Err(lacks_states_and_gates())
    }

    fn meter(&self) -> &Meter {
        self.host.meter()
    }

    /// A profile must run what is queued, and wait for it, at each mark.
    fn begin(&self, part: Part) -> Result<()> {
        if self.meter().is_profiling() {
            self.send(&mut self.queue.lock())?;
            self.driver.synchronize()?;
            self.meter().switch_to(Some(part));
        }
        Ok(())
    }

    fn run_to_completion<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _guard = self.step_lock.lock();
        self.queue.lock().begin_step();
        // A step that wants no logits has not been sent yet.
        let outcome = work().and_then(|value| self.send(&mut self.queue.lock()).map(|()| value));
        let finished = self.driver.synchronize();
        outcome.and_then(|value| finished.map(|()| value))
    }

    fn new_cache(&self, shape: &CacheShape, most_blocks: usize) -> Cache {
        Cache::new(&self.driver, shape, most_blocks)
    }

    fn prepare_cache(&self, cache: &mut Cache, step: &Step) -> Result<()> {
        cache.prepare(&mut self.queue.lock(), step)
    }

    fn rows_from(&self, values: Vec<f32>, width: usize) -> Result<Rows> {
        Rows::from_host(&mut self.queue.lock(), &values, width)
    }

    fn look_up(&self, table: &Table, ids: &[u32]) -> Result<Rows> {
        let vectors = self.host.look_up(table.embeddings.as_ref().expect("the table was loaded to embed"), ids)?;
        Rows::from_host(&mut self.queue.lock(), vectors.as_ref(), vectors.as_ref().len() / ids.len())
    }

    fn keep_rows(&self, x: &mut Rows, rows: &[usize]) -> Result<()> {
        let queue = &mut self.queue.lock();
        let kept = Rows::new(queue, rows.len(), x.width)?;
        kept.gather(queue, x, Some(rows))?;
        *x = kept;
        Ok(())
    }

    fn normalise(&self, norm: &Norm, x: &mut Rows) -> Result<()> {
        self.change_rows(x, norm.arguments())
    }

    fn scale(&self, factor: f32, x: &mut Rows) -> Result<()> {
        self.change_rows(x, Scale { factor })
    }

    fn multiply(&self, factors: &Rows, first_column: usize, x: &mut Rows) -> Result<()> {
        self.change_rows(x, Multiply { factors: factors.columns(first_column..first_column + x.width) })
    }

    fn gate(&self, _: &Rows, _: &mut Rows) -> Result<()> {
        Err(lacks_states_and_gates())
    }

    fn add(&self, factor: f32, y: &Rows, x: &mut Rows) -> Result<()> {
        self.change_rows(x, Add { y: y.all(), factor, padding: 0 })
    }

    fn project(&self, linear: &Linear, x: Normed<Self>, activation: Activation) -> Result<Rows> {
        let queue = &mut self.queue.lock();
        let y = Rows::new(queue, x.1.count, linear.outputs)?;
        self.product(queue, linear, x, Finish { activation, ..Finish::PLAIN }, &y);
        Ok(y)
    }

    fn project_gated(&self, linear: &Linear, x: Normed<Self>, activation: Activation) -> Result<Rows> {
        self.project(linear, x, activation)
    }

    fn project_qkv(
        &self,
        linear: &Linear,
        x: Normed<Self>,
        Qkv { heads, norms, angles }: Qkv<Self>,
        (cache, layer): (&mut Cache, CacheLayer),
    ) -> Result<Rows> {
        let y = self.project(linear, x, Activation::Identity)?;
        let queue = &mut self.queue.lock();
        // These rows are wide, so in a batch each gets a block of its own.
        if y.count > MOST_UNTILED_ROWS {
            queue.end_fusion();
        }
        for (role, columns) in heads.columns() {
            if let Some(norm) = &norms[role as usize] {
                queue.for_each_row(y.count, norm.arguments().on(y.columns(columns)));
            }
        }
        let [_, (_, keys), (_, values)] = heads.columns();
        if let Some([cosines, sines]) = angles {
            let rotate = Rotate {
                cosines: cosines.first,
                sines: sines.first,
                stride: cosines.stride as u32,
                pairs: cosines.width as u32,
                head_size: heads.size as u32,
                padding: 0,
            };
            queue.for_each_row(y.count, rotate.on(y.columns(0..keys.end)));
        }
        if heads.kv > 0 {
            queue.for_each_row(y.count, cache.layer(layer).on(y.columns(keys.start..values.end)));
        }
        Ok(y)
    }

    fn project_onto(&self, linear: &Linear, x: Rows, residual: &mut Rows) -> Result<()> {
        let finish = Finish { accumulates: true, ..Finish::PLAIN };
        self.product(&mut self.queue.lock(), linear, Normed(None, &x), finish, residual);
        Ok(())
    }

    fn attend(&self, cache: &mut Cache, attention: Attention, qkv: Rows) -> Result<Rows> {
        self.meter().count(attention.cost(cache.kv));
        let Attention { layer, query_heads, scale, rows, .. } = attention;
        let queue = &mut self.queue.lock();
        let y = Rows::new(queue, rows.len(), query_heads * layer.shape.head_size)?;
        let arguments = launch::Attention {
            cache: cache.layer_for(queue, layer, rows)?,
            queries: qkv.columns(0..y.width),
            y: y.all(),
            scale,
            window: layer.shape.window.map_or(0, |tokens| tokens.min(i32::MAX as usize) as u32),
            is_one_segment: attention.is_one_segment(cache.kv).into(),
            padding: 0,
        };
        let kernel = if cache.kv == KvFormat::F16 { "attention_f16" } else { "attention_f32" };
        queue.launch(Launch::new(kernel, [rows.len(), query_heads], arguments), None);
        Ok(y)
    }

    fn recur(&self, _: &mut Cache, recurrence: &Infallible, _: Recurring<Self>) -> Result<Rows> {
        match *recurrence {}
    }

    fn logits(
        &self,
        head: &Table,
        x: Normed<Self>,
        soft_cap: Option<f32>,
        shortlists: Option<&[Shortlist]>,
    ) -> Result<Logits> {
        let queue = &mut self.queue.lock();
        let logits =
            self.queue_head(queue, head.head.as_ref().expect("the table was loaded as a head"), x, soft_cap)?;
        self.download(queue, &logits, shortlists)
    }
}
