//! Downloads. A file enters the cache only once its hash is right, and one that was cut short goes on where it stopped.

mod client;
mod verify;

use std::fs::{self, OpenOptions};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use client::{Client, Listing, Trouble};
use ureq::http::StatusCode;
use verify::is_whole;

use super::cache::RepositoryCache;
use super::location::Repository;
use super::{Files, Vet};
use crate::error::{Result, fail, fault};

/// Before each further try of a request that got nowhere.
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];

/// Told a file's name, the bytes that have arrived, and its size.
pub type DownloadObserver = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

/// Brings a checkpoint into the cache, and gives its commit and files.
pub fn download(
    repository: &Repository,
    cache: &RepositoryCache,
    observer: Option<DownloadObserver>,
    vet: Vet,
) -> Result<(String, Files)> {
    let unwritable = |why| fault!(Io, "cannot write to the cache at {}: {why}; set HF_HOME", cache.root().display());
    let _turn = cache.lock().map_err(unwritable)?;
    let mut transfer = Transfer { repository, cache, client: Client::from_environment(), observer, commit: None };
    let fetch = |name: &str| {
        transfer.fetch(name).map_err(|why| fault!(Hub, "cannot fetch {name} of {repository}: {}", why.advice()))
    };
    let search = Files::search(&repository.to_string(), fetch, vet)?;
    let Some(commit) = transfer.commit else {
        fail!(
            Hub,
            "{repository} is not a folder here, and the hub has no such model or revision with a config.json (404); \
             check the spelling, or see 'nextok models list'"
        );
    };
    let files = search?;
    cache.set_commit(&repository.revision, &commit).map_err(unwritable)?;
    Ok((commit, files))
}

struct Transfer<'a> {
    repository: &'a Repository,
    cache: &'a RepositoryCache,
    client: Client,
    observer: Option<DownloadObserver>,
    /// Fixed by the first file, so that all come from one commit.
    commit: Option<String>,
}

impl Transfer<'_> {
    fn address(&self, name: &str) -> String {
        let revision = self.commit.as_ref().unwrap_or(&self.repository.revision).replace('/', "%2F");
        format!("{}/resolve/{revision}/{name}", self.repository.id)
    }

    fn fetch(&mut self, name: &str) -> Result<Option<PathBuf>, Trouble> {
        let listing = match persevere(|| 0, || self.client.describe(&self.address(name))) {
            Err(Trouble::Status(StatusCode::NOT_FOUND)) => return Ok(None),
            listing => listing?,
        };
        let commit = self.commit.get_or_insert_with(|| listing.commit.clone()).clone();
        let (path, blob) = (self.cache.snapshot(&commit).join(name), self.cache.blobs().join(&listing.etag));
        if is_whole(&path, &listing) {
            return Ok(Some(path));
        }
        if !is_whole(&blob, &listing) {
            let part = blob.with_added_extension("nextok.incomplete");
            persevere(|| length(&part), || self.complete(name, &listing, &part))?;
            fs::rename(part, blob).map_err(Trouble::Disk)?;
        }
        self.cache.link(&commit, name, &listing.etag).map_err(Trouble::Disk)?;
        Ok(Some(path))
    }

    /// Adds the rest of the file to `part`, which is removed if the whole is wrong.
    fn complete(&self, name: &str, listing: &Listing, part: &Path) -> Result<(), Trouble> {
        let kept = Some(length(part)).filter(|&kept| listing.size > Some(kept)).unwrap_or(0);
        let (bytes, mut received) = self.client.read(&self.address(name), kept)?;
        let mut bytes = bytes.take(listing.size.map_or(u64::MAX, |size| size - received));

        fs::create_dir_all(self.cache.blobs()).map_err(Trouble::Disk)?;
        let file = OpenOptions::new().create(true).write(true).append(received > 0).truncate(received == 0).open(part);
        let (mut file, mut buffer) = (file.map_err(Trouble::Disk)?, vec![0; 1 << 18]);
        while let count @ 1.. = bytes.read(&mut buffer).map_err(ureq::Error::from)? {
            file.write_all(&buffer[..count]).map_err(Trouble::Disk)?;
            received += count as u64;
            self.observer.iter().for_each(|observer| observer(name, received, listing.size.unwrap_or(0)));
        }
        file.sync_data().map_err(Trouble::Disk)?;
        if !is_whole(part, listing) {
            fs::remove_file(part).map_err(Trouble::Disk)?;
            return Err(Trouble::Damaged);
        }
        Ok(())
    }
}

fn length(path: &Path) -> u64 {
    path.metadata().map_or(0, |metadata| metadata.len())
}

/// Tries again after a passing trouble, and for as long as each try gets further than any before.
fn persevere<T>(reached: impl Fn() -> u64, attempt: impl Fn() -> Result<T, Trouble>) -> Result<T, Trouble> {
    let (mut furthest, mut pauses) = (reached(), PAUSES.into_iter());
    loop {
        match attempt() {
            Err(Trouble::Connection(_) | Trouble::Silence(_)) if reached() > furthest => furthest = reached(),
            Err(trouble) if trouble.may_pass() => std::thread::sleep(pauses.next().ok_or(trouble)?),
            outcome => return outcome,
        }
    }
}
