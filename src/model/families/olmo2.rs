//! OLMo 2 (Walsh et al., 2025): Llama with its norms after attention and the MLP, and with one norm over all heads of the
//! queries and one over all of the keys.

use serde_json::json;

use super::{Family, llama};
use crate::error::Result;
use crate::model::config::Config;
use crate::model::description::Description;

pub const FAMILY: Family =
    Family { model_type: "olmo2", classes: &["Olmo2ForCausalLM", "Olmo2Model"], reads_sliding_window: false, describe };

fn describe(config: &mut Config) -> Result<Description> {
    config.add_defaults(json!({"vocab_size": 50304, "rms_norm_eps": 1e-5}));
    let mut model = llama::base(config)?;
    llama::add_biases(&mut model, config.get("attention_bias")?, false);

    let hidden = config.size("hidden_size")?;
    let heads = config.grouped_heads()?;
    for layer in &mut model.layers {
        layer.attention_mut().norms = llama::qk_norms(config, heads.queries * heads.size, heads.kv * heads.size)?;
        layer.mixer.norm_before = None;
        layer.mixer.norm_after = Some(llama::norm(config, "post_attention_layernorm", hidden)?);
        layer.mlp.norm_before = None;
        layer.mlp.norm_after = Some(llama::norm(config, "post_feedforward_layernorm", hidden)?);
    }
    Ok(model)
}
