//! What a model's name refers to: a folder, a GGUF file, a preset or a hub id, tried in that order.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::catalog::presets;
use super::environment::PUBLIC_HUB;
use super::files::{ADAPTER_CONFIG, CONFIG, is_plain_path};
use super::gguf::MAGIC;
use super::gguf::file_names::is_gguf;
use crate::error::{Result, fail};

const DEFAULT_REVISION: &str = "main";

#[derive(Debug, PartialEq)]
pub enum Location {
    Folder(PathBuf),
    Gguf(PathBuf),
    Hub(Repository),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Repository {
    /// `owner/name`.
    pub id: String,
    pub revision: String,
    /// Which of its GGUF files is meant: a type such as `Q4_K_M`, or a file's name.
    pub variant: Option<String>,
}

impl Repository {
    pub fn new(id: &str, revision: Option<&str>) -> Self {
        Self { id: id.to_owned(), revision: revision.unwrap_or(DEFAULT_REVISION).to_owned(), variant: None }
    }

    /// `owner/name` or `owner/name:variant`, without the revision.
    pub fn name(&self) -> String {
        self.variant.as_ref().map_or_else(|| self.id.clone(), |variant| format!("{}:{variant}", self.id))
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.revision.as_str() {
            DEFAULT_REVISION => f.write_str(&self.name()),
            revision => write!(f, "{}@{revision}", self.name()),
        }
    }
}

impl Location {
    /// `option` is the option that gave the name, for error messages.
    pub fn of(model: &str, option: &str) -> Result<Self> {
        let path = Path::new(model);
        let name = model.split(['@', ':']).next().unwrap_or_default();
        let after = |mark: char, next: char| model.split_once(mark).and_then(|(_, rest)| rest.split(next).next());
        let (revision, variant) = (after('@', ':'), after(':', '@'));
        let presets = presets();
        let preset = presets.iter().find(|preset| preset.name.eq_ignore_ascii_case(name));
        // An unrelated folder that happens to be called `gpt2` does not hide the preset.
        if path.is_dir() && (preset.is_none() || [CONFIG, ADAPTER_CONFIG].iter().any(|name| path.join(name).exists())) {
            return Ok(Self::Folder(path.to_owned()));
        }
        if preset.is_none() && path.is_file() {
            if is_gguf(model) || starts_as_gguf(path) {
                return Ok(Self::Gguf(path.to_owned()));
            }
            fail!(Model, "{model} is a file, and not GGUF; `{option}` takes the folder that holds it");
        }
        if is_gguf(model) && variant.is_none() {
            fail!(Model, "there is no file {model}; check the path, or name one on the hub as owner/name:TYPE");
        }
        let id = preset.map_or(name, |preset| &preset.repository);
        if id.split('/').count() == 2 && is_plain_path(id) {
            if revision.is_some_and(|revision| !is_plain_path(revision)) {
                fail!(Model, "{model} has no valid revision after the @; give a branch, a tag or a commit");
            }
            if variant.is_some_and(|variant| !is_plain_path(variant)) {
                fail!(Model, "{model} has no valid type after the colon; give one such as Q4_K_M");
            }
            return Ok(Self::Hub(Repository { variant: variant.map(String::from), ..Repository::new(id, revision) }));
        }
        if let Some(page) = model.strip_prefix(PUBLIC_HUB) {
            let id = page.split('/').skip(1).take(2).collect::<Vec<_>>().join("/");
            fail!(Model, "`{option}` takes a hub id, not its page's address; try {id}");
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
            "unknown {option} {model:?}{}; give a preset from 'nextok models list', a hub id such as owner/name, or a folder",
            guess.unwrap_or_default()
        )
    }
}

/// Some programs keep GGUF files under names without the extension.
fn starts_as_gguf(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok_and(|()| start == *MAGIC)
}
