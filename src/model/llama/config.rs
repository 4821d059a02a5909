//! The `config.json` of Llama, Qwen2 and Qwen3, with transformers' defaults.

use serde::Deserialize;
use serde_json::{Value, json};

use super::rope::Rope;
use crate::backend::{Activation, AttentionShape, KvFormat};
use crate::checkpoint::config::{Json, is_on};
use crate::error::{Result, fail};
use crate::model::Shape;
use crate::model::config::{Window, activation, check_sizes, deserialize, refuse_other_classes};

const GENERATORS: [&str; 7] = [
    "LlamaForCausalLM",
    "LLaMAForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "LlamaModel",
    "Qwen2Model",
    "Qwen3Model",
];

#[derive(Debug, Clone, Deserialize)]
pub struct Config {
    pub model_type: String,
    vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    hidden_act: String,
    pub rms_norm_eps: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    #[serde(skip)]
    rope: Rope,
}

/// The optional parts of a layer.
#[derive(Clone, Copy)]
pub struct Parts {
    pub qkv_bias: bool,
    pub o_bias: bool,
    pub mlp_bias: bool,
    pub qk_norms: bool,
}

impl Config {
    pub fn parse(mut json: Json) -> Result<Self> {
        refuse_other_classes(&json, &GENERATORS)?;
        fill_in_defaults(&mut json);
        let config = Self { rope: Rope::parse(&json)?, ..deserialize(json)? };
        let AttentionShape { layers, heads, kv_heads, head_size, .. } = config.attention();
        check_sizes(&[
            ("vocab_size", config.vocab_size),
            ("hidden_size", config.hidden_size),
            ("intermediate_size", config.intermediate_size),
            ("num_hidden_layers", layers),
            ("num_attention_heads", heads),
            ("num_key_value_heads", kv_heads),
            ("head_dim", head_size),
            ("num_attention_heads times head_dim", heads.saturating_mul(head_size)),
            ("max_position_embeddings", config.max_position_embeddings),
        ])?;
        if !heads.is_multiple_of(kv_heads) {
            fail!(Model, "num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})");
        }
        if !head_size.is_multiple_of(2) {
            fail!(Model, "head_dim must be even, not {head_size}");
        }
        config.activation().and(config.frequencies()).map(|_| config)
    }

    fn attention(&self) -> AttentionShape {
        let heads = self.num_attention_heads;
        let usual_size = if self.model_type == "qwen3" { 128 } else { self.hidden_size / heads.max(1) };
        let (kv_heads, head_size) = (self.num_key_value_heads.unwrap_or(heads), self.head_dim.unwrap_or(usual_size));
        AttentionShape { layers: self.num_hidden_layers, heads, kv_heads, head_size, kv: KvFormat::F32 }
    }

    pub fn parts(&self) -> Parts {
        let &Self { attention_bias: bias, mlp_bias, .. } = self;
        match &*self.model_type {
            "qwen2" => Parts { qkv_bias: true, o_bias: false, mlp_bias: false, qk_norms: false },
            "qwen3" => Parts { qkv_bias: bias, o_bias: bias, mlp_bias: false, qk_norms: true },
            _ => Parts { qkv_bias: bias, o_bias: bias, mlp_bias, qk_norms: false },
        }
    }

    pub fn activation(&self) -> Result<Activation> {
        activation("hidden_act", &self.hidden_act)
    }

    pub fn frequencies(&self) -> Result<Vec<f32>> {
        self.rope.frequencies(self.attention().head_size)
    }

    pub fn shape(&self) -> Shape {
        let (attention, width, inner, has) = (self.attention(), self.hidden_size, self.intermediate_size, self.parts());
        let [q, kv] = [attention.heads, attention.kv_heads].map(|heads| heads * attention.head_size);
        let optional = [
            (has.qkv_bias, q + 2 * kv),
            (has.o_bias, width),
            (has.mlp_bias, 2 * inner + width),
            (has.qk_norms, 2 * attention.head_size),
        ];
        let layer = (2 * q + 2 * kv + 3 * inner + 2) * width
            + optional.iter().map(|&(has, size)| usize::from(has) * size).sum::<usize>();
        let tables = self.vocab_size * if self.tie_word_embeddings { 1 } else { 2 };
        let parameters = layer.saturating_mul(attention.layers).saturating_add((tables + 1) * width);
        Shape { vocabulary: self.vocab_size, context: self.max_position_embeddings, width, attention, parameters }
    }
}

fn fill_in_defaults(json: &mut Json) {
    let (vocabulary, inner, context) =
        if json["model_type"] == "llama" { (32_000, 11_008, 2048) } else { (151_936, 22_016, 32_768) };
    let defaults = [
        ("vocab_size", json!(vocabulary)),
        ("hidden_size", json!(4096)),
        ("intermediate_size", json!(inner)),
        ("num_hidden_layers", json!(32)),
        ("num_attention_heads", json!(32)),
        ("max_position_embeddings", json!(context)),
        ("hidden_act", json!("silu")),
        ("rms_norm_eps", json!(1e-6)),
    ];
    for (option, default) in defaults {
        if json.get(option).is_none_or(Value::is_null) {
            json.insert(option.into(), default);
        }
    }
}

/// Qwen has a window only with `use_sliding_window`, and without `layer_types` only from layer `max_window_layers` on.
pub fn qwen_window(mut json: Json) -> Result<Option<Window>> {
    fill_in_defaults(&mut json);
    let count = |option: &str| json.get(option).and_then(Value::as_u64);
    let reaches_a_layer =
        is_on(&json, "layer_types") || count("max_window_layers").or(Some(28)) < count("num_hidden_layers");
    if is_on(&json, "use_sliding_window") && reaches_a_layer {
        json.entry("sliding_window").or_insert(4096.into());
    } else {
        json.remove("sliding_window");
    }
    json.remove("attention_chunk_size");
    Window::of(&json)
}
