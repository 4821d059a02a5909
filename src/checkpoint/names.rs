//! The names under which weights are saved, and the one name that each has here.

use super::config::Json;

pub const HEAD: &str = "lm_head.weight";

/// `torch.compile`, distributed training and activation checkpointing each wrap a model, and a model that is saved
/// with its wrapper has the wrapper's name in the name of every weight.
const WRAPPERS: [&str; 4] = ["_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];
/// What each family calls the part of a model before its head.
pub(super) const BODIES: [&str; 3] = ["model", "transformer", "gpt_neox"];
/// The parts of a multimodal model that text never passes through, and Qwen3.5's layer for guessing further tokens.
const UNUSED_PARTS: [&str; 7] =
    ["mtp", "visual", "vision_tower", "audio_tower", "multi_modal_projector", "embed_vision", "embed_audio"];

/// The name that a weight has in a model of text alone, without any wrapper. `None` if it is not for text.
pub(super) fn plain_name(name: &str) -> Option<String> {
    let parts: Vec<_> = name.split('.').filter(|part| !WRAPPERS.contains(part)).collect();
    if parts.iter().any(|part| UNUSED_PARTS.contains(part)) {
        return None;
    }
    // A trainer that keeps the whole model in a field adds that field's name in the same way.
    let is_nested = match parts[..] {
        ["model" | "transformer", inner, ..] => BODIES.contains(&inner) || ["lm_head", "embed_out"].contains(&inner),
        _ => false,
    };
    let (start, rest) = match &parts[usize::from(is_nested)..] {
        ["language_model", "lm_head", rest @ ..] | ["embed_out", rest @ ..] => (&["lm_head"][..], rest),
        ["language_model", "model", rest @ ..]
        | ["model", "language_model", rest @ ..]
        | ["language_model", rest @ ..] => (&["model"][..], rest),
        all => (&[][..], all),
    };
    // LFM3's files call its attention gate `gate_proj`, and transformers and adapters call it `g_proj`.
    Some([start, rest].concat().join(".").replace(".self_attn.gate_proj.", ".self_attn.g_proj."))
}

/// Each family's name for its table of token vectors.
pub(super) const EMBEDDINGS: [&str; 4] = [
    "transformer.wte.weight",
    "gpt_neox.embed_in.weight",
    "model.decoder.embed_tokens.weight",
    "model.embed_tokens.weight",
];

/// The name of a model's table of token vectors, and whether that is also its head.
pub(super) fn embeddings_of(config: &Json) -> (&'static str, bool) {
    let [gpt2, gpt_neox, opt, llama] = EMBEDDINGS;
    let (name, is_usually_tied) = match config.get("model_type").and_then(|name| name.as_str()).unwrap_or_default() {
        "gpt2" | "gpt_neo" | "gpt_bigcode" => (gpt2, true),
        "gpt_neox" => (gpt_neox, false),
        "opt" => (opt, true),
        other => (llama, ["smollm3", "lfm2", "lfm3"].contains(&other) || other.starts_with("gemma")),
    };
    (name, config.get("tie_word_embeddings").and_then(|is_tied| is_tied.as_bool()).unwrap_or(is_usually_tied))
}
