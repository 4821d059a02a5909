//! What a GGUF file's metadata says about text: its tokens, its template, and how to sample and end an output.

use serde_json::Value;

use super::Gguf;
use super::header::Header;
use crate::checkpoint::config::Json;
use crate::checkpoint::source::{Token, TokenKind, TokenList};
use crate::error::{Result, fail};

const TOKENS: &str = "tokenizer.ggml.tokens";
const NAMED_TOKENS: [(&str, &str); 4] =
    [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")];
/// The keys under `general.sampling`, and their names in `generation_config.json`.
const SAMPLING: [(&str, &str); 5] = [
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
];
/// The converter keeps only one of a model's end tokens, so the others are known by their spelling, as in llama.cpp.
const END_TOKENS: [&str; 8] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
];

impl Gguf {
    fn token_id(&self, name: &str) -> Option<usize> {
        self.value(&format!("tokenizer.ggml.{name}_token_id"))?.as_u64()?.try_into().ok()
    }

    /// A list with one number for each token. It is empty if the file has no such list.
    fn per_token(&self, key: &str) -> Result<Vec<f32>> {
        let header = &self.parts[0].header;
        if header.list_len(key).is_some_and(|len| Some(len) != header.list_len(TOKENS)) {
            return Err(self.damaged(format!("{key} does not have one entry for each token")));
        }
        self.list(key, Header::numbers)
    }

    pub(super) fn generation_options(&self) -> Result<Json> {
        let given = |(key, option): (&str, &str)| {
            Some((option.into(), self.value(&format!("general.sampling.{key}"))?.clone()))
        };
        let mut options: Json = SAMPLING.into_iter().filter_map(given).collect();
        let spelled =
            self.list(TOKENS, Header::texts)?.into_iter().enumerate().filter(|(_, text)| END_TOKENS.contains(text));
        let ends = ["eos", "eot", "eom"].into_iter().filter_map(|name| self.token_id(name));
        options.insert("eos_token_id".into(), ends.chain(spelled.map(|(id, _)| id)).collect());
        options.insert("bos_token_id".into(), self.token_id("bos").into());
        Ok(options)
    }

    pub(super) fn token_list(&self) -> Result<TokenList<'_>> {
        let texts = self.list(TOKENS, Header::texts)?;
        let Some(model) = self.text("tokenizer.ggml.model").filter(|_| !texts.is_empty()) else {
            fail!(Model, "{} has no tokenizer; name the original model's with `tokenizer`", self.path().display());
        };
        let kinds = self.per_token("tokenizer.ggml.token_type")?;
        let scores = self.per_token("tokenizer.ggml.scores")?;
        // GGUF has no place for a token's flags, so llama.cpp knows those of Phi-3 by the model's name.
        let name = self.text("general.name").unwrap_or_default().to_lowercase();
        let is_phi3 = name.contains("phi-3") || name.contains("phi3");
        let token = |(id, text): (usize, _)| {
            let kind = token_kind(id, text, kinds.get(id).map_or(1, |&kind| kind as u32));
            let strips_right = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&text);
            Token { text, kind, score: scores.get(id).copied().unwrap_or(0.0), strips_right }
        };
        let flag = |key: &str| self.value(&format!("tokenizer.ggml.{key}")).and_then(Value::as_bool);
        Ok(TokenList {
            path: self.path().to_owned(),
            model,
            pre_tokenizer: self.text("tokenizer.ggml.pre"),
            tokens: texts.into_iter().enumerate().map(token).collect(),
            merges: self.list("tokenizer.ggml.merges", Header::texts)?,
            named_tokens: NAMED_TOKENS.iter().filter_map(|&(key, name)| Some((name, self.token_id(key)?))).collect(),
            adds_start: flag("add_bos_token"),
            adds_end: flag("add_eos_token"),
            adds_space: flag("add_space_prefix"),
            is_nfc: flag("normalizer.nfc"),
            prepend_scheme: self.text("tokenizer.ggml.metaspace.prepend_scheme"),
            chat_template: self.text("tokenizer.chat_template"),
        })
    }
}

fn token_kind(id: usize, text: &str, number: u32) -> TokenKind {
    // Older converters gave their filler tokens other types.
    let is_filler = number != 1 && text == format!("[PAD{id}]");
    match number {
        _ if is_filler || text.is_empty() => TokenKind::Unused,
        2 | 3 => TokenKind::Control,
        4 => TokenKind::Added,
        5 => TokenKind::Unused,
        _ => TokenKind::Normal,
    }
}
