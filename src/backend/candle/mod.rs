//! The backend over candle's devices: CUDA, Metal, and its CPU device, on which the same code is tested.
//!
//! That device accepts more than the GPUs do. So every tensor here is f32 unless it is a weight, ids are u32, nothing
//! empty is computed, and what goes into a product, a norm, a softmax, a gather or a scatter is contiguous.

mod batches;
mod cache;
mod device;
mod recur;
mod weights;

use cache::Cache;
use candle_core::{Device, Tensor};
use candle_nn::ops::{layer_norm, rms_norm, sigmoid};
use candle_nn::rotary_emb::rope_thd;
#[cfg(not(feature = "cuda"))]
pub use device::build_lacks_cuda;
pub use device::{Accelerator, explain};
use recur::Recurrence;
use weights::{Linear, Table};

use super::{Activation, Attention, Backend, CacheLayer, CacheShape, Layout, Logits, Meter, Normed, Part, Qkv, Role};
use super::{LayerNorm, Recurring};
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
    fn upload(LayerNorm { gain, bias, epsilon }: &LayerNorm, device: &Device) -> candle_core::Result<Self> {
        let bias = bias.as_deref().map(|bias| Tensor::new(bias, device)).transpose()?;
        Ok(Self { gain: Tensor::new(&gain[..], device)?, bias, epsilon: *epsilon })
    }

    fn apply(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let runs = x.reshape(((), self.gain.elem_count()))?;
        let normed = match &self.bias {
            Some(bias) => layer_norm(&runs, &self.gain, bias, self.epsilon),
            None => rms_norm(&runs, &self.gain, self.epsilon),
        };
        normed?.reshape(x.shape())
    }
}

fn ids(values: impl IntoIterator<Item = usize>, device: &Device) -> candle_core::Result<Tensor> {
    Tensor::from_iter(values.into_iter().map(|value| value as u32), device)
}

fn activate(x: Tensor, activation: Activation) -> candle_core::Result<Tensor> {
    match activation {
        Activation::Identity => Ok(x),
        Activation::GeluTanh => x.gelu(),
        Activation::GeluErf | Activation::GeluErfLibm => x.gelu_erf(),
        Activation::Relu => x.relu(),
        Activation::Silu => x.silu(),
    }
}

impl CandleBackend {
    pub fn new(accelerator: Accelerator, format: Format) -> Self {
        Self { accelerator, format, meter: Meter::default() }
    }
}

/// Gives the heads in `x` their norms and their positions.
fn finish_heads(x: Tensor, Qkv { heads, norms, angles }: Qkv<CandleBackend>) -> candle_core::Result<Tensor> {
    if angles.is_none() && norms.iter().all(Option::is_none) {
        return Ok(x);
    }
    let mut parts = Vec::new();
    for (role, columns) in heads.columns().into_iter().filter(|(_, columns)| !columns.is_empty()) {
        let mut part = x.narrow(1, columns.start, columns.len())?.contiguous()?;
        if let Some(norm) = &norms[role as usize] {
            part = norm.apply(&part)?;
        }
        if let Some(angles) = angles.filter(|_| role != Role::Value) {
            part = rotate(&part, heads.size, angles)?;
        }
        parts.push(part);
    }
    Tensor::cat(&parts, 1)
}

fn rotate(x: &Tensor, head_size: usize, [cos, sin]: &[Tensor; 2]) -> candle_core::Result<Tensor> {
    let by_head = x.reshape((1, x.dim(0)?, (), head_size))?;
    let rotated_size = 2 * cos.dim(1)?;
    let mut turned = rope_thd(&by_head.narrow(3, 0, rotated_size)?.contiguous()?, cos, sin)?;
    if rotated_size < head_size {
        turned = Tensor::cat(&[turned, by_head.narrow(3, rotated_size, head_size - rotated_size)?.contiguous()?], 3)?;
    }
    turned.reshape(x.shape())
}

fn normed(Normed(norm, x): Normed<CandleBackend>) -> candle_core::Result<Tensor> {
    norm.map_or_else(|| Ok(x.clone()), |norm| norm.apply(x))
}

impl Backend for CandleBackend {
    type Rows = Tensor;
    type Table = Table;
    type Linear = Linear;
    type Norm = Norm;
    type Recurrence = Recurrence;
    type Cache = Cache;

    fn load_table(&self, vectors: Stored) -> Result<Table> {
        Table::load(self, &vectors, self.format).map_err(explain)
    }

    fn load_exact_table(&self, vectors: Stored) -> Result<Table> {
        Table::load(self, &vectors, Format::F32).map_err(explain)
    }

    fn load_head(&self, vectors: Stored, _: Option<&Norm>, _: bool) -> Result<Table> {
        Table::load_head(self, &vectors).map_err(explain)
    }

    fn load_linear(&self, weights: Stored, layout: Layout, bias: Option<Stored>) -> Result<Linear> {
        Linear::load(self, self.format, &weights, layout, bias.as_ref()).map_err(explain)
    }

    fn load_exact_linear(&self, weights: Stored) -> Result<Linear> {
        Linear::load(self, Format::F32, &weights, Layout::OutputsFirst, None).map_err(explain)
    }

    fn load_gated(&self, weights: Stored, bias: Option<Stored>) -> Result<Linear> {
        self.load_linear(weights, Layout::OutputsFirst, bias)
    }

