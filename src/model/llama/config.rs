//! The `config.json` of Llama, Qwen2 and Qwen3, with transformers' defaults.

use serde::Deserialize;
use serde_json::Value;

use super::rope::Rope;
use crate::backend::{Activation, AttentionShape};
use crate::error::{Result, fail};
use crate::model::Shape;
use crate::model::config::{Json, activation, check_sizes, deserialize, refuse_options, refuse_other_tasks};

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
    max_position_embeddings: Option<usize>,
    hidden_act: Option<String>,
    #[serde(default = "usual_epsilon")]
    pub rms_norm_eps: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
}

fn usual_epsilon() -> f32 {
    1e-6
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
    pub fn parse(json: Json) -> Result<Self> {
        refuse_options(&json, &["use_sliding_window", "rope_interleaved"])?;
        let mut kinds = json.get("layer_types").and_then(Value::as_array).into_iter().flatten();
        if let Some(other) = kinds.find(|kind| *kind != "full_attention") {
            fail!(Model, "{other} in layer_types is not supported; only full_attention is");
        }
        let generators = ["LlamaForCausalLM", "LLaMAForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"];
        refuse_other_tasks(&json, &[&generators[..], &["LlamaModel", "Qwen2Model", "Qwen3Model"]].concat())?;
        let config: Self = deserialize(json)?;
        let AttentionShape { layers, heads, kv_heads, head_size } = config.attention();
        check_sizes(&[
            ("vocab_size", config.vocab_size),
            ("hidden_size", config.hidden_size),
            ("intermediate_size", config.intermediate_size),
            ("num_hidden_layers", layers),
            ("num_attention_heads", heads),
            ("num_key_value_heads", kv_heads),
            ("head_dim", head_size),
            ("num_attention_heads times head_dim", heads.saturating_mul(head_size)),
            ("max_position_embeddings", config.context()),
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
        AttentionShape { layers: self.num_hidden_layers, heads, kv_heads, head_size }
    }

    fn context(&self) -> usize {
        self.max_position_embeddings.unwrap_or(if self.model_type == "llama" { 2048 } else { 32768 })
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
        activation("hidden_act", self.hidden_act.as_deref().unwrap_or("silu"))
    }

    pub fn frequencies(&self) -> Result<Vec<f32>> {
        let mut rope = self.rope_scaling.clone().or(self.rope_parameters.clone()).unwrap_or_default();
        rope.rope_theta = rope.rope_theta.or(self.rope_theta);
        rope.partial_rotary_factor = rope.partial_rotary_factor.or(self.partial_rotary_factor);
        rope.frequencies(self.attention().head_size)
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
        Shape { vocabulary: self.vocab_size, context: self.context(), width, attention, parameters }
    }
}
