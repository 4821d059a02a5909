//! A checkpoint's tokenizer, through the `tokenizers` crate.

use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{DecoderWrapper, NormalizerWrapper};

use super::Vocabulary;
use super::parts::{END_OF_TEXT, from_parts};
use crate::checkpoint::config::{TokenizerConfig, VOCABULARY_LIMIT_MIB, read_json_within, read_optional_json};
use crate::checkpoint::{Files, TokenizerFiles};
use crate::error::{Result, fail, fault};

/// The crate takes 150 bytes of memory for each byte of text, so a longer text is encoded in sections.
const SECTION_BYTES: usize = 8192;
/// How much text on each side of a cut is tried both cut and whole.
const SEAM_BYTES: usize = 128;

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
        if spelling == Spelling::SentencePiece {
            mark_spaces_as_transformers_does(&mut inner, &config)?;
        }
        // These are saved from training, and would silently change prompts.
        inner.with_padding(None).with_truncation(None).map_err(|why| fault!(Model, "{why}"))?;
        let [start_token, end_token] = [&config.bos_token, &config.eos_token]
            .map(|token| inner.token_to_id(token.as_ref().map_or(END_OF_TEXT, |token| token.text())));
        // A tokenizer.json says for itself whether a text has a start token.
        let always_starts =
            config.add_bos_token == Some(true) && matches!(files.tokenizer, TokenizerFiles::Parts { .. });
        Ok(Self { inner, start_token, end_token, always_starts, spelling })
    }

    /// The tokens of a text that starts a sequence.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_first(text, usize::MAX)
    }

    /// The first `count` of those.
    pub fn encode_first(&self, text: &str, count: usize) -> Result<Vec<u32>> {
        let (first, mut rest) = self.cut_section(text);
        let mut tokens = self.encode_with(first, true)?;
        if let Some(start) = self.start_token.filter(|start| self.always_starts && tokens.first() != Some(start)) {
            tokens.insert(0, start);
        }
        while !rest.is_empty() && tokens.len() < count {
            let section;
            (section, rest) = self.cut_section(rest);
            tokens.extend(self.encode_continuation(section)?);
        }
        tokens.truncate(count);
        Ok(tokens)
    }

    /// Cuts only where a word ends and the tokens around it stay the same.
    fn cut_section<'a>(&self, text: &'a str) -> (&'a str, &'a str) {
        let word_end = |from: usize| {
            let from = text.ceil_char_boundary(from);
            let mut letters = text[from..text.ceil_char_boundary(from + SECTION_BYTES)].char_indices();
            letters.find(|(_, letter)| letter.is_alphabetic())?;
            letters.find(|(_, letter)| " ，。".contains(*letter)).map(|(at, _)| from + at)
        };
        let changes_nothing = |&at: &usize| {
            let (start, end) = (text.floor_char_boundary(at - SEAM_BYTES), text.ceil_char_boundary(at + SEAM_BYTES));
            let cut = || -> Result<_> {
                Ok([self.encode_with(&text[start..at], true)?, self.encode_continuation(&text[at..end])?].concat())
            };
            cut().is_ok_and(|cut| self.encode_with(&text[start..end], true).is_ok_and(|whole| whole == cut))
        };
        let mut cuts = (SECTION_BYTES..text.len()).step_by(SECTION_BYTES).filter_map(word_end);
        text.split_at(cuts.find(changes_nothing).unwrap_or(text.len()))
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

/// For this class it passes over what `tokenizer.json` says, which in older files puts a space after every control token.
fn mark_spaces_as_transformers_does(tokenizer: &mut tokenizers::Tokenizer, config: &TokenizerConfig) -> Result<()> {
    if matches!(config.tokenizer_class.as_deref(), Some("LlamaTokenizer" | "LlamaTokenizerFast")) {
        let scheme = match (config.add_prefix_space, config.legacy) {
            (Some(false), _) => PrependScheme::Never,
            (_, Some(true)) => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
        tokenizer.with_normalizer(None::<NormalizerWrapper>).map_err(|why| fault!(Model, "{why}"))?;
    }
    Ok(())
}

/// The byte that each character stands for. Printable bytes stand for themselves, and the rest count on from U+0100.
fn byte_level_alphabet() -> Vec<Option<u8>> {
    let printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF);
    let themselves = (0..=u8::MAX).map(|byte| Some(byte).filter(printable));
    themselves.chain((0..=u8::MAX).filter(|byte| !printable(byte)).map(Some)).collect()
}
