//! The forward pass of every model.

use std::f32::consts::FRAC_1_SQRT_2;

use super::description::{Branch, EmbeddingGate, Layer, Mixer, Mlp, PerLayerEmbeddings, SelfAttention};
use super::embeddings::{Embeddings, MappedTable};
use super::recurrent::Recurrent;
use super::rope::Rope;
use crate::backend::{Activation, Attention, Backend, CacheLayer, Logits, Normed, Part, Qkv, Recurring, StateLayer};
use crate::error::Result;
use crate::step::Step;

pub type LayerOf<B> = Layer<<B as Backend>::Linear, <B as Backend>::Norm, f32, <B as Backend>::Recurrence>;
pub type BranchOf<T, B> = Branch<T, <B as Backend>::Linear, <B as Backend>::Norm>;

/// What one layer has in the cache.
#[derive(Clone)]
pub enum CachePart {
    KeysAndValues(CacheLayer),
    State(StateLayer),
}

/// A [`Description`](super::description::Description) with its weights on one backend.
pub struct Decoder<B: Backend> {
    pub embeddings: Embeddings<B>,
    pub per_layer_embeddings: Option<PerLayerEmbeddings<B::Linear, B::Norm, MappedTable>>,
    pub ropes: Vec<Rope>,
    /// Each with the part of the cache that it reads.
    pub layers: Vec<(LayerOf<B>, CachePart)>,
    /// Once this layer has stored its part, a token that needs no logits has nothing more to give.
    pub last_storing_layer: usize,
    pub final_norm: Option<B::Norm>,
    pub final_projection: Option<B::Linear>,
    pub head: B::Table,
    pub soft_cap: Option<f32>,
}

impl<B: Backend> Decoder<B> {
    /// `None` if the step wants no logits.
    pub fn forward(&self, b: &B, cache: &mut B::Cache, step: &Step) -> Result<Option<Logits>> {
        b.begin(Part::Embedding)?;
        let mut pass = self.embed(b, step)?; // x: [tokens, hidden]

        for (index, (layer, cached)) in self.layers.iter().enumerate() {
            let Some(mixed) = pass.mix(layer, cache, cached, index == self.last_storing_layer)? else {
                return Ok(None);
            };
            let beside_the_mixer = layer.is_parallel.then(|| pass.mlp(&layer.mlp)).transpose()?;
            pass.add(Part::AttentionOutput, &layer.mixer, mixed)?;

            let hidden = beside_the_mixer.map_or_else(|| pass.mlp(&layer.mlp), Ok)?; // [tokens, intermediate]
            pass.add(Part::Mlp, &layer.mlp, hidden)?;

            if let Some(branch) = &layer.own_embedding {
                pass.add(Part::Mlp, branch, pass.own_embedding(branch)?)?;
            }
            if let Some(scale) = layer.scale {
                b.scale(scale, &mut pass.x)?;
            }
        }

        b.begin(Part::Head)?;
        self.logits(b, &pass.x, step).map(Some) // [logit rows, vocabulary]
    }

    fn embed<'a>(&self, b: &'a B, step: &'a Step) -> Result<Pass<'a, B>> {
        let x = self.embeddings.look_up(b, &self.head, step)?;
        let per_layer_embeddings =
            self.per_layer_embeddings.as_ref().map(|PerLayerEmbeddings { table, scale, projection, norm }| {
                let mut inputs = b.project(projection, Normed(None, &x), Activation::Identity)?;
                b.normalise(norm, &mut inputs)?;
                b.add(*scale, &table.look_up(b, &step.tokens)?, &mut inputs)?;
                b.scale(FRAC_1_SQRT_2, &mut inputs).map(|()| inputs)
            });
        let angles = self.ropes.iter().map(|rope| {
            let [cosines, sines] = rope.angles(step);
            Ok([b.rows_from(cosines, rope.pairs())?, b.rows_from(sines, rope.pairs())?])
        });
        let (angles, per_layer_embeddings) = (angles.collect::<Result<_>>()?, per_layer_embeddings.transpose()?);
        Ok(Pass { b, step, rows: (0..step.tokens.len()).collect(), x, angles, per_layer_embeddings })
    }

    fn logits(&self, b: &B, x: &B::Rows, step: &Step) -> Result<Logits> {
        let normed = || Normed(self.final_norm.as_ref(), x);
        let project = |linear| b.project(linear, normed(), Activation::Identity);
        let projected = self.final_projection.as_ref().map(project).transpose()?;
        let x = projected.as_ref().map_or_else(normed, |x| Normed(None, x));
        b.logits(&self.head, x, self.soft_cap, step.shortlists.as_deref())
    }
}

/// The tokens of one step on their way through the layers.
struct Pass<'a, B: Backend> {
    b: &'a B,
    step: &'a Step,
    /// Which of the step's rows the following have.
    rows: Vec<usize>,
    /// The residual stream.
    x: B::Rows,
    /// The cosines and the sines for each kind of rotary positions.
    angles: Vec<[B::Rows; 2]>,
    per_layer_embeddings: Option<B::Rows>,
}

