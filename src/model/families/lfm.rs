//! LFM2 (Liquid AI, 2025), which LFM2.5 is too: Qwen3 with a short convolution in place of most attention. LFM3 adds
//! windows, a gate for each head, and a norm after each branch.

use serde_json::json;

use super::{Family, llama};
use crate::checkpoint::config::Json;
use crate::error::{Result, fail};
use crate::model::config::{Config, check_size, require_window};
use crate::model::description::{Description, Layer, Mixer};
use crate::model::recurrent::{Convolution, Recurrent, Rule};
use crate::model::rope::{Rope, RopeOptions};
use crate::model::weights::Linear;

pub const LFM2: Family = Family {
    model_type: "lfm2",
    classes: &["Lfm2ForCausalLM", "LFM2ForCausalLM", "Lfm2Model"],
    reads_sliding_window: true,
    describe: lfm2,
};
pub const LFM3: Family = Family {
    model_type: "lfm3",
    classes: &["Lfm3ForCausalLM", "Lfm3Model"],
    reads_sliding_window: true,
    describe: lfm3,
};

const CONV: &str = "conv";
const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

fn lfm2(config: &mut Config) -> Result<Description> {
    config.prefer("tie_embedding", "tie_word_embeddings");
    config.prefer("block_ff_dim", "intermediate_size");
    config.remove("rms_norm_eps");
    config.add_defaults(json!({
        "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_hidden_layers": 32,
        "num_key_value_heads": 8, "rope_theta": 1e6, "conv_L_cache": 3, "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1, "block_auto_adjust_ff_dim": true,
    }));
    let ropes = |config: &Config, head_size| Ok(vec![RopeOptions::read(config)?.for_whole_heads(head_size)?]);
    let mut model = base(config, lfm2_mlp_size, ropes)?;
    let kinds = config.layer_types(&[CONV, FULL])?;
    let attending: Option<Vec<usize>> = config.optional("full_attn_idxs")?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        layer.mixer.output.parts[0].0 = "self_attn.out_proj";
        for (norm, name) in
            layer.attention_mut().norms.iter_mut().flatten().zip(["self_attn.q_layernorm", "self_attn.k_layernorm"])
        {
            norm.name = Some(name);
        }
        let is_unlisted = attending.as_ref().is_some_and(|layers| !layers.contains(&index));
        if kinds.as_ref().map_or(is_unlisted, |kinds| kinds[index] == CONV) {
            make_convolution(config, layer)?;
        }
    }
    Ok(model)
}

/// The option is the size of an MLP without a gate that would have as many weights.
fn lfm2_mlp_size(config: &Config) -> Result<usize> {
    let size = config.size("intermediate_size")?;
    if !config.get("block_auto_adjust_ff_dim")? {
        return Ok(size);
    }
    let Some(multiplier) = config.optional::<f64>("block_ffn_dim_multiplier")? else {
        return check_size("two thirds of intermediate_size", 2 * size / 3);
    };
    let scaled = (multiplier * (2 * size / 3) as f64) as usize;
    let scaled = check_size("intermediate_size times block_ffn_dim_multiplier", scaled)?;
    Ok(scaled.next_multiple_of(config.size("block_multiple_of")?))
}

