//! Downloads. A file enters the cache only once its hash is right, and one that was cut short goes on where it stopped.

pub mod client;
mod failure;
pub mod proxy;
mod retry;
mod verify;

use std::fs::{self, File, OpenOptions};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use client::{Client, Contents, Listing, Settings};
use failure::Failure;
use retry::Policy;
use verify::is_intact;

use super::cache::{Entry, RepositoryCache, Snapshot, is_weights};
use super::files::{ADAPTER_CONFIG, CONFIG, Files, Role, TOKENIZER_CONFIG, Wanted};
use super::gguf::file_names;
use super::location::Repository;
use crate::error::{Error, Result, fault};

/// How long a model that could run from the cache waits for a silent hub.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const FILE_LIST: &str = "the list of files";
const TOKEN_REJECTED: &str = "the hub rejected the token (401)";
const RENEW_TOKEN: &str = "renew HF_TOKEN, or run 'hf auth login'";

type ProgressCallback = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;
type WaitCallback = Arc<dyn Fn(&str) + Send + Sync>;

/// The callbacks through which a download reports its progress.
#[derive(Clone, Default)]
pub struct DownloadObserver {
    /// Called with a file's name, the bytes that have arrived, and its size.
    pub progress: Option<ProgressCallback>,
    /// Called with what the download is about to wait for.
    pub wait: Option<WaitCallback>,
}

impl DownloadObserver {
    fn announce_wait(&self, notice: &str) {
        self.wait.iter().for_each(|wait| wait(notice));
    }
}

/// Brings the files of one commit into the cache.
pub(super) struct Download<'a> {
    repository: &'a Repository,
    cache: &'a RepositoryCache,
    observer: &'a DownloadObserver,
    client: Client,
    /// Taken when the first file must be written, so that asking the hub waits for nobody.
    lock: Option<File>,
}

impl<'a> Download<'a> {
    pub fn new(repository: &'a Repository, cache: &'a RepositoryCache, observer: &'a DownloadObserver) -> Self {
        Self { repository, cache, observer, client: Client::new(Settings::from_environment()), lock: None }
    }

    /// Checks every file against the commit that the revision stands for now, and fetches the missing or damaged.
    pub fn latest(mut self, wanted: Wanted, warnings: &mut Vec<String>) -> Result<Snapshot> {
        let place = self.repository.to_string();
        let (commit, files) = if let Some(variant) = &self.repository.variant {
            let Contents { commit, names } = self.contents().map_err(|failure| self.explain(FILE_LIST, &failure))?;
            let name = file_names::choose(&names, variant, &self.repository.id)?;
            let files = Files::search_gguf(&place, &mut |name| self.fetch(&commit, name), name)??;
            (commit, files)
        } else {
            let commit = self.current_commit(wanted)?;
            let files = Files::search(&place, &mut |name| self.fetch(&commit, name), wanted)??;
            (commit, files)
        };
        self.cache.set_commit(&commit).map_err(|why| self.explain("the ref", &Failure::Disk(why)))?;
        Ok(self.finish(commit, files, warnings))
    }

    /// The commit that the revision stands for. The hub names it when it describes any file, so this asks about the
    /// files that the repository is most likely to have.
    fn current_commit(&self, wanted: Wanted) -> Result<String> {
        let Repository { id, revision, .. } = self.repository;
        let usual = if wanted.role == Role::Adapter { ADAPTER_CONFIG } else { CONFIG };
        let failure = match self.describe(revision, usual) {
            Ok(listing) => return Ok(listing.commit),
            Err(failure) if failure.is_absent_file() => failure,
            Err(failure) => return Err(self.explain(usual, &failure)),
        };
        let other = if wanted.role == Role::Tokenizer { TOKENIZER_CONFIG } else { ADAPTER_CONFIG };
        if let Ok(listing) = self.describe(revision, other) {
            return Ok(listing.commit);
        }
        let names = self.contents().map(|contents| contents.names).unwrap_or_default();
        Err(match file_names::variants(&names).join(", ") {
            variants if variants.is_empty() => self.explain(usual, &failure),
            variants => fault!(Model, "{id} holds GGUF files; name one as {id}:TYPE, where TYPE is one of {variants}"),
        })
    }

    fn contents(&self) -> Result<Contents, Failure> {
        let Repository { id, revision, .. } = self.repository;
        let address = format!("api/models/{id}/revision/{}", revision.replace('/', "%2F"));
        Policy::PATIENT.retry(FILE_LIST, self.observer, || 0, || self.client.contents(&address))
    }

    /// Asks only for the optional files that the cache knows nothing about, and stays at the cached commit.
    pub fn complete(mut self, cached: &Snapshot, wanted: Wanted, warnings: &mut Vec<String>) -> Result<Snapshot> {
        let commit = &*cached.commit;
        let known = cached.files.all().next().and_then(|path| path.file_name()?.to_str()).unwrap_or(CONFIG);
        // This gives up early on a hub that is down. It also proves that the hub has the commit, without which a 404
        // would not mean that one file is absent.
        let probe = || self.client.describe(&self.address(commit, known), Some(PROBE_TIMEOUT));
        let outcome = Policy::BRIEF.retry(known, self.observer, || 0, probe);
        outcome.map_err(|failure| fault!(Hub, "{}", failure.cause()))?;

        let place = self.repository.to_string();
        let mut find = |name: &str| match self.cache.entry(commit, name) {
            Entry::Present(path) => Ok(Some(path)),
            Entry::Unknown if !is_weights(name) => self.fetch(commit, name),
            Entry::Unknown | Entry::Absent => Ok(None),
        };
        let files = Files::search(&place, &mut find, wanted)??;
        Ok(self.finish(commit.to_owned(), files, warnings))
    }

