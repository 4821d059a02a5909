//! Downloads, through `hf-hub`.
//!
//! That crate sets no time-out and checks nothing that it receives. So each file is fetched on a watched thread into
//! a private staging cache, and moves to the shared cache only once its size and hash are right.

use std::env;
use std::error::Error as _;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFClientSync, HFError, HFResult};
use sha2::Digest;

use super::cache::{RepositoryCache, is_commit, is_hex, move_file};
use super::location::Repository;
use super::{Files, Vet};
use crate::error::{Error, Result, cannot, fail, fault};

const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);
const ATTEMPTS: usize = 2;

/// Told a file's name, the bytes that have arrived, and its size.
pub type DownloadObserver = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

pub fn forbidden_by_environment() -> bool {
    let value = env::var("HF_HUB_OFFLINE").unwrap_or_default();
    ["1", "on", "yes", "true"].iter().any(|truth| value.eq_ignore_ascii_case(truth))
}

/// Brings a checkpoint into the cache, and gives its commit and files.
pub fn download(
    repository: &Repository,
    cache: &RepositoryCache,
    observer: Option<DownloadObserver>,
    vet: Vet,
) -> Result<(String, Files)> {
    let unwritable = |why| fault!(Io, "cannot write to the cache at {}: {why}; set HF_HOME", cache.root().display());
    let _turn = lock(cache).map_err(unwritable)?;
    let staging = RepositoryCache::new(&cache.locks().join("nextok-staging"), repository);
    prepare(&staging, cache).map_err(unwritable)?;
    let client = HFClient::builder().cache_dir(staging.root()).retry_max_attempts(2).build_sync();
    let client =
        client.map_err(|why| fault!(Hub, "cannot set up the hub's client: {why}; check HF_ENDPOINT and HF_TOKEN"))?;

    let mut transfer = Transfer { repository, cache, staging: &staging, client, observer, commit: None };
    let search = Files::search(&repository.to_string(), |name| transfer.fetch(name), vet);
    fs::remove_dir_all(staging.root()).ok();
    let search = search?;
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

/// Waits for any other run that is downloading this model.
fn lock(cache: &RepositoryCache) -> io::Result<File> {
    fs::create_dir_all(cache.locks())?;
    let file = File::create(cache.locks().join("nextok.lock"))?;
    file.lock()?;
    Ok(file)
}

/// Empties the staging cache, and links in the blobs at hand so that they are checked but not fetched again.
fn prepare(staging: &RepositoryCache, cache: &RepositoryCache) -> io::Result<()> {
    fs::remove_dir_all(staging.root()).ok();
    fs::create_dir_all(staging.blobs())?;
    let blobs = fs::read_dir(cache.blobs()).into_iter().flatten().flatten();
    for blob in blobs.filter(|blob| blob.path().extension().is_none()) {
        fs::hard_link(blob.path(), staging.blobs().join(blob.file_name())).ok();
    }
    Ok(())
}

struct Transfer<'a> {
    repository: &'a Repository,
    cache: &'a RepositoryCache,
    staging: &'a RepositoryCache,
    client: HFClientSync,
    observer: Option<DownloadObserver>,
    /// Fixed by the first file, so that all come from one commit.
    commit: Option<String>,
}

enum News {
    Size(u64),
    Received(u64),
    Ended(HFResult<PathBuf>),
}

struct Reporter(mpsc::Sender<News>);

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let news = match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => News::Size(*total_bytes),
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                News::Received(files.iter().map(|file| file.bytes_completed).sum())
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => {
                News::Received(*bytes_completed)
            }
            _ => return,
        };
        self.0.send(news).ok();
    }
}

