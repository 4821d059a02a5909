//! Phi-3 (Abdin et al., 2024) and Phi-4: Llama with its projections stored joined, and often with LongRoPE.

use serde_json::json;

use super::{Family, llama};
use crate::error::Result;
use crate::model::config::Config;
use crate::model::description::Description;
use crate::model::rope::RopeOptions;
use crate::model::weights::Linear;

pub const FAMILY: Family =
    Family { model_type: "phi3", classes: &["Phi3ForCausalLM", "Phi3Model"], reads_sliding_window: true, describe };

fn describe(config: &mut Config) -> Result<Description> {
    config.add_defaults(json!({
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    }));
    let mut model = llama::base_with(config, |config, head_size| {
        let mut options = RopeOptions::read(config)?;
        // The first checkpoints call LongRoPE by these names.
        if ["su", "yarn"].contains(&options.kind()) {
            options.rope_type = Some("longrope".into());
        }
        Ok(vec![options.for_part_of_heads(head_size)?])
    })?;
    let stored_as = |name, linear: &mut Linear| *linear = Linear::new(name, linear.inputs, linear.outputs());
    for layer in &mut model.layers {
        stored_as("self_attn.qkv_proj", &mut layer.attention_mut().qkv);
        stored_as("mlp.gate_up_proj", &mut layer.mlp.body.input);
    }
    model.set_windows(vec![config.window()?; model.layers.len()]);
    Ok(model)
}
