//! StarCoder and SantaCoder (Li et al., 2023): GPT-2 with one head of keys and values for all queries.

use serde_json::json;

use super::{Family, gpt2};
use crate::error::Result;
use crate::model::config::Config;
use crate::model::description::Description;
use crate::model::weights::{Linear, Order};

pub const FAMILY: Family = Family {
    model_type: "gpt_bigcode",
    classes: &["GPTBigCodeForCausalLM", "GPTBigCodeModel"],
    reads_sliding_window: false,
    describe,
};

fn describe(config: &mut Config) -> Result<Description> {
    config.set_spellings(&gpt2::SPELLINGS);
    config.add_defaults(json!({"multi_query": true}));
    let mut model = gpt2::base(config, "n_inner", Order::OutputsFirst)?;
    let hidden = config.size("hidden_size")?;
    for layer in &mut model.layers {
        let attention = layer.attention_mut();
        if config.get("multi_query")? {
            attention.heads.kv = 1;
            attention.qkv = Linear::new("attn.c_attn", hidden, hidden + 2 * attention.heads.size).biased(true);
        } else {
            attention.qkv.order = Order::ByHead(attention.heads.size);
        }
        if !config.get::<bool>("scale_attn_weights")? {
            attention.scale = 1.0;
        }
    }
    Ok(model)
}
