//! Qwen2 is Llama with biases for the queries, keys and values. Qwen3 has a norm for each head of the first two instead.

use serde_json::json;

use super::{Family, llama};
use crate::checkpoint::config::is_on;
use crate::error::Result;
use crate::model::config::Config;
use crate::model::description::Description;

pub const QWEN2: Family = Family {
    model_type: "qwen2",
    classes: &["Qwen2ForCausalLM", "Qwen2Model"],
    reads_sliding_window: true,
    describe: qwen2,
};
pub const QWEN3: Family = Family {
    model_type: "qwen3",
    classes: &["Qwen3ForCausalLM", "Qwen3Model"],
    reads_sliding_window: true,
    describe: qwen3,
};

fn qwen2(config: &mut Config) -> Result<Description> {
    let mut model = base(config)?;
    model.layers.iter_mut().for_each(|layer| layer.attention_mut().qkv.has_bias = true);
    Ok(model)
}

fn qwen3(config: &mut Config) -> Result<Description> {
    config.add_defaults(json!({"head_dim": 128}));
    let mut model = base(config)?;
    llama::add_biases(&mut model, config.get("attention_bias")?, false);
    let size = config.grouped_heads()?.size;
    for layer in &mut model.layers {
        layer.attention_mut().norms = llama::qk_norms(config, size, size)?;
    }
    Ok(model)
}

fn base(config: &mut Config) -> Result<Description> {
    config.add_defaults(json!({
        "vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768, "sliding_window": 4096,
        "max_window_layers": 28,
    }));
    let mut model = llama::base(config)?;
    let is_in_force = is_on(config.given(), "use_sliding_window");
    let window = if is_in_force { config.window()? } else { None };
    let first_with_window: i64 = if is_in_force { config.get("max_window_layers")? } else { 0 };
    model.set_windows(config.windows(window, |layer| layer as i64 >= first_with_window)?);
    Ok(model.with_released_arithmetic())
}
