//! The `config.json` that a GGUF file was made from, as far as its metadata and its shapes tell.

use serde_json::{Value, json};

use super::Gguf;
use super::header::Header;
use crate::checkpoint::config::{Json, is_truthy};
use crate::error::{Result, fail};

/// The tensors that hold RoPE's options and no weights. Each has a divisor for each of a head's frequencies.
pub const ROPE_TENSORS: [&str; 3] = ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];

impl Gguf {
    pub(super) fn architecture(&self) -> &str {
        self.text("general.architecture").unwrap_or_default()
    }

    /// A key of the architecture's own, such as `block_count`.
    pub(super) fn option(&self, key: &str) -> Option<&Value> {
        self.value(&format!("{}.{key}", self.architecture()))
    }

    pub(super) fn count(&self, key: &str) -> Option<usize> {
        self.option(key)?.as_u64()?.try_into().ok()
    }

    /// The values of a key that may be one for all layers, or a list with one for each.
    pub(super) fn by_layer(&self, key: &str) -> Result<Vec<Value>> {
        match self.option(key) {
            Some(for_all) => Ok(vec![for_all.clone()]),
            None => self.list(&format!("{}.{key}", self.architecture()), Header::values),
        }
    }

    pub(super) fn head_size(&self) -> Option<usize> {
        let usual = || self.count("embedding_length")?.checked_div(self.count("attention.head_count")?);
        self.count("attention.key_length").or_else(usual)
    }

    pub(super) fn model_config(&self) -> Result<Json> {
        let (family, architecture) = (self.family()?, self.architecture());
        let Some(&[vocabulary, _]) = self.shape_of("token_embd.weight") else {
            fail!(Model, "{} holds no weights, so it can only serve as a tokenizer", self.path().display());
        };
        let mut config = Json::new();
        for (key, option) in family.required_options.iter().copied().flatten() {
            let Some(value) = self.option(key) else {
                return Err(self.damaged(format!("it has no single number for {architecture}.{key}")));
            };
            config.insert((*option).into(), value.clone());
        }
        for &(key, option) in family.more_options {
            config.extend(self.option(key).map(|value| (option.into(), value.clone())));
        }

        // For several families the converter writes a wrong size of the MLP, so that comes from a shape.
        let mlp_size = self.shape_of("blk.0.ffn_down.weight").and_then(<[_]>::last);
        let has = |tensor: &str| self.shape_of(tensor).is_some();
        let common = json!({
            "model_type": family.model_type, "vocab_size": vocabulary, "tie_word_embeddings": !has("output.weight"),
        });
        let sizes = match architecture {
            "gpt2" | "starcoder" => json!({"n_inner": mlp_size}),
            _ => json!({
                "intermediate_size": mlp_size,
                "num_key_value_heads": self.by_layer("attention.head_count_kv")?.first(),
                "head_dim": self.head_size(),
                "attention_bias": has("blk.0.attn_q.bias") || has("blk.0.attn_qkv.bias"),
                "mlp_bias": has("blk.0.ffn_up.bias"),
                "sliding_window": self.option("attention.sliding_window"),
                "rope_parameters": self.rope()?,
            }),
        };
        for options in [common, sizes, self.family_options()?] {
            config.extend(options.as_object().cloned().unwrap_or_default());
        }
        Ok(config)
    }

    /// The options that only this family has.
    fn family_options(&self) -> Result<Value> {
        let path = self.path().display();
        Ok(match self.architecture() {
            "gemma3" => self.gemma3()?,
            "gemma4" => self.gemma4()?,
            "lfm2" | "lfm3" => self.lfm()?,
            "qwen35" => self.qwen35()?,
            "phi3" => json!({"original_max_position_embeddings": self.option("rope.scaling.original_context_length")}),
            "smollm3" => {
                let has_rope = self.by_layer("attention.rope_pattern")?;
                let listed: Vec<_> = has_rope.iter().map(|has| u8::from(is_truthy(has))).collect();
                json!({"no_rope_layers": (!listed.is_empty()).then_some(listed), "sliding_window": null})
            }
            // llama.cpp reads this key as whether Granite has positions at all.
            "granite" if self.option("rope.scaling.finetuned").is_some_and(|has_rope| has_rope == false) => {
                fail!(
                    Model,
                    "{path} is a Granite without rotary positions, which is not supported in GGUF; use its folder"
                )
            }
            "olmo2" if self.option("attention.sliding_window").is_some_and(is_truthy) => {
                fail!(Model, "{path} has a sliding window, as OLMo 3 does, which is not supported; use OLMo 2")
            }
            _ => json!({}),
        })
    }

