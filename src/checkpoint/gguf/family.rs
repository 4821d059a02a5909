//! What GGUF calls each family's options and tensors.

use super::Gguf;
use crate::checkpoint::tensors::HEAD;
use crate::error::{Result, fail};

/// Each row is a name in GGUF, and the same thing's name in transformers.
type Renames = &'static [(&'static str, &'static str)];

pub struct Family {
    architecture: &'static str,
    pub model_type: &'static str,
    /// The keys that a file must have.
    pub required_options: &'static [Renames],
    /// The keys that it may have.
    pub more_options: Renames,
    modules: Renames,
    layers: &'static str,
    /// The tables are searched in order.
    layer_modules: &'static [Renames],
}

const GPT2: Family = Family {
    architecture: "gpt2",
    model_type: "gpt2",
    required_options: &[&[
        ("context_length", "n_positions"),
        ("embedding_length", "n_embd"),
        ("block_count", "n_layer"),
        ("attention.head_count", "n_head"),
        ("attention.layer_norm_epsilon", "layer_norm_epsilon"),
    ]],
    more_options: &[],
    modules: &[
        ("token_embd", "transformer.wte"),
        ("position_embd", "transformer.wpe"),
        ("output_norm", "transformer.ln_f"),
    ],
    layers: "transformer.h",
    layer_modules: &[&[
        ("attn_norm", "ln_1"),
        ("attn_qkv", "attn.c_attn"),
        ("attn_output", "attn.c_proj"),
        ("ffn_norm", "ln_2"),
        ("ffn_up", "mlp.c_fc"),
        ("ffn_down", "mlp.c_proj"),
    ]],
};

const SIZES: Renames = &[
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("block_count", "num_hidden_layers"),
    ("attention.head_count", "num_attention_heads"),
];

const GPT_NEOX: Family = Family {
    architecture: "gptneox",
    model_type: "gpt_neox",
    required_options: &[
        SIZES,
        &[("attention.layer_norm_epsilon", "layer_norm_eps"), ("use_parallel_residual", "use_parallel_residual")],
    ],
    more_options: &[],
    modules: &[("token_embd", "gpt_neox.embed_in"), ("output_norm", "gpt_neox.final_layer_norm")],
    layers: "gpt_neox.layers",
    layer_modules: &[&[
        ("attn_norm", "input_layernorm"),
        ("attn_qkv", "attention.query_key_value"),
        ("attn_output", "attention.dense"),
        ("ffn_norm", "post_attention_layernorm"),
        ("ffn_up", "mlp.dense_h_to_4h"),
        ("ffn_down", "mlp.dense_4h_to_h"),
    ]],
};

const LLAMA_LAYER: Renames = &[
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
];
const PHI3_LAYER: Renames = &[("attn_qkv", "self_attn.qkv_proj"), ("ffn_up", "mlp.gate_up_proj")];
const NORMS_AFTER: Renames = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
];
const GEMMA4_LAYER: Renames = &[
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
];

/// Mistral's files have this architecture too.
const LLAMA: Family = Family {
    architecture: "llama",
    model_type: "llama",
    required_options: &[SIZES, &[("attention.layer_norm_rms_epsilon", "rms_norm_eps")]],
    more_options: &[],
    modules: &[("token_embd", "model.embed_tokens"), ("output_norm", "model.norm")],
    layers: "model.layers",
    layer_modules: &[LLAMA_LAYER],
};

const GRANITE: Family = Family {
    more_options: &[
        ("attention.scale", "attention_multiplier"),
        ("embedding_scale", "embedding_multiplier"),
        ("residual_scale", "residual_multiplier"),
        ("logit_scale", "logits_scaling"),
    ],
    ..like_llama("granite")
};

const GEMMA3: Family = Family {
    model_type: "gemma3_text",
    more_options: &[
        ("final_logit_softcapping", "final_logit_softcapping"),
        ("attention.sliding_window_pattern", "sliding_window_pattern"),
    ],
    layer_modules: &[NORMS_AFTER, LLAMA_LAYER],
    ..like_llama("gemma3")
};

const GEMMA4: Family = Family {
    model_type: "gemma4_text",
    more_options: &[
        ("final_logit_softcapping", "final_logit_softcapping"),
        ("attention.shared_kv_layers", "num_kv_shared_layers"),
        ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
    ],
    modules: &[
        ("token_embd", "model.embed_tokens"),
        ("output_norm", "model.norm"),
        ("per_layer_token_embd", "model.embed_tokens_per_layer"),
        ("per_layer_model_proj", "model.per_layer_model_projection"),
        ("per_layer_proj_norm", "model.per_layer_projection_norm"),
    ],
    layer_modules: &[GEMMA4_LAYER, NORMS_AFTER, LLAMA_LAYER],
    ..like_llama("gemma4")
};