    fn load_norm(&self, norm: LayerNorm) -> Result<Norm> {
        self.accelerator.run(|device| Norm::upload(&norm, device))
    }

    fn load_recurrence(&self, recurrence: super::Recurrence) -> Result<Recurrence> {
        self.accelerator.run(|device| Recurrence::upload(&recurrence, device))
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

    fn new_cache(&self, shape: &CacheShape, most_blocks: usize) -> Cache {
        Cache::new(shape, most_blocks, &self.accelerator.device)
    }

    fn prepare_cache(&self, cache: &mut Cache, step: &Step) -> Result<()> {
        cache.prepare(step).map_err(explain)
    }

    fn rows_from(&self, values: Vec<f32>, width: usize) -> Result<Tensor> {
        self.accelerator.run(|device| Tensor::from_vec(values, ((), width), device))
    }

    fn look_up(&self, table: &Table, ids: &[u32]) -> Result<Tensor> {
        table.look_up(ids).map_err(explain)
    }

    fn keep_rows(&self, x: &mut Tensor, rows: &[usize]) -> Result<()> {
        *x = self.accelerator.run(|device| x.index_select(&ids(rows.iter().copied(), device)?, 0))?;
        Ok(())
    }

    fn normalise(&self, norm: &Norm, x: &mut Tensor) -> Result<()> {
        *x = norm.apply(x).map_err(explain)?;
        Ok(())
    }

    fn scale(&self, factor: f32, x: &mut Tensor) -> Result<()> {
        *x = (&*x * f64::from(factor)).map_err(explain)?;
        Ok(())
    }

    fn multiply(&self, factors: &Tensor, first_column: usize, x: &mut Tensor) -> Result<()> {
        *x = self.accelerator.run(|_| &*x * factors.narrow(1, first_column, x.dim(1)?)?)?;
        Ok(())
    }

    fn gate(&self, gates: &Tensor, x: &mut Tensor) -> Result<()> {
        *x = self.accelerator.run(|_| {
            let runs = x.reshape((gates.dim(0)?, gates.dim(1)?, ()))?;
            runs.broadcast_mul(&sigmoid(gates)?.unsqueeze(2)?)?.reshape(x.shape())
        })?;
        Ok(())
    }

    fn add(&self, factor: f32, y: &Tensor, x: &mut Tensor) -> Result<()> {
        *x = if factor == 1.0 { &*x + y } else { &*x + y * f64::from(factor) }.map_err(explain)?;
        Ok(())
    }

    fn project(&self, linear: &Linear, Normed(norm, x): Normed<Self>, activation: Activation) -> Result<Tensor> {
        let y = match norm {
            Some(norm) => norm.apply(x).and_then(|x| linear.apply(self, &x)),
            None => linear.apply_to_any_size(self, x),
        };
        y.and_then(|y| activate(y, activation)).map_err(explain)
    }

    fn project_gated(&self, linear: &Linear, x: Normed<Self>, activation: Activation) -> Result<Tensor> {
        let both = self.project(linear, x, Activation::Identity)?;
        both.chunk(2, 1).and_then(|halves| activate(halves[0].clone(), activation)? * &halves[1]).map_err(explain)
    }

    fn project_qkv(
        &self,
        linear: &Linear,
        x: Normed<Self>,
        qkv: Qkv<Self>,
        (cache, layer): (&mut Cache, CacheLayer),
    ) -> Result<Tensor> {
        let heads = qkv.heads;
        let y = finish_heads(self.project(linear, x, Activation::Identity)?, qkv).map_err(explain)?;
        if heads.kv > 0 {
            cache.store(layer, heads, &y).map_err(explain)?;
        }
        Ok(y)
    }

    fn project_onto(&self, linear: &Linear, x: Tensor, residual: &mut Tensor) -> Result<()> {
        *residual = linear.apply(self, &x).and_then(|y| y + &*residual).map_err(explain)?;
        Ok(())
    }

    fn attend(&self, cache: &mut Cache, attention: Attention, qkv: Tensor) -> Result<Tensor> {
        self.meter.count(attention.cost(cache.kv));
        cache.attend(attention, &qkv).map_err(explain)
    }

    fn recur(&self, cache: &mut Cache, recurrence: &Recurrence, rows: Recurring<Self>) -> Result<Tensor> {
        self.meter.count(rows.cost(recurrence.operations));
        recurrence.apply(cache, &rows).map_err(explain)
    }

    fn logits(
        &self,
        head: &Table,
        x: Normed<Self>,
        soft_cap: Option<f32>,
        shortlists: Option<&[Shortlist]>,
    ) -> Result<Logits> {
        let wants_winner = |list: &Shortlist| list.count == 1 && list.demoted.is_empty() && list.mask.is_none();
        let logits = self.accelerator.run(|_| {
            let mut logits = head.logits(self, &normed(x)?)?;
            if let Some(cap) = soft_cap.map(f64::from) {
                logits = ((logits / cap)?.tanh()? * cap)?;
            }
            match shortlists.is_some_and(|lists| lists.iter().all(wants_winner)) {
                true => head.winners(&logits),
                false => logits.flatten_all()?.to_vec1(),
            }
        })?;
        Ok(Box::new(logits))
    }
}
