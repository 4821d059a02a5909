//! Gemma 3 (Gemma Team, 2025): Llama with a norm on both sides of each branch. Most layers have a window, and rotary
//! positions of their own.

use serde_json::json;

use super::{Family, llama};
use crate::backend::Heads;
use crate::checkpoint::config::Json;
use crate::error::Result;
use crate::kv::Window;
use crate::model::config::Config;
use crate::model::description::{Description, Layer};
use crate::model::rope::{Rope, RopeOptions};

pub const TEXT: Family = Family {
    model_type: "gemma3_text",
    classes: &["Gemma3ForCausalLM", "Gemma3TextModel"],
    reads_sliding_window: true,
    describe,
};
pub const MULTIMODAL: Family = Family {
    model_type: "gemma3",
    classes: &["Gemma3ForConditionalGeneration", "Gemma3Model"],
    reads_sliding_window: true,
    describe: |config| {
        config.enter_text_model()?;
        // The multimodal class of transformers does not cap its logits.
        config.remove("final_logit_softcapping");
        describe(config)
    },
};

fn describe(config: &mut Config) -> Result<Description> {
    config.add_defaults(json!({
        "vocab_size": 262208, "num_hidden_layers": 26, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
    }));
    config.refuse(&["use_bidirectional_attention"])?;
    let mut model = base(config, ropes)?;
    let pattern = config.size("sliding_window_pattern")?;
    let windows = config.windows(config.window()?, |index| !(index + 1).is_multiple_of(pattern))?;
    for (own, &window) in model.layers.iter_mut().zip(&windows) {
        *own = layer(config, config.grouped_heads()?, config.size("intermediate_size")?, window)?;
        own.attention_mut().scale = 1.0 / (config.size("query_pre_attn_scalar")? as f32).sqrt();
    }
    model.set_windows(windows);
    llama::add_biases(&mut model, config.get("attention_bias")?, false);
    model.add_one_to_gains();
    Ok(model)
}

/// For the layers without a window, and for those with one. Older files have the numbers outside of `rope_parameters`.
fn ropes(config: &Config, head_size: usize) -> Result<Vec<Rope>> {
    let by_kind: Json = config.optional("rope_parameters")?.unwrap_or_default();
    let rope = |kind: &str, theta: &str, scaling: Option<Json>| {
        let given = by_kind.get(kind).and_then(|options| options.as_object()).cloned();
        let mut options = given.unwrap_or_else(|| Json::from_iter([("rope_type".into(), "default".into())]));
        options.entry("rope_theta").or_insert(config.get(theta)?);
        options.extend(scaling.into_iter().flatten());
        RopeOptions::of("rope_parameters", options, config)?.for_whole_heads(head_size)
    };
    let full = rope("full_attention", "rope_theta", config.optional("rope_scaling")?)?;
    Ok(vec![full, rope("sliding_attention", "rope_local_base_freq", None)?])
}

/// What Gemma 3 and 4 have in common outside of their layers.
pub fn base(config: &mut Config, ropes: impl FnOnce(&Config, usize) -> Result<Vec<Rope>>) -> Result<Description> {
    config.remove("hidden_act");
    config.set_spellings(&[("hidden_act", "hidden_activation")]);
    config.add_defaults(json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "hidden_act": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
        "tie_word_embeddings": true,
    }));
    let mut model = llama::base_with(config, ropes)?;
    model.embedding.scale = (config.size("hidden_size")? as f32).sqrt();
    if config.optional::<f32>("final_logit_softcapping")?.is_some() {
        model.head.soft_cap = Some(config.factor("final_logit_softcapping")?);
    }
    Ok(model)
}

/// What Gemma 3 and 4 have in common in a layer. `window` only chooses its rotary positions.
pub fn layer(config: &Config, heads: Heads, mlp_size: usize, window: Window) -> Result<Layer> {
    let norm = |name| llama::norm(config, name, config.size("hidden_size")?).map(Some);
    let mut layer = llama::layer(config, heads, mlp_size)?;
    layer.attention_mut().norms = llama::qk_norms(config, heads.size, heads.size)?;
    layer.attention_mut().rope = Some(usize::from(window.is_some()));
    layer.mixer.norm_after = norm("post_attention_layernorm")?;
    layer.mlp.norm_before = norm("pre_feedforward_layernorm")?;
    layer.mlp.norm_after = norm("post_feedforward_layernorm")?;
    Ok(layer)
}