const LFM_LAYER: Renames = &[
    ("attn_norm", "operator_norm"),
    ("shortconv.in_proj", "conv.in_proj"),
    ("shortconv.conv", "conv.conv"),
    ("shortconv.out_proj", "conv.out_proj"),
    ("attn_gate", "self_attn.g_proj"),
    ("post_attention_norm", "post_operator_norm"),
    ("ffn_norm", "ffn_norm"),
    ("ffn_gate", "feed_forward.w1"),
    ("ffn_up", "feed_forward.w3"),
    ("ffn_down", "feed_forward.w2"),
    ("post_ffw_norm", "post_ffn_norm"),
];
const LFM2_LAYER: Renames = &[
    ("attn_q_norm", "self_attn.q_layernorm"),
    ("attn_k_norm", "self_attn.k_layernorm"),
    ("attn_output", "self_attn.out_proj"),
];

const LFM2: Family = Family {
    required_options: &[
        SIZES,
        &[("attention.layer_norm_rms_epsilon", "norm_eps"), ("shortconv.l_cache", "conv_L_cache")],
    ],
    modules: &[
        ("token_embd", "model.embed_tokens"),
        ("token_embd_norm", "model.embedding_norm"),
        ("output_norm", "model.embedding_norm"),
    ],
    layer_modules: &[LFM2_LAYER, LFM_LAYER, LLAMA_LAYER],
    ..like_llama("lfm2")
};

const LFM3: Family =
    Family { architecture: "lfm3", model_type: "lfm3", layer_modules: &[LFM_LAYER, LLAMA_LAYER], ..LFM2 };

const QWEN35_LAYER: Renames = &[
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
    ("post_attention_norm", "post_attention_layernorm"),
];

const QWEN35: Family = Family {
    model_type: "qwen3_5_text",
    more_options: &[
        ("full_attention_interval", "full_attention_interval"),
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.time_step_rank", "linear_num_value_heads"),
    ],
    layer_modules: &[QWEN35_LAYER, LLAMA_LAYER],
    ..like_llama("qwen35")
};

/// The tensors of a layer that are no module's weight or bias in transformers, by architecture.
const BARE_PARAMETERS: [(&str, &str, &str); 3] = [
    ("gemma4", "layer_output_scale.weight", "layer_scalar"),
    ("qwen35", "ssm_a", "linear_attn.A_log"),
    ("qwen35", "ssm_dt.bias", "linear_attn.dt_bias"),
];

const fn like_llama(name: &'static str) -> Family {
    Family { architecture: name, model_type: name, ..LLAMA }
}

static FAMILIES: [Family; 15] = [
    GPT2,
    LLAMA,
    like_llama("qwen2"),
    like_llama("qwen3"),
    QWEN35,
    LFM2,
    LFM3,
    GEMMA3,
    GEMMA4,
    GPT_NEOX,
    GRANITE,
    Family { layer_modules: &[NORMS_AFTER, LLAMA_LAYER], ..like_llama("olmo2") },
    Family { layer_modules: &[PHI3_LAYER, LLAMA_LAYER], ..like_llama("phi3") },
    like_llama("smollm3"),
    Family { architecture: "starcoder", model_type: "gpt_bigcode", ..GPT2 },
];

impl Family {
    /// The name that transformers gives a tensor. `None` if the family has no such part.
    pub fn name_of(&self, tensor: &str) -> Option<String> {
        let rename = |table: &Renames, module| Some(table.iter().find(|row| row.0 == module)?.1);
        let Some((layer, within)) = in_layer(tensor) else {
            let (module, part) = tensor.split_once('.')?;
            return if tensor == "output.weight" {
                Some(HEAD.into())
            } else {
                Some(format!("{}.{part}", rename(&self.modules, module)?))
            };
        };
        if let Some((_, _, name)) = BARE_PARAMETERS.iter().find(|row| (row.0, row.1) == (self.architecture, within)) {
            return Some(format!("{}.{layer}.{name}", self.layers));
        }
        let (module, part) = within.rsplit_once('.').filter(|(_, part)| ["weight", "bias"].contains(part))?;
        let module = self.layer_modules.iter().find_map(|table| rename(table, module))?;
        Some(format!("{}.{layer}.{module}.{part}", self.layers))
    }
}

/// The index of a tensor's layer, and the rest of its name.
pub fn in_layer(tensor: &str) -> Option<(usize, &str)> {
    let (layer, within) = tensor.strip_prefix("blk.")?.split_once('.')?;
    Some((layer.parse().ok()?, within))
}

impl Gguf {
    pub(super) fn family(&self) -> Result<&'static Family> {
        let (path, architecture) = (self.path().display(), self.architecture());
        if self.text("general.type") == Some("adapter") {
            fail!(Model, "{path} is an adapter in GGUF, which is not supported; use the folder that peft saved");
        }
        if self.option("expert_count").is_some_and(|count| count != 0) {
            fail!(Model, "{path} is a mixture of experts, which is not supported; use a dense model");
        }
        let Some(family) = FAMILIES.iter().find(|family| family.architecture == architecture) else {
            let supported = FAMILIES.each_ref().map(|family| family.architecture).join(", ");
            fail!(Model, "{path} has the architecture {architecture:.60?}; those that are supported: {supported}");
        };
        Ok(family)
    }
}
