//! Which files make up a checkpoint. The same search runs on a folder and on the hub.

use std::collections::BTreeSet;
use std::fs::{self, DirEntry};
use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::config::{invalid, read_config, read_optional_config};
use super::gguf::file_names;
use crate::error::{Error, Result, fault};

pub const CONFIG: &str = "config.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub const WEIGHT_FILES: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];
const ADAPTER_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// Refuses a `config.json` that cannot be run.
pub type ConfigCheck<'a> = &'a dyn Fn(&Path) -> Result<()>;

/// Gives the path of the file with this name, if there is one.
pub type Find<'a> = &'a mut dyn FnMut(&str) -> Result<Option<PathBuf>>;

/// The files, or an error that says which one is missing.
pub type Search<T = Files> = Result<T, Error>;

/// What a folder is opened as.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// An adapter if it has the configuration of one, and otherwise a model.
    ModelOrAdapter,
    /// The model under an adapter.
    Base,
    Adapter,
    Tokenizer,
}

#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub role: Role,
    /// Set if the weights are wanted. The check runs on `config.json` before they are looked for.
    pub weights: Option<ConfigCheck<'a>>,
    /// False if the tokenizer comes from elsewhere.
    pub tokenizer: bool,
}

#[derive(Debug, Default)]
pub struct Files {
    pub adapter_config: Option<PathBuf>,
    pub config: Option<PathBuf>,
    pub generation_config: Option<PathBuf>,
    pub tokenizer: Option<TokenizerFiles>,
    pub weights: Vec<PathBuf>,
    /// Whether `weights` are the parts of a GGUF file, which also holds the configuration and the tokenizer.
    pub is_gguf: bool,
}

#[derive(Debug)]
pub struct TokenizerFiles {
    pub config: Option<PathBuf>,
    pub chat_template: Option<PathBuf>,
    pub vocabulary: VocabularyFiles,
    pub special_tokens_map: Option<PathBuf>,
    pub added_tokens: Option<PathBuf>,
}

#[derive(Debug)]
pub enum VocabularyFiles {
    Whole(PathBuf),
    Parts { vocabulary: PathBuf, merges: PathBuf },
}

impl Files {
    /// The weights come last, so that a cache that has them has everything.
    pub(super) fn search(place: &str, find: Find, wanted: Wanted) -> Result<Search> {
        let missing = |what: &str| Ok(Err(fault!(Model, "{place} has no {what}")));
        let mut files = Self::default();
        if wanted.role != Role::Adapter {
            files.config = find(CONFIG)?;
        }
        if wanted.role != Role::Tokenizer {
            files.adapter_config = find(ADAPTER_CONFIG)?;
        }
        let is_adapter = files.adapter_config.is_some() && wanted.role != Role::Base;
        match (&files.config, wanted.weights) {
            _ if is_adapter => (files.config, files.generation_config) = (None, find(GENERATION_CONFIG)?),
            _ if wanted.role == Role::Adapter => {
                return missing("adapter_config.json, so it is not a PEFT adapter; check `adapter`");
            }
            (None, Some(_)) if files.adapter_config.is_some() => {
                return missing("config.json, and is an adapter itself; give a whole model as the base");
            }
            (None, Some(_)) => return missing("config.json, so it is not a transformers checkpoint; check `model`"),
            (Some(config), Some(check)) => {
                check(config)?;
                files.generation_config = find(GENERATION_CONFIG)?;
            }
            (_, None) => {}
        }
        if wanted.tokenizer {
            files.tokenizer = TokenizerFiles::search(find)?;
            if files.tokenizer.is_none() && !is_adapter {
                let elsewhere = if wanted.role == Role::Tokenizer { "check" } else { "name another model's with" };
                return missing(&format!(
                    "tokenizer: add tokenizer.json, or both vocab.json and merges.txt, or {elsewhere} `tokenizer`"
                ));
            }
        }
        if wanted.weights.is_none() {
            return Ok(Ok(files));
        }
        let settings = read_optional_config(files.config.as_deref())?;
        let names = match settings.get("transformers_weights").filter(|name| !name.is_null()).zip(files.config.as_ref())
        {
            Some((name, config)) => vec![file_name(name, config)?],
            None if is_adapter => ADAPTER_FILES.to_vec(),
            None => WEIGHT_FILES.to_vec(),
        };
        let Some((name, first)) = names.iter().find_map(|name| Some((name, find(name).transpose()?))) else {
            return missing(&format!("weights: add one of {}", names.join(", ")));
        };
        let weights = match name.ends_with(".json") {
            true => find_all(place, shard_names(&first?)?, "which its index lists", find)?,
            false => Ok(vec![first?]),
        };
        Ok(weights.map(|weights| Self { weights, ..files }))
    }

    /// Finds all parts of a GGUF model, given the name of any one of them.
    pub(super) fn search_gguf(place: &str, find: Find, name: &str) -> Result<Search> {
        let parts = find_all(place, file_names::parts(name), "which is a part of the model", find)?;
        Ok(parts.map(|weights| Self { weights, is_gguf: true, ..Self::default() }))
    }

