//! The tokenizer classes of transformers. Most of them keep only the vocabulary, the merges and the post-processor of
//! `tokenizer.json`, and split text in a way of their own, whatever that file says.

use serde_json::Value;
use tokenizers::ModelWrapper;

use super::Spelling;
use super::pipeline::Pipeline;
use super::steps::{QWEN_WORDS, QWEN35_WORDS, byte_level, metaspace, nfc, replace_spaces, split_then_byte_level};
use crate::checkpoint::config::{Json, is_truthy};

/// GPT-2's and Qwen's end token.
pub const END_OF_TEXT: &str = "<|endoftext|>";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Gpt2,
    GptNeoX,
    Qwen2,
    Qwen35,
    Llama,
    CodeLlama,
    Gemma,
    /// Any other. It is taken to work as `tokenizer.json` says.
    AsSaved,
}

impl Class {
    /// The class that `AutoTokenizer` chooses. `is_whole` says whether there is a `tokenizer.json`.
    pub fn declared(model_config: &Json, tokenizer_config: &Json, is_whole: bool, warnings: &mut Vec<String>) -> Self {
        let declared = [tokenizer_config, model_config].map(|config| config.get("tokenizer_class")?.as_str());
        let declared = declared.into_iter().flatten().find(|name| !name.is_empty());
        let family = model_config.get("model_type").and_then(Value::as_str).unwrap_or_default();
        match (declared.map(|name| name.trim_end_matches("Fast")), family) {
            // So many Qwen checkpoints declare a wrong class that transformers does not ask.
            (_, "qwen2") if !tokenizer_config.contains_key("auto_map") => Self::Qwen2,
            (_, "qwen3_5") if !tokenizer_config.contains_key("auto_map") => Self::Qwen35,
            // For these it takes `tokenizer.json` as it is, whichever class is declared.
            (_, "gpt_bigcode" | "granite" | "granitemoehybrid" | "mistral" | "olmo2" | "phi3") if is_whole => {
                Self::AsSaved
            }
            (Some("GPT2Tokenizer" | "CodeGenTokenizer"), _) | (None, "gpt2" | "gpt_neo" | "opt") => Self::Gpt2,
            (Some("GPTNeoXTokenizer"), _) | (None, "gpt_neox") => Self::GptNeoX,
            (Some("GemmaTokenizer"), _) | (None, "gemma3" | "gemma3_text") => Self::Gemma,
            (Some("Qwen2Tokenizer"), _) | (None, "qwen2" | "qwen3") => Self::Qwen2,
            (Some("Qwen3_5Tokenizer"), _) | (None, "qwen3_5" | "qwen3_5_text") => Self::Qwen35,
            (Some("LlamaTokenizer"), _) => Self::Llama,
            (Some("CodeLlamaTokenizer"), _) => Self::CodeLlama,
            (None | Some("PreTrainedTokenizer" | "TokenizersBackend"), _) => Self::AsSaved,
            (Some(other), _) => {
                warnings.push(format!(
                    "the tokenizer_class {other:.60} is not supported, so tokenizer.json is used as it is; \
                     transformers may give other tokens"
                ));
                Self::AsSaved
            }
        }
    }

    /// How the class spells bytes. `None` if `tokenizer.json` decides.
    pub fn spelling(self) -> Option<Spelling> {
        match self {
            Self::Gpt2 | Self::GptNeoX | Self::Qwen2 | Self::Qwen35 => Some(Spelling::ByteLevel),
            Self::Llama | Self::CodeLlama | Self::Gemma => Some(Spelling::SentencePiece),
            Self::AsSaved => None,
        }
    }

    pub fn default_token(self, name: &str) -> Option<&'static str> {
        match (self, name) {
            (Self::Gpt2 | Self::GptNeoX, "bos_token" | "eos_token" | "unk_token") => Some(END_OF_TEXT),
            (Self::GptNeoX, "pad_token") => Some("<|padding|>"),
            (Self::Qwen2 | Self::Qwen35, "eos_token" | "unk_token" | "pad_token") => Some(END_OF_TEXT),
            (Self::Llama | Self::CodeLlama, "bos_token") => Some("<s>"),
            (Self::Llama | Self::CodeLlama, "eos_token") => Some("</s>"),
            (Self::Llama | Self::CodeLlama | Self::Gemma, "unk_token") => Some("<unk>"),
            (Self::Gemma, "bos_token") => Some("<bos>"),
            (Self::Gemma, "eos_token") => Some("<eos>"),
            (Self::Gemma, "pad_token") => Some("<pad>"),
            (Self::Gemma, "mask_token") => Some("<mask>"),
            _ => None,
        }
    }

    /// A class's own way of splitting text would lose some of it, with a vocabulary of another kind.
    pub fn or_as_saved(self, pipeline: &Pipeline, warnings: &mut Vec<String>) -> Self {
        let is_bpe = matches!(pipeline.model, ModelWrapper::BPE(_));
        match (self, pipeline.spelling()) {
            // transformers makes this exception too.
            (Self::AsSaved, _) | (Self::Llama, Some(Spelling::ByteLevel)) => {}
            (_, saved) if is_bpe && (saved.is_none() || saved == self.spelling()) => return self,
            _ => warnings.push(format!(
                "transformers would use its {self:?} tokenizer, which does not suit this vocabulary; \
                 tokenizer.json is used as it is"
            )),
        }
        Self::AsSaved
    }

    /// Replaces the steps of `pipeline` with the class's own.
    pub fn replace_steps(self, pipeline: &mut Pipeline, options: &Json) {
        let option = |name: &str| options.get(name).filter(|value| !value.is_null()).map(is_truthy);
        let is_sentencepiece = self.spelling() == Some(Spelling::SentencePiece);
        let adds_space = option("add_prefix_space").unwrap_or(is_sentencepiece);
        let bytes = |splits_words| byte_level(adds_space, splits_words);
        (pipeline.normalizer, pipeline.pre_tokenizer, pipeline.decoder) = match self {
            Self::AsSaved => return,
            Self::Gpt2 => (Value::Null, bytes(true), bytes(true)),
            Self::GptNeoX => {
                pipeline.post_processor = None;
                (nfc(), bytes(true), bytes(true))
            }
            Self::Qwen2 | Self::Qwen35 => {
                let pattern = if self == Self::Qwen2 { QWEN_WORDS } else { QWEN35_WORDS };
                (nfc(), split_then_byte_level(&[pattern], adds_space), bytes(false))
            }
            Self::Llama | Self::CodeLlama => {
                let scheme = match (adds_space, option("legacy")) {
                    (false, _) => "never",
                    (true, Some(true)) if self == Self::Llama => "always",
                    (true, _) => "first",
                };
                (Value::Null, metaspace(scheme), metaspace(scheme))
            }
            Self::Gemma => (replace_spaces(), Value::Null, metaspace("never")),
        };
        pipeline.added_tokens.clear();
        if let ModelWrapper::BPE(bpe) = &mut pipeline.model {
            bpe.unk_token = None;
            bpe.continuing_subword_prefix = None;
            bpe.end_of_word_suffix = None;
            bpe.byte_fallback = is_sentencepiece;
            bpe.ignore_merges = false;
        }
    }
}
