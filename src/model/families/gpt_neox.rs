//! GPT-NeoX (Black et al., 2022) and Pythia: attention and the MLP side by side, and rotary positions on part of a head.

use serde_json::json;

use super::Family;
use crate::error::Result;
use crate::model::config::Config;
use crate::model::description::{Branch, Description, Embedding, Head, Layer, Mixer, Mlp, SelfAttention};
use crate::model::rope::RopeOptions;
use crate::model::weights::{Linear, Naming, Norm, Order, Table};

pub const FAMILY: Family = Family {
    model_type: "gpt_neox",
    classes: &["GPTNeoXForCausalLM", "GPTNeoXModel"],
    reads_sliding_window: false,
    describe,
};

fn describe(config: &mut Config) -> Result<Description> {
    // transformers reads these two only under the family's own names.
    config.remove("rope_theta");
    config.remove("partial_rotary_factor");
    config.set_spellings(&[("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")]);
    config.add_defaults(json!({
        "vocab_size": 50432, "hidden_size": 6144, "num_hidden_layers": 44, "num_attention_heads": 64,
        "intermediate_size": 24576, "hidden_act": "gelu", "max_position_embeddings": 2048, "layer_norm_eps": 1e-5,
        "partial_rotary_factor": 0.25, "use_parallel_residual": true, "attention_bias": true,
        "tie_word_embeddings": false,
    }));
    let hidden = config.size("hidden_size")?;
    let inner = config.size("intermediate_size")?;
    let heads = config.equal_heads()?;
    let epsilon = config.get("layer_norm_eps")?;
    let norm = |name| Norm::layer(name, hidden, epsilon);

    let has_bias = config.get("attention_bias")?;
    let qkv = Linear::new("attention.query_key_value", hidden, 3 * hidden).biased(has_bias);
    let attention = SelfAttention { rope: Some(0), ..SelfAttention::new(heads, qkv.stored(Order::ByHead(heads.size))) };
    let dense = Linear::new("attention.dense", hidden, hidden).biased(has_bias);

    let up = Linear::new("mlp.dense_h_to_4h", hidden, inner).biased(true);
    let mlp = Mlp { input: up, activation: config.activation("hidden_act")?, is_gated: false };
    let down = Linear::new("mlp.dense_4h_to_h", inner, hidden).biased(true);

    let mut layer = Layer::new(
        Branch::new(norm("input_layernorm"), Mixer::Attention(attention), dense),
        Branch::new(norm("post_attention_layernorm"), mlp, down),
    );
    layer.is_parallel = config.get("use_parallel_residual")?;
    Ok(Description {
        naming: Naming { prefixes: ["gpt_neox.", ""], layers: "layers" },
        context: config.size("max_position_embeddings")?,
        embedding: Embedding::new(Table { name: "embed_in", rows: config.size("vocab_size")?, size: hidden }),
        ropes: vec![RopeOptions::read(config)?.for_part_of_heads(heads.size)?],
        layers: vec![layer; config.layer_count()?],
        head: Head::new(norm("final_layer_norm"), config.get("tie_word_embeddings")?),
    })
}
