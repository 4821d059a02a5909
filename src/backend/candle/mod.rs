//! The backend over candle's devices: CUDA, Metal, and its CPU device, on which the same code is tested.
//!
//! That device accepts more than the GPUs do. So every tensor here is f32 unless it is a weight, ids are u32, nothing
//! empty is computed, and what goes into a product, a norm, a softmax, a gather or a scatter is contiguous.

mod cache;
mod device;
mod weights;

use cache::{Cache, ids};
use candle_core::Tensor;
pub use device::{Accelerator, explain};
use parking_lot::Mutex;
use weights::{Linear, Table, upload};

use super::{Activation, Attention, AttentionShape, Backend, Effort, Layout, Logits};
use crate::checkpoint::tensors::Tensor as Stored;
use crate::error::Result;
use crate::kernels::formats::Width;
use crate::step::Step;

pub struct CandleBackend {
    accelerator: Accelerator,
    width: Width,
    effort: Mutex<Effort>,
}

pub struct Norm {
    gain: Tensor,
    bias: Tensor,
    epsilon: f32,
}

impl CandleBackend {
    pub fn new(accelerator: Accelerator, width: Width) -> Self {
        Self { accelerator, width, effort: Mutex::default() }
    }

    fn count(&self, effort: Effort) {
        *self.effort.lock() += effort;
    }
}

impl Backend for CandleBackend {
    type Rows = Tensor;
    type Table = Table;
    type Linear = Linear;
    type Norm = Norm;
    type Cache = Cache;

    fn load_table(&self, vectors: Stored) -> Result<Table> {
        Table::load(self, &vectors, self.width).map_err(explain)
    }

    fn load_exact_table(&self, vectors: Stored) -> Result<Table> {
        Table::load(self, &vectors, Width::F32).map_err(explain)
    }

    fn load_head(&self, vectors: Stored, _: &Norm, _: bool) -> Result<Table> {
        Table::load_head(self, &vectors).map_err(explain)
    }

    fn load_linear(&self, weights: Stored, layout: Layout, bias: Option<Stored>) -> Result<Linear> {
        Linear::load(self, &weights, layout, bias.as_ref()).map_err(explain)
    }

    fn load_layer_norm(&self, gain: Stored, bias: Stored, epsilon: f32) -> Result<Norm> {
        self.accelerator.run(|device| Ok(Norm { gain: upload(&gain, device)?, bias: upload(&bias, device)?, epsilon }))
    }

    fn effort(&self) -> Effort {
        *self.effort.lock()
    }

    fn synchronize(&self) -> Result<()> {
        self.accelerator.synchronize()
    }

    fn new_cache(&self, shape: AttentionShape, most_blocks: usize) -> Cache {
        Cache::new(shape, most_blocks, &self.accelerator.device)
    }

    fn prepare_cache(&self, cache: &mut Cache, step: &Step) -> Result<()> {
        cache.prepare(step).map_err(explain)
    }

    fn embed(&self, lookups: &[(&Table, &[u32])]) -> Result<Tensor> {
        let vectors = lookups.iter().map(|(table, ids)| table.look_up(ids));
        vectors.reduce(|sum, more| sum? + more?).expect("a model has a table").map_err(explain)
    }

    fn norm(&self, Norm { gain, bias, epsilon }: &Norm, x: &Tensor) -> Result<Tensor> {
        candle_nn::ops::layer_norm(x, gain, bias, *epsilon).map_err(explain)
    }

    fn project(&self, linear: &Linear, x: &Tensor, activation: Activation) -> Result<Tensor> {
        let activate = |y: Tensor| match activation {
            Activation::Identity => Ok(y),
            Activation::GeluTanh => y.gelu(),
            Activation::GeluErf => y.gelu_erf(),
            Activation::Relu => y.relu(),
            Activation::Silu => y.silu(),
        };
        linear.apply(self, x).and_then(activate).map_err(explain)
    }

    fn project_onto(&self, linear: &Linear, x: Tensor, residual: &mut Tensor) -> Result<()> {
        *residual = linear.apply(self, &x).and_then(|y| y + &*residual).map_err(explain)?;
        Ok(())
    }

    fn attend(&self, cache: &mut Cache, attention: Attention, qkv: Tensor) -> Result<Tensor> {
        self.count(attention.effort(cache.shape));
        cache.store(attention.layer, &qkv).map_err(explain)?;
        if attention.rows.is_empty() {
            return qkv.narrow(0, 0, 0).map_err(explain);
        }
        cache.attend(attention, &self.select(qkv, attention.rows)?).map_err(explain)
    }

    fn select(&self, x: Tensor, rows: &[usize]) -> Result<Tensor> {
        self.accelerator.run(|device| match rows.len() == x.dim(0)? {
            true => Ok(x),
            false => x.index_select(&ids(rows.iter().copied(), device)?, 0),
        })
    }

    fn logits(&self, head: &Table, x: &Tensor, best: Option<usize>) -> Result<Logits> {
        let download =
            |logits: Tensor| if best == Some(1) { head.winners(&logits) } else { logits.flatten_all()?.to_vec1() };
        Ok(Box::new(head.logits(self, x).and_then(download).map_err(explain)?))
    }
}
