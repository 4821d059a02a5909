//! GPT-2's `config.json`, with transformers' defaults.

use serde::Deserialize;

use crate::backend::{Activation, AttentionShape, KvFormat};
use crate::checkpoint::config::Json;
use crate::error::{Result, fail};
use crate::model::Shape;
use crate::model::config::{activation, check_sizes, deserialize, refuse_options, refuse_other_classes};

const LANGUAGE_MODELS: [&str; 3] = ["GPT2LMHeadModel", "GPT2DoubleHeadsModel", "GPT2Model"];
const OTHER_SPELLINGS: [(&str, &str); 4] = [
    ("hidden_size", "n_embd"),
    ("max_position_embeddings", "n_positions"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
];

#[derive(Debug, Clone, Deserialize)]
#[serde(default)]
pub struct Config {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub n_embd: usize,
    pub n_layer: usize,
    pub n_head: usize,
    n_inner: Option<usize>,
    activation_function: String,
    pub layer_norm_epsilon: f32,
    scale_attn_weights: bool,
    scale_attn_by_inverse_layer_idx: bool,
    pub tie_word_embeddings: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: 50257,
            n_positions: 1024,
            n_embd: 768,
            n_layer: 12,
            n_head: 12,
            n_inner: None,
            activation_function: "gelu_new".into(),
            layer_norm_epsilon: 1e-5,
            scale_attn_weights: true,
            scale_attn_by_inverse_layer_idx: false,
            tie_word_embeddings: true,
        }
    }
}

impl Config {
    pub fn parse(mut json: Json) -> Result<Self> {
        refuse_options(&json, &["pruned_heads"])?;
        for (other, usual) in OTHER_SPELLINGS {
            json.remove(other).map(|value| json.insert(usual.into(), value));
        }
        refuse_other_classes(&json, &LANGUAGE_MODELS)?;
        let config: Self = deserialize(json)?;
        check_sizes(&[
            ("vocab_size", config.vocab_size),
            ("n_positions", config.n_positions),
            ("n_embd", config.n_embd),
            ("n_layer", config.n_layer),
            ("n_head", config.n_head),
            ("n_inner", config.n_inner.unwrap_or(1)),
        ])?;
        if !config.n_embd.is_multiple_of(config.n_head) {
            fail!(Model, "n_embd ({}) must be a multiple of n_head ({})", config.n_embd, config.n_head);
        }
        config.activation()?;
        Ok(config)
    }

    pub fn inner_width(&self) -> usize {
        self.n_inner.unwrap_or(4 * self.n_embd)
    }

    pub fn activation(&self) -> Result<Activation> {
        activation("activation_function", &self.activation_function)
    }

    pub fn attention_scale(&self, layer: usize) -> f32 {
        let by_size = if self.scale_attn_weights { ((self.n_embd / self.n_head) as f32).sqrt() } else { 1.0 };
        let by_depth = if self.scale_attn_by_inverse_layer_idx { (layer + 1) as f32 } else { 1.0 };
        1.0 / (by_size * by_depth)
    }

    pub fn shape(&self) -> Shape {
        let (width, inner, heads) = (self.n_embd, self.inner_width(), self.n_head);
        let layer = 4 * width * width + 2 * width * inner + 9 * width + inner;
        let tables = self.vocab_size * if self.tie_word_embeddings { 1 } else { 2 } + self.n_positions;
        Shape {
            vocabulary: self.vocab_size,
            context: self.n_positions,
            width,
            attention: AttentionShape {
                layers: self.n_layer,
                heads,
                kv_heads: heads,
                head_size: width / heads,
                kv: KvFormat::F32,
            },
            parameters: layer.saturating_mul(self.n_layer).saturating_add((tables + 2) * width),
        }
    }
}
