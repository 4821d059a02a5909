//! What a family says of a model: its parts, in the order in which a token passes them.
//!
//! A [`Layer`] is generic over its weights. A family gives [their names and shapes](super::weights), and loading turns
//! those into a backend's own.

use super::recurrent::{Recurrent, Rule};
use super::rope::Rope;
use super::weights::{Linear, Naming, Norm, Scalar, Table};
use crate::backend::{Activation, Heads, KvShape};
use crate::kv::Window;

pub struct Description {
    pub naming: Naming,
    pub context: usize,
    pub embedding: Embedding,
    /// The kinds of rotary positions that its layers use.
    pub ropes: Vec<Rope>,
    pub layers: Vec<Layer>,
    pub head: Head,
}

/// `x = projection(scale * tokens[id]) + positions[position]`.
pub struct Embedding {
    pub tokens: Table,
    /// Whether the table is rounded to the width of the weights. If not, and if it is not the head, it stays mapped.
    pub is_rounded: bool,
    pub scale: f32,
    pub projection: Option<Linear>,
    /// A table of learned positions, and the row that position 0 has in it.
    pub positions: Option<(Table, u32)>,
    pub per_layer_embeddings: Option<PerLayerEmbeddings>,
}

/// A short vector for each token and layer: `(norm(projection(x)) + scale * table[id]) / sqrt(2)`. The layers' vectors
/// stand side by side.
pub struct PerLayerEmbeddings<L = Linear, N = Norm, T = Table> {
    pub table: T,
    pub scale: f32,
    pub projection: L,
    pub norm: N,
}

#[derive(Clone)]
pub struct Layer<L = Linear, N = Norm, S = Scalar, R = Rule> {
    pub mixer: Branch<Mixer<L, N, R>, L, N>,
    pub mlp: Branch<Mlp<L>, L, N>,
    /// The MLP reads the layer's input, as the mixer does, and not the mixer's result.
    pub is_parallel: bool,
    pub own_embedding: Option<Branch<EmbeddingGate<L>, L, N>>,
    /// What the layer's whole result is multiplied by.
    pub scale: Option<S>,
}

/// One addition to the residual stream: `x = norm_of_sum(x + scale * norm_after(output(body(norm_before(x)))))`.
#[derive(Clone)]
pub struct Branch<T, L = Linear, N = Norm> {
    pub norm_before: Option<N>,
    pub body: T,
    pub output: L,
    pub norm_after: Option<N>,
    pub scale: f32,
    pub norm_of_sum: Option<N>,
}

/// The part of a layer through which a token learns of the earlier ones.
#[derive(Clone)]
pub enum Mixer<L = Linear, N = Norm, R = Rule> {
    Attention(SelfAttention<L, N>),
    Recurrent(Recurrent<L, R>),
}

impl<L, N, R> Mixer<L, N, R> {
    /// The product that comes first, and is by far the largest.
    pub fn input(&self) -> &L {
        match self {
            Self::Attention(attention) => &attention.qkv,
            Self::Recurrent(recurrent) => &recurrent.input,
        }
    }
}

#[derive(Clone)]
pub struct SelfAttention<L = Linear, N = Norm> {
    pub heads: Heads,
    /// Gives the queries, then the keys, then the values.
    pub qkv: L,
    /// For the queries, the keys and the values.
    pub norms: [Option<N>; 3],
    /// The sigmoid of its outputs multiplies the result. It has one for each element, or one for each head.
    pub gate: Option<L>,
    /// An index into [`Description::ropes`].
    pub rope: Option<usize>,
    /// What scores are multiplied by.
    pub scale: f32,
    pub window: Window,
    /// The earlier layer whose keys and values it reads, if it makes none.
    pub shares_kv_of: Option<usize>,
    /// See [`Attention::sums_f32_at_once`](crate::backend::Attention::sums_f32_at_once).
    pub sums_f32_at_once: bool,
}

#[derive(Clone)]
pub struct Mlp<L = Linear> {
    pub input: L,
    pub activation: Activation,
    /// If so, the first half of the input's outputs is activated, and multiplies the second half.
    pub is_gated: bool,
}

/// `activation(gate(x))`, times this layer's part of the [`PerLayerEmbeddings`].
#[derive(Clone)]
pub struct EmbeddingGate<L = Linear> {
    pub gate: L,
    pub activation: Activation,
    pub first_column: usize,
}

/// `logits = soft_cap(table × projection(norm(x)))`.
pub struct Head {
    pub norm: Option<Norm>,
    pub projection: Option<Linear>,
    /// Whether its table is that of the tokens.
    pub is_tied: bool,
    pub soft_cap: Option<f32>,
}

impl Embedding {
    pub fn new(tokens: Table) -> Self {
        Self { tokens, is_rounded: false, scale: 1.0, projection: None, positions: None, per_layer_embeddings: None }
    }
}

impl Head {
    pub fn new(norm: Norm, is_tied: bool) -> Self {
        Self { norm: Some(norm), projection: None, is_tied, soft_cap: None }
    }
}

