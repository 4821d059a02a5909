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

pub use super::environment::cache_folder;
use super::files::{CONFIG, Files, Wanted, create_parent, entries_of, names_in};
use super::gguf::file_names;
use super::location::Repository;
use crate::error::{Result, cannot};

pub struct RepositoryCache {
    cache: Cache,
    repo: Repo,
    variant: Option<String>,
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
        Self { cache: Cache::new(root.to_owned()), repo, variant: repository.variant.clone() }
    }

    /// The repository's place in the user's own cache.
    pub fn of(repository: &Repository) -> Self {
        Self::new(&cache_folder(), repository)
    }

    pub fn root(&self) -> &Path {
        self.cache.path()
    }

    fn handle(&self) -> CacheRepo {
        self.cache.repo(self.repo.clone())
    }

    pub fn folder(&self) -> PathBuf {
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
        // hf-hub rewrites a ref in place, where another run could read it half written, so a current one is left alone.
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
    pub(super) fn snapshot(&self, wanted: Wanted) -> Result<Option<Snapshot>> {
        let Some(commit) = self.commit() else { return Ok(None) };
        let mut unknown = Vec::new();
        let mut find = |name: &str| match self.entry(&commit, name) {
            Entry::Present(path) => Ok(Some(path)),
            Entry::Absent => Ok(None),
            Entry::Unknown => {
                if !is_weights(name) && !unknown.iter().any(|other| other == name) {
                    unknown.push(name.to_owned());
                }
                Ok(None)
            }
        };
        let search = match &self.variant {
            None => Files::search(&commit, &mut find, wanted)?,
            Some(variant) => match file_names::choose(&names_in(&self.snapshot_folder(&commit)), variant, "") {
                Ok(name) => Files::search_gguf(&commit, &mut find, name)?,
                Err(_) => return Ok(None),
            },
        };
        Ok(search.ok().map(|files| Snapshot { commit, files, unknown }))
    }

    /// What the cache holds of this model: the whole folder, or the files of one GGUF variant in every snapshot.
    pub fn downloads(&self) -> Vec<PathBuf> {
        let Some(variant) = &self.variant else {
            return Vec::from_iter(Some(self.folder()).filter(|path| path.exists()));
        };
        let mut paths = Vec::new();
        for snapshot in entries_of(&self.folder().join("snapshots")) {
            let names = names_in(&snapshot.path());
            let parts = file_names::choose(&names, variant, "").map(file_names::parts).unwrap_or_default();
            paths.extend(parts.iter().map(|part| snapshot.path().join(part)).filter(|path| path.exists()));
        }
        paths
    }

    /// Removes its [downloads](Self::downloads) with their blobs, and gives the bytes that this frees.
    pub fn remove(&self, on_wait: impl FnOnce()) -> Result<u64> {
        let downloads = self.downloads();
        let _lock = (!downloads.is_empty()).then(|| self.lock(on_wait));
        let blobs = self.blobs().canonicalize().unwrap_or_else(|_| self.blobs());
        let targets = downloads.iter().filter_map(|path| path.canonicalize().ok());
        let mut paths: Vec<_> = targets.filter(|target| target.starts_with(&blobs)).collect();
        paths.extend(downloads);
        paths.sort();
        paths.dedup();
        let before = disk_usage(&self.folder());
        for path in paths {
            if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) }
                .map_err(cannot("remove", &path))?;
        }
        Ok(before.saturating_sub(disk_usage(&self.folder())))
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
        match tempfile::Builder::new().make_in(self.blobs(), |temporary| symlink(&target, temporary)) {
            Ok(temporary) => temporary.persist(&path)?,
            Err(_) => fs::rename(self.blobs().join(blob), &path)?,
        }
        fs::remove_file(self.absence_mark(commit, name)).ok();
        Ok(())
    }
}

/// Weights come in several formats that hold the same numbers. Once one is cached, the others are never needed.
pub(super) fn is_weights(name: &str) -> bool {
    [".safetensors", ".bin", ".index.json", ".gguf"].iter().any(|ending| name.ends_with(ending))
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

/// The bytes of the files at or below `path`. Links are not followed.
fn disk_usage(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(file) if file.is_file() => file.len(),
        Ok(folder) if folder.is_dir() => entries_of(path).map(|entry| disk_usage(&entry.path())).sum(),
        _ => 0,
    }
}

/// The hub id of everything in the cache, and `id:TYPE` for each GGUF file. Not all of them can be run.
pub fn cached_names() -> Vec<String> {
    let mut names = Vec::new();
    for folder in entries_of(&cache_folder()) {
        let id = folder.file_name().to_string_lossy().strip_prefix("models--").map(|id| id.replacen("--", "/", 1));
        let Some(id) = id else { continue };
        let cache = RepositoryCache::of(&Repository::new(&id, None));
        let files = cache.commit().map(|commit| names_in(&cache.snapshot_folder(&commit))).unwrap_or_default();
        names.extend(file_names::variants(&files).into_iter().map(|variant| format!("{id}:{variant}")));
        names.push(id);
    }
    names.sort();
    names
}