impl Transfer<'_> {
    fn fetch(&mut self, name: &str) -> Result<Option<PathBuf>> {
        for _ in 0..ATTEMPTS {
            let Some((staged, size)) = self.receive(name)? else { return Ok(None) };
            // Where there are no symbolic links, the file is a copy and only its size is known.
            let hash = fs::read_link(&staged).ok().and_then(|blob| Some(blob.file_name()?.to_str()?.to_owned()));
            if is_whole(&staged, size, hash.as_deref()).map_err(cannot("read", &staged))? {
                return self.publish(name, &staged, hash.as_deref()).map(Some);
            }
            fs::remove_dir_all(self.staging.snapshot("")).ok();
            hash.map(|hash| fs::remove_file(self.staging.blobs().join(hash)));
        }
        fail!(
            Hub,
            "{name} of {} arrived damaged and was thrown away; check any proxy or HF_ENDPOINT, and run this again",
            self.repository
        )
    }

    /// Gives the staged file and the size that the hub announced.
    fn receive(&self, name: &str) -> Result<Option<(PathBuf, u64)>> {
        let (sender, news) = mpsc::channel();
        let (owner, model) = hf_hub::split_id(&self.repository.id);
        let (remote, file) = (self.client.model(owner, model), name.to_owned());
        let revision = self.commit.clone().unwrap_or_else(|| self.repository.revision.clone());
        thread::spawn(move || {
            let request = remote.download_file().filename(file).revision(revision);
            sender.send(News::Ended(request.progress(Reporter(sender.clone())).send())).ok();
        });

        let seconds = env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|seconds| seconds.parse().ok());
        let patience = seconds.and_then(|s| Duration::try_from_secs_f64(s).ok()).unwrap_or(DEFAULT_PATIENCE);
        let (mut size, mut received, mut last_sign_of_life) = (0, 0, Instant::now());
        while let Ok(news) = news.recv_timeout(patience.saturating_sub(last_sign_of_life.elapsed())) {
            match news {
                News::Size(announced) => size = announced,
                News::Received(bytes) if bytes > received => received = bytes,
                News::Received(_) => continue,
                News::Ended(Ok(path)) => return Ok(Some((path, size))),
                News::Ended(Err(HFError::EntryNotFound { .. })) => return Ok(None),
                News::Ended(Err(why)) => return Err(explain(&why, self.repository, name)),
            }
            last_sign_of_life = Instant::now();
            if let Some(observer) = &self.observer {
                observer(name, received, size);
            }
        }
        fail!(
            Hub,
            "the hub sent nothing for {patience:?} while fetching {name} of {}; check the network and run this again, \
             or raise HF_HUB_DOWNLOAD_TIMEOUT",
            self.repository
        )
    }

    fn publish(&mut self, name: &str, staged: &Path, hash: Option<&str>) -> Result<PathBuf> {
        let snapshot = staged.ancestors().nth(name.split('/').count());
        let Some(commit) = snapshot.and_then(|folder| folder.file_name()?.to_str()).filter(|name| is_commit(name))
        else {
            fail!(Hub, "the hub named no commit for {name} of {}; check HF_ENDPOINT", self.repository);
        };
        let path = self.cache.snapshot(self.commit.get_or_insert_with(|| commit.to_owned())).join(name);
        let blob = hash.map(|hash| (self.staging.blobs().join(hash), self.cache.blobs().join(hash)));
        let moved = blob.map_or(Ok(()), |(from, to)| move_file(&from, &to)).and_then(|()| move_file(staged, &path));
        moved.map_err(cannot("write", &path))?;
        Ok(path)
    }
}

/// The hub names a large file by its SHA-256, and a small one by its Git object id.
fn is_whole(path: &Path, announced_size: u64, hash: Option<&str>) -> io::Result<bool> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    Ok(match hash {
        Some(hash) if is_hex(hash, 64) => digest::<sha2::Sha256>(file)?.eq_ignore_ascii_case(hash),
        Some(hash) if is_hex(hash, 40) => {
            digest::<sha1::Sha1>(format!("blob {size}\0").as_bytes().chain(file))?.eq_ignore_ascii_case(hash)
        }
        _ => announced_size == 0 || size == announced_size,
    })
}

fn digest<D: Digest>(mut bytes: impl Read) -> io::Result<String> {
    let (mut digest, mut buffer) = (D::new(), vec![0; 1 << 18]);
    while let count @ 1.. = bytes.read(&mut buffer)? {
        digest.update(&buffer[..count]);
    }
    Ok(digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Leaves out URLs and response bodies, which may hold credentials.
fn explain(why: &HFError, repository: &Repository, file: &str) -> Error {
    let advice = match why {
        HFError::AuthRequired { .. } => {
            "the hub asks for a login (401). Check the spelling; for a private or gated model, set HF_TOKEN".to_owned()
        }
        HFError::Forbidden { .. } => {
            "the hub denies access (403). Accept the model's terms on its page, with the account of HF_TOKEN".to_owned()
        }
        HFError::RateLimited { .. } => "too many requests (429). Wait a few minutes, or set HF_TOKEN".to_owned(),
        HFError::Http { context } => format!("the hub answered {}. Try again later", context.status),
        HFError::Request { source, .. } => {
            let cause = std::iter::successors(source.source(), |&cause| cause.source()).last();
            let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
            format!("the connection to the hub failed{cause}. Check the network and HF_ENDPOINT, and run this again")
        }
        HFError::MalformedResponse { what, .. } => format!("the answer is not a hub's ({what}). Check HF_ENDPOINT"),
        HFError::Io(why) => format!("{why}. Make room in the cache, or set HF_HOME"),
        other => format!("{other}. Run this again"),
    };
    fault!(Hub, "cannot fetch {file} of {repository}: {advice}")
}
