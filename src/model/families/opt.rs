//! OPT (Zhang et al., 2022) and Galactica. OPT-350M alone normalises after each sum, and has short token vectors.

use serde_json::json;

use super::Family;
use crate::error::Result;
use crate::model::config::Config;
use crate::model::description::{Branch, Description, Embedding, Head, Layer, Mixer, Mlp, SelfAttention};
use crate::model::weights::{Linear, Naming, Norm, Table};

pub const FAMILY: Family =
    Family { model_type: "opt", classes: &["OPTForCausalLM", "OPTModel"], reads_sliding_window: false, describe };

/// The first rows of the table of positions were kept for padding.
const FIRST_POSITION: u32 = 2;

fn describe(config: &mut Config) -> Result<Description> {
    config.add_defaults(json!({
        "vocab_size": 50272, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "ffn_dim": 3072,
        "max_position_embeddings": 2048, "activation_function": "relu", "do_layer_norm_before": true,
        "_remove_final_layer_norm": false, "enable_bias": true, "layer_norm_elementwise_affine": true,
        "tie_word_embeddings": true,
    }));
    let hidden = config.size("hidden_size")?;
    let inner = config.size("ffn_dim")?;
    let context = config.size("max_position_embeddings")?;
    let has_bias = config.get("enable_bias")?;
    let linear = |name, inputs, outputs| Linear::new(name, inputs, outputs).biased(has_bias);
    let norms_have_weights: bool = config.get("layer_norm_elementwise_affine")?;
    let norm = |name| Norm { name: norms_have_weights.then_some(name), ..Norm::layer(name, hidden, 1e-5) };

    let parts = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"].map(|name| (name, hidden));
    let attention = SelfAttention::new(config.equal_heads()?, Linear::joined(hidden, &parts).biased(has_bias));
    let activation = config.activation("activation_function")?;
    let mlp = Mlp { input: linear("fc1", hidden, inner), activation, is_gated: false };
    let mut layer = Layer::new(
        Branch::new(
            norm("self_attn_layer_norm"),
            Mixer::Attention(attention),
            linear("self_attn.out_proj", hidden, hidden),
        ),
        Branch::new(norm("final_layer_norm"), mlp, linear("fc2", inner, hidden)),
    );
    let mut head = Head::new(norm("final_layer_norm"), config.get("tie_word_embeddings")?);
    if !config.get::<bool>("do_layer_norm_before")? {
        layer.mixer.norm_of_sum = layer.mixer.norm_before.take();
        layer.mlp.norm_of_sum = layer.mlp.norm_before.take();
        head.norm = None;
    }
    if config.get("_remove_final_layer_norm")? {
        head.norm = None;
    }

    let size = config.optional_size("word_embed_proj_dim")?.unwrap_or(hidden);
    let mut embedding = Embedding::new(Table { name: "embed_tokens", rows: config.size("vocab_size")?, size });
    let positions = Table { name: "embed_positions", rows: FIRST_POSITION as usize + context, size: hidden };
    embedding.positions = Some((positions, FIRST_POSITION));
    if size != hidden {
        embedding.projection = Some(Linear::new("project_in", size, hidden));
        head.projection = Some(Linear::new("project_out", hidden, size));
    }
    let naming = Naming { prefixes: ["model.decoder.", "decoder."], layers: "layers" };
    Ok(Description { naming, context, embedding, ropes: Vec::new(), layers: vec![layer; config.layer_count()?], head })
}
