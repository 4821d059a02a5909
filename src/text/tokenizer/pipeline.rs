//! The steps from text to tokens as a checkpoint saves them: in `tokenizer.json`, or as `vocab.json` and `merges.txt`.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{AddedToken, Model, ModelWrapper, PostProcessorWrapper};

use super::Spelling;
use super::saved_bpe::SavedBpe;
use super::texts::TokenTexts;
use crate::checkpoint::VocabularyFiles;
use crate::checkpoint::config::{VOCABULARY_LIMIT_MIB, invalid, read_checkpoint_text, read_vocabulary};
use crate::error::{Result, fault};

/// The members of `tokenizer.json`. Its padding and truncation are left from training, and are not read.
#[derive(Deserialize)]
pub struct Pipeline<Model = ModelWrapper> {
    #[serde(default, deserialize_with = "by_id")]
    pub added_tokens: BTreeMap<u32, AddedToken>,
    #[serde(default)]
    pub normalizer: Value,
    #[serde(default)]
    pub pre_tokenizer: Value,
    pub model: Model,
    pub post_processor: Option<PostProcessorWrapper>,
    #[serde(default)]
    pub decoder: Value,
    /// The tokens of the model by id.
    #[serde(skip)]
    pub texts: TokenTexts,
}

fn by_id<'de, D: serde::Deserializer<'de>>(json: D) -> Result<BTreeMap<u32, AddedToken>, D::Error> {
    #[derive(Deserialize)]
    struct Entry {
        id: u32,
        #[serde(flatten)]
        token: AddedToken,
    }
    Ok(Vec::deserialize(json)?.into_iter().map(|Entry { id, token }| (id, token)).collect())
}

impl Pipeline {
    /// A pipeline that has no step but the model, and whose `texts` are still empty.
    pub fn of_model(model: BPE) -> Self {
        Self {
            added_tokens: BTreeMap::new(),
            normalizer: Value::Null,
            pre_tokenizer: Value::Null,
            model: model.into(),
            post_processor: None,
            decoder: Value::Null,
            texts: TokenTexts::default(),
        }
    }

    pub fn read(files: &VocabularyFiles, warnings: &mut Vec<String>) -> Result<Self> {
        let mut pipeline: Self = match files {
            VocabularyFiles::Whole(path) => {
                let text = read_checkpoint_text(path, VOCABULARY_LIMIT_MIB)?;
                if let Some(pipeline) = Self::of_bpe(&text) {
                    return Ok(pipeline);
                }
                serde_json::from_str(&text).map_err(|why| invalid(path, why))?
            }
            VocabularyFiles::Parts { vocabulary, merges } => Self::of_model(read_parts(vocabulary, merges, warnings)?),
        };
        // Dropout skips merges at random, which is for training only.
        if let ModelWrapper::BPE(bpe) = &mut pipeline.model {
            bpe.dropout = None;
        }
        pipeline.texts = TokenTexts::of(&Vec::from_iter(pipeline.model.get_vocab()));
        Ok(pipeline)
    }

    /// `None` if the model is of another kind, or the file has a mistake, which the crate's own reader then names.
    fn of_bpe(json: &str) -> Option<Self> {
        let saved: Pipeline<SavedBpe> = serde_json::from_str(json).ok()?;
        let Pipeline { added_tokens, normalizer, pre_tokenizer, model, post_processor, decoder, .. } = saved;
        let texts = TokenTexts::of(&model.vocab);
        Some(Self {
            added_tokens,
            normalizer,
            pre_tokenizer,
            model: model.build()?.into(),
            post_processor,
            decoder,
            texts,
        })
    }

    /// How the vocabulary writes bytes, as the pre-tokenizer and the normalizer show, or failing those the decoder.
    pub fn spelling(&self) -> Option<Spelling> {
        let all = [&self.pre_tokenizer, &self.normalizer, &self.decoder].into_iter().flat_map(steps);
        let spellings: Vec<_> = all
            .filter_map(|step| match step["type"].as_str()? {
                "ByteLevel" => Some(Spelling::ByteLevel),
                "Metaspace" | "ByteFallback" => Some(Spelling::SentencePiece),
                "Replace" if step["content"] == "▁" => Some(Spelling::SentencePiece),
                _ => None,
            })
            .collect();
        // Bytes are spelled last, so that step decides if there are both.
        spellings.iter().find(|&&spelling| spelling == Spelling::ByteLevel).or(spellings.first()).copied()
    }

