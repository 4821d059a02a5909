//! The backend over candle's devices: CUDA, Metal, and its CPU device, on which the same code is tested.
//!
//! That device accepts more than the GPUs do. So every tensor here is f32 unless it is a weight, ids are u32, nothing
//! empty is computed, and what goes into a product, a norm, a softmax, a gather or a scatter is contiguous.

mod cache;
mod device;
mod weights;

use cache::{Cache, ids};
use candle_core::Tensor;
use candle_nn::ops::{layer_norm, rms_norm};
use candle_nn::rotary_emb::rope_thd;
pub use device::{Accelerator, explain};
use parking_lot::Mutex;
use weights::{Linear, Table, upload};

use super::{Activation, Attention, AttentionShape, Backend, Effort, Layout, Logits, Rotation};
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
    bias: Option<Tensor>,
    epsilon: f32,
}

impl Norm {
    fn apply(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        match &self.bias {
            Some(bias) => layer_norm(&x.contiguous()?, &self.gain, bias, self.epsilon),
            None => rms_norm(&x.contiguous()?, &self.gain, self.epsilon),
        }
    }
}

fn activate(x: Tensor, activation: Activation) -> candle_core::Result<Tensor> {
    match activation {
        Activation::Identity => Ok(x),
        Activation::GeluTanh => x.gelu(),
        Activation::GeluErf => x.gelu_erf(),
        Activation::Relu => x.relu(),
        Activation::Silu => x.silu(),
    }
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

    fn load_norm(&self, gain: Stored, bias: Option<Stored>, epsilon: f32) -> Result<Norm> {
        self.accelerator.run(|device| {
            Ok(Norm {
                gain: upload(&gain, device)?,
                bias: bias.map(|bias| upload(&bias, device)).transpose()?,
                epsilon,
            })
        })
    }

    fn effort(&self) -> Effort {
        *self.effort.lock()
    }

    fn run_to_completion<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.accelerator.run_to_completion(work)
    }

    fn new_cache(&self, shape: AttentionShape, most_blocks: usize) -> Cache {
        Cache::new(shape, most_blocks, &self.accelerator.device)
    }

    fn prepare_cache(&self, cache: &mut Cache, step: &Step) -> Result<()> {
        cache.prepare(step).map_err(explain)
    }

    fn rows_from(&self, values: Vec<f32>, width: usize) -> Result<Tensor> {
        self.accelerator.run(|device| Tensor::from_vec(values, ((), width), device))
    }

    fn embed(&self, lookups: &[(&Table, &[u32])]) -> Result<Tensor> {
        let vectors = lookups.iter().map(|(table, ids)| table.look_up(ids));
        vectors.reduce(|sum, more| sum? + more?).expect("a model has a table").map_err(explain)
    }

    fn norm(&self, norm: &Norm, x: &Tensor) -> Result<Tensor> {
        norm.apply(x).map_err(explain)
    }

    fn project(&self, linear: &Linear, x: &Tensor, activation: Activation) -> Result<Tensor> {
        linear.apply(self, x).and_then(|y| activate(y, activation)).map_err(explain)
    }

    fn project_onto(&self, linear: &Linear, x: Tensor, residual: &mut Tensor) -> Result<()> {
        *residual = linear.apply(self, &x).and_then(|y| y + &*residual).map_err(explain)?;
        Ok(())
    }

    fn gate(&self, x: Tensor, activation: Activation) -> Result<Tensor> {
        x.chunk(2, 1).and_then(|halves| activate(halves[0].clone(), activation)? * &halves[1]).map_err(explain)
    }

    fn rotate(&self, qkv: Tensor, Rotation { shape, angles: [cos, sin], norms }: Rotation<Self>) -> Result<Tensor> {
        let AttentionShape { heads, kv_heads, head_size, .. } = shape;
        self.accelerator.run(|_| {
            let by_head = qkv.reshape((1, qkv.dim(0)?, (), head_size))?;
            let part = |first: usize, count: usize| by_head.narrow(2, first, count);
            let turned = match norms {
                Some([q, k]) => Tensor::cat(&[q.apply(&part(0, heads)?)?, k.apply(&part(heads, kv_heads)?)?], 2)?,
                None => part(0, heads + kv_heads)?,
            };
            let values = part(heads + kv_heads, kv_heads)?.contiguous()?;
            Tensor::cat(&[rope_thd(&turned.contiguous()?, cos, sin)?, values], 2)?.reshape(qkv.shape())
        })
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
