//! SmolLM3: Llama in which every fourth layer has no positions. Those layers may have a window.

use serde_json::json;

use super::{Family, llama};
use crate::error::Result;
use crate::model::config::Config;
use crate::model::description::Description;

pub const FAMILY: Family = Family {
    model_type: "smollm3",
    classes: &["SmolLM3ForCausalLM", "SmolLM3Model"],
    reads_sliding_window: true,
    describe,
};

fn describe(config: &mut Config) -> Result<Description> {
    config.add_defaults(json!({
        "vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": true,
        "no_rope_layer_interval": 4, "use_sliding_window": false,
    }));
    let mut model = llama::base(config)?;
    llama::add_biases(&mut model, config.get("attention_bias")?, config.get("mlp_bias")?);

    // Despite its name, the list has a 1 for a layer that has positions.
    let listed = config.for_each_layer::<u8>("no_rope_layers")?;
    let interval = config.size("no_rope_layer_interval")?;
    let has_rope =
        |index: usize| listed.as_ref().map_or(!(index + 1).is_multiple_of(interval), |list| list[index] != 0);
    for (index, layer) in model.layers.iter_mut().enumerate() {
        layer.attention_mut().rope = has_rope(index).then_some(0);
    }

    let is_in_force: bool = config.get("use_sliding_window")?;
    model.set_windows(config.windows(config.window()?, |index| is_in_force && !has_rope(index))?);
    Ok(model)
}
