//! GPT-2 (Radford et al., 2019): learned positions, layer norms, and a bias in every projection.

use serde_json::json;

use super::Family;
use crate::error::Result;
use crate::model::config::Config;
use crate::model::description::{Branch, Description, Embedding, Head, Layer, Mixer, Mlp, SelfAttention};
use crate::model::weights::{Linear, Naming, Norm, Order, Table};

pub const FAMILY: Family = Family {
    model_type: "gpt2",
    classes: &["GPT2LMHeadModel", "GPT2DoubleHeadsModel", "GPT2Model"],
    reads_sliding_window: false,
    describe,
};

pub const SPELLINGS: [(&str, &str); 4] = [
    ("hidden_size", "n_embd"),
    ("max_position_embeddings", "n_positions"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
];

fn describe(config: &mut Config) -> Result<Description> {
    config.set_spellings(&SPELLINGS);
    config.add_defaults(json!({"scale_attn_by_inverse_layer_idx": false}));
    config.refuse(&["pruned_heads"])?;
    let mut model = base(config, "n_inner", Order::InputsFirst)?;
    let by_size = if config.get("scale_attn_weights")? { (config.equal_heads()?.size as f32).sqrt() } else { 1.0 };
    for (depth, layer) in (1..).zip(&mut model.layers) {
        let by_depth = if config.get("scale_attn_by_inverse_layer_idx")? { depth as f32 } else { 1.0 };
        layer.attention_mut().scale = 1.0 / (by_size * by_depth);
    }
    Ok(model.with_released_arithmetic())
}

/// What GPT-2 and its descendants have in common. `mlp_size` is the name of that option.
pub fn base(config: &mut Config, mlp_size: &str, order: Order) -> Result<Description> {
    config.add_defaults(json!({
        "vocab_size": 50257, "max_position_embeddings": 1024, "hidden_size": 768, "num_hidden_layers": 12,
        "num_attention_heads": 12, "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": true, "tie_word_embeddings": true,
    }));
    let hidden = config.size("hidden_size")?;
    let inner = config.optional_size(mlp_size)?.unwrap_or(4 * hidden);
    let context = config.size("max_position_embeddings")?;
    let epsilon = config.get("layer_norm_epsilon")?;
    let norm = |name| Norm::layer(name, hidden, epsilon);
    let linear = |name, inputs, outputs| Linear::new(name, inputs, outputs).biased(true).stored(order);

    let attention = SelfAttention::new(config.equal_heads()?, linear("attn.c_attn", hidden, 3 * hidden));
    let activation = config.activation("activation_function")?;
    let mlp = Mlp { input: linear("mlp.c_fc", hidden, inner), activation, is_gated: false };
    let layer = Layer::new(
        Branch::new(norm("ln_1"), Mixer::Attention(attention), linear("attn.c_proj", hidden, hidden)),
        Branch::new(norm("ln_2"), mlp, linear("mlp.c_proj", inner, hidden)),
    );
    Ok(Description {
        naming: Naming { prefixes: ["transformer.", ""], layers: "h" },
        context,
        embedding: Embedding {
            positions: Some((Table { name: "wpe", rows: context, size: hidden }, 0)),
            ..Embedding::new(Table { name: "wte", rows: config.size("vocab_size")?, size: hidden })
        },
        ropes: Vec::new(),
        layers: vec![layer; config.layer_count()?],
        head: Head::new(norm("ln_f"), config.get("tie_word_embeddings")?),
    })
}