    fn finish(self, commit: String, files: Files, warnings: &mut Vec<String>) -> Snapshot {
        if self.client.token_was_rejected() {
            warnings.push(format!("{TOKEN_REJECTED}, so {} was fetched without it; {RENEW_TOKEN}", self.repository));
        }
        Snapshot { commit, files, unknown: Vec::new() }
    }

    fn explain(&self, name: &str, failure: &Failure) -> Error {
        let (repository, cause) = (self.repository, failure.cause());
        match failure {
            Failure::Disk(why) => {
                fault!(Io, "cannot write to the cache at {}: {why}; {}", self.cache.root().display(), failure.advice())
            }
            _ if self.client.token_was_rejected() => fault!(
                Hub,
                "cannot fetch {name} of {repository}: {TOKEN_REJECTED}, and without it {cause}; \
                 {RENEW_TOKEN}, and check the model's spelling"
            ),
            _ if [CONFIG, ADAPTER_CONFIG, FILE_LIST].contains(&name) && failure.is_not_found() => {
                fault!(Hub, "{repository} is not a folder here, and {cause}; {}", failure.advice())
            }
            _ => fault!(Hub, "cannot fetch {name} of {repository}: {cause}; {}", failure.advice()),
        }
    }

    fn address(&self, revision: &str, name: &str) -> String {
        format!("{}/resolve/{}/{name}", self.repository.id, revision.replace('/', "%2F"))
    }

    fn describe(&self, revision: &str, name: &str) -> Result<Listing, Failure> {
        let address = self.address(revision, name);
        Policy::PATIENT.retry(name, self.observer, || 0, || self.client.describe(&address, None))
    }

    /// The file's place in the snapshot. `None` if the commit has no such file.
    fn fetch(&mut self, commit: &str, name: &str) -> Result<Option<PathBuf>> {
        let fetched = match self.describe(commit, name) {
            Ok(listing) => self.store(commit, name, &listing).map(Some),
            Err(failure) if failure.is_absent_file() => {
                self.cache.mark_absent(commit, name);
                Ok(None)
            }
            Err(failure) => Err(failure),
        };
        fetched.map_err(|failure| self.explain(name, &failure))
    }

    fn store(&mut self, commit: &str, name: &str, listing: &Listing) -> Result<PathBuf, Failure> {
        let path = self.cache.snapshot_folder(commit).join(name);
        if is_intact(&path, listing) {
            return Ok(path);
        }
        if self.lock.is_none() {
            let notice = format!("waiting for another download of {} to finish", self.repository);
            self.lock = self.cache.lock(|| self.observer.announce_wait(&notice));
            // The run that held the lock may have fetched this very file.
            if is_intact(&path, listing) {
                return Ok(path);
            }
        }
        let blob = self.cache.blobs().join(&listing.etag);
        if !is_intact(&blob, listing) {
            self.download_blob(commit, name, listing, &blob)?;
        }
        self.cache.link(commit, name, &listing.etag).map_err(Failure::Disk)?;
        Ok(path)
    }

    fn download_blob(&self, commit: &str, name: &str, listing: &Listing, blob: &Path) -> Result<(), Failure> {
        fs::create_dir_all(self.cache.blobs()).map_err(Failure::Disk)?;
        // A later run resumes the partial file. Without a lock two runs could mix their bytes, so each has its own.
        let part = match self.lock {
            Some(_) => blob.with_added_extension("nextok.incomplete"),
            None => blob.with_added_extension(format!("nextok-{:08x}.incomplete", rand::random::<u32>())),
        };
        let attempt = || self.resume(&self.address(commit, name), name, listing, &part);
        let outcome = Policy::PATIENT.retry(name, self.observer, || length(&part), attempt);
        if outcome.is_err() && self.lock.is_none() {
            fs::remove_file(&part).ok();
        }
        outcome.and_then(|()| fs::rename(&part, blob).map_err(Failure::Disk))
    }

    /// Adds the rest of the file to `part`, which is removed if the whole is wrong.
    fn resume(&self, address: &str, name: &str, listing: &Listing, part: &Path) -> Result<(), Failure> {
        let kept = Some(length(part)).filter(|&kept| listing.size > Some(kept)).unwrap_or(0);
        let body = self.client.read(address, kept)?;
        let mut received = body.start;
        let mut bytes = body.bytes.take(listing.size.map_or(u64::MAX, |size| size - received));

        let file = OpenOptions::new().create(true).write(true).append(received > 0).truncate(received == 0).open(part);
        let mut file = file.map_err(Failure::Disk)?;
        let mut buffer = vec![0; 1 << 18];
        while let count @ 1.. = bytes.read(&mut buffer).map_err(ureq::Error::from)? {
            file.write_all(&buffer[..count]).map_err(Failure::Disk)?;
            received += count as u64;
            self.observer.progress.iter().for_each(|progress| progress(name, received, listing.size.unwrap_or(0)));
        }
        if body.may_end_early && listing.size > Some(received) {
            return Err(Failure::Connection("it ended before the file did".into()));
        }
        file.sync_data().map_err(Failure::Disk)?;
        if !is_intact(part, listing) {
            fs::remove_file(part).map_err(Failure::Disk)?;
            return Err(Failure::Damaged);
        }
        Ok(())
    }
}

fn length(path: &Path) -> u64 {
    path.metadata().map_or(0, |metadata| metadata.len())
}
