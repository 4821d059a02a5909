//! From a model's name to its files, its configuration and its tensors.

pub mod cache;
pub mod catalog;
pub mod config;
mod environment;
mod files;
mod hub;
pub mod location;
mod tensor;
pub mod tensors;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use cache::RepositoryCache;
pub use files::{Files, TokenizerFiles, Vet};
pub use hub::DownloadObserver;
use location::{Location, Repository};

use crate::error::{Result, cannot, fail};

/// When the hub may be asked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HubAccess {
    Never,
    IfNotCached,
    /// Also brings the cache up to date and replaces damaged files.
    Always,
}

pub struct Checkpoint {
    /// The hub id, or the folder's own name.
    pub name: String,
    pub folder: PathBuf,
    pub files: Files,
    /// What to do about a damaged file.
    pub remedy: String,
    identity: OnceLock<String>,
}

impl Checkpoint {
    /// `vet` sees `config.json` before anything large is downloaded.
    pub fn open(model: &str, access: HubAccess, observer: Option<DownloadObserver>, vet: Vet) -> Result<Self> {
        match Location::of(model)? {
            Location::Folder(folder) => Self::in_folder(folder, vet),
            Location::Hub(repository) => Self::on_hub(&repository, access, observer, vet),
        }
    }

    fn in_folder(folder: PathBuf, vet: Vet) -> Result<Self> {
        let files = Files::in_folder(&folder, vet)??;
        let absolute = folder.canonicalize().map_err(cannot("open", &folder))?;
        let name = absolute.file_name().unwrap_or(absolute.as_os_str()).to_string_lossy().into_owned();
        Ok(Self { name, folder, files, remedy: "copy or download it again".into(), identity: OnceLock::new() })
    }

    fn on_hub(
        repository: &Repository,
        access: HubAccess,
        observer: Option<DownloadObserver>,
        vet: Vet,
    ) -> Result<Self> {
        let cache = RepositoryCache::new(&environment::cache_folder(), repository);
        let access = if environment::is_offline() { HubAccess::Never } else { access };
        let cached = match cache.commit(&repository.revision) {
            Some(commit) if access != HubAccess::Always => {
                Files::in_folder(&cache.snapshot(&commit), vet)?.ok().map(|files| (commit, files))
            }
            _ => None,
        };
        let (commit, files) = match cached {
            Some(found) => found,
            None if access == HubAccess::Never => fail!(
                Hub,
                "{repository} is not in the cache at {}, and `offline` or HF_HUB_OFFLINE forbids a download; \
                 run 'nextok models pull {repository}' with a network first",
                cache.root().display()
            ),
            None => hub::download(repository, &cache, observer, vet)?,
        };
        Ok(Self {
            name: repository.id.clone(),
            folder: cache.snapshot(&commit),
            files,
            remedy: format!("run 'nextok models pull {repository}' to replace it"),
            identity: commit.into(),
        })
    }

    /// The hub commit, or a fingerprint of the contents of a folder's files.
    pub fn identity(&self) -> Result<&str> {
        if let Some(known) = self.identity.get() {
            return Ok(known);
        }
        let fingerprint = fingerprint(self.files.all())?;
        Ok(self.identity.get_or_init(|| fingerprint))
    }
}

fn fingerprint<'a>(paths: impl Iterator<Item = &'a Path>) -> Result<String> {
    let mut all = blake3::Hasher::new();
    for path in paths {
        let mut one = blake3::Hasher::new();
        File::open(path).and_then(|file| one.update_reader(file)).map_err(cannot("read", path))?;
        all.update(one.finalize().as_bytes());
    }
    Ok(all.finalize().to_hex()[..40].to_owned())
}