    /// Whether decoding takes away the space that SentencePiece puts before a text.
    pub fn drops_first_space(&self) -> bool {
        let deciding =
            if self.decoder.is_null() { [&self.normalizer, &self.pre_tokenizer] } else { [&self.decoder; 2] };
        deciding.into_iter().flat_map(steps).any(|step| match step["type"].as_str() {
            Some("Metaspace") => step["prepend_scheme"] != "never" && step["add_prefix_space"] != false,
            Some("Strip") => step["content"] == " " && step["start"] != 0,
            Some("Prepend") => true,
            _ => false,
        })
    }

    pub fn build(self) -> tokenizers::Result<tokenizers::Tokenizer> {
        let mut tokenizer = tokenizers::Tokenizer::new(self.model);
        tokenizer.with_normalizer(serde_json::from_value::<Option<tokenizers::NormalizerWrapper>>(self.normalizer)?)?;
        tokenizer
            .with_pre_tokenizer(serde_json::from_value::<Option<tokenizers::PreTokenizerWrapper>>(self.pre_tokenizer)?);
        tokenizer.with_post_processor(self.post_processor);
        tokenizer.add_tokens(self.added_tokens.into_values())?;
        Ok(tokenizer)
    }
}

/// A step, or the steps of a sequence.
fn steps(step: &Value) -> Vec<&Value> {
    match ["normalizers", "pretokenizers", "decoders"].iter().find_map(|name| step[name].as_array()) {
        Some(inner) => inner.iter().flat_map(steps).collect(),
        None => vec![step],
    }
}

fn read_parts(vocabulary: &Path, merges: &Path, warnings: &mut Vec<String>) -> Result<BPE> {
    let mismatch = |why: &dyn std::fmt::Display| {
        fault!(Model, "{} does not fit {}: {why}; get both again", merges.display(), vocabulary.display())
    };
    let pairs: Merges = read_checkpoint_text(merges, VOCABULARY_LIMIT_MIB)?
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with("#version"))
        .map(|line| line.split_once(' ').map(|(a, b)| (a.to_owned(), b.to_owned())).ok_or_else(|| mismatch(&line)))
        .collect::<Result<_>>()?;
    let ids: Vocab = read_vocabulary(vocabulary)?;
    // Unlike JSON, this file can be cut short and still parse. A few lacking merges may also mean that words were put
    // in the vocabulary by hand, so those only get a warning.
    let lacking = lacking_merges(&ids, &pairs);
    if lacking * 10 > pairs.len() {
        return Err(mismatch(&format!("it is empty or cut short, and lacks the merges of {lacking} tokens")));
    } else if lacking > 0 {
        warnings.push(format!(
            "{} lacks the merges of {lacking} of the tokens, which no text can then have; if it was cut short, get it \
             again",
            merges.display()
        ));
    }
    BPE::builder().vocab_and_merges(ids, pairs).build().map_err(|why| mismatch(&why))
}

/// How many tokens are two other tokens joined, although no merge joins them.
fn lacking_merges(ids: &Vocab, merges: &Merges) -> usize {
    let merged: HashSet<_> = merges.iter().map(|(left, right)| format!("{left}{right}")).collect();
    ids.keys().filter(|token| !merged.contains(*token) && token_pairs(token, ids).next().is_some()).count()
}

/// Each way to cut `text` into two tokens of the vocabulary.
pub fn token_pairs<'a>(text: &'a str, ids: &Vocab) -> impl Iterator<Item = (&'a str, &'a str)> {
    let cuts = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
    cuts.filter(|&(left, right)| ids.contains_key(left) && ids.contains_key(right))
}
