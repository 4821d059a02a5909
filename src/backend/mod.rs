//! The operations that a transformer is written in. Activations are always `[tokens, width]`.

mod cache_shape;
pub mod candle;
pub mod cpu;
pub mod cuda;
mod equalise;
mod meter;

use std::ops::Range;

pub use cache_shape::{CacheLayer, CacheShape, KvFormat, KvShape, StateLayer};
pub use meter::{Cost, Meter, Part, Usages};

pub use crate::checkpoint::tensors::Layout;
use crate::checkpoint::tensors::Tensor;
use crate::error::Result;
pub use crate::kernels::math::Activation;
pub use crate::kernels::norm::LayerNorm;
pub use crate::kernels::recurrence::{Convolution, DeltaHeads, DeltaRule, Recurrence};
use crate::kv::first_visible;
use crate::step::{Shortlist, Span, Step};

/// `[rows, vocabulary]`, in the host's memory.
pub type Logits = Box<dyn AsRef<[f32]> + Send + Sync>;

/// How the outputs of the product that makes queries, keys and values are cut into heads.
#[derive(Debug, Clone, Copy)]
pub struct Heads {
    pub queries: usize,
    /// How many heads of keys there are, and as many of values. It is 0 in a layer that reads those of another.
    pub kv: usize,
    pub size: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Query,
    Key,
    Value,
}

impl Heads {
    /// The outputs that each role has.
    pub fn columns(self) -> [(Role, Range<usize>); 3] {
        let keys = self.queries * self.size;
        let values = keys + self.kv * self.size;
        [(Role::Query, 0..keys), (Role::Key, keys..values), (Role::Value, values..values + self.kv * self.size)]
    }
}

/// What happens to one layer's queries, keys and values after their product.
pub struct Qkv<'a, B: Backend> {
    pub heads: Heads,
    /// By `Role`. A norm takes one head at a time or all of them, as its length says.
    pub norms: &'a [Option<B::Norm>; 3],
    /// The cosines and the sines, `[tokens, pairs]`. They turn the first `2 * pairs` elements of each query and key.
    pub angles: Option<&'a [B::Rows; 2]>,
}

/// One layer's attention within a step.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub step: &'a Step,
    pub layer: CacheLayer,
    pub query_heads: usize,
    pub scale: f32,
    /// In our own kernels, a context in an f32 cache is then one sum, and not segments that threads can share.
    pub sums_f32_at_once: bool,
    /// The step's rows whose results are wanted, ascending.
    pub rows: &'a [usize],
}

impl Attention<'_> {
    /// The positions that a row of the step attends to.
    fn visible(&self, row: usize) -> Range<usize> {
        let position = self.step.positions[row] as usize;
        first_visible(self.layer.shape.window, position)..position + 1
    }

    /// Whether the whole context has one softmax.
    fn is_one_segment(&self, kv: KvFormat) -> bool {
        self.sums_f32_at_once && kv == KvFormat::F32
    }

    fn cost(&self, kv: KvFormat) -> Cost {
        let read = |span: &Span| self.visible(span.rows.start).len() + span.rows.len() - 1;
        let cached: usize = self.step.spans.iter().map(read).sum();
        let pairs: u64 = self.rows.iter().map(|&row| self.visible(row).len() as u64).sum();
        Cost {
            bytes: (cached * self.layer.shape.elements() * kv.bytes()) as u64,
            float_operations: 4 * pairs * (self.query_heads * self.layer.shape.head_size) as u64,
            integer_operations: 0,
        }
    }
}

/// What a recurrent layer reads in one step.
pub struct Recurring<'a, B: Backend> {
    pub step: &'a Step,
    pub layer: &'a StateLayer,
    /// Both have all the rows of the step. [`Recurrence`] says what they hold.
    pub inputs: B::Rows,
    pub rates: Option<B::Rows>,
}

impl<B: Backend> Recurring<'_, B> {
    /// `operations` are those of one token. A state counts as read once, however often it is saved.
    fn cost(&self, operations: usize) -> Cost {
        Cost {
            bytes: (self.step.spans.len() * self.layer.values.len() * size_of::<f32>()) as u64,
            float_operations: (self.step.tokens.len() * operations) as u64,
            integer_operations: 0,
        }
    }
}

/// Rows, and the norm that an operation applies to them first, if any.
pub struct Normed<'a, B: Backend>(pub Option<&'a B::Norm>, pub &'a B::Rows);

