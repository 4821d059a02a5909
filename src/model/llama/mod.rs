//! Llama (Touvron et al., 2023), and Qwen2 and Qwen3, which differ only in biases and norms.

mod config;
mod rope;

pub use config::{Config, qwen_window};

use super::Family;
use super::ends::Ends;
use crate::backend::{Activation, Attention, AttentionShape, Backend, Layout, Logits, Normed, Part, Rotation};
use crate::checkpoint::tensors::{Tensor, Tensors};
use crate::error::{Error, Result, fail};
use crate::step::Step;

pub struct Llama<B: Backend> {
    shape: AttentionShape,
    activation: Activation,
    /// Radians a position, for each pair of a head's elements.
    frequencies: Vec<f32>,
    layers: Vec<Layer<B>>,
    ends: Ends<B>,
}

struct Layer<B: Backend> {
    input_norm: B::Norm,
    qkv_proj: B::Linear,
    qk_norms: Option<[B::Norm; 2]>,
    o_proj: B::Linear,
    mlp_norm: B::Norm,
    gate_up_proj: B::Linear,
    down_proj: B::Linear,
}

impl<B: Backend> Family<B> for Llama<B> {
    fn forward(&self, b: &B, cache: &mut B::Cache, step: &Step) -> Result<Option<Logits>> {
        let head_size = self.shape.head_size;
        let scale = 1.0 / (head_size as f32).sqrt();
        let every_row: Vec<_> = (0..step.tokens.len()).collect();

        b.begin(Part::Embedding)?;
        let [cos, sin] = rope::angles(&self.frequencies, &step.positions).map(|all| b.rows_from(all, head_size / 2));
        let angles = &[cos?, sin?];
        let mut x = b.embed(&[(self.ends.embeddings(), &step.tokens)])?; // [tokens, width]
        for (index, layer) in self.layers.iter().enumerate() {
            b.begin(Part::Qkv)?;
            let rotation = Some(Rotation { angles, norms: layer.qk_norms.as_ref() });
            let qkv = b.project_qkv(&layer.qkv_proj, Normed(&layer.input_norm, &x), rotation, (cache, index))?;
            // In the last layer, a row that needs no logits has nothing more to give than its keys and values.
            let rows = if index + 1 == self.layers.len() { &step.logit_rows } else { &every_row };
            if rows.is_empty() {
                return Ok(None);
            }

            b.begin(Part::Attention)?;
            let mixed = b.attend(cache, Attention { step, layer: index, scale, rows }, qkv)?; // [tokens, heads × size]

            b.begin(Part::AttentionOutput)?;
            x = b.select(x, rows)?;
            b.project_onto(&layer.o_proj, mixed, &mut x)?;

            b.begin(Part::Mlp)?;
            let hidden = b.project_gated(&layer.gate_up_proj, Normed(&layer.mlp_norm, &x), self.activation)?;
            b.project_onto(&layer.down_proj, hidden, &mut x)?;
        }
        self.ends.logits(b, &x, step).map(Some) // [logit rows, vocabulary]
    }
}

impl<B: Backend> Llama<B> {
    pub fn load(config: &Config, backend: &B, tensors: &Tensors) -> Result<Self> {
        let (shape, width, inner) = (config.shape().attention, config.hidden_size, config.intermediate_size);
        let prefix = if tensors.contains("norm.weight") { "" } else { "model." };
        let surplus = format!("{prefix}layers.{}.input_layernorm.weight", shape.layers);
        if tensors.contains(&surplus) {
            fail!(Model, "the weights have {surplus}, but config.json says that num_hidden_layers is {}", shape.layers);
        }
        let norm = |name: &str, size: usize| {
            backend.load_norm(tensors.get(&format!("{prefix}{name}.weight"), &[size])?, None, config.rms_norm_eps)
        };
        let embeddings = (&*format!("{prefix}embed_tokens.weight"), config.tie_word_embeddings);
        let ends = Ends::load(backend, tensors, config.shape(), embeddings, norm("norm", width)?)?;

        let layer = |index: usize| {
            let norm = |name: &str, size| norm(&format!("layers.{index}.{name}"), size);
            // Projections of one input are joined, and so take one pass.
            let joined = |block: &str, parts: &[(&str, usize)], inputs: usize, has_bias: bool| {
                let stack = |kind: &str, axes: usize| {
                    let name = |part| format!("{prefix}layers.{index}.{block}.{part}_proj.{kind}");
                    let parts =
                        parts.iter().map(|&(part, outputs)| tensors.get(&name(part), &[outputs, inputs][..axes]));
                    parts.collect::<Result<_>>().map(Tensor::stack)
                };
                Ok::<_, Error>((stack("weight", 2)?, has_bias.then(|| stack("bias", 1)).transpose()?))
            };
            let linear = |block: &str, parts: &[(&str, usize)], inputs: usize, has_bias: bool| {
                let (weights, bias) = joined(block, parts, inputs, has_bias)?;
                backend.load_linear(weights, Layout::OutputsFirst, bias)
            };
            let ([q, kv], has) = ([shape.heads, shape.kv_heads].map(|heads| heads * shape.head_size), config.parts());
            let qk_norms =
                || Ok([norm("self_attn.q_norm", shape.head_size)?, norm("self_attn.k_norm", shape.head_size)?]);
            Ok(Layer {
                input_norm: norm("input_layernorm", width)?,
                qkv_proj: linear("self_attn", &[("q", q), ("k", kv), ("v", kv)], width, has.qkv_bias)?,
                qk_norms: has.qk_norms.then(qk_norms).transpose()?,
                o_proj: linear("self_attn", &[("o", width)], q, has.o_bias)?,
                mlp_norm: norm("post_attention_layernorm", width)?,
                gate_up_proj: joined("mlp", &[("gate", inner), ("up", inner)], width, has.mlp_bias)
                    .and_then(|(weights, bias)| backend.load_gated(weights, bias))?,
                down_proj: linear("mlp", &[("down", width)], inner, has.mlp_bias)?,
            })
        };
        let layers = (0..shape.layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { shape, activation: config.activation()?, frequencies: config.frequencies()?, layers, ends })
    }
}
