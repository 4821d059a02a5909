//! Builds the tokenizer that `AutoTokenizer` builds from the same files, or the one that a GGUF file lists.

use std::collections::{BTreeMap, HashSet};

use tokenizers::{AddedToken, Encoding, PostProcessor, Token};

use super::class::{Class, END_OF_TEXT};
use super::pipeline::Pipeline;
use super::{Spelling, Tokenizer, TokenizerConfig};
use crate::checkpoint::config::{Json, invalid, is_on};
use crate::checkpoint::source::SavedTokenizer;
use crate::checkpoint::{TokenizerFiles, VocabularyFiles};
use crate::error::{Result, fail};

impl Tokenizer {
    /// `model_config` is `config.json`.
    pub fn load(saved: &SavedTokenizer, model_config: &Json, warnings: &mut Vec<String>) -> Result<Self> {
        let (path, (mut pipeline, config)) = match saved {
            SavedTokenizer::Files(files) => (files.vocabulary.path(), read_files(files, model_config, warnings)?),
            SavedTokenizer::List(list) => (&*list.path, super::list::read(list, warnings)?),
        };
        let has_post_processor =
            matches!(saved, SavedTokenizer::Files(TokenizerFiles { vocabulary: VocabularyFiles::Whole(_), .. }));
        let listed = config.tokens_with_ids(&pipeline.added_tokens);
        config.class.replace_steps(&mut pipeline, &config.options);
        let Some(spelling) = pipeline.spelling() else {
            fail!(Model, "{} is not of a supported kind: byte-level or SentencePiece", path.display());
        };
        let drops_first_space = pipeline.drops_first_space();

        let texts = std::mem::take(&mut pipeline.texts);
        let mut inner = pipeline.build().map_err(|why| invalid(path, why))?;
        add_tokens(&mut inner, &config, &listed).map_err(|why| invalid(path, why))?;
        inner.set_encode_special_tokens(is_on(&config.options, "split_special_tokens"));
        let moved = listed.iter().find_map(|(&listed_id, token)| {
            let id = inner.token_to_id(&token.content).filter(|&id| id != listed_id)?;
            Some(format!(
                "the token {:?} is listed with id {listed_id}, but has {id}, as in transformers",
                token.content
            ))
        });
        warnings.extend(moved);

        let [start_token, end_token] =
            ["bos_token", "eos_token"].map(|name| inner.token_to_id(config.token(name).unwrap_or(END_OF_TEXT)));
        let (prefix, suffix) = if has_post_processor {
            tokens_around_a_text(&inner).map_err(|why| invalid(path, why))?
        } else {
            let added = |option: &str, name: &str| {
                let token = config.token(name).filter(|_| is_on(&config.options, option));
                token.and_then(|token| inner.token_to_id(token)).into_iter().collect()
            };
            (added("add_bos_token", "bos_token"), added("add_eos_token", "eos_token"))
        };
        let mut tokenizer = Self {
            inner,
            texts,
            config,
            spelling,
            start_token,
            end_token,
            prefix,
            suffix,
            drops_first_space,
            adds_space: false,
            has_plain_added_tokens: matches!(saved, SavedTokenizer::List(_)),
        };
        let first_word = tokenizer.split("a", None)?.get_tokens().concat();
        tokenizer.adds_space = first_word.starts_with(['▁', 'Ġ']);
        Ok(tokenizer)
    }
}

fn read_files(
    files: &TokenizerFiles,
    model_config: &Json,
    warnings: &mut Vec<String>,
) -> Result<(Pipeline, TokenizerConfig)> {
    let pipeline = Pipeline::read(&files.vocabulary, warnings)?;
    let config = TokenizerConfig::read(files, model_config, &pipeline, warnings)?;
    let is_in_parts = matches!(files.vocabulary, VocabularyFiles::Parts { .. });
    if is_in_parts && config.class.spelling() != Some(Spelling::ByteLevel) {
        let path = files.vocabulary.path().display();
        fail!(Model, "{path} needs tokenizer.json beside it, or a tokenizer_class of GPT-2, GPT-NeoX or Qwen2");
    }
    Ok((pipeline, config))
}

/// A token that the vocabulary lacks gets the next free id, whatever id it is listed with.
fn add_tokens(
    tokenizer: &mut tokenizers::Tokenizer,
    config: &TokenizerConfig,
    listed: &BTreeMap<u32, AddedToken>,
) -> tokenizers::Result<()> {
    let present: Vec<_> = tokenizer.get_added_tokens_decoder().into_values().collect();
    let is_named = |token: &AddedToken| config.named_tokens.iter().any(|(_, named)| named.content == token.content);
    let changed = listed.values().filter(|token| !present.contains(token));
    let mut tokens: Vec<_> = changed.map(|token| token.clone().special(token.special || is_named(token))).collect();

    let known: HashSet<_> = present.iter().chain(listed.values()).map(|token| &token.content).collect();
    for token in config.special_tokens() {
        if !known.contains(&token.content) && !tokens.contains(token) {
            tokens.push(token.clone());
        }
    }
    if config.class == Class::Qwen2 {
        // This class adds its special tokens once more, and so resets their flags.
        tokens.extend(config.special_tokens().map(|token| AddedToken::from(&token.content, true)));
    }
    tokenizer.add_tokens(tokens).map(drop)
}

/// What the post-processor puts before and after a text.
fn tokens_around_a_text(tokenizer: &tokenizers::Tokenizer) -> tokenizers::Result<(Vec<u32>, Vec<u32>)> {
    const STAND_IN: u32 = u32::MAX;
    let Some(processor) = tokenizer.get_post_processor() else { return Ok(Default::default()) };
    let text = Encoding::from_tokens(vec![Token::new(STAND_IN, "a".into(), (0, 1))], 0);
    match processor.process(text, None, true)?.get_ids().split(|&id| id == STAND_IN).collect::<Vec<_>>()[..] {
        [prefix, suffix] => Ok((prefix.to_vec(), suffix.to_vec())),
        _ => Err("its post_processor repeats or drops the text".into()),
    }
}
