//! A checkpoint's JSON files, read as Python reads them.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::encoding::read_file;
use crate::error::{Error, Result, fail, fault};
use crate::non_finite::replace_non_finite;

const CONFIG_LIMIT_MIB: usize = 16;
pub const VOCABULARY_LIMIT_MIB: usize = 128;

pub type Json = Map<String, Value>;

/// Settings, and the file that they come from.
#[derive(Debug, Clone)]
pub struct Document {
    pub path: PathBuf,
    pub json: Json,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self { path: path.to_owned(), json: read_config(path)? })
    }
}

/// Reads one of a checkpoint's text files.
pub fn read_checkpoint_text(path: &Path, limit_mib: usize) -> Result<String> {
    let text = read_file(path, limit_mib)?;
    refuse_lfs_pointer(path, text.as_bytes())?;
    Ok(text)
}

/// Reads a file of settings. `NaN` and `Infinity`, which Python writes, count as null.
pub fn read_config(path: &Path) -> Result<Json> {
    let text = read_checkpoint_text(path, CONFIG_LIMIT_MIB)?;
    serde_json::from_str(&replace_non_finite(&text, ["null"; 3])).map_err(|why| invalid(path, why))
}

pub fn read_optional_config(path: Option<&Path>) -> Result<Json> {
    path.map_or_else(|| Ok(Json::new()), read_config)
}

/// Reads a file that holds a vocabulary.
pub fn read_vocabulary<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_checkpoint_text(path, VOCABULARY_LIMIT_MIB)?).map_err(|why| invalid(path, why))
}

pub fn invalid(path: &Path, why: impl std::fmt::Display) -> Error {
    fault!(Model, "{} is not valid: {why}; mend it or get it again", path.display())
}

pub fn refuse_lfs_pointer(path: &Path, contents: &[u8]) -> Result<()> {
    if contents.starts_with(b"version https://git-lfs") {
        fail!(Model, "{} is a Git LFS pointer, not the file itself; run 'git lfs pull' in its folder", path.display());
    }
    Ok(())
}

/// Whether Python takes this value for true. transformers tests most options that way.
pub fn is_truthy(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(on) => *on,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(members) => !members.is_empty(),
    }
}

pub fn is_on(config: &Json, option: &str) -> bool {
    config.get(option).is_some_and(is_truthy)
}
