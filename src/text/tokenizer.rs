//! A checkpoint's tokenizer, through the `tokenizers` crate.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, DecoderWrapper};

use super::Vocabulary;
use crate::checkpoint::config::{
    TokenizerConfig, VOCABULARY_LIMIT_MIB, read_checkpoint_text, read_json_within, read_optional_json,
};
use crate::checkpoint::{Files, TokenizerFiles};
use crate::error::{Result, fail, fault};

/// GPT-2's start and end token, which its tokenizer files leave unsaid.
const END_OF_TEXT: &str = "<|endoftext|>";

pub struct Tokenizer {
    pub(super) inner: tokenizers::Tokenizer,
    pub start_token: Option<u32>,
    pub end_token: Option<u32>,
    always_starts: bool,
    pub spelling: Spelling,
}

/// How a vocabulary writes bytes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Spelling {
    /// Each byte is a printable character.
    ByteLevel,
    /// A space is ▁, and a byte that is not a whole character is a token such as `<0x80>`.
    SentencePiece,
}

impl Spelling {
    fn of(decoder: &DecoderWrapper) -> Option<Self> {
        match decoder {
            DecoderWrapper::ByteLevel(_) => Some(Self::ByteLevel),
            DecoderWrapper::Metaspace(_) | DecoderWrapper::ByteFallback(_) => Some(Self::SentencePiece),
            DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().find_map(Self::of),
            _ => None,
        }
    }
}

impl Tokenizer {
    pub fn load(files: &Files) -> Result<Self> {
        let config: TokenizerConfig = read_optional_json(files.tokenizer_config.as_deref())?;
        let mut inner = match &files.tokenizer {
            TokenizerFiles::Whole(path) => read_json_within::<tokenizers::Tokenizer>(path, VOCABULARY_LIMIT_MIB)?,
            TokenizerFiles::Parts { vocabulary, merges, added_tokens } => {
                from_parts(vocabulary, merges, added_tokens.as_deref(), &config)?
            }
        };
        let Some(spelling) = inner.get_decoder().and_then(Spelling::of) else {
            let config = files.config.display();
            fail!(Model, "the tokenizer beside {config} is not of a supported kind: byte-level or SentencePiece");
        };
        // These are saved from training, and would silently change prompts.
        inner.with_padding(None).with_truncation(None).map_err(|why| fault!(Model, "{why}"))?;
        let [start_token, end_token] = [&config.bos_token, &config.eos_token]
            .map(|token| inner.token_to_id(token.as_ref().map_or(END_OF_TEXT, |token| token.text())));
        Ok(Self { inner, start_token, end_token, always_starts: config.add_bos_token == Some(true), spelling })
    }

    /// The tokens of a text that starts a sequence.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.encode_with(text, true)?;
        if let Some(start) = self.start_token.filter(|start| self.always_starts && tokens.first() != Some(start)) {
            tokens.insert(0, start);
        }
        Ok(tokens)
    }

    /// The tokens of a text that follows another.
    pub fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        if self.spelling == Spelling::ByteLevel {
            return self.encode_with(text, false);
        }
        // SentencePiece puts a space before a text, so this one follows a character that joins with nothing.
        const LEAD: &str = "\u{fdd0}";
        let lead = self.encode_with(LEAD, false)?;
        let mut tokens = self.encode_with(&format!("{LEAD}{text}"), false)?;
        Ok(tokens.split_off(lead.len().min(tokens.len())))
    }

    fn encode_with(&self, text: &str, special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(text, special_tokens);
        Ok(encoding.map_err(|why| fault!(Input, "cannot split the text into tokens: {why}"))?.get_ids().to_vec())
    }

    /// The bytes of the ids below `size`.
    pub fn vocabulary(&self, size: usize) -> Vocabulary {
        let (added, byte_of) = (self.inner.get_added_tokens_decoder(), byte_level_alphabet());
        Vocabulary::new((0..size as u32).map(|id| {
            if let Some(token) = added.get(&id) {
                return Some(token.content.clone().into_bytes());
            }
            let spelling = self.inner.id_to_token(id)?;
            if self.spelling == Spelling::SentencePiece {
                let byte =
                    spelling.strip_prefix("<0x").and_then(|hex| u8::from_str_radix(hex.strip_suffix('>')?, 16).ok());
                return Some(byte.map_or_else(|| spelling.replace('▁', " ").into_bytes(), |byte| vec![byte]));
            }
            let bytes: Option<_> =
                spelling.chars().map(|letter| byte_of.get(letter as usize).copied().flatten()).collect();
            Some(bytes.unwrap_or_else(|| spelling.into_bytes()))
        }))
        .with_controls(added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect())
    }
}

/// The byte that each character stands for. Printable bytes stand for themselves, and the rest count on from U+0100.
fn byte_level_alphabet() -> Vec<Option<u8>> {
    let printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF);
    let themselves = (0..=u8::MAX).map(|byte| Some(byte).filter(printable));
    themselves.chain((0..=u8::MAX).filter(|byte| !printable(byte)).map(Some)).collect()
}

fn from_parts(
    vocabulary: &Path,
    merges: &Path,
    added_tokens: Option<&Path>,
    config: &TokenizerConfig,
) -> Result<tokenizers::Tokenizer> {
    let mismatch = |why: &dyn std::fmt::Display| {
        fault!(Model, "{} does not fit {}: {why}; get both again", merges.display(), vocabulary.display())
    };
    let pairs = read_checkpoint_text(merges, VOCABULARY_LIMIT_MIB)?
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with("#version"))
        .map(|line| line.split_once(' ').map(|(a, b)| (a.to_owned(), b.to_owned())).ok_or_else(|| mismatch(&line)))
        .collect::<Result<_>>()?;
    let mut ids: tokenizers::models::bpe::Vocab = read_json_within(vocabulary, VOCABULARY_LIMIT_MIB)?;

    let listed: HashMap<String, u32> = read_optional_json(added_tokens)?;
    let mut added: BTreeMap<u32, &str> = listed.iter().map(|(text, &id)| (id, text.as_str())).collect();
    added.extend(config.added_tokens_decoder.iter().map(|(&id, token)| (id, token.text())));
    for token in [&config.bos_token, &config.eos_token] {
        let text = token.as_ref().map_or(END_OF_TEXT, |token| token.text());
        added.extend(ids.get(text).map(|&id| (id, text)));
    }
    ids.extend(added.iter().map(|(&id, &text)| (text.to_owned(), id)));

    let model = BPE::builder().vocab_and_merges(ids, pairs).build().map_err(|why| mismatch(&why))?;
    let byte_level = ByteLevel::default().add_prefix_space(config.add_prefix_space == Some(true));
    let mut tokenizer = tokenizers::Tokenizer::new(model);
    tokenizer.with_pre_tokenizer(Some(byte_level)).with_decoder(Some(byte_level));
    tokenizer
        .add_special_tokens(added.values().map(|&text| AddedToken::from(text, true)))
        .map_err(|why| mismatch(&why))?;
    Ok(tokenizer)
}
