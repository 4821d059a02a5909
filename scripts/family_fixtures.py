"""The tiny checkpoints of the families after GPT-2, Llama and Qwen. make_fixtures.py records their answers.

Between them they have every option that changes the maths, and each window is shorter than the longest prompt.
"""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

Json = dict[str, Any]

TOKENS = {"vocab_size": 331, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
SIZES = TOKENS | {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
LLAMA = SIZES | {"intermediate_size": 36, "num_key_value_heads": 2}
STARCODER = TOKENS | {"n_embd": 24, "n_layer": 2, "n_head": 4, "n_positions": 128, "n_inner": 36}
GRANITE = LLAMA | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.7,
}
GEMMA = LLAMA | {"head_dim": 8, "sliding_window": 9}
SLIDING, FULL, CONV, LINEAR = "sliding_attention", "full_attention", "conv", "linear_attention"
LFM3 = LLAMA | {"num_hidden_layers": 4, "head_dim": 8, "sliding_window": 9}
QWEN35 = LLAMA | {"head_dim": 16, "linear_num_key_heads": 2}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 3.0, 6.0]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 4.0}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 2}
# Ids past the vocabulary, so that no text has an image's place in it.
PLACEHOLDERS = {f"{kind}_token_id": 400 + index for index, kind in enumerate(["image", "video", "audio"])}

# Each with its model_type and its options.
CHECKPOINTS: dict[str, tuple[str, Json]] = {
    "tiny-gpt-neox": ("gpt_neox", SIZES | {"intermediate_size": 36, "num_attention_heads": 3, "rotary_pct": 0.5}),
    "tiny-opt": ("opt", SIZES | {"ffn_dim": 36}),
    "odd-opt": ("opt", SIZES | {"ffn_dim": 36, "do_layer_norm_before": False, "word_embed_proj_dim": 16}),
    "tiny-gpt-neo": (
        "gpt_neo",
        SIZES | {"intermediate_size": 36, "attention_types": [[["global", "local"], 1]], "window_size": 11},
    ),
    "tiny-starcoder": ("gpt_bigcode", STARCODER),
    "odd-starcoder": ("gpt_bigcode", STARCODER | {"multi_query": False, "scale_attn_weights": False}),
    "tiny-mistral": ("mistral", LLAMA | {"sliding_window": 19}),
    "tiny-phi3": (
        "phi3",
        LLAMA
        | {"num_attention_heads": 3, "num_key_value_heads": 1, "partial_rotary_factor": 0.75, "sliding_window": 40}
        | {"original_max_position_embeddings": 20, "rope_parameters": LONG_ROPE},
    ),
    "tiny-smollm3": (
        "smollm3",
        LLAMA | {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1], "rope_parameters": YARN | {"rope_theta": 50.0}},
    ),
    "tiny-granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "tiny-granite4": (
        "granitemoehybrid",
        GRANITE
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 20, "mamba_n_heads": 4}
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "tie_word_embeddings": True},
    ),
    "tiny-olmo2": ("olmo2", LLAMA),
    "tiny-gemma3": (
        "gemma3_text",
        GEMMA
        | {"num_hidden_layers": 6, "query_pre_attn_scalar": 8, "final_logit_softcapping": 5.0, "rope_theta": 200.0}
        | {"rope_local_base_freq": 30.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
    "multimodal-gemma3": (
        "gemma3",
        {
            "text_config": GEMMA | {"layer_types": [FULL, SLIDING], "query_pre_attn_scalar": 3},
            "vision_config": VISION | {"image_size": 4},
            "mm_tokens_per_image": 4,
        },
    ),
    "tiny-gemma4": (
        "gemma4_text",
        GEMMA
        | {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL], "global_head_dim": 16}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 5.0}
        | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 331, "rms_norm_eps": 0.01},
    ),
    "multimodal-gemma4": (
        "gemma4",
        {
            "text_config": GEMMA
            | {"layer_types": [SLIDING, FULL], "global_head_dim": 20, "hidden_size_per_layer_input": 0}
            | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "pad_token_id": 0},
            "vision_config": VISION | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4},
            **PLACEHOLDERS,
        },
    ),
    "tiny-lfm2": (
        "lfm2",
        LLAMA
        | {"num_hidden_layers": 3, "full_attn_idxs": [1], "norm_eps": 0.01}
        | {"block_multiple_of": 8, "block_ffn_dim_multiplier": 1.1},
    ),
    "tiny-lfm3": ("lfm3", LFM3 | {"layer_types": [CONV, FULL, CONV, SLIDING]}),
    "odd-lfm3": (
        "lfm3",
        LFM3
        | {"num_hidden_layers": 5, "use_sandwich_norm": False, "use_attention_gate": False, "conv_L_cache": 2}
        | {"attention_bias": True, "conv_bias": True, "tie_word_embeddings": False},
    ),
    "tiny-qwen35": (
        "qwen3_5_text",
        QWEN35
        | {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR], "attention_bias": True, "rms_norm_eps": 0.01}
        | {"linear_num_value_heads": 4, "linear_key_head_dim": 10, "linear_value_head_dim": 6},
    ),
    "multimodal-qwen35": (
        "qwen3_5",
        {
            "text_config": QWEN35
            | {"full_attention_interval": 2, "linear_conv_kernel_dim": 3, "tie_word_embeddings": True}
            | {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 64},
            "vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
            | {"out_hidden_size": 24, "num_position_embeddings": 4},
            "tie_word_embeddings": True,
        },
    ),
}


def facts(path: Path) -> Json:
    """A published model's options for text, and how many parameters transformers gives them."""
    given = json.loads(path.read_text())
    config = {name: value for name, value in given.items() if not name.startswith(("vision", "audio", "quantization"))}
    options = json.loads(json.dumps(config))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**options).get_text_config())
    scalars = [values for name, values in model.named_buffers() if name.endswith("layer_scalar")]
    return {"config": config, "parameters": sum(values.numel() for values in [*model.parameters(), *scalars])}


def save(name: str, folder: Path) -> None:
    """Biases, gains and Gemma 4's scalars are random too, or leaving one out would go unnoticed."""
    model_type, options = CHECKPOINTS[name]
    torch.manual_seed(len(name))
    kind = AutoModelForImageTextToText if model_type == "qwen3_5" else AutoModelForCausalLM
    model = kind.from_config(AutoConfig.for_model(model_type, **options))
    for key, values in model.state_dict().items():
        is_stored_less_one = model_type.startswith(("gemma3", "qwen3_5")) and "linear_attn.norm" not in key
        is_gain = values.ndim == 1 and not key.endswith("bias") and not is_stored_less_one
        # A slow decay makes DeltaNet remember the start of a prompt.
        values.normal_(-3.0 if key.endswith("A_log") else float(is_gain), 0.25)
    model.to(torch.bfloat16).save_pretrained(folder)
