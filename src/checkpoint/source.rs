//! What the rest of the program asks of a model's files, whatever their form.

use std::path::PathBuf;

use super::config::Document;
use super::files::TokenizerFiles;
use super::tensors::Tensors;
use crate::error::Result;

/// Each part comes in the terms of transformers: its options, and its names and shapes for the tensors.
pub trait Source: Send + Sync {
    /// The members of `config.json`.
    fn config(&self) -> Result<Document>;
    /// The members of `generation_config.json`, if the model has any.
    fn generation_config(&self) -> Result<Option<Document>>;
    /// The tokenizer, with its chat template.
    fn tokenizer(&self) -> Result<SavedTokenizer<'_>>;
    fn tensors(&self) -> Result<Tensors>;
}

pub enum SavedTokenizer<'a> {
    Files(&'a TokenizerFiles),
    List(Box<TokenList<'a>>),
}

/// A tokenizer that is saved as its tokens and the name of a way to split text.
pub struct TokenList<'a> {
    pub path: PathBuf,
    /// `gpt2` for byte-level merges, `llama` for SentencePiece's scores, or `gemma4` for SentencePiece with merges.
    pub model: &'a str,
    pub pre_tokenizer: Option<&'a str>,
    /// A token's index is its id.
    pub tokens: Vec<Token<'a>>,
    /// Each is two tokens with a space between them.
    pub merges: Vec<&'a str>,
    /// The names of special tokens, such as `bos_token`, each with its id.
    pub named_tokens: Vec<(&'static str, usize)>,
    /// These are `None` where the file does not say, and the default for its kind of tokenizer applies.
    pub adds_start: Option<bool>,
    pub adds_end: Option<bool>,
    pub adds_space: Option<bool>,
    pub is_nfc: Option<bool>,
    /// When SentencePiece adds its space: `first`, `always` or `never`.
    pub prepend_scheme: Option<&'a str>,
    pub chat_template: Option<&'a str>,
}

pub struct Token<'a> {
    pub text: &'a str,
    pub kind: TokenKind,
    /// SentencePiece joins the pair with the highest score first.
    pub score: f32,
    /// Whether it swallows the white space that follows it.
    pub strips_right: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TokenKind {
    Normal,
    /// It marks structure, such as the end of a turn.
    Control,
    /// It is text, and is never split or joined.
    Added,
    /// It only fills the table, and has no text.
    Unused,
}

/// A model with the tokenizer of another source.
pub(super) struct WithTokenizer {
    pub model: Box<dyn Source>,
    pub tokenizer: Box<dyn Source>,
}

impl Source for WithTokenizer {
    fn config(&self) -> Result<Document> {
        self.model.config()
    }

    fn generation_config(&self) -> Result<Option<Document>> {
        self.model.generation_config()
    }

    fn tokenizer(&self) -> Result<SavedTokenizer<'_>> {
        self.tokenizer.tokenizer()
    }

    fn tensors(&self) -> Result<Tensors> {
        self.model.tensors()
    }
}
