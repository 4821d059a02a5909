//! GPT-Neo (Black et al., 2021) and TinyStories: GPT-2 with a window in some layers, and with scores that are not scaled.

use serde::Deserialize;
use serde_json::json;

use super::{Family, gpt2};
use crate::error::{Result, fail};
use crate::model::config::Config;
use crate::model::description::Description;
use crate::model::weights::{Linear, Order};

pub const FAMILY: Family = Family {
    model_type: "gpt_neo",
    classes: &["GPTNeoForCausalLM", "GPTNeoModel"],
    reads_sliding_window: false,
    describe,
};

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Global,
    Local,
}

fn describe(config: &mut Config) -> Result<Description> {
    config.set_spellings(&[("num_attention_heads", "num_heads"), ("num_hidden_layers", "num_layers")]);
    config.add_defaults(json!({
        "max_position_embeddings": 2048, "hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 16,
        "attention_types": [[["global", "local"], 12]], "window_size": 256,
    }));
    let mut model = gpt2::base(config, "intermediate_size", Order::OutputsFirst)?;
    let hidden = config.size("hidden_size")?;
    let parts = ["attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"].map(|name| (name, hidden));
    for layer in &mut model.layers {
        layer.attention_mut().qkv = Linear::joined(hidden, &parts);
        layer.attention_mut().scale = 1.0;
        layer.mixer.output = Linear::new("attn.attention.out_proj", hidden, hidden).biased(true);
    }
    let window = config.size("window_size")?;
    model.set_windows(kinds(config)?.into_iter().map(|kind| (kind == Kind::Local).then_some(window)));
    Ok(model)
}

/// `attention_layers` lists the layers' kinds. It is made from `attention_types`: patterns, and how often each repeats.
fn kinds(config: &Config) -> Result<Vec<Kind>> {
    if let Some(kinds) = config.for_each_layer("attention_layers")? {
        return Ok(kinds);
    }
    let (patterns, layers) = (config.get::<Vec<(Vec<Kind>, usize)>>("attention_types")?, config.layer_count()?);
    let repeated =
        patterns.iter().flat_map(|(kinds, times)| kinds.iter().cycle().take(kinds.len().saturating_mul(*times)));
    let kinds: Vec<_> = repeated.copied().take(layers + 1).collect();
    if kinds.len() != layers {
        fail!(Model, "attention_types must give a kind for each layer, and num_layers is {layers}");
    }
    Ok(kinds)
}
