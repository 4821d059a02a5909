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
use weights::{Linear, Table, upload};

use super::{Activation, Attention, AttentionShape, Backend, Layout, Logits, Meter, Normed, Part, Rotation};
use crate::checkpoint::tensors::Tensor as Stored;
use crate::error::Result;
use crate::kernels::formats::Format;
use crate::step::{Shortlist, Step};

pub struct CandleBackend {
    accelerator: Accelerator,
    format: Format,
    meter: Meter,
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
    pub fn new(accelerator: Accelerator, format: Format) -> Self {
        Self { accelerator, format, meter: Meter::default() }
    }
}

/// Gives the queries and keys of `qkv` their positions.
fn rotate(qkv: &Tensor, shape: AttentionShape, rotation: Rotation<CandleBackend>) -> candle_core::Result<Tensor> {
    let Rotation { angles: [cos, sin], norms } = rotation;
    let AttentionShape { heads, kv_heads, head_size, .. } = shape;
    let by_head = qkv.reshape((1, qkv.dim(0)?, (), head_size))?;
    let part = |first: usize, count: usize| by_head.narrow(2, first, count);
    let turned = match norms {
        Some([q, k]) => Tensor::cat(&[q.apply(&part(0, heads)?)?, k.apply(&part(heads, kv_heads)?)?], 2)?,
        None => part(0, heads + kv_heads)?,
    };
    let values = part(heads + kv_heads, kv_heads)?.contiguous()?;
    Tensor::cat(&[rope_thd(&turned.contiguous()?, cos, sin)?, values], 2)?.reshape(qkv.shape())
}

impl Backend for CandleBackend {
    type Rows = Tensor;
    type Table = Table;
    type Linear = Linear;
    type Norm = Norm;
    type Cache = Cache;

    fn load_table(&self, vectors: Stored) -> Result<Table> {
        Table::load(self, &vectors, self.format).map_err(explain)
    }

    fn load_exact_table(&self, vectors: Stored) -> Result<Table> {
        Table::load(self, &vectors, Format::F32).map_err(explain)
    }

    fn load_head(&self, vectors: Stored, _: &Norm, _: bool) -> Result<Table> {
        Table::load_head(self, &vectors).map_err(explain)
    }

    fn load_linear(&self, weights: Stored, layout: Layout, bias: Option<Stored>) -> Result<Linear> {
        Linear::load(self, &weights, layout, bias.as_ref()).map_err(explain)
    }

    fn load_gated(&self, weights: Stored, bias: Option<Stored>) -> Result<Linear> {
        self.load_linear(weights, Layout::OutputsFirst, bias)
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

    fn meter(&self) -> &Meter {
        &self.meter
    }

    /// A device works behind the host, so a profile must wait for it at each mark.
    fn begin(&self, part: Part) -> Result<()> {
        if self.meter.is_profiling() {
            self.accelerator.run(|device| device.synchronize())?;
            self.meter.switch_to(Some(part));
        }
        Ok(())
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

    fn project(&self, linear: &Linear, Normed(norm, x): Normed<Self>, activation: Activation) -> Result<Tensor> {
        self.accelerator.run(|_| activate(linear.apply(self, &norm.apply(x)?)?, activation))
    }

    fn project_gated(&self, linear: &Linear, x: Normed<Self>, activation: Activation) -> Result<Tensor> {
        let both = self.project(linear, x, Activation::Identity)?;
        both.chunk(2, 1).and_then(|halves| activate(halves[0].clone(), activation)? * &halves[1]).map_err(explain)
    }

    fn project_qkv(
        &self,
        linear: &Linear,
        x: Normed<Self>,
        rotation: Option<Rotation<Self>>,
        (cache, layer): (&mut Cache, usize),
    ) -> Result<Tensor> {
        let mut qkv = self.project(linear, x, Activation::Identity)?;
        if let Some(rotation) = rotation {
            qkv = rotate(&qkv, cache.shape, rotation).map_err(explain)?;
        }
        cache.store(layer, &qkv).map_err(explain)?;
        Ok(qkv)
    }

    fn project_onto(&self, linear: &Linear, x: Tensor, residual: &mut Tensor) -> Result<()> {
        *residual = linear.apply(self, &x).and_then(|y| y + &*residual).map_err(explain)?;
        Ok(())
    }

    fn attend(&self, cache: &mut Cache, attention: Attention, qkv: Tensor) -> Result<Tensor> {
        self.meter.count(attention.cost(cache.shape));
        cache.attend(attention, &self.select(qkv, attention.rows)?).map_err(explain)
    }

    fn select(&self, x: Tensor, rows: &[usize]) -> Result<Tensor> {
        self.accelerator.run(|device| match rows.len() == x.dim(0)? {
            true => Ok(x),
            false => x.index_select(&ids(rows.iter().copied(), device)?, 0),
        })
    }

    fn logits(&self, head: &Table, Normed(norm, x): Normed<Self>, shortlists: Option<&[Shortlist]>) -> Result<Logits> {
        let wants_winner = |list: &Shortlist| list.count == 1 && list.demoted.is_empty();
        let logits = self.accelerator.run(|_| {
            let logits = head.logits(self, &norm.apply(x)?)?;
            match shortlists.is_some_and(|lists| lists.iter().all(wants_winner)) {
                true => head.winners(&logits),
                false => logits.flatten_all()?.to_vec1(),
            }
        })?;
        Ok(Box::new(logits))
    }
}