impl Layer {
    pub fn new(mixer: Branch<Mixer>, mlp: Branch<Mlp>) -> Self {
        Self { mixer, mlp, is_parallel: false, own_embedding: None, scale: None }
    }

    pub fn attention(&self) -> Option<&SelfAttention> {
        if let Mixer::Attention(attention) = &self.mixer.body { Some(attention) } else { None }
    }

    /// Every layer of a family starts with attention, and this must be called before a recurrence replaces that.
    pub fn attention_mut(&mut self) -> &mut SelfAttention {
        let Mixer::Attention(attention) = &mut self.mixer.body else { unreachable!("the layer has no attention") };
        attention
    }

    /// The norms around its mixer and its MLP, and those of its attention.
    pub fn norms_mut(&mut self) -> impl Iterator<Item = &mut Norm> {
        let Self { mixer, mlp, .. } = self;
        let within = if let Mixer::Attention(attention) = &mut mixer.body { &mut attention.norms[..] } else { &mut [] };
        let around = [&mut mixer.norm_before, &mut mixer.norm_after, &mut mlp.norm_before, &mut mlp.norm_after];
        around.into_iter().chain([&mut mixer.norm_of_sum, &mut mlp.norm_of_sum]).chain(within).flatten()
    }

    /// `None` if it stores no keys and values.
    pub fn kv_shape(&self) -> Option<KvShape> {
        let &SelfAttention { heads, window, .. } = self.attention()?;
        (heads.kv > 0).then_some(KvShape { kv_heads: heads.kv, head_size: heads.size, window })
    }

    /// How many values its running state has. `None` if it keeps none.
    pub fn state_size(&self) -> Option<usize> {
        if let Mixer::Recurrent(recurrent) = &self.mixer.body { Some(recurrent.rule.state_size()) } else { None }
    }

    fn parameters(&self) -> usize {
        let of_mixer = match &self.mixer.body {
            Mixer::Attention(SelfAttention { qkv, norms, gate, .. }) => {
                let norms: usize = norms.iter().flatten().map(Norm::parameters).sum();
                qkv.parameters() + norms + gate.as_ref().map_or(0, Linear::parameters)
            }
            Mixer::Recurrent(recurrent) => recurrent.parameters(),
        };
        let own_embedding =
            self.own_embedding.as_ref().map(|branch| branch.parameters() + branch.body.gate.parameters());
        let mlp = self.mlp.parameters() + self.mlp.body.input.parameters();
        self.mixer.parameters() + of_mixer + mlp + own_embedding.unwrap_or(0) + usize::from(self.scale.is_some())
    }
}

impl<T> Branch<T> {
    /// With its norm before it, as in most models.
    pub fn new(norm: Norm, body: T, output: Linear) -> Self {
        Self { norm_before: Some(norm), body, output, norm_after: None, scale: 1.0, norm_of_sum: None }
    }

    /// Without those of its body.
    fn parameters(&self) -> usize {
        let norms = [&self.norm_before, &self.norm_after, &self.norm_of_sum].into_iter().flatten();
        self.output.parameters() + norms.map(Norm::parameters).sum::<usize>()
    }
}

impl SelfAttention {
    /// Attention to all earlier tokens, without positions of its own.
    pub fn new(heads: Heads, qkv: Linear) -> Self {
        let scale = 1.0 / (heads.size as f32).sqrt();
        Self {
            heads,
            qkv,
            norms: [None; 3],
            gate: None,
            rope: None,
            scale,
            window: None,
            shares_kv_of: None,
            sums_f32_at_once: false,
        }
    }

    /// Leaves it only its queries, which must be the first part of its projection.
    pub fn share_kv_of(&mut self, earlier_layer: usize) {
        self.shares_kv_of = Some(earlier_layer);
        self.heads.kv = 0;
        self.qkv.parts.truncate(1);
        self.norms[1..].fill(None);
    }
}

impl Description {
    /// The tables that are only looked up, and so are read from the model's file when a token needs them.
    pub fn mapped_tables(&self) -> impl Iterator<Item = Table> {
        let Embedding { tokens, is_rounded, per_layer_embeddings, .. } = &self.embedding;
        let tokens = (!is_rounded && !self.head.is_tied).then_some(*tokens);
        tokens.into_iter().chain(per_layer_embeddings.as_ref().map(|inputs| inputs.table))
    }

    pub fn parameters(&self) -> usize {
        let Self { embedding, head, .. } = self;
        let inputs = embedding.per_layer_embeddings.as_ref();
        let tables = [
            Some(embedding.tokens),
            (!head.is_tied).then_some(embedding.tokens),
            embedding.positions.map(|(table, _)| table),
            inputs.map(|inputs| inputs.table),
        ];
        let linears =
            [embedding.projection.as_ref(), head.projection.as_ref(), inputs.map(|inputs| &inputs.projection)];
        let norms = [head.norm.as_ref(), inputs.map(|inputs| &inputs.norm)];
        (tables.iter().flatten().map(Table::parameters))
            .chain(linears.into_iter().flatten().map(Linear::parameters))
            .chain(norms.into_iter().flatten().map(Norm::parameters))
            .chain(self.layers.iter().map(Layer::parameters))
            .sum()
    }
}
