//! Which files make up a checkpoint. The same search runs on a folder and on the hub.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::config::{invalid, read_config, read_optional_config};
use super::location::is_plain_path;
use crate::error::{Error, Result, fail, fault};

const WEIGHT_FILES: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

/// Refuses a `config.json` that cannot be run.
pub type Vet<'a> = &'a dyn Fn(&Path) -> Result<()>;

/// The files, or an error that says which one is missing.
pub type Search = Result<Files, Error>;

#[derive(Debug)]
pub struct Files {
    pub config: PathBuf,
    pub generation_config: Option<PathBuf>,
    pub tokenizer_config: Option<PathBuf>,
    pub chat_template: Option<PathBuf>,
    pub tokenizer: TokenizerFiles,
    pub special_tokens_map: Option<PathBuf>,
    pub added_tokens: Option<PathBuf>,
    pub weights: Vec<PathBuf>,
}

#[derive(Debug)]
pub enum TokenizerFiles {
    Whole(PathBuf),
    Parts { vocabulary: PathBuf, merges: PathBuf },
}

impl Files {
    pub(super) fn in_folder(folder: &Path, vet: Vet) -> Result<Search> {
        let find = |name: &str| Ok(Some(folder.join(name)).filter(|path| path.is_file()));
        Self::search(&folder.display().to_string(), find, vet)
    }

    /// The weights come last, so that a cache that has them has everything.
    pub(super) fn search(
        place: &str,
        mut find: impl FnMut(&str) -> Result<Option<PathBuf>>,
        vet: Vet,
    ) -> Result<Search> {
        let missing = |what: &str| Ok(Err(fault!(Model, "{place} has no {what}")));
        let config = find("config.json")?;
        if find("adapter_config.json")?.is_some() {
            fail!(
                Model,
                "{place} holds a PEFT adapter (adapter_config.json), which cannot be applied yet; merge it with \
                 merge_and_unload() and save that to a new folder, or remove the file to run the base model"
            );
        }
        let Some(config) = config else {
            return missing("config.json, so it is not a transformers checkpoint; check `model`");
        };
        vet(&config)?;
        let (generation_config, tokenizer_config) = (find("generation_config.json")?, find("tokenizer_config.json")?);
        let chat_template = find("chat_template.jinja")?;

        let tokenizer = if let Some(whole) = find("tokenizer.json")? {
            TokenizerFiles::Whole(whole)
        } else if let (Some(vocabulary), Some(merges)) = (find("vocab.json")?, find("merges.txt")?) {
            TokenizerFiles::Parts { vocabulary, merges }
        } else {
            return missing("tokenizer: add tokenizer.json, or both vocab.json and merges.txt");
        };
        // transformers reads the two older lists of tokens only if tokenizer_config.json has no list of its own.
        // Beside vocab.json, added_tokens.json is part of the fingerprint even then.
        let is_older = !read_optional_config(tokenizer_config.as_deref())?.contains_key("added_tokens_decoder");
        let is_in_parts = matches!(tokenizer, TokenizerFiles::Parts { .. });
        let special_tokens_map = if is_older { find("special_tokens_map.json")? } else { None };
        let added_tokens = if is_older || is_in_parts { find("added_tokens.json")? } else { None };

        let settings = read_config(&config)?;
        let names = match settings.get("transformers_weights").filter(|name| !name.is_null()) {
            Some(name) => vec![file_name(name, &config)?],
            None => WEIGHT_FILES.to_vec(),
        };
        let Some((name, first)) = names.iter().find_map(|name| Some((name, find(name).transpose()?))) else {
            return missing(&format!("weights: add one of {}", names.join(", ")));
        };
        let mut weights = Vec::new();
        if name.ends_with(".json") {
            for shard in shard_names(&first?)? {
                match find(&shard)? {
                    Some(path) => weights.push(path),
                    None => return missing(&format!("{shard}, which its index lists; copy or download it again")),
                }
            }
        } else {
            weights.push(first?);
        }
        Ok(Ok(Self {
            config,
            generation_config,
            tokenizer_config,
            chat_template,
            tokenizer,
            special_tokens_map,
            added_tokens,
            weights,
        }))
    }

    /// Fingerprints depend on this order.
    pub fn all(&self) -> impl Iterator<Item = &Path> {
        let tokenizer = match &self.tokenizer {
            TokenizerFiles::Whole(whole) => [Some(whole), None],
            TokenizerFiles::Parts { vocabulary, merges } => [Some(vocabulary), Some(merges)],
        };
        let configs = [Some(&self.config), self.generation_config.as_ref(), self.tokenizer_config.as_ref()];
        configs
            .into_iter()
            .chain([self.chat_template.as_ref()])
            .chain(tokenizer)
            .chain([self.added_tokens.as_ref(), self.special_tokens_map.as_ref()])
            .flatten()
            .chain(&self.weights)
            .map(PathBuf::as_path)
    }

    /// Whether the first release read this file, and so counted it in the fingerprints of the results it stored.
    pub(super) fn was_always_read(&self, path: &Path) -> bool {
        let is_whole = matches!(self.tokenizer, TokenizerFiles::Whole(_));
        let newly_read = [self.special_tokens_map.as_deref(), self.added_tokens.as_deref().filter(|_| is_whole)];
        !newly_read.contains(&Some(path))
    }
}

fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let contents = read_config(index)?;
    let places = contents.get("weight_map").and_then(Value::as_object);
    let places = places.ok_or_else(|| invalid(index, "it has no weight_map"))?;
    places.values().map(|name| file_name(name, index).map(String::from)).collect()
}

/// A file that `source` names. It must not lead out of the checkpoint's folder.
fn file_name<'a>(name: &'a Value, source: &Path) -> Result<&'a str> {
    let plain = name.as_str().filter(|name| is_plain_path(name));
    plain.ok_or_else(|| fault!(Model, "{} lists {name}, which is not a file of this checkpoint", source.display()))
}
