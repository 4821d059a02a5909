//! Mistral (Jiang et al., 2023): Llama with a sliding window.

use serde_json::json;

use super::{Family, llama};
use crate::error::Result;
use crate::model::config::Config;
use crate::model::description::Description;

pub const FAMILY: Family = Family {
    model_type: "mistral",
    classes: &["MistralForCausalLM", "MistralModel"],
    reads_sliding_window: true,
    describe,
};

fn describe(config: &mut Config) -> Result<Description> {
    config.add_defaults(json!({
        "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096,
    }));
    let mut model = llama::base(config)?;
    model.set_windows(config.windows(config.window()?, |_| true)?);
    Ok(model)
}
