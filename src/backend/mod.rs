//! The operations that a transformer is written in. Activations are always `[tokens, width]`.

pub mod candle;
pub mod cpu;
mod equalise;
mod meter;

pub use meter::{Cost, Meter, Part, Usage, Usages};

pub use crate::checkpoint::tensors::Layout;
use crate::checkpoint::tensors::Tensor;
use crate::error::Result;
pub use crate::kernels::math::Activation;
use crate::kv::BLOCK_TOKENS;
use crate::step::{Shortlist, Step};

/// `[rows, vocabulary]`, in the host's memory.
pub type Logits = Box<dyn AsRef<[f32]> + Send + Sync>;

/// The type in which keys and values are cached.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KvFormat {
    #[default]
    F32,
    F16,
}

impl KvFormat {
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
        }
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 => 2,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct AttentionShape {
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub kv: KvFormat,
}

impl AttentionShape {
    pub fn cache_bytes_per_token(&self) -> usize {
        self.layers * self.kv_heads * self.head_size * 2 * self.kv.bytes()
    }

    pub fn cache_bytes_per_block(&self) -> usize {
        BLOCK_TOKENS * self.cache_bytes_per_token()
    }
}

/// One layer's attention within a step.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub step: &'a Step,
    pub layer: usize,
    pub scale: f32,
    /// The rows whose results are wanted, ascending.
    pub rows: &'a [usize],
}

impl Attention<'_> {
    fn cost(&self, shape: AttentionShape) -> Cost {
        let cached: usize = self.step.spans.iter().map(|span| span.start + span.rows.len()).sum();
        let pairs: u64 = self.rows.iter().map(|&row| u64::from(self.step.positions[row]) + 1).sum();
        Cost {
            bytes: (cached * shape.cache_bytes_per_token() / shape.layers) as u64,
            float_operations: 4 * pairs * (shape.heads * shape.head_size) as u64,
            integer_operations: 0,
        }
    }
}

/// One layer's rotary positions within a step.
pub struct Rotation<'a, B: Backend> {
    /// The cosines and the sines, `[tokens, head_size / 2]`.
    pub angles: &'a [B::Rows; 2],
    /// For each head of the queries and of the keys, applied first.
    pub norms: Option<&'a [B::Norm; 2]>,
}

/// Rows, and the norm that a product applies to them first.
pub struct Normed<'a, B: Backend>(pub &'a B::Norm, pub &'a B::Rows);

pub trait Backend: Sized + Send + Sync + 'static {
    /// Activations.
    type Rows;
    /// One vector for each id. It also serves as the output head.
    type Table: Send + Sync;
    type Linear: Send + Sync;
    type Norm: Send + Sync;
    type Cache: Send;

    /// Token vectors, at the model's weight width.
    fn load_table(&self, vectors: Tensor) -> Result<Self::Table>;
    /// Vectors that are kept exactly.
    fn load_exact_table(&self, vectors: Tensor) -> Result<Self::Table>;
    /// The output head, whose input comes from `norm`. If it `embeds`, it is also the table of token vectors.
    fn load_head(&self, vectors: Tensor, norm: &Self::Norm, embeds: bool) -> Result<Self::Table>;
    fn load_linear(&self, weights: Tensor, layout: Layout, bias: Option<Tensor>) -> Result<Self::Linear>;
    /// The outputs-first weights of a gate, and then those of the values that it multiplies.
    fn load_gated(&self, weights: Tensor, bias: Option<Tensor>) -> Result<Self::Linear>;
    /// Layer norm with a bias, and RMS norm without.
    fn load_norm(&self, gain: Tensor, bias: Option<Tensor>, epsilon: f32) -> Result<Self::Norm>;

    fn meter(&self) -> &Meter;
    /// Marks where a part of the pass begins, for the profile.
    fn begin(&self, part: Part) -> Result<()> {
        self.meter().switch_to(Some(part));
        Ok(())
    }
    /// Runs `work`, which loads the model or computes one step, and returns once the device has finished it. So every
    /// clock in the engine times finished work, and the next step may run on another thread.
    fn run_to_completion<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work()
    }

    fn new_cache(&self, shape: AttentionShape, most_blocks: usize) -> Self::Cache;
    /// Allocates the step's new blocks and makes its copies.
    fn prepare_cache(&self, cache: &mut Self::Cache, step: &Step) -> Result<()>;

    fn rows_from(&self, values: Vec<f32>, width: usize) -> Result<Self::Rows>;
    /// Each row is the sum of one vector from each table.
    fn embed(&self, lookups: &[(&Self::Table, &[u32])]) -> Result<Self::Rows>;
    /// `activation(linear(norm(x)))`.
    fn project(&self, linear: &Self::Linear, x: Normed<Self>, activation: Activation) -> Result<Self::Rows>;
    /// The activation of the gate's outputs, times the values. `linear` comes from [`load_gated`](Self::load_gated).
    fn project_gated(&self, linear: &Self::Linear, x: Normed<Self>, activation: Activation) -> Result<Self::Rows>;
    /// Gives each row's queries, keys and values, side by side, and stores the last two in a layer of the cache.
    fn project_qkv(
        &self,
        linear: &Self::Linear,
        x: Normed<Self>,
        rotation: Option<Rotation<Self>>,
        cache_layer: (&mut Self::Cache, usize),
    ) -> Result<Self::Rows>;
    /// `residual += linear(x)`.
    fn project_onto(&self, linear: &Self::Linear, x: Self::Rows, residual: &mut Self::Rows) -> Result<()>;
    /// There is at least one row to attend for.
    fn attend(&self, cache: &mut Self::Cache, attention: Attention, qkv: Self::Rows) -> Result<Self::Rows>;
    /// `rows` are ascending, and there is at least one.
    fn select(&self, x: Self::Rows, rows: &[usize]) -> Result<Self::Rows>;
    /// `shortlists` are [`Step::shortlists`].
    fn logits(&self, head: &Self::Table, x: Normed<Self>, shortlists: Option<&[Shortlist]>) -> Result<Logits>;
}
