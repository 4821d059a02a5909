//! A checkpoint's tokenizer, through the `tokenizers` crate.

mod class;
mod config;
mod list;
mod load;
mod pipeline;
mod saved_bpe;
mod sections;
mod steps;
mod texts;

pub use config::TokenizerConfig;
pub use sections::{Section, encode_in_sections};
use texts::TokenTexts;
use tokenizers::{Encoding, Model, ModelWrapper, OffsetType, PreTokenizer};

use super::Vocabulary;
use crate::error::{Result, fault};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    texts: TokenTexts,
    pub config: TokenizerConfig,
    pub spelling: Spelling,
    pub start_token: Option<u32>,
    pub end_token: Option<u32>,
    /// The tokens that go before every text, such as Llama's start token.
    prefix: Vec<u32>,
    suffix: Vec<u32>,
    /// Whether encoding puts a space before a text.
    adds_space: bool,
    /// Whether decoding drops a space at the start of a text.
    drops_first_space: bool,
    /// Whether an added token is plain text even if the vocabulary has it, as in GGUF.
    has_plain_added_tokens: bool,
}

/// How a vocabulary writes bytes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Spelling {
    /// Each byte is a printable character.
    ByteLevel,
    /// A space is ▁, and a byte that is not a whole character is a token such as `<0x80>`.
    SentencePiece,
}

impl Tokenizer {
    /// The tokens of a text that starts a sequence.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_first(text, usize::MAX)
    }

    /// The first `count` tokens that [`encode`](Self::encode) would give.
    pub fn encode_first(&self, text: &str, count: usize) -> Result<Vec<u32>> {
        let body = encode_in_sections(text, count, |section, is_start| self.section(section, is_start, None))?;
        Ok(self.prefix.iter().chain(&body).chain(&self.suffix).copied().take(count).collect())
    }

    /// The tokens that go before every text.
    pub fn prefix(&self) -> &[u32] {
        &self.prefix
    }

    /// One more than its highest id.
    pub fn size(&self) -> usize {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().keys();
        added.map(|&id| id as usize + 1).fold(self.texts.count(), usize::max)
    }

    /// The tokens of a text that follows another.
    pub fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        encode_in_sections(text, usize::MAX, |section, _| self.section(section, false, None))
    }

    /// The tokens of a rendered template, with nothing added around them. `mark` is taken out of the text once the
    /// control tokens have been found.
    pub(super) fn encode_marked(&self, text: &str, mark: char) -> Result<Vec<u32>> {
        encode_in_sections(text, usize::MAX, |section, is_start| self.section(section, is_start, Some(mark)))
    }

    /// The ids and texts of the special tokens that mark structure, and so are not text.
    pub(super) fn controls(&self) -> impl Iterator<Item = (u32, &str)> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let controls = added.iter().filter(|&(&id, token)| token.special && !self.is_ordinary(id));
        controls.map(|(&id, token)| (id, token.content.as_str()))
    }

    /// Whether plain text gives this token even if it is not added. A fine-tune may name such a token, often `!`, as
    /// its padding.
    fn is_ordinary(&self, id: u32) -> bool {
        let ModelWrapper::BPE(bpe) = self.inner.get_model() else { return false };
        let merges_into_it = |text: &str| {
            !bpe.ignore_merges && bpe.tokenize(text).is_ok_and(|tokens| matches!(&tokens[..], [only] if only.id == id))
        };
        bpe.id_to_token(id).is_some_and(|text| text.chars().count() == 1 || merges_into_it(&text))
    }

    /// The tokens of a part of a text, encoded at one go.
    pub fn section(&self, text: &str, is_start: bool, mark: Option<char>) -> Result<Section> {
        // A text that is not the start must not gain a space. So it follows a character that takes the space in its
        // place, and that no token joins to it.
        let lead = match self.spelling {
            _ if is_start || !self.adds_space => "",
            Spelling::ByteLevel if text.starts_with(char::is_numeric) => "a",
            Spelling::ByteLevel => "1",
            // A noncharacter, and not one of those that chat uses as marks.
            Spelling::SentencePiece => "\u{fffe}",
        };
        Ok(Section::of(&self.split(&format!("{lead}{text}"), mark)?, lead.len()))
    }

    fn split(&self, text: &str, mark: Option<char>) -> Result<Encoding> {
        let mut pieces = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        let encode = || {
            if let Some(mark) = mark.filter(|&mark| text.contains(mark)) {
                pieces.normalize(|piece| {
                    piece.filter(|letter| letter != mark);
                    Ok(())
                })?;
            }
            self.inner.get_pre_tokenizer().map_or(Ok(()), |splitter| splitter.pre_tokenize(&mut pieces))?;
            pieces.tokenize(|piece| self.inner.get_model().tokenize(piece.get()))?;
            pieces.into_encoding(None, 0, OffsetType::Byte)
        };
        encode().map_err(|why| fault!(Input, "cannot split the text into tokens: {why}"))
    }

    /// The bytes of the ids below `size`.
    pub fn vocabulary(&self, size: usize) -> Vocabulary {
        let (added, byte_of) = (self.inner.get_added_tokens_decoder(), byte_level_alphabet());
        let mut vocabulary = Vocabulary::new((0..size as u32).map(|id| {
            let own = self.texts.get(id);
            let is_own = own.is_some() && !(self.has_plain_added_tokens && added.contains_key(&id));
            let spelling = added.get(&id).map(|token| &*token.content).or(own)?;
            if self.spelling == Spelling::SentencePiece {
                let byte =
                    spelling.strip_prefix("<0x").and_then(|hex| u8::from_str_radix(hex.strip_suffix('>')?, 16).ok());
                return Some(byte.map_or_else(|| spelling.replace('▁', " ").into_bytes(), |byte| vec![byte]));
            }
            let bytes: Option<Vec<u8>> =
                spelling.chars().map(|letter| byte_of.get(letter as usize).copied().flatten()).collect();
            // An added word such as "café" is plain text, although each of its letters could also stand for a byte.
            let bytes = bytes.filter(|bytes| is_own || str::from_utf8(bytes).is_ok());
            Some(bytes.unwrap_or_else(|| spelling.into()))
        }))
        .with_controls(self.controls().map(|(id, _)| id).collect());
        vocabulary.drops_first_space = self.drops_first_space;
        vocabulary.sequence_start = self.prefix.clone();
        vocabulary
    }
}

/// The byte that each character stands for. Printable bytes stand for themselves, and the rest count on from U+0100.
fn byte_level_alphabet() -> Vec<Option<u8>> {
    let printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF);
    let themselves = (0..=u8::MAX).map(|byte| Some(byte).filter(printable));
    themselves.chain((0..=u8::MAX).filter(|byte| !printable(byte)).map(Some)).collect()
}
