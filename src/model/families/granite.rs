//! Granite: Llama with four multipliers. Of Granite 4, only the models with neither experts nor Mamba layers are such.

use serde_json::json;

use super::{Family, llama};
use crate::error::{Result, fail};
use crate::model::config::Config;
use crate::model::description::Description;
use crate::model::weights::Linear;

pub const GRANITE3: Family = Family {
    model_type: "granite",
    classes: &["GraniteForCausalLM", "GraniteModel"],
    reads_sliding_window: false,
    describe,
};
pub const GRANITE4: Family = Family {
    model_type: "granitemoehybrid",
    classes: &["GraniteMoeHybridForCausalLM", "GraniteMoeHybridModel"],
    reads_sliding_window: false,
    describe: granite4,
};

fn describe(config: &mut Config) -> Result<Description> {
    config.add_defaults(json!({
        "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
    }));
    let mut model = llama::base(config)?;
    llama::add_biases(&mut model, config.get("attention_bias")?, config.get("mlp_bias")?);
    model.embedding.scale = config.factor("embedding_multiplier")?;
    for layer in &mut model.layers {
        layer.attention_mut().scale = config.factor("attention_multiplier")?;
        layer.mixer.scale = config.factor("residual_multiplier")?;
        layer.mlp.scale = layer.mixer.scale;
    }
    // Dividing the head's input divides the logits, and takes no pass over them.
    if let Some(norm) = &mut model.head.norm {
        norm.gain_factor = 1.0 / config.factor("logits_scaling")?;
    }
    Ok(model)
}

fn granite4(config: &mut Config) -> Result<Description> {
    config.add_defaults(json!({"num_local_experts": 8, "shared_intermediate_size": 1024}));
    if config.get::<usize>("num_local_experts")? > 0 {
        fail!(Model, "num_local_experts makes it a mixture of experts, which is not supported; use a dense model");
    }
    let mut model = describe(config)?;
    let kinds = config.for_each_layer::<String>("layer_types")?;
    if !kinds.is_some_and(|kinds| kinds.iter().all(|kind| kind == "attention" || kind == "full_attention")) {
        fail!(Model, "layer_types has Mamba layers, which are not supported; use a Granite without -h in its name");
    }
    let (hidden, inner) = (config.size("hidden_size")?, config.size("shared_intermediate_size")?);
    for layer in &mut model.layers {
        layer.mlp.body.input = Linear::new("shared_mlp.input_linear", hidden, 2 * inner);
        layer.mlp.output = Linear::new("shared_mlp.output_linear", inner, hidden);
        if config.optional::<String>("position_embedding_type")?.is_none_or(|kind| kind != "rope") {
            layer.attention_mut().rope = None;
        }
    }
    Ok(model)
}