impl<B: Backend> Pass<'_, B> {
    fn input_of<'a, T>(&'a self, branch: &'a BranchOf<T, B>) -> Normed<'a, B> {
        Normed(branch.norm_before.as_ref(), &self.x)
    }

    /// The result of a layer's mixer, before its output product. `None` if no row is left that needs it.
    fn mix(
        &mut self,
        layer: &LayerOf<B>,
        cache: &mut B::Cache,
        part: &CachePart,
        stores_last: bool,
    ) -> Result<Option<B::Rows>> {
        let mut stored = match (&layer.mixer.body, part) {
            (Mixer::Attention(own), &CachePart::KeysAndValues(at)) => self.qkv(&layer.mixer, own, cache, at)?,
            (Mixer::Recurrent(own), CachePart::State(at)) => self.recur(&layer.mixer, own, cache, at)?,
            _ => unreachable!("a layer's part of the cache is of its mixer's kind"),
        };
        if stores_last {
            if self.step.logit_rows.is_empty() {
                return Ok(None);
            }
            self.keep_logit_rows(&mut stored)?;
        }
        match (&layer.mixer.body, part) {
            (Mixer::Attention(own), &CachePart::KeysAndValues(at)) => {
                self.attend(&layer.mixer, own, stored, cache, at).map(Some)
            }
            _ => Ok(Some(stored)),
        }
    }

    fn recur<T>(
        &self,
        branch: &BranchOf<T, B>,
        Recurrent { input, rates, rule }: &Recurrent<B::Linear, B::Recurrence>,
        cache: &mut B::Cache,
        layer: &StateLayer,
    ) -> Result<B::Rows> {
        self.b.begin(Part::Qkv)?;
        let project = |linear| self.b.project(linear, self.input_of(branch), Activation::Identity);
        let (inputs, rates) = (project(input)?, rates.as_ref().map(project).transpose()?);
        self.b.begin(Part::Attention)?;
        self.b.recur(cache, rule, Recurring { step: self.step, layer, inputs, rates })
    }

    /// Projects the queries, keys and values, and stores the last two.
    fn qkv<T>(
        &self,
        branch: &BranchOf<T, B>,
        SelfAttention { heads, qkv, norms, rope, .. }: &SelfAttention<B::Linear, B::Norm>,
        cache: &mut B::Cache,
        layer: CacheLayer,
    ) -> Result<B::Rows> {
        self.b.begin(Part::Qkv)?;
        let angles = rope.map(|kind| &self.angles[kind]);
        self.b.project_qkv(qkv, self.input_of(branch), Qkv { heads: *heads, norms, angles }, (cache, layer))
    }

    fn attend<T>(
        &self,
        branch: &BranchOf<T, B>,
        &SelfAttention { heads, ref gate, scale, sums_f32_at_once, .. }: &SelfAttention<B::Linear, B::Norm>,
        qkv: B::Rows,
        cache: &mut B::Cache,
        layer: CacheLayer,
    ) -> Result<B::Rows> {
        self.b.begin(Part::Attention)?;
        let attention =
            Attention { step: self.step, layer, query_heads: heads.queries, scale, sums_f32_at_once, rows: &self.rows };
        let mut mixed = self.b.attend(cache, attention, qkv)?;
        if let Some(gate) = gate {
            self.b.begin(Part::Qkv)?;
            self.b.gate(&self.b.project(gate, self.input_of(branch), Activation::Identity)?, &mut mixed)?;
        }
        Ok(mixed)
    }

    fn mlp(&self, branch: &BranchOf<Mlp<B::Linear>, B>) -> Result<B::Rows> {
        self.b.begin(Part::Mlp)?;
        let Mlp { input, activation, is_gated } = &branch.body;
        match is_gated {
            true => self.b.project_gated(input, self.input_of(branch), *activation),
            false => self.b.project(input, self.input_of(branch), *activation),
        }
    }

    fn own_embedding(&self, branch: &BranchOf<EmbeddingGate<B::Linear>, B>) -> Result<B::Rows> {
        let EmbeddingGate { gate, activation, first_column } = &branch.body;
        let inputs =
            self.per_layer_embeddings.as_ref().expect("a model with this branch has embeddings for each layer");
        let mut gated = self.b.project(gate, self.input_of(branch), *activation)?;
        self.b.multiply(inputs, *first_column, &mut gated).map(|()| gated)
    }

    /// Adds a branch to the residual stream, given the result of its body.
    fn add<T>(&mut self, part: Part, branch: &BranchOf<T, B>, result: B::Rows) -> Result<()> {
        let b = self.b;
        b.begin(part)?;
        if branch.norm_after.is_none() && branch.scale == 1.0 {
            b.project_onto(&branch.output, result, &mut self.x)?;
        } else {
            let mut output = b.project(&branch.output, Normed(None, &result), Activation::Identity)?;
            branch.norm_after.iter().try_for_each(|norm| b.normalise(norm, &mut output))?;
            b.add(branch.scale, &output, &mut self.x)?;
        }
        branch.norm_of_sum.iter().try_for_each(|norm| b.normalise(norm, &mut self.x))
    }

    /// Drops the rows that need no logits, here and in `other`.
    fn keep_logit_rows(&mut self, other: &mut B::Rows) -> Result<()> {
        if self.rows == self.step.logit_rows {
            return Ok(());
        }
        self.rows.clone_from(&self.step.logit_rows);
        let mut all = [&mut self.x, other]
            .into_iter()
            .chain(self.angles.iter_mut().flatten())
            .chain(&mut self.per_layer_embeddings);
        all.try_for_each(|x| self.b.keep_rows(x, &self.rows))
    }
}