    /// Every file that was found. Fingerprints depend on this order.
    pub fn all(&self) -> impl Iterator<Item = &Path> {
        let configs = [&self.adapter_config, &self.config, &self.generation_config].into_iter().flatten();
        configs.chain(self.tokenizer.iter().flat_map(TokenizerFiles::all)).chain(&self.weights).map(PathBuf::as_path)
    }

    pub fn bytes(&self) -> u64 {
        self.all().filter_map(|path| path.metadata().ok()).map(|metadata| metadata.len()).sum()
    }

    /// The files on which the weights' values depend.
    pub(super) fn of_weights(&self) -> impl Iterator<Item = &Path> {
        self.adapter_config.iter().chain(&self.config).chain(&self.weights).map(PathBuf::as_path)
    }

    /// Whether the first release read this file, and so counted it in the fingerprints of the results it stored.
    pub(super) fn was_always_read(&self, path: &Path) -> bool {
        let Some(files) = &self.tokenizer else { return true };
        let is_whole = matches!(files.vocabulary, VocabularyFiles::Whole(_));
        let newly_read = [files.special_tokens_map.as_deref(), files.added_tokens.as_deref().filter(|_| is_whole)];
        !newly_read.contains(&Some(path))
    }
}

impl TokenizerFiles {
    fn search(find: Find) -> Result<Option<Self>> {
        let config = find(TOKENIZER_CONFIG)?;
        let chat_template = find(CHAT_TEMPLATE)?;
        let vocabulary = if let Some(whole) = find("tokenizer.json")? {
            VocabularyFiles::Whole(whole)
        } else if let (Some(vocabulary), Some(merges)) = (find("vocab.json")?, find("merges.txt")?) {
            VocabularyFiles::Parts { vocabulary, merges }
        } else {
            return Ok(None);
        };
        // transformers reads the two older lists of tokens only if tokenizer_config.json has no list of its own.
        // Beside vocab.json, added_tokens.json is part of the fingerprint even then.
        let is_older = !read_optional_config(config.as_deref())?.contains_key("added_tokens_decoder");
        let is_in_parts = matches!(vocabulary, VocabularyFiles::Parts { .. });
        let special_tokens_map = if is_older { find("special_tokens_map.json")? } else { None };
        let added_tokens = if is_older || is_in_parts { find("added_tokens.json")? } else { None };
        Ok(Some(Self { config, chat_template, vocabulary, special_tokens_map, added_tokens }))
    }

    fn all(&self) -> impl Iterator<Item = &PathBuf> {
        let vocabulary = match &self.vocabulary {
            VocabularyFiles::Whole(whole) => [Some(whole), None],
            VocabularyFiles::Parts { vocabulary, merges } => [Some(vocabulary), Some(merges)],
        };
        let lists = [self.added_tokens.as_ref(), self.special_tokens_map.as_ref()];
        [[self.config.as_ref(), self.chat_template.as_ref()], vocabulary, lists].into_iter().flatten().flatten()
    }
}

impl VocabularyFiles {
    /// The file that holds the tokens.
    pub fn path(&self) -> &Path {
        let (Self::Whole(path) | Self::Parts { vocabulary: path, .. }) = self;
        path
    }
}

/// Finds every one of `names`. The error for a missing one includes `why`, which says why it is needed.
fn find_all(
    place: &str,
    names: impl IntoIterator<Item = String>,
    why: &str,
    find: Find,
) -> Result<Search<Vec<PathBuf>>> {
    let mut paths = Vec::new();
    for name in names {
        match find(&name)? {
            Some(path) => paths.push(path),
            None => return Ok(Err(fault!(Model, "{place} has no {name}, {why}; copy or download it again"))),
        }
    }
    Ok(Ok(paths))
}

fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let contents = read_config(index)?;
    let weight_map = contents.get("weight_map").and_then(Value::as_object);
    let weight_map = weight_map.ok_or_else(|| invalid(index, "it has no weight_map"))?;
    weight_map.values().map(|name| file_name(name, index).map(String::from)).collect()
}

/// A file that `source` names. It must not lead out of the checkpoint's folder.
fn file_name<'a>(name: &'a Value, source: &Path) -> Result<&'a str> {
    let plain = name.as_str().filter(|name| is_plain_path(name));
    plain.ok_or_else(|| fault!(Model, "{} lists {name}, which is not a file of this checkpoint", source.display()))
}

/// What a folder holds, or nothing if it cannot be read.
pub(super) fn entries_of(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

pub(super) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// The names of the files in a folder and in the folders just below it, in order.
pub(super) fn names_in(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in entries_of(folder) {
        let name = entry.file_name().to_string_lossy().into_owned();
        names.extend(entries_of(&entry.path()).map(|inner| format!("{name}/{}", inner.file_name().display())));
        names.push(name);
    }
    names.retain(|name| folder.join(name).is_file());
    names.sort();
    names
}

/// Whether `name` is safe both in a URL and below a folder.
pub fn is_plain_path(name: &str) -> bool {
    name.split('/').all(|part| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    })
}
