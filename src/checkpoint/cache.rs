//! The layout of the hub cache, which Python's client shares.
//!
//! `models--owner--name/` holds `blobs/HASH`, links to them in `snapshots/COMMIT/`, and each revision's commit in
//! `refs/REVISION`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::location::Repository;
use super::{Files, environment};

pub struct RepositoryCache {
    root: PathBuf,
    folder_name: String,
}

impl RepositoryCache {
    pub fn new(root: &Path, repository: &Repository) -> Self {
        Self { root: root.to_owned(), folder_name: format!("models--{}", repository.id.replace('/', "--")) }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    fn locks(&self) -> PathBuf {
        self.root.join(".locks").join(&self.folder_name)
    }

    /// Waits for any other run that is downloading this model.
    pub fn lock(&self) -> io::Result<fs::File> {
        fs::create_dir_all(self.locks())?;
        let file = fs::File::create(self.locks().join("nextok.lock"))?;
        file.lock()?;
        Ok(file)
    }

    pub fn blobs(&self) -> PathBuf {
        self.root.join(&self.folder_name).join("blobs")
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join(&self.folder_name).join("snapshots").join(commit)
    }

    fn reference(&self, revision: &str) -> PathBuf {
        self.root.join(&self.folder_name).join("refs").join(revision)
    }

    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        Some(fs::read_to_string(self.reference(revision)).ok()?.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if is_commit(revision) {
            return Ok(());
        }
        let draft = self.locks().join("nextok-reference");
        fs::File::create(&draft)?.write_all(commit.as_bytes())?;
        move_file(&draft, &self.reference(revision))
    }

    /// Makes a blob a file of a snapshot. Where there are no symbolic links, the blob itself moves there.
    pub fn link(&self, commit: &str, name: &str, blob: &str) -> io::Result<()> {
        let (draft, up) = (self.locks().join("nextok-link"), "../".repeat(name.split('/').count() + 1));
        fs::remove_file(&draft).ok();
        let is_linked = symlink(&format!("{up}blobs/{blob}"), &draft);
        move_file(&if is_linked { draft } else { self.blobs().join(blob) }, &self.snapshot(commit).join(name))
    }
}

pub fn is_commit(revision: &str) -> bool {
    is_hex(revision, 40)
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(unix)]
fn symlink(target: &str, link: &Path) -> bool {
    std::os::unix::fs::symlink(target, link).is_ok()
}

#[cfg(not(unix))]
fn symlink(_: &str, _: &Path) -> bool {
    false
}

fn move_file(from: &Path, to: &Path) -> io::Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::rename(from, to)
}

/// The files of every model in the cache that has a whole checkpoint which `vet` accepts, by hub id.
pub fn cached_models(vet: super::Vet) -> Vec<(String, Files)> {
    let root = environment::cache_folder();
    let folders = fs::read_dir(&root).into_iter().flatten().flatten();
    let mut models: Vec<_> = folders
        .filter_map(|folder| {
            let id = folder.file_name().to_str()?.strip_prefix("models--")?.replacen("--", "/", 1);
            let repository = Repository::new(&id, None);
            let cache = RepositoryCache::new(&root, &repository);
            Some((id, Files::in_folder(&cache.snapshot(&cache.commit(&repository.revision)?), vet).ok()?.ok()?))
        })
        .collect();
    models.sort_by(|a, b| a.0.cmp(&b.0));
    models
}
