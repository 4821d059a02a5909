//! The `model` of `tokenizer.json`, if it is of the usual kind.
//!
//! The `tokenizers` crate copies the whole of it several times while it finds out which kind it is, which would be most
//! of the start-up time. This reads it in one pass.

use std::fmt;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_with::{As, Map, Same};
use tokenizers::models::bpe::{BPE, Vocab};

/// Its dropout is only for training, and is not read.
#[derive(Deserialize)]
pub struct SavedBpe {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(with = "As::<Map<Same, Same>>")]
    pub vocab: Vec<(String, u32)>,
    merges: Vec<Merge>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

impl SavedBpe {
    pub fn build(self) -> Option<BPE> {
        if self.kind.is_some_and(|kind| kind != "BPE") {
            return None;
        }
        let mut bpe = BPE::builder()
            .vocab_and_merges(Vocab::from_iter(self.vocab), self.merges.into_iter().map(|Merge(pair)| pair).collect())
            .fuse_unk(self.fuse_unk.unwrap_or(false))
            .byte_fallback(self.byte_fallback.unwrap_or(false))
            .ignore_merges(self.ignore_merges.unwrap_or(false));
        bpe = self.unk_token.into_iter().fold(bpe, |bpe, token| bpe.unk_token(token));
        bpe = self.continuing_subword_prefix.into_iter().fold(bpe, |bpe, text| bpe.continuing_subword_prefix(text));
        self.end_of_word_suffix.into_iter().fold(bpe, |bpe, text| bpe.end_of_word_suffix(text)).build().ok()
    }
}

/// Two tokens, saved as a pair or, in older files, as one text with a space between them.
struct Merge((String, String));

impl<'de> Deserialize<'de> for Merge {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(MergeVisitor)
    }
}

struct MergeVisitor;

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = Merge;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("two tokens")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Merge, E> {
        let pair = text.split_once(' ').filter(|(left, right)| !left.starts_with("#version") && !right.contains(' '));
        pair.map(|(left, right)| Merge((left.into(), right.into()))).ok_or_else(|| E::invalid_length(0, &self))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<Merge, A::Error> {
        pair.next_element()?.zip(pair.next_element()?).map(Merge).ok_or_else(|| Error::invalid_length(0, &self))
    }
}
