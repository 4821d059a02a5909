//! The hub cache, which Python's client shares.
//!
//! `hf-hub` names a model's folder and its snapshots, and reads and writes its refs. Added here is what that crate has
//! only inside its downloader, or not at all: blobs and their links, the lock, and the marks of absent files.
//!
//! ```text
//! models--owner--name/
//!     refs/REVISION            holds a commit
//!     snapshots/COMMIT/FILE    links to a blob
//!     blobs/HASH
//!     .no_exist/COMMIT/FILE    is empty, and says that the commit has no such file
//! ```

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use hf_hub::{Cache, CacheRepo, Repo, RepoType};

use super::location::Repository;
use super::{Files, Vet, environment};
use crate::error::Result;

/// Every checkpoint has this file, so it shows whether a commit is cached, or known to a hub.
pub(super) const CONFIG: &str = "config.json";

pub struct RepositoryCache {
    cache: Cache,
    repo: Repo,
}

/// What the cache knows about one file of one commit.
pub enum Entry {
    Present(PathBuf),
    Absent,
    /// Nobody has asked the hub for it yet.
    Unknown,
}

/// A checkpoint that can be run from the cache alone.
pub struct Snapshot {
    pub commit: String,
    pub files: Files,
    /// The optional files that the commit may have, although the cache does not.
    pub unknown: Vec<String>,
}

impl RepositoryCache {
    pub fn new(root: &Path, repository: &Repository) -> Self {
        let repo = Repo::with_revision(repository.id.clone(), RepoType::Model, repository.revision.clone());
        Self { cache: Cache::new(root.to_owned()), repo }
    }

    pub fn root(&self) -> &Path {
        self.cache.path()
    }

    fn handle(&self) -> CacheRepo {
        self.cache.repo(self.repo.clone())
    }

    fn folder(&self) -> PathBuf {
        self.root().join(self.repo.folder_name())
    }

    pub fn blobs(&self) -> PathBuf {
        self.folder().join("blobs")
    }

    pub fn snapshot_folder(&self, commit: &str) -> PathBuf {
        self.handle().pointer_path(commit)
    }

    fn absence_mark(&self, commit: &str, name: &str) -> PathBuf {
        self.folder().join(".no_exist").join(commit).join(name)
    }

    /// The commit that the revision stood for when it was last downloaded.
    fn commit(&self) -> Option<String> {
        let revision = self.repo.revision();
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let commit = match self.handle().get(CONFIG) {
            Some(config) => config.parent()?.file_name()?.to_str()?.to_owned(),
            // hf-hub finds nothing through a ref that ends in a line break, as one written with `echo` does.
            None => fs::read_to_string(self.folder().join("refs").join(revision)).ok()?.trim().to_owned(),
        };
        is_commit(&commit).then_some(commit)
    }

    pub fn set_commit(&self, commit: &str) -> io::Result<()> {
        // hf-hub rewrites a ref in place, where another run could read it half written, so a right one is left alone.
        if is_commit(self.repo.revision()) || self.commit().is_some_and(|known| known == commit) {
            return Ok(());
        }
        self.handle().create_ref(commit)
    }

    pub fn entry(&self, commit: &str, name: &str) -> Entry {
        match self.snapshot_folder(commit).join(name) {
            path if path.is_file() => Entry::Present(path),
            _ if self.absence_mark(commit, name).is_file() => Entry::Absent,
            _ => Entry::Unknown,
        }
    }

    /// `None` if the cache lacks a file without which the model cannot run.
    pub fn snapshot(&self, vet: Vet) -> Result<Option<Snapshot>> {
        let Some(commit) = self.commit() else { return Ok(None) };
        let mut unknown = Vec::new();
        let find = |name: &str| match self.entry(&commit, name) {
            Entry::Present(path) => Ok(Some(path)),
            Entry::Absent => Ok(None),
            Entry::Unknown => {
                if !is_weights(name) && !unknown.iter().any(|other| other == name) {
                    unknown.push(name.to_owned());
                }
                Ok(None)
            }
        };
        let search = Files::search(&commit, find, vet)?;
        Ok(search.ok().map(|files| Snapshot { commit, files, unknown }))
    }

    /// Failure is ignored: without the mark, a later run only has to ask the hub again.
    pub fn mark_absent(&self, commit: &str, name: &str) {
        let mark = self.absence_mark(commit, name);
        create_parent(&mark).and_then(|()| File::create(&mark)).ok();
    }

    /// Waits for any other run that is downloading this model, after calling `on_wait`. `None` where files cannot be
    /// locked, as on some network file systems.
    pub fn lock(&self, on_wait: impl FnOnce()) -> Option<File> {
        let path = self.root().join(".locks").join(self.repo.folder_name()).join("nextok.lock");
        let file = create_parent(&path).and_then(|()| File::create(&path)).ok()?;
        match file.try_lock() {
            Ok(()) => Some(file),
            Err(TryLockError::WouldBlock) => {
                on_wait();
                file.lock().ok().map(|()| file)
            }
            Err(TryLockError::Error(_)) => None,
        }
    }

    /// Makes a blob a file of a snapshot. Where there are no symbolic links, the blob itself moves there.
    pub fn link(&self, commit: &str, name: &str, blob: &str) -> io::Result<()> {
        let path = self.snapshot_folder(commit).join(name);
        create_parent(&path)?;
        let target = format!("{}blobs/{blob}", "../".repeat(name.split('/').count() + 1));
        // The link is made under another name and then renamed, so that it replaces a damaged file in one step.
        match tempfile::Builder::new().make_in(self.blobs(), |draft| symlink(&target, draft)) {
            Ok(draft) => draft.persist(&path)?,
            Err(_) => fs::rename(self.blobs().join(blob), &path)?,
        }
        fs::remove_file(self.absence_mark(commit, name)).ok();
        Ok(())
    }
}

/// Weights come in several formats that hold the same numbers. Once one is cached, the others are never needed.
pub(super) fn is_weights(name: &str) -> bool {
    [".safetensors", ".bin", ".index.json"].iter().any(|ending| name.ends_with(ending))
}

pub fn is_commit(revision: &str) -> bool {
    is_hex(revision, 40)
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(unix)]
fn symlink(target: &str, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

#[cfg(not(unix))]
fn symlink(_: &str, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// The files of every model in the cache that has a whole checkpoint which `vet` accepts, by hub id.
pub fn cached_models(vet: Vet) -> Vec<(String, Files)> {
    let root = environment::cache_folder();
    let folders = fs::read_dir(&root).into_iter().flatten().flatten();
    let mut models: Vec<_> = folders
        .filter_map(|folder| {
            let id = folder.file_name().to_str()?.strip_prefix("models--")?.replacen("--", "/", 1);
            let snapshot = RepositoryCache::new(&root, &Repository::new(&id, None)).snapshot(vet).ok()??;
            Some((id, snapshot.files))
        })
        .collect();
    models.sort_by(|a, b| a.0.cmp(&b.0));
    models
}
