//! Which files make up a checkpoint. The same search runs on a folder and on the hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::config::read_json;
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
    pub weights: Vec<PathBuf>,
}

#[derive(Debug)]
pub enum TokenizerFiles {
    Whole(PathBuf),
    Parts { vocabulary: PathBuf, merges: PathBuf, added_tokens: Option<PathBuf> },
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
        let Some(config) = find("config.json")? else {
            return missing("config.json, so it is not a transformers checkpoint; check `model`");
        };
        vet(&config)?;
        let (generation_config, tokenizer_config) = (find("generation_config.json")?, find("tokenizer_config.json")?);
        let chat_template = find("chat_template.jinja")?;

        let tokenizer = if let Some(whole) = find("tokenizer.json")? {
            TokenizerFiles::Whole(whole)
        } else if let (Some(vocabulary), Some(merges)) = (find("vocab.json")?, find("merges.txt")?) {
            TokenizerFiles::Parts { vocabulary, merges, added_tokens: find("added_tokens.json")? }
        } else {
            return missing("tokenizer: add tokenizer.json, or both vocab.json and merges.txt");
        };

        let Some(first) = WEIGHT_FILES.iter().find_map(|name| find(name).transpose()).transpose()? else {
            return missing(&format!("weights: add one of {}", WEIGHT_FILES.join(", ")));
        };
        let mut weights = Vec::new();
        if first.extension().is_some_and(|extension| extension == "json") {
            for shard in shard_names(&first)? {
                match find(&shard)? {
                    Some(path) => weights.push(path),
                    None => return missing(&format!("{shard}, which its index lists; copy or download it again")),
                }
            }
        } else {
            weights.push(first);
        }
        Ok(Ok(Self { config, generation_config, tokenizer_config, chat_template, tokenizer, weights }))
    }

    pub fn all(&self) -> impl Iterator<Item = &Path> {
        let tokenizer = match &self.tokenizer {
            TokenizerFiles::Whole(whole) => [Some(whole), None, None],
            TokenizerFiles::Parts { vocabulary, merges, added_tokens } => {
                [Some(vocabulary), Some(merges), added_tokens.as_ref()]
            }
        };
        let configs = [Some(&self.config), self.generation_config.as_ref(), self.tokenizer_config.as_ref()];
        configs
            .into_iter()
            .chain([self.chat_template.as_ref()])
            .chain(tokenizer)
            .flatten()
            .chain(&self.weights)
            .map(PathBuf::as_path)
    }
}

fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<_> = read_json::<Index>(index)?.weight_map.into_values().collect();
    if let Some(stray) = names.iter().find(|name| !is_plain_path(name)) {
        fail!(Model, "{} lists {stray:?}, which is not a file of this checkpoint", index.display());
    }
    Ok(names)
}