    /// `layer_types` and `rope_parameters` of a model with both full and sliding attention. The types are `None` unless
    /// the file lists them layer by layer.
    pub(super) fn kinds_of_layer(&self) -> Result<(Option<Vec<&'static str>>, Value)> {
        let kind = |slides: &Value| if is_truthy(slides) { "sliding_attention" } else { "full_attention" };
        let pattern = self.by_layer("attention.sliding_window_pattern")?;
        let is_listed = !pattern.is_empty() && self.option("attention.sliding_window_pattern").is_none();
        let sliding_rope = json!({"rope_theta": self.option("rope.freq_base_swa")});
        let ropes = json!({"full_attention": self.rope()?, "sliding_attention": sliding_rope});
        Ok((is_listed.then(|| pattern.iter().map(kind).collect()), ropes))
    }

    fn gemma3(&self) -> Result<Value> {
        let (layer_types, ropes) = self.kinds_of_layer()?;
        // The file does not say how scores are scaled. As in llama.cpp, the one exception is known by its depth.
        let is_27b = self.option("block_count").is_some_and(|layers| layers == 62);
        let scalar = if is_27b { Some(168) } else { self.head_size() };
        Ok(json!({"layer_types": layer_types, "rope_parameters": ropes, "query_pre_attn_scalar": scalar}))
    }

    fn gemma4(&self) -> Result<Value> {
        let (layer_types, ropes) = self.kinds_of_layer()?;
        let first_of = |kind: &str| layer_types.iter().flatten().position(|&own| own == kind).unwrap_or(0);
        let kv_heads = self.by_layer("attention.head_count_kv")?;
        let kv_heads = |kind: &str| kv_heads.get(first_of(kind)).or(kv_heads.first());
        let own_heads = json!({"head_dim": self.head_size(), "num_key_value_heads": kv_heads("full_attention")});
        let full_layers = layer_types.iter().flatten().enumerate().filter(|&(_, &kind)| kind == "full_attention");
        let mlp_sizes = self.by_layer("feed_forward_length")?;
        Ok(json!({
            "head_dim": self.option("attention.key_length_swa"),
            "num_key_value_heads": kv_heads("sliding_attention"),
            "per_layer_config": Json::from_iter(full_layers.map(|(layer, _)| (layer.to_string(), own_heads.clone()))),
            "attention_k_eq_v": self.shape_of(&format!("blk.{}.attn_v.weight", first_of("full_attention"))).is_none(),
            "use_double_wide_mlp": mlp_sizes.first() != mlp_sizes.last(),
            "vocab_size_per_layer_input": self.shape_of("per_layer_token_embd.weight").map(|shape| shape[0]),
            "layer_types": layer_types,
            "rope_parameters": ropes,
        }))
    }

    fn rope(&self) -> Result<Value> {
        let head_size = self.head_size().unwrap_or(0) as u64;
        let rotated = self.option("rope.dimension_count").and_then(Value::as_u64).unwrap_or(head_size);
        if rotated != head_size && !["gptneox", "phi3", "qwen35"].contains(&self.architecture()) {
            fail!(Model, "{} rotates only part of each head, which is not supported", self.path().display());
        }
        let [divisors, short_factors, long_factors] = ROPE_TENSORS.map(|name| self.rope_factors(name, rotated / 2));
        let long_factors = long_factors?;
        let scaling = |key: &str| self.option(&format!("rope.scaling.{key}"));
        let factor =
            scaling("factor").or(self.option("rope.scale_linear")).filter(|factor| factor.as_f64() != Some(0.0));
        let kind = match scaling("type").and_then(Value::as_str) {
            _ if long_factors.is_some() && self.architecture() == "phi3" => "longrope",
            None | Some("linear") if factor.is_some() => "linear",
            None | Some("linear" | "none") => "default",
            Some(other) => other,
        };
        if kind == "longrope" && scaling("original_context_length").is_none() {
            return Err(self.damaged("it does not say at which length LongRoPE switches"));
        }
        if long_factors.is_some() && kind != "longrope" {
            fail!(Model, "{} has factors for LongRoPE, but says that it does not use it", self.path().display());
        }
        Ok(json!({
            "rope_type": kind,
            "rope_theta": self.option("rope.freq_base"),
            // Adding a half keeps `factor * head_size` from being rounded down to one element less.
            "partial_rotary_factor": if rotated == head_size { 1.0 } else { (rotated as f64 + 0.5) / head_size as f64 },
            "factor": factor,
            "original_max_position_embeddings": scaling("original_context_length"),
            "attention_factor": scaling(if kind == "yarn" { "yarn_attn_factor" } else { "attn_factor" }),
            "beta_fast": scaling("yarn_beta_fast"),
            "beta_slow": scaling("yarn_beta_slow"),
            "truncate": scaling("yarn_truncate"),
            "short_factor": short_factors?,
            "long_factor": long_factors,
            "gguf_divisors": divisors?,
        }))
    }

    fn rope_factors(&self, name: &str, pairs: u64) -> Result<Option<Vec<f32>>> {
        let Some((part, info)) = self.tensor_info(name) else { return Ok(None) };
        match self.tensor(part, info)? {
            numbers if numbers.element_count() as u64 == pairs => Ok(Some(numbers.to_vec())),
            _ => Err(self.damaged(format!("{name} does not fit its heads"))),
        }
    }
}