pub trait Backend: Sized + Send + Sync + 'static {
    /// Activations.
    type Rows;
    /// One vector for each id. It also serves as the output head.
    type Table: Send + Sync;
    type Linear: Send + Sync;
    type Norm: Send + Sync;
    type Recurrence: Send + Sync;
    type Cache: Send;

    /// Token vectors, at the model's weight width.
    fn load_table(&self, vectors: Tensor) -> Result<Self::Table>;
    /// Vectors that are kept exactly.
    fn load_exact_table(&self, vectors: Tensor) -> Result<Self::Table>;
    /// The output head, whose input comes from `norm`. If it `embeds`, it is also the table of token vectors.
    fn load_head(&self, vectors: Tensor, norm: Option<&Self::Norm>, embeds: bool) -> Result<Self::Table>;
    fn load_linear(&self, weights: Tensor, layout: Layout, bias: Option<Tensor>) -> Result<Self::Linear>;
    /// Outputs-first weights that are kept exactly.
    fn load_exact_linear(&self, weights: Tensor) -> Result<Self::Linear>;
    /// The outputs-first weights of a gate, and then those of the values that it multiplies.
    fn load_gated(&self, weights: Tensor, bias: Option<Tensor>) -> Result<Self::Linear>;
    fn load_norm(&self, norm: LayerNorm) -> Result<Self::Norm>;
    fn load_recurrence(&self, recurrence: Recurrence) -> Result<Self::Recurrence>;

    /// A backend for the same weights and caches, which reads the narrow copy of each matrix that has one. `None` if it
    /// cannot make such copies, and then the next two are never called.
    fn narrowed(&self) -> Option<Self> {
        None
    }
    /// Called on the narrowed backend. It gives the layer its narrow copy.
    fn narrow_linear(&self, _linear: &Self::Linear) -> Result<()> {
        Ok(())
    }
    fn narrow_head(&self, _head: &Self::Table) -> Result<()> {
        Ok(())
    }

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

    fn new_cache(&self, shape: &CacheShape, most_blocks: usize) -> Self::Cache;
    /// Allocates the step's new blocks and makes its copies.
    fn prepare_cache(&self, cache: &mut Self::Cache, step: &Step) -> Result<()>;

    fn rows_from(&self, values: Vec<f32>, width: usize) -> Result<Self::Rows>;
    fn look_up(&self, table: &Self::Table, ids: &[u32]) -> Result<Self::Rows>;
    /// Keeps only these rows of `x`. They are ascending, and there is at least one.
    fn keep_rows(&self, x: &mut Self::Rows, rows: &[usize]) -> Result<()>;

    /// `x = norm(x)`. Rows that are longer than the norm are normalised in runs of its length.
    fn normalise(&self, norm: &Self::Norm, x: &mut Self::Rows) -> Result<()>;
    /// `x *= factor`.
    fn scale(&self, factor: f32, x: &mut Self::Rows) -> Result<()>;
    /// `x *= factors`, which are as many columns as `x` has, from `first_column` on.
    fn multiply(&self, factors: &Self::Rows, first_column: usize, x: &mut Self::Rows) -> Result<()>;
    /// `x *= sigmoid(gates)`. If there are fewer gates than columns, each is for an equal run of them.
    fn gate(&self, gates: &Self::Rows, x: &mut Self::Rows) -> Result<()>;
    /// `x += factor * y`.
    fn add(&self, factor: f32, y: &Self::Rows, x: &mut Self::Rows) -> Result<()>;

    /// `activation(linear(norm(x)))`.
    fn project(&self, linear: &Self::Linear, x: Normed<Self>, activation: Activation) -> Result<Self::Rows>;
    /// The activation of the gate's outputs, times the values. `linear` comes from [`load_gated`](Self::load_gated).
    fn project_gated(&self, linear: &Self::Linear, x: Normed<Self>, activation: Activation) -> Result<Self::Rows>;
    /// Gives each row's queries, keys and values, side by side, and stores the last two in a layer of the cache. If
    /// there are any to store, `x` has all the rows of the step.
    fn project_qkv(
        &self,
        linear: &Self::Linear,
        x: Normed<Self>,
        qkv: Qkv<Self>,
        cache_layer: (&mut Self::Cache, CacheLayer),
    ) -> Result<Self::Rows>;
    /// `residual += linear(x)`.
    fn project_onto(&self, linear: &Self::Linear, x: Self::Rows, residual: &mut Self::Rows) -> Result<()>;
    /// `qkv` has only the rows that `attention` wants, and there is at least one.
    fn attend(&self, cache: &mut Self::Cache, attention: Attention, qkv: Self::Rows) -> Result<Self::Rows>;
    /// Takes each span's rows into its state, saves that as the span says, and gives an output for each row.
    fn recur(
        &self,
        cache: &mut Self::Cache,
        recurrence: &Self::Recurrence,
        rows: Recurring<Self>,
    ) -> Result<Self::Rows>;
    /// With a `soft_cap`, they become `cap * tanh(logits / cap)`. `shortlists` are [`Step::shortlists`].
    fn logits(
        &self,
        head: &Self::Table,
        x: Normed<Self>,
        soft_cap: Option<f32>,
        shortlists: Option<&[Shortlist]>,
    ) -> Result<Logits>;
}
