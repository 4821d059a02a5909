//! How each family's configuration and tensors are spelled in GGUF, and how llama.cpp's converter changed them.

use serde_json::{Value, json};

use super::Gguf;
use crate::checkpoint::config::Json;
use crate::checkpoint::tensors::{HEAD, Tensor};
use crate::error::{Result, fail};

/// The tensor by which Llama 3 divides the frequencies of its rotary positions.
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// Each table pairs GGUF's word with that of transformers.
pub struct Family {
    names: &'static [&'static str],
    /// The keys that a file must have.
    options: &'static [(&'static str, &'static str)],
    modules: &'static [(&'static str, &'static str)],
    layers: &'static str,
    layer_modules: &'static [(&'static str, &'static str)],
}

const GPT2: Family = Family {
    names: &["gpt2"],
    options: &[
        ("context_length", "n_positions"),
        ("embedding_length", "n_embd"),
        ("block_count", "n_layer"),
        ("attention.head_count", "n_head"),
        ("attention.layer_norm_epsilon", "layer_norm_epsilon"),
    ],
    modules: &[
        ("token_embd", "transformer.wte"),
        ("position_embd", "transformer.wpe"),
        ("output_norm", "transformer.ln_f"),
    ],
    layers: "transformer.h",
    layer_modules: &[
        ("attn_norm", "ln_1"),
        ("attn_qkv", "attn.c_attn"),
        ("attn_output", "attn.c_proj"),
        ("ffn_norm", "ln_2"),
        ("ffn_up", "mlp.c_fc"),
        ("ffn_down", "mlp.c_proj"),
    ],
};

const LLAMA: Family = Family {
    names: &["llama", "qwen2", "qwen3"],
    options: &[
        ("context_length", "max_position_embeddings"),
        ("embedding_length", "hidden_size"),
        ("feed_forward_length", "intermediate_size"),
        ("block_count", "num_hidden_layers"),
        ("attention.head_count", "num_attention_heads"),
        ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ],
    modules: &[("token_embd", "model.embed_tokens"), ("output_norm", "model.norm")],
    layers: "model.layers",
    layer_modules: &[
        ("attn_norm", "input_layernorm"),
        ("attn_q", "self_attn.q_proj"),
        ("attn_k", "self_attn.k_proj"),
        ("attn_v", "self_attn.v_proj"),
        ("attn_q_norm", "self_attn.q_norm"),
        ("attn_k_norm", "self_attn.k_norm"),
        ("attn_output", "self_attn.o_proj"),
        ("ffn_norm", "post_attention_layernorm"),
        ("ffn_gate", "mlp.gate_proj"),
        ("ffn_up", "mlp.up_proj"),
        ("ffn_down", "mlp.down_proj"),
    ],
};