fn lfm3(config: &mut Config) -> Result<Description> {
    config.add_defaults(json!({
        "vocab_size": 128000, "hidden_size": 2048, "intermediate_size": 7680, "num_hidden_layers": 24,
        "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128, "conv_L_cache": 7,
        "sliding_window": 256, "use_sandwich_norm": true, "use_attention_gate": true,
        "rope_parameters": {
            FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
            SLIDING: {"rope_theta": 1e4},
        },
    }));
    let mut model = base(config, |config| config.size("intermediate_size"), lfm3_ropes)?;
    llama::add_biases(&mut model, config.get("attention_bias")?, false);
    let kinds = config.layer_types(&[CONV, FULL, SLIDING])?;
    let usual_kind = |index: usize| if index == 0 { CONV } else { [SLIDING, CONV, FULL, CONV][index % 4] };
    let kind = |index: usize| kinds.as_ref().map_or(usual_kind(index), |kinds| &kinds[index]);
    let window = |index| if kind(index) == SLIDING { require_window(config.window()?) } else { Ok(None) };
    model.set_windows((0..config.layer_count()?).map(window).collect::<Result<Vec<_>>>()?);

    let (hidden, heads) = (config.size("hidden_size")?, config.grouped_heads()?);
    for (index, layer) in model.layers.iter_mut().enumerate() {
        if config.get("use_sandwich_norm")? {
            layer.mixer.norm_after = Some(llama::norm(config, "post_operator_norm", hidden)?);
            layer.mlp.norm_after = Some(llama::norm(config, "post_ffn_norm", hidden)?);
        }
        if config.get("use_attention_gate")? {
            layer.attention_mut().gate = Some(Linear::new("self_attn.g_proj", hidden, heads.queries).exact());
        }
        match kind(index) {
            CONV => make_convolution(config, layer)?,
            other => layer.attention_mut().rope = Some(usize::from(other == SLIDING)),
        }
    }
    Ok(model)
}

/// For the layers without a window, and for those with one.
fn lfm3_ropes(config: &Config, head_size: usize) -> Result<Vec<Rope>> {
    let by_kind: Json = config.get("rope_parameters")?;
    if !by_kind.values().any(|options| options.is_object()) {
        fail!(Model, "rope_parameters must have an object for {FULL} and one for {SLIDING}");
    }
    let rope = |kind| RopeOptions::for_kind_of_layer(config, kind, 1e6)?.for_whole_heads(head_size);
    Ok(vec![rope(FULL)?, rope(SLIDING)?])
}

/// What both have in common, with attention in every layer.
fn base(
    config: &mut Config,
    mlp_size: impl FnOnce(&Config) -> Result<usize>,
    ropes: impl FnOnce(&Config, usize) -> Result<Vec<Rope>>,
) -> Result<Description> {
    config.remove("hidden_act");
    config.set_spellings(&[("rms_norm_eps", "norm_eps")]);
    config.add_defaults(json!({
        "max_position_embeddings": 128000, "rms_norm_eps": 1e-5, "tie_word_embeddings": true, "conv_bias": false,
    }));
    let mut model = llama::base_with(config, ropes)?;
    let (hidden, head_size, mlp_size) = (config.size("hidden_size")?, config.grouped_heads()?.size, mlp_size(config)?);
    model.head.norm = Some(llama::norm(config, "embedding_norm", hidden)?);
    for layer in &mut model.layers {
        layer.mixer.norm_before = Some(llama::norm(config, "operator_norm", hidden)?);
        layer.attention_mut().norms = llama::qk_norms(config, head_size, head_size)?;
        layer.mlp.norm_before = Some(llama::norm(config, "ffn_norm", hidden)?);
        layer.mlp.body.input = Linear::joined(hidden, &[("feed_forward.w1", mlp_size), ("feed_forward.w3", mlp_size)]);
        layer.mlp.output = Linear::new("feed_forward.w2", mlp_size, hidden);
    }
    Ok(model)
}

fn make_convolution(config: &Config, layer: &mut Layer) -> Result<()> {
    let (hidden, has_bias) = (config.size("hidden_size")?, config.get("conv_bias")?);
    let convolution = Convolution { name: "conv.conv", channels: hidden, taps: config.taps("conv_L_cache")?, has_bias };
    let input = Linear::new("conv.in_proj", hidden, 3 * hidden).biased(has_bias);
    layer.mixer.body = Mixer::Recurrent(Recurrent { input, rates: None, rule: Rule::ShortConvolution(convolution) });
    layer.mixer.output = Linear::new("conv.out_proj", hidden, hidden).biased(has_bias);
    Ok(())
}
