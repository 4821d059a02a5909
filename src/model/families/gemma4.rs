//! Gemma 4: Gemma 3 with larger heads in the layers that have no window. In the small models, the last layers read the
//! keys and values of earlier ones, and each layer has an embedding of its own for each token.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use super::{Family, gemma3, llama};
use crate::backend::Heads;
use crate::checkpoint::config::is_on;
use crate::error::{Result, fail, fault};
use crate::kv::Window;
use crate::model::config::{Config, check_heads, check_size};
use crate::model::description::{Branch, Description, EmbeddingGate, PerLayerEmbeddings};
use crate::model::rope::{Rope, RopeOptions};
use crate::model::weights::{Linear, Norm, Table};

pub const TEXT: Family = Family {
    model_type: "gemma4_text",
    classes: &["Gemma4ForCausalLM", "Gemma4TextModel"],
    reads_sliding_window: true,
    describe,
};
pub const MULTIMODAL: Family = Family {
    model_type: "gemma4",
    classes: &["Gemma4ForConditionalGeneration", "Gemma4Model"],
    reads_sliding_window: true,
    describe: |config| config.enter_text_model().and_then(|()| describe(config)),
};

fn describe(config: &mut Config) -> Result<Description> {
    config.add_defaults(json!({
        "vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512, "global_head_dim": 512,
        "num_kv_shared_layers": 0, "use_double_wide_mlp": false, "attention_k_eq_v": false,
        "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            "sliding_attention": {},
        },
    }));
    if is_on(config.given(), "enable_moe_block") {
        fail!(Model, "enable_moe_block makes it a mixture of experts, which is not supported; use a dense model");
    }
    if config.given().get("use_bidirectional_attention").is_some_and(|tokens| tokens == "all") {
        config.refuse(&["use_bidirectional_attention"])?;
    }
    let mut model = gemma3::base(config, |_, _| Ok(Vec::new()))?;
    let mut windows = config.windows(config.window()?, |index| index % 6 != 5)?;
    // transformers gives the last layer no window, whatever the file says.
    windows[model.layers.len() - 1] = None;
    let [full_heads, sliding_heads] = heads(config, &windows)?;
    model.ropes = vec![rope(config, "full_attention", full_heads)?, rope(config, "sliding_attention", sliding_heads)?];

    let storing = model.layers.len().saturating_sub(config.get("num_kv_shared_layers")?);
    for (index, (layer, &window)) in model.layers.iter_mut().zip(&windows).enumerate() {
        let heads = if window.is_some() { sliding_heads } else { full_heads };
        let is_wide = index >= storing && config.get("use_double_wide_mlp")?;
        *layer = gemma3::layer(config, heads, config.size("intermediate_size")? * if is_wide { 2 } else { 1 }, window)?;
        layer.scale = Some("layer_scalar");
        let attention = layer.attention_mut();
        attention.scale = 1.0;
        attention.norms[2] = Some(Norm { name: None, ..llama::norm(config, "", heads.size)? });
        if window.is_none() && config.get("attention_k_eq_v")? {
            attention.qkv.parts[2] = attention.qkv.parts[1];
        }
        if index >= storing {
            let source = windows[..storing].iter().rposition(|&earlier| earlier == window);
            attention.share_kv_of(source.ok_or_else(|| {
                fault!(Model, "num_kv_shared_layers leaves layer {index} no earlier one of its kind to share with")
            })?);
        }
    }
    model.set_windows(windows);
    llama::add_biases(&mut model, config.get("attention_bias")?, false);
    if config.get::<usize>("hidden_size_per_layer_input")? > 0 {
        add_per_layer_embeddings(&mut model, config)?;
    }
    Ok(model)
}

/// What `per_layer_config` may say of a layer.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct OwnHeads {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

/// The heads of the layers without a window, and of those with one. Newer files list the first in `per_layer_config`.
fn heads(config: &mut Config, windows: &[Window]) -> Result<[Heads; 2]> {
    let usual = config.grouped_heads()?;
    let full = match config.optional::<BTreeMap<String, OwnHeads>>("per_layer_config")? {
        Some(listed) => {
            // An index is padded with zeros, as in "05".
            let of_layer = |index: usize| listed.iter().find(|(key, _)| key.parse() == Ok(index)).map(|(_, &own)| own);
            let last = of_layer(windows.len() - 1);
            if !windows.iter().enumerate().all(|(index, window)| of_layer(index) == last.filter(|_| window.is_none())) {
                fail!(
                    Model,
                    "per_layer_config is supported only if it is the same for all full_attention layers, and no others"
                );
            }
            last.unwrap_or_default()
        }
        None => OwnHeads {
            head_dim: config.get("global_head_dim")?,
            num_key_value_heads: match config.get("attention_k_eq_v")? {
                true => config.optional("num_global_key_value_heads")?,
                false => None,
            },
        },
    };
    config.remove("per_layer_config");
    let (kv, size) = (full.num_key_value_heads.unwrap_or(usual.kv), full.head_dim.unwrap_or(usual.size));
    Ok([check_heads(Heads { kv, size, ..usual })?, usual])
}

fn rope(config: &Config, kind: &str, heads: Heads) -> Result<Rope> {
    RopeOptions::for_kind_of_layer(config, kind, 1e4)?.for_whole_heads(heads.size)
}

fn add_per_layer_embeddings(model: &mut Description, config: &Config) -> Result<()> {
    let hidden = config.size("hidden_size")?;
    let size = config.size("hidden_size_per_layer_input")?;
    let total = check_size("num_hidden_layers times hidden_size_per_layer_input", model.layers.len() * size)?;
    let table = Table { name: "embed_tokens_per_layer", rows: config.size("vocab_size_per_layer_input")?, size: total };
    if table.rows < model.embedding.tokens.rows {
        fail!(Model, "vocab_size_per_layer_input ({}) must be at least vocab_size", table.rows);
    }
    // transformers divides the projection by the root of the hidden size. Before a norm, that only enlarges its epsilon.
    let mut norm = llama::norm(config, "per_layer_projection_norm", size)?;
    norm.epsilon *= hidden as f32;
    let projection = Linear::new("per_layer_model_projection", hidden, total);
    model.embedding.per_layer_embeddings =
        Some(PerLayerEmbeddings { table, scale: (size as f32).sqrt(), projection, norm });

    for (index, layer) in model.layers.iter_mut().enumerate() {
        let gate = Linear::new("per_layer_input_gate", hidden, size);
        let body = EmbeddingGate { gate, activation: layer.mlp.body.activation, first_column: index * size };
        let norm = llama::norm(config, "post_per_layer_input_norm", hidden)?;
        let mut branch = Branch::new(norm, body, Linear::new("per_layer_projection", size, hidden));
        branch.norm_after = branch.norm_before.take();
        layer.own_embedding = Some(branch);
    }
    Ok(())
}
