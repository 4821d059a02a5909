//! The operations that a transformer is written in. Activations are always `[tokens, width]`.

pub mod candle;
pub mod cpu;
mod equalise;

use crate::checkpoint::tensors::Tensor;
use crate::error::Result;
pub use crate::kernels::math::Activation;
use crate::kv::BLOCK_TOKENS;
use crate::step::Step;

/// `[rows, vocabulary]`, in the host's memory.
pub type Logits = Box<dyn AsRef<[f32]> + Send + Sync>;

/// Which axis of a stored matrix comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    InputsFirst,
    OutputsFirst,
}

#[derive(Debug, Clone, Copy)]
pub struct AttentionShape {
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
}

impl AttentionShape {
    pub fn cache_bytes_per_token(&self) -> usize {
        self.layers * self.kv_heads * self.head_size * 2 * size_of::<f32>()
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
    fn effort(&self, shape: AttentionShape) -> Effort {
        let cached: usize = self.step.spans.iter().map(|span| span.start + span.rows.len()).sum();
        let pairs: u64 = self.rows.iter().map(|&row| u64::from(self.step.positions[row]) + 1).sum();
        Effort {
            bytes: (cached * shape.cache_bytes_per_token() / shape.layers) as u64,
            float_operations: 4 * pairs * (shape.heads * shape.head_size) as u64,
            integer_operations: 0,
        }
    }
}

/// What matrix products and attention have cost. A multiplication and an addition are an operation each.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Effort {
    /// Weights, keys and values, once for each step that reads them.
    pub bytes: u64,
    pub float_operations: u64,
    pub integer_operations: u64,
}

impl Effort {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            bytes: self.bytes - earlier.bytes,
            float_operations: self.float_operations - earlier.float_operations,
            integer_operations: self.integer_operations - earlier.integer_operations,
        }
    }
}

impl std::ops::AddAssign for Effort {
    fn add_assign(&mut self, more: Self) {
        self.bytes += more.bytes;
        self.float_operations += more.float_operations;
        self.integer_operations += more.integer_operations;
    }
}

/// One layer's rotary positions within a step.
pub struct Rotation<'a, B: Backend> {
    pub shape: AttentionShape,
    /// The cosines and the sines, `[tokens, head_size / 2]`.
    pub angles: &'a [B::Rows; 2],
    /// For each head of the queries and of the keys, applied first.
    pub norms: Option<&'a [B::Norm; 2]>,
}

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
    /// Layer norm with a bias, and RMS norm without.
    fn load_norm(&self, gain: Tensor, bias: Option<Tensor>, epsilon: f32) -> Result<Self::Norm>;
    /// Since it was loaded.
    fn effort(&self) -> Effort;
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
    fn norm(&self, norm: &Self::Norm, x: &Self::Rows) -> Result<Self::Rows>;
    fn project(&self, linear: &Self::Linear, x: &Self::Rows, activation: Activation) -> Result<Self::Rows>;
    /// `residual += linear(x)`.
    fn project_onto(&self, linear: &Self::Linear, x: Self::Rows, residual: &mut Self::Rows) -> Result<()>;
    /// The activation of each row's first half, times its second half.
    fn gate(&self, x: Self::Rows, activation: Activation) -> Result<Self::Rows>;
    /// Gives the queries and keys of `qkv` their positions.
    fn rotate(&self, qkv: Self::Rows, rotation: Rotation<Self>) -> Result<Self::Rows>;
    /// Stores every row's keys and values, and then attends. A row of `qkv` is its queries, keys and values.
    fn attend(&self, cache: &mut Self::Cache, attention: Attention, qkv: Self::Rows) -> Result<Self::Rows>;
    /// `rows` are ascending, and there is at least one.
    fn select(&self, x: Self::Rows, rows: &[usize]) -> Result<Self::Rows>;
    /// `best` is [`Step::only_best`].
    fn logits(&self, head: &Self::Table, x: &Self::Rows, best: Option<usize>) -> Result<Logits>;
}
