//! From a model's description and its tensors to a [`Decoder`].

use super::decoder::{BranchOf, CachePart, Decoder, LayerOf};
use super::description::{Branch, Description, EmbeddingGate, Layer, Mixer, Mlp, PerLayerEmbeddings, SelfAttention};
use super::embeddings::{Embeddings, MappedTable, TokenTable};
use super::recurrent::{Convolution, Recurrent, Rule};
use super::weights::{Linear, Naming, Norm, Order, Table};
use crate::backend::{self, Backend, CacheShape, DeltaRule, LayerNorm, Layout, Recurrence};
use crate::checkpoint::tensors::{HEAD, Tensor, Tensors};
use crate::error::{Result, fail};

impl Naming {
    /// The prefix that these tensors have.
    pub fn prefix(&self, tensors: &Tensors) -> &'static str {
        let [usual, bare] = self.prefixes;
        let is_used = |prefix: &str| tensors.weight_under(&format!("{prefix}{}.", self.layers)).is_some();
        if is_used(bare) && !is_used(usual) { bare } else { usual }
    }
}

pub fn load<B: Backend>(
    model: &Description,
    layer_count_option: &str,
    cache: &CacheShape,
    backend: &B,
    tensors: &Tensors,
) -> Result<Decoder<B>> {
    let Description { naming, embedding, head, .. } = model;
    let whole = Module { backend, tensors, prefix: naming.prefix(tensors).into() };
    let in_layer = |index| Module { prefix: format!("{}{}.{index}.", whole.prefix, naming.layers), ..whole };
    if let Some(surplus) = tensors.weight_under(&in_layer(model.layers.len()).prefix) {
        fail!(
            Model,
            "the weights have {surplus}, but config.json says that {layer_count_option} is {}",
            model.layers.len()
        );
    }

    let final_norm = whole.optional_norm(&head.norm)?;
    let (tokens, head_table) = whole.token_tables(model, final_norm.as_ref().filter(|_| head.projection.is_none()))?;
    let layers = model.layers.iter().enumerate().map(|(index, layer)| in_layer(index).layer(layer));
    let positions = |(table, first_row)| backend.load_exact_table(whole.table(table)?).map(|table| (table, first_row));
    let stores = |layer: &Layer| layer.kv_shape().is_some() || layer.state_size().is_some();
    let decoder = Decoder {
        layers: layers.collect::<Result<Vec<_>>>()?.into_iter().zip(cache_parts(model, cache)).collect(),
        last_storing_layer: model.layers.iter().rposition(stores).unwrap_or(0),
        embeddings: Embeddings {
            tokens,
            scale: embedding.scale,
            projection: whole.optional_linear(&embedding.projection)?,
            positions: embedding.positions.map(positions).transpose()?,
        },
        per_layer_embeddings: embedding
            .per_layer_embeddings
            .as_ref()
            .map(|inputs| whole.per_layer_embeddings(inputs))
            .transpose()?,
        ropes: model.ropes.clone(),
        final_norm,
        final_projection: whole.optional_linear(&head.projection)?,
        head: head_table,
        soft_cap: head.soft_cap,
    };
    // A table that stays mapped keeps its whole file mapped, and with it whatever pages loading has left.
    model.mapped_tables().try_for_each(|table| whole.table(table).map(|table| table.release_file()))?;
    Ok(decoder)
}

/// For each layer, the part of the cache that it reads.
fn cache_parts(model: &Description, cache: &CacheShape) -> Vec<CachePart> {
    let mut keys = cache.layers.iter().copied().map(CachePart::KeysAndValues);
    let mut states = cache.state_layers.iter().cloned().map(CachePart::State);
    let mut parts: Vec<CachePart> = Vec::new();
    for layer in &model.layers {
        parts.extend(match layer.attention() {
            Some(attention) => attention.shares_kv_of.map(|earlier| parts[earlier].clone()).or_else(|| keys.next()),
            None => states.next(),
        });
    }
    parts
}

/// The weights whose names start with one prefix: those of a layer, or of the whole model.
struct Module<'a, B> {
    backend: &'a B,
    tensors: &'a Tensors,
    prefix: String,
}

