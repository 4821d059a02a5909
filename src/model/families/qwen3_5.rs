//! Qwen3.5: Qwen3 with gated DeltaNet in three layers of four. The others gate their attention, and turn only a quarter
//! of each head.

use serde_json::json;

use super::{Family, llama};
use crate::backend::DeltaHeads;
use crate::checkpoint::config::is_on;
use crate::error::{Result, fail};
use crate::model::config::{Config, check_size};
use crate::model::description::{Description, Layer, Mixer};
use crate::model::recurrent::{Convolution, Recurrent, Rule};
use crate::model::rope::RopeOptions;
use crate::model::weights::{Linear, Order};

pub const TEXT: Family = Family {
    model_type: "qwen3_5_text",
    classes: &["Qwen3_5ForCausalLM", "Qwen3_5TextModel"],
    reads_sliding_window: true,
    describe,
};
pub const MULTIMODAL: Family = Family {
    model_type: "qwen3_5",
    classes: &["Qwen3_5ForConditionalGeneration", "Qwen3_5Model"],
    reads_sliding_window: true,
    describe: |config| {
        // The class for text reads this option inside, and the multimodal class outside.
        let inside = config.given().get("text_config").and_then(|inside| inside.as_object());
        let is_tied_inside = inside.is_some_and(|inside| is_on(inside, "tie_word_embeddings"));
        config.enter_text_model()?;
        let mut model = describe(config)?;
        model.head.is_tied |= is_tied_inside;
        Ok(model)
    },
};

const LINEAR: &str = "linear_attention";

fn describe(config: &mut Config) -> Result<Description> {
    config.add_defaults(json!({
        "vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "gguf_head_order": false,
    }));
    // A token has three positions, for time, height and width. In text they are equal, and so act as one.
    let ropes = |config: &Config, head_size| Ok(vec![RopeOptions::read(config)?.for_part_of_heads(head_size)?]);
    let mut model = llama::base_with(config, ropes)?;
    let has_bias = config.get("attention_bias")?;
    llama::add_biases(&mut model, has_bias, false);
    let (hidden, heads) = (config.size("hidden_size")?, config.grouped_heads()?);
    let (kinds, interval) = (config.layer_types(&[LINEAR, "full_attention"])?, config.size("full_attention_interval")?);
    for (index, layer) in model.layers.iter_mut().enumerate() {
        let attention = layer.attention_mut();
        attention.norms = llama::qk_norms(config, heads.size, heads.size)?;
        attention.qkv.order = Order::QueriesBesideGates(heads.size);
        let gate = Linear::new("self_attn.q_proj", hidden, heads.queries * heads.size);
        attention.gate = Some(gate.biased(has_bias).stored(Order::GatesBesideQueries(heads.size)));
        if kinds.as_ref().map_or(!(index + 1).is_multiple_of(interval), |kinds| kinds[index] == LINEAR) {
            make_delta_net(config, layer)?;
        }
    }
    model.add_one_to_gains();
    Ok(model)
}

fn make_delta_net(config: &Config, layer: &mut Layer) -> Result<()> {
    let (hidden, heads) = (config.size("hidden_size")?, delta_heads(config)?);
    let (channels, outputs) = (heads.channels(), heads.values * heads.value_size);
    let taps = config.taps("linear_conv_kernel_dim")?;
    let rates = [("linear_attn.in_proj_b", heads.values), ("linear_attn.in_proj_a", heads.values)];
    layer.mixer.body = Mixer::Recurrent(Recurrent {
        input: Linear::joined(hidden, &[("linear_attn.in_proj_qkv", channels), ("linear_attn.in_proj_z", outputs)]),
        rates: Some(Linear::joined(hidden, &rates).exact()),
        rule: Rule::GatedDelta {
            heads,
            convolution: Convolution { name: "linear_attn.conv1d", channels, taps, has_bias: false },
            activation: config.activation("hidden_act")?,
            log_decay_rates: "linear_attn.A_log",
            step_biases: "linear_attn.dt_bias",
            norm: llama::norm(config, "linear_attn.norm", heads.value_size)?,
        },
    });
    layer.mixer.output = Linear::new("linear_attn.out_proj", outputs, hidden);
    Ok(())
}

fn delta_heads(config: &Config) -> Result<DeltaHeads> {
    let (keys, key_size) = (config.size("linear_num_key_heads")?, config.size("linear_key_head_dim")?);
    let (values, value_size) = (config.size("linear_num_value_heads")?, config.size("linear_value_head_dim")?);
    check_size("linear_num_value_heads times linear_key_head_dim", values * key_size)?;
    check_size("linear_num_value_heads times linear_value_head_dim", values * value_size)?;
    if !values.is_multiple_of(keys) {
        fail!(Model, "linear_num_value_heads ({values}) must be a multiple of linear_num_key_heads ({keys})");
    }
    Ok(DeltaHeads { keys, key_size, values, value_size, take_keys_in_turn: config.get("gguf_head_order")? })
}
