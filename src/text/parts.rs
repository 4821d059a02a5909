//! Builds GPT-2's tokenizer from `vocab.json` and `merges.txt`.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use tokenizers::AddedToken;
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::checkpoint::config::{
    TokenizerConfig, VOCABULARY_LIMIT_MIB, read_checkpoint_text, read_json_within, read_optional_json,
};
use crate::error::{Result, fault};

/// GPT-2's start and end token, which its tokenizer files leave unsaid.
pub const END_OF_TEXT: &str = "<|endoftext|>";

pub fn from_parts(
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