impl<B: Backend> Module<'_, B> {
    fn layer(&self, layer: &Layer) -> Result<LayerOf<B>> {
        let own_embedding = |&EmbeddingGate { ref gate, activation, first_column }: &EmbeddingGate| {
            Ok(EmbeddingGate { gate: self.linear(gate)?, activation, first_column })
        };
        let scale = |name| self.numbers(name, 1).map(|scale| scale[0]);
        let mixer = |mixer: &Mixer| match mixer {
            Mixer::Attention(attention) => self.attention(attention).map(Mixer::Attention),
            Mixer::Recurrent(recurrent) => self.recurrent(recurrent).map(Mixer::Recurrent),
        };
        Ok(Layer {
            mixer: self.branch(&layer.mixer, mixer)?,
            mlp: self.branch(&layer.mlp, |mlp| self.mlp(mlp))?,
            is_parallel: layer.is_parallel,
            own_embedding: layer.own_embedding.as_ref().map(|branch| self.branch(branch, own_embedding)).transpose()?,
            scale: layer.scale.map(scale).transpose()?,
        })
    }

    fn branch<T, U>(&self, branch: &Branch<T>, load_body: impl FnOnce(&T) -> Result<U>) -> Result<BranchOf<U, B>> {
        Ok(Branch {
            norm_before: self.optional_norm(&branch.norm_before)?,
            body: load_body(&branch.body)?,
            output: self.linear(&branch.output)?,
            norm_after: self.optional_norm(&branch.norm_after)?,
            scale: branch.scale,
            norm_of_sum: self.optional_norm(&branch.norm_of_sum)?,
        })
    }

    fn attention(&self, attention: &SelfAttention) -> Result<SelfAttention<B::Linear, B::Norm>> {
        let &SelfAttention { heads, ref qkv, norms, ref gate, rope, scale, window, shares_kv_of, sums_f32_at_once } =
            attention;
        let qkv = self.linear(qkv)?;
        let [query, key, value] = norms.map(|norm| self.optional_norm(&norm));
        Ok(SelfAttention {
            heads,
            qkv,
            norms: [query?, key?, value?],
            gate: self.optional_linear(gate)?,
            rope,
            scale,
            window,
            shares_kv_of,
            sums_f32_at_once,
        })
    }

    fn recurrent(&self, Recurrent { input, rates, rule }: &Recurrent) -> Result<Recurrent<B::Linear, B::Recurrence>> {
        let recurrence = match *rule {
            Rule::ShortConvolution(convolution) => Recurrence::ShortConvolution(self.convolution(convolution)?),
            Rule::GatedDelta { heads, convolution, activation, log_decay_rates, step_biases, norm } => {
                Recurrence::DeltaRule(DeltaRule {
                    heads,
                    convolution: self.convolution(convolution)?,
                    activation,
                    decay_rates: self.numbers(log_decay_rates, heads.values)?.into_iter().map(libm::expf).collect(),
                    step_biases: self.numbers(step_biases, heads.values)?,
                    norm: self.norm_on_host(&norm)?,
                })
            }
        };
        let rule = self.backend.load_recurrence(recurrence)?;
        Ok(Recurrent { input: self.linear(input)?, rates: self.optional_linear(rates)?, rule })
    }

    fn convolution(&self, Convolution { name, channels, taps, has_bias }: Convolution) -> Result<backend::Convolution> {
        let weights = self.get(name, "weight", &[channels, 1, taps])?.to_vec();
        let bias = has_bias.then(|| self.get(name, "bias", &[channels])).transpose()?;
        Ok(backend::Convolution::new(&weights, taps, bias.map(|bias| bias.to_vec())))
    }

    fn mlp(&self, &Mlp { ref input, activation, is_gated }: &Mlp) -> Result<Mlp<B::Linear>> {
        let input = match is_gated {
            true => self.backend.load_gated(self.matrix(input)?.0, self.bias(input)?)?,
            false => self.linear(input)?,
        };
        Ok(Mlp { input, activation, is_gated })
    }

    fn per_layer_embeddings(
        &self,
        inputs: &PerLayerEmbeddings,
    ) -> Result<PerLayerEmbeddings<B::Linear, B::Norm, MappedTable>> {
        Ok(PerLayerEmbeddings {
            table: MappedTable(self.table(inputs.table)?),
            scale: inputs.scale,
            projection: self.linear(&inputs.projection)?,
            norm: self.norm(&inputs.norm)?,
        })
    }

    /// The table of the tokens, and that of the head, whose input comes from `norm`. Tied tables may be saved under either
    /// name or both. If both are there and differ, transformers unties them.
    fn token_tables(&self, model: &Description, norm: Option<&B::Norm>) -> Result<(TokenTable<B>, B::Table)> {
        let (table, is_tied) = (model.embedding.tokens, model.head.is_tied);
        let head = || self.tensors.get(HEAD, &[table.rows, table.size]);
        let has_own = self.tensors.contains(&format!("{}{}.weight", self.prefix, table.name));
        let (head, own) = match (is_tied, self.tensors.contains(HEAD), has_own) {
            (true, false, _) => (self.table(table)?, None),
            (true, true, false) => (head()?, None),
            _ => (head()?, Some(self.table(table)?)),
        };
        let tokens = match own {
            None => TokenTable::Head,
            Some(own) if is_tied && is_copy(&own, &head)? => TokenTable::Head,
            Some(own) if is_tied || model.embedding.is_rounded => TokenTable::Own(self.backend.load_table(own)?),
            Some(own) => TokenTable::Mapped(MappedTable(own)),
        };
        let embeds = matches!(tokens, TokenTable::Head);
        Ok((tokens, self.backend.load_head(head, norm, embeds)?))
    }

    fn get(&self, name: &str, kind: &str, shape: &[usize]) -> Result<Tensor> {
        self.tensors.get(&format!("{}{name}.{kind}", self.prefix), shape)
    }

    /// A tensor that is not the weight or the bias of a module.
    fn numbers(&self, name: &str, count: usize) -> Result<Vec<f32>> {
        self.tensors.get(&format!("{}{name}", self.prefix), &[count]).map(|tensor| tensor.to_vec())
    }

    fn table(&self, table: Table) -> Result<Tensor> {
        self.get(table.name, "weight", &[table.rows, table.size])
    }

    fn linear(&self, linear: &Linear) -> Result<B::Linear> {
        let (weights, layout) = self.matrix(linear)?;
        match linear.is_exact {
            true => self.backend.load_exact_linear(weights),
            false => self.backend.load_linear(weights, layout, self.bias(linear)?),
        }
    }

    fn optional_linear(&self, linear: &Option<Linear>) -> Result<Option<B::Linear>> {
        linear.as_ref().map(|linear| self.linear(linear)).transpose()
    }

    fn matrix(&self, linear: &Linear) -> Result<(Tensor, Layout)> {
        if let (Order::InputsFirst, [(name, outputs)]) = (linear.order, &linear.parts[..]) {
            return self.tensors.get_inputs_first(&format!("{}{name}.weight", self.prefix), linear.inputs, *outputs);
        }
        Ok((self.stack(linear, "weight", &[linear.inputs])?, Layout::OutputsFirst))
    }

    fn bias(&self, linear: &Linear) -> Result<Option<Tensor>> {
        linear.has_bias.then(|| self.stack(linear, "bias", &[])).transpose()
    }

    /// One kind of tensor of all the parts, with a row of `row_shape` for each output.
    fn stack(&self, linear: &Linear, kind: &str, row_shape: &[usize]) -> Result<Tensor> {
        let part = |(index, &(name, outputs)): (usize, &(&str, usize))| {
            let get = |rows: usize| self.get(name, kind, &[&[rows], row_shape].concat());
            let halves = |size: usize| get(2 * outputs).map(|both| both.regrouped([outputs / size, 2, size]));
            Ok(match linear.order {
                Order::ByHead(size) => get(outputs)?.regrouped([outputs / (3 * size), 3, size]),
                Order::QueriesBesideGates(size) if index == 0 => halves(size)?.rows(0..outputs),
                Order::GatesBesideQueries(size) => halves(size)?.rows(outputs..2 * outputs),
                _ => get(outputs)?,
            })
        };
        linear.parts.iter().enumerate().map(part).collect::<Result<_>>().map(Tensor::stack)
    }

    fn norm_on_host(&self, norm: &Norm) -> Result<LayerNorm> {
        let values = |kind: &str, without_weights: f32| match norm.name {
            Some(name) => self.get(name, kind, &[norm.size]).map(|tensor| tensor.to_vec()),
            None => Ok(vec![without_weights; norm.size]),
        };
        let gain = values("weight", 1.0)?.iter().map(|weight| norm.gain_factor * (norm.gain_offset + weight)).collect();
        let bias = norm.is_layer_norm.then(|| values("bias", 0.0)).transpose()?;
        Ok(LayerNorm { gain, bias, epsilon: norm.epsilon })
    }

    fn norm(&self, norm: &Norm) -> Result<B::Norm> {
        self.backend.load_norm(self.norm_on_host(norm)?)
    }

    fn optional_norm(&self, norm: &Option<Norm>) -> Result<Option<B::Norm>> {
        norm.as_ref().map(|norm| self.norm(norm)).transpose()
    }
}

/// Comparing reads both tables, so the answer is kept with the packed weights.
fn is_copy(embeddings: &Tensor, head: &Tensor) -> Result<bool> {
    Ok(embeddings.derived_values("equals the head", || vec![embeddings.equals(head).into()])? == [1.0])
}
