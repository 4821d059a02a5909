//! What a model's name refers to: a folder, a preset or a hub id, tried in that order.

use std::fmt;
use std::path::{Path, PathBuf};

use super::catalog::presets;
use super::environment::PUBLIC_HUB;
use crate::error::{Result, fail};

const DEFAULT_REVISION: &str = "main";

#[derive(Debug, PartialEq)]
pub enum Location {
    Folder(PathBuf),
    Hub(Repository),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Repository {
    /// `owner/name`.
    pub id: String,
    pub revision: String,
}

impl Repository {
    pub fn new(id: &str, revision: Option<&str>) -> Self {
        Self { id: id.to_owned(), revision: revision.unwrap_or(DEFAULT_REVISION).to_owned() }
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.revision.as_str() {
            DEFAULT_REVISION => f.write_str(&self.id),
            revision => write!(f, "{}@{revision}", self.id),
        }
    }
}

impl Location {
    pub fn of(model: &str) -> Result<Self> {
        let path = Path::new(model);
        let (name, revision) = model.split_once('@').map_or((model, None), |(name, revision)| (name, Some(revision)));
        let presets = presets();
        let preset = presets.iter().find(|preset| preset.name.eq_ignore_ascii_case(name));
        // An unrelated folder that happens to be called `gpt2` does not hide the preset.
        if path.is_dir() && (preset.is_none() || path.join("config.json").exists()) {
            return Ok(Self::Folder(path.to_owned()));
        }
        if preset.is_none() && path.is_file() {
            fail!(Model, "{model} is a file; `model` takes the folder that holds config.json and the weights");
        }
        let id = preset.map_or(name, |preset| &preset.repository);
        if id.split('/').count() == 2 && is_plain_path(id) {
            if revision.is_some_and(|revision| !is_plain_path(revision)) {
                fail!(Model, "{model} has no valid revision after the @; give a branch, a tag or a commit");
            }
            return Ok(Self::Hub(Repository::new(id, revision)));
        }
        if let Some(page) = model.strip_prefix(PUBLIC_HUB) {
            let id = page.split('/').skip(1).take(2).collect::<Vec<_>>().join("/");
            fail!(Model, "`model` takes a hub id, not its page's address; try {id}");
        }
        if model.contains(['/', '\\']) {
            fail!(Model, "there is no folder {model}, and it is not a hub id of the form owner/name");
        }
        let similarity = |preset: &str| strsim::jaro_winkler(preset, &name.to_lowercase());
        let closest = presets.iter().map(|preset| &preset.name).max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
        let guess =
            closest.filter(|preset| similarity(preset) > 0.8).map(|preset| format!(" (did you mean {preset}?)"));
        fail!(
            Model,
            "unknown model {model:?}{}; give a preset from 'nextok models list', a hub id such as owner/name, or a folder",
            guess.unwrap_or_default()
        )
    }
}

/// Whether `name` is safe both in a URL and below a folder.
pub fn is_plain_path(name: &str) -> bool {
    name.split('/').all(|part| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    })
}
