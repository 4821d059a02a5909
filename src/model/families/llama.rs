//! Llama (Touvron et al., 2023): rotary positions, RMS norms, a gated MLP, and queries that share keys and values.

use serde_json::json;

use super::Family;
use crate::backend::Heads;
use crate::error::Result;
use crate::model::config::Config;
use crate::model::description::{Branch, Description, Embedding, Head, Layer, Mixer, Mlp, SelfAttention};
use crate::model::rope::{Rope, RopeOptions};
use crate::model::weights::{Linear, Naming, Norm, Table};

pub const FAMILY: Family = Family {
    model_type: "llama",
    classes: &["LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"],
    reads_sliding_window: false,
    describe,
};

fn describe(config: &mut Config) -> Result<Description> {
    let mut model = base(config)?;
    add_biases(&mut model, config.get("attention_bias")?, config.get("mlp_bias")?);
    Ok(model.with_released_arithmetic())
}

/// What Llama and its descendants have in common. It has no biases.
pub fn base(config: &mut Config) -> Result<Description> {
    base_with(config, |config, head_size| Ok(vec![RopeOptions::read(config)?.for_whole_heads(head_size)?]))
}

/// As [`base`], with the rotary positions that `ropes` makes for a size of head. Every layer has the first.
pub fn base_with(config: &mut Config, ropes: impl FnOnce(&Config, usize) -> Result<Vec<Rope>>) -> Result<Description> {
    config.add_defaults(json!({
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 2048, "hidden_act": "silu", "rms_norm_eps": 1e-6,
        "attention_bias": false, "mlp_bias": false, "tie_word_embeddings": false,
    }));
    let hidden = config.size("hidden_size")?;
    let heads = config.grouped_heads()?;
    Ok(Description {
        naming: Naming { prefixes: ["model.", ""], layers: "layers" },
        context: config.size("max_position_embeddings")?,
        embedding: Embedding::new(Table { name: "embed_tokens", rows: config.size("vocab_size")?, size: hidden }),
        layers: vec![layer(config, heads, config.size("intermediate_size")?)?; config.layer_count()?],
        ropes: ropes(config, heads.size)?,
        head: Head::new(norm(config, "norm", hidden)?, config.get("tie_word_embeddings")?),
    })
}

pub fn layer(config: &Config, heads: Heads, mlp_size: usize) -> Result<Layer> {
    let hidden = config.size("hidden_size")?;
    let [queries, kv] = [heads.queries, heads.kv].map(|count| count * heads.size);
    let qkv =
        Linear::joined(hidden, &[("self_attn.q_proj", queries), ("self_attn.k_proj", kv), ("self_attn.v_proj", kv)]);
    let attention = Mixer::Attention(SelfAttention { rope: Some(0), ..SelfAttention::new(heads, qkv) });

    let gate_up = Linear::joined(hidden, &[("mlp.gate_proj", mlp_size), ("mlp.up_proj", mlp_size)]);
    let mlp = Mlp { input: gate_up, activation: config.activation("hidden_act")?, is_gated: true };
    Ok(Layer::new(
        Branch::new(
            norm(config, "input_layernorm", hidden)?,
            attention,
            Linear::new("self_attn.o_proj", queries, hidden),
        ),
        Branch::new(
            norm(config, "post_attention_layernorm", hidden)?,
            mlp,
            Linear::new("mlp.down_proj", mlp_size, hidden),
        ),
    ))
}

pub fn norm(config: &Config, name: &'static str, size: usize) -> Result<Norm> {
    Ok(Norm::rms(name, size, config.get("rms_norm_eps")?))
}

/// The norms of the queries and of the keys, which take so many elements at a time.
pub fn qk_norms(config: &Config, query_size: usize, key_size: usize) -> Result<[Option<Norm>; 3]> {
    Ok([Some(norm(config, "self_attn.q_norm", query_size)?), Some(norm(config, "self_attn.k_norm", key_size)?), None])
}

pub fn add_biases(model: &mut Description, in_attention: bool, in_mlp: bool) {
    for layer in &mut model.layers {
        layer.attention_mut().qkv.has_bias = in_attention;
        layer.mixer.output.has_bias = in_attention;
        layer.mlp.body.input.has_bias = in_mlp;
        layer.mlp.output.has_bias = in_mlp;
    }
}