impl Family {
    /// The name that transformers gives a tensor. `None` if the family has no such part.
    pub fn name_of(&self, tensor: &str) -> Option<String> {
        let ours = |table: &[(&str, &'static str)], module| Some(table.iter().find(|row| row.0 == module)?.1);
        match tensor.split('.').collect::<Vec<_>>()[..] {
            ["output", "weight"] => Some(HEAD.into()),
            [module, part] => Some(format!("{}.{part}", ours(self.modules, module)?)),
            ["blk", layer, module, part @ ("weight" | "bias")] => {
                Some(format!("{}.{layer}.{}.{part}", self.layers, ours(self.layer_modules, module)?))
            }
            _ => None,
        }
    }
}

impl Gguf {
    fn architecture(&self) -> &str {
        self.text("general.architecture").unwrap_or_default()
    }

    /// A key of the architecture's own, such as `block_count`.
    fn option(&self, key: &str) -> Option<&Value> {
        self.value(&format!("{}.{key}", self.architecture()))
    }

    pub(super) fn family(&self) -> Result<&'static Family> {
        let (path, architecture) = (self.path().display(), self.architecture());
        if self.text("general.type") == Some("adapter") {
            fail!(Model, "{path} is an adapter in GGUF, which is not supported; use the folder that peft saved");
        }
        if self.option("expert_count").is_some_and(|count| count != 0) {
            fail!(Model, "{path} is a mixture of experts, which is not supported; use a dense model");
        }
        let Some(family) = [&GPT2, &LLAMA].into_iter().find(|family| family.names.contains(&architecture)) else {
            let supported = [GPT2.names, LLAMA.names].concat().join(", ");
            fail!(Model, "{path} has the architecture {architecture:.60?}; those that are supported: {supported}");
        };
        Ok(family)
    }

    /// The members of the `config.json` that this file was made from.
    pub(super) fn model_config(&self) -> Result<Json> {
        let (family, architecture) = (self.family()?, self.architecture());
        let Some(&[vocabulary, _]) = self.shape_of("token_embd.weight") else {
            fail!(Model, "{} holds no weights, so it can only serve as a tokenizer", self.path().display());
        };
        let mut config = Json::new();
        for (key, option) in family.options {
            let Some(value) = self.option(key) else {
                return Err(self.damaged(format!("it has no single number for {architecture}.{key}")));
            };
            config.insert((*option).into(), value.clone());
        }
        let mut set = |option: &str, value: Value| _ = config.insert(option.into(), value);
        set("model_type", architecture.into());
        set("vocab_size", vocabulary.into());
        set("tie_word_embeddings", self.shape_of("output.weight").is_none().into());
        if architecture == "gpt2" {
            // The converter writes four times the width for this, whatever it is.
            set("n_inner", self.shape_of("blk.0.ffn_up.weight").map(|shape| shape[0]).into());
            return Ok(config);
        }
        set("num_key_value_heads", self.option("attention.head_count_kv").cloned().into());
        set("head_dim", self.head_size().into());
        set("attention_bias", self.shape_of("blk.0.attn_q.bias").is_some().into());
        set("mlp_bias", self.shape_of("blk.0.ffn_up.bias").is_some().into());
        set("sliding_window", self.option("attention.sliding_window").cloned().into());
        set("rope_parameters", self.rope()?);
        Ok(config)
    }

    fn head_size(&self) -> Option<usize> {
        let number = |key| self.option(key)?.as_u64();
        let usual = || number("embedding_length")?.checked_div(number("attention.head_count")?);
        number("attention.key_length").or_else(usual)?.try_into().ok()
    }

    fn rope(&self) -> Result<Value> {
        if self.option("rope.dimension_count").is_some_and(|rotated| *rotated != json!(self.head_size())) {
            fail!(Model, "{} rotates only part of each head, which is not supported", self.path().display());
        }
        let factor = self.option("rope.scaling.factor").or(self.option("rope.scale_linear"));
        let factor = factor.filter(|factor| factor.as_f64() != Some(0.0));
        let kind = match self.option("rope.scaling.type").and_then(Value::as_str) {
            None | Some("linear") if factor.is_some() => "linear",
            None | Some("linear" | "none") => "default",
            Some(other) => other,
        };
        let divisors = self.tensor_infos().find(|(_, info)| info.name == ROPE_DIVISORS);
        let divisors = divisors.map(|(part, info)| self.tensor(part, info)).transpose()?;
        let divisors = divisors.filter(|divisors| Some(2 * divisors.element_count()) == self.head_size());
        if divisors.is_none() && self.shape_of(ROPE_DIVISORS).is_some() {
            return Err(self.damaged(format!("{ROPE_DIVISORS} does not fit its heads")));
        }
        Ok(json!({
            "rope_type": kind,
            "rope_theta": self.option("rope.freq_base"),
            "factor": factor,
            "gguf_divisors": divisors.as_ref().map(Tensor::to_vec),
        }))
    }

    /// Whether the converter transposed the matrix that transformers calls `name`.
    pub(super) fn is_transposed(name: &str) -> bool {
        name.contains(".c_") && name.ends_with(".weight")
    }

    /// The converter interleaves the two halves of each head of Llama's queries and keys. This undoes that.
    pub(super) fn in_original_order(&self, name: &str, tensor: Tensor) -> Tensor {
        let is_rotated = name.contains(".q_proj.") || name.contains(".k_proj.");
        // With any other head size, the model is refused for its configuration or its shapes.
        let fits = |&size: &usize| size > 0 && size.is_multiple_of(2) && tensor.shape[0].is_multiple_of(size);
        match self.head_size().filter(fits) {
            Some(head_size) if is_rotated && self.architecture() == "llama" => tensor.deinterleaved(head_size),
            _ => tensor,
        }
    }
}
