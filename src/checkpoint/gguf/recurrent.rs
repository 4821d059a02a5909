//! The options of the families with recurrent layers.

use serde_json::{Value, json};

use super::Gguf;
use super::family::in_layer;
use crate::checkpoint::config::is_truthy;
use crate::error::{Result, fail};

impl Gguf {
    pub(super) fn lfm(&self) -> Result<Value> {
        let path = self.path().display();
        if self.option("attention.causal").is_some_and(|is_causal| is_causal == false) {
            fail!(Model, "{path} reads in both directions, and so does not generate text");
        }
        let is_lfm2 = self.architecture() == "lfm2";
        if is_lfm2 && self.option("attention.sliding_window").is_some_and(is_truthy) {
            fail!(Model, "{path} is an LFM2 with a sliding window, which is not supported; use one without");
        }
        let (with_windows, ropes) = self.kinds_of_layer()?;
        // A layer without heads of keys is a convolution.
        let kv_heads = self.by_layer("attention.head_count_kv")?;
        let kind = |(layer, heads): (usize, &Value)| match with_windows.as_ref().and_then(|kinds| kinds.get(layer)) {
            _ if !is_truthy(heads) => "conv",
            kind => kind.map_or("full_attention", |kind| kind),
        };
        let mut options = json!({
            "layer_types": (kv_heads.len() > 1).then(|| kv_heads.iter().enumerate().map(kind).collect::<Vec<_>>()),
            "num_key_value_heads": kv_heads.iter().find(|heads| is_truthy(heads)),
            "block_auto_adjust_ff_dim": false,
            "attention_bias": self.any_layer_has("attn_q.bias"),
            "conv_bias": self.any_layer_has("shortconv.conv.bias"),
            "use_sandwich_norm": self.any_layer_has("post_ffw_norm.weight"),
            "use_attention_gate": self.any_layer_has("attn_gate.weight"),
        });
        if !is_lfm2 {
            options["rope_parameters"] = ropes;
        }
        Ok(options)
    }

    pub(super) fn qwen35(&self) -> Result<Value> {
        if self.value("prism.hadamard.version").is_some() {
            fail!(Model, "{} has rotated weights, which is not supported; use another file", self.path().display());
        }
        let kind = |recurs: &Value| if is_truthy(recurs) { "linear_attention" } else { "full_attention" };
        let kinds: Vec<_> = self.by_layer("attention.recurrent_layers")?.iter().map(kind).collect();
        let value_size = || self.count("ssm.inner_size")?.checked_div(self.count("ssm.time_step_rank")?);
        Ok(json!({
            "num_hidden_layers": self.layers_without_guessing(),
            "layer_types": (!kinds.is_empty()).then_some(kinds),
            "linear_value_head_dim": value_size(),
            "attention_bias": self.any_layer_has("attn_q.bias"),
            // The converter reordered the heads of values. That cannot be undone within the blocks of a quantized row.
            "gguf_head_order": self.count("ssm.time_step_rank") != self.count("ssm.group_count"),
        }))
    }

    /// Qwen3.5's last layers may serve only to guess further tokens.
    fn layers_without_guessing(&self) -> Option<usize> {
        self.count("block_count")?.checked_sub(self.count("nextn_predict_layers").unwrap_or(0))
    }

    pub(super) fn is_of_guessing_layer(&self, tensor: &str) -> bool {
        let guessing = self.layers_without_guessing().zip(self.count("block_count"));
        in_layer(tensor).zip(guessing).is_some_and(|((layer, _), (first, end))| (first..end).contains(&layer))
    }

    fn any_layer_has(&self, tensor: &str) -> bool {
        self.tensor_infos().any(|(_, info)| in_layer(&info.name).is_some_and(|(_, within)| within == tensor))
    }
}
