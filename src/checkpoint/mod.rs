//! From a model's name to its files, its configuration and its tensors.

pub mod cache;
pub mod catalog;
pub mod config;
mod environment;
mod files;
pub mod hub;
mod identity;
pub mod location;
mod pytorch;
mod tensor;
pub mod tensors;

use std::path::PathBuf;
use std::sync::OnceLock;

use cache::{RepositoryCache, Snapshot};
pub use files::{Files, TokenizerFiles, Vet};
use hub::Download;
pub use hub::DownloadObserver;
use identity::{Identity, Version};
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
    /// What the user should know about a checkpoint that runs all the same. The library prints none of them.
    pub warnings: Vec<String>,
    /// Of each file, when it was found.
    versions: Vec<Option<Version>>,
    is_from_hub: bool,
    identity: OnceLock<Identity>,
}

impl Checkpoint {
    /// `vet` sees `config.json` before anything large is downloaded.
    pub fn open(model: &str, access: HubAccess, observer: DownloadObserver, vet: Vet) -> Result<Self> {
        match Location::of(model)? {
            Location::Folder(folder) => Self::in_folder(folder, vet),
            Location::Hub(repository) => Self::on_hub(&repository, access, &observer, vet),
        }
    }

    fn in_folder(folder: PathBuf, vet: Vet) -> Result<Self> {
        let files = Files::in_folder(&folder, vet)??;
        let absolute = folder.canonicalize().map_err(cannot("open", &folder))?;
        let name = absolute.file_name().unwrap_or(absolute.as_os_str()).to_string_lossy().into_owned();
        let remedy = "copy or download it again".into();
        let versions = Version::of_all(&files);
        Ok(Self {
            name,
            folder,
            files,
            remedy,
            warnings: Vec::new(),
            versions,
            is_from_hub: false,
            identity: OnceLock::new(),
        })
    }

    fn on_hub(repository: &Repository, access: HubAccess, observer: &DownloadObserver, vet: Vet) -> Result<Self> {
        let cache = RepositoryCache::new(&environment::cache_folder(), repository);
        let offline = environment::offline_variable().or((access == HubAccess::Never).then_some("`offline`"));
        let cached = if access == HubAccess::Always && offline.is_none() { None } else { cache.snapshot(vet)? };
        let mut warnings = Vec::new();
        let Snapshot { commit, files, .. } = match (cached, offline) {
            (Some(snapshot), _) if snapshot.unknown.is_empty() => snapshot,
            (Some(snapshot), Some(option)) => {
                warnings.push(unknown_files_warning(
                    repository,
                    &snapshot,
                    &format!("{option} forbids asking the hub"),
                ));
                snapshot
            }
            (Some(snapshot), None) => {
                match Download::new(repository, &cache, observer).complete(&snapshot.commit, vet, &mut warnings) {
                    Ok(completed) => completed,
                    Err(why) => {
                        // Some files may have arrived before the failure.
                        let snapshot = cache.snapshot(vet)?.unwrap_or(snapshot);
                        warnings.push(unknown_files_warning(repository, &snapshot, &why.to_string()));
                        snapshot
                    }
                }
            }
            (None, Some(option)) => fail!(
                Hub,
                "{repository} is not in the cache at {}, and {option} forbids a download; \
                 run 'nextok models pull {repository}' with a network first",
                cache.root().display()
            ),
            (None, None) => Download::new(repository, &cache, observer).latest(vet, &mut warnings)?,
        };
        Ok(Self {
            name: repository.id.clone(),
            folder: cache.snapshot_folder(&commit),
            versions: Version::of_all(&files),
            is_from_hub: true,
            files,
            remedy: format!("run 'nextok models pull {repository}' to replace it"),
            warnings,
            identity: Identity::of_commit(commit).into(),
        })
    }
}

fn unknown_files_warning(repository: &Repository, snapshot: &Snapshot, reason: &str) -> String {
    format!(
        "going on without {}, which {repository} may have but the cache does not ({reason}); \
         run 'nextok models pull {repository}' with a network to settle it",
        snapshot.unknown.join(", ")
    )
}
