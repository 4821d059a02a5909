//! A checkpoint's JSON files.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::encoding::read_file;
use crate::error::{Result, fail, fault};

const CONFIG_LIMIT_MIB: usize = 16;
pub const VOCABULARY_LIMIT_MIB: usize = 128;

/// Reads one of a checkpoint's text files.
pub fn read_checkpoint_text(path: &Path, limit_mib: usize) -> Result<String> {
    let text = read_file(path, limit_mib)?;
    refuse_lfs_pointer(path, text.as_bytes())?;
    Ok(text)
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    read_json_within(path, CONFIG_LIMIT_MIB)
}

pub fn read_json_within<T: DeserializeOwned>(path: &Path, limit_mib: usize) -> Result<T> {
    serde_json::from_str(&read_checkpoint_text(path, limit_mib)?)
        .map_err(|why| fault!(Model, "{} is not valid: {why}; mend it or get it again", path.display()))
}

pub fn read_optional_json<T: DeserializeOwned + Default>(path: Option<&Path>) -> Result<T> {
    path.map_or_else(|| Ok(T::default()), read_json)
}

pub fn refuse_lfs_pointer(path: &Path, contents: &[u8]) -> Result<()> {
    if contents.starts_with(b"version https://git-lfs") {
        fail!(Model, "{} is a Git LFS pointer, not the file itself; run 'git lfs pull' in its folder", path.display());
    }
    Ok(())
}

/// What `generation_config.json` says about decoding. `config.json` names its tokens the same way.
#[derive(Debug, Default, Deserialize)]
pub struct GenerationConfig {
    pub bos_token_id: Option<i64>,
    pub eos_token_id: Option<OneOrMany<i64>>,
    pub do_sample: Option<bool>,
    pub temperature: Option<f64>,
    pub top_k: Option<i64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(untagged, expecting = "expected one value or a list of them")]
pub enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub fn into_vec(self) -> Vec<T> {
        match self {
            Self::One(one) => vec![one],
            Self::Many(many) => many,
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct TokenizerConfig {
    pub bos_token: Option<NamedToken>,
    pub eos_token: Option<NamedToken>,
    pub unk_token: Option<NamedToken>,
    pub pad_token: Option<NamedToken>,
    /// A text, or a list of named ones. Only chat reads it, so only chat may fail on it.
    pub chat_template: serde_json::Value,
    pub tokenizer_class: Option<String>,
    pub legacy: Option<bool>,
    pub add_bos_token: Option<bool>,
    pub add_prefix_space: Option<bool>,
    pub added_tokens_decoder: BTreeMap<u32, NamedToken>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "expected a token's text, or an object with its content")]
pub enum NamedToken {
    Text(String),
    Object { content: String },
}

impl NamedToken {
    pub fn text(&self) -> &str {
        let (Self::Text(text) | Self::Object { content: text }) = self;
        text
    }
}
