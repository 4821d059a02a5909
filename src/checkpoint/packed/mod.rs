//! Packed copies: what a backend derived from a model's tensors, kept on the disk and mapped by later runs.
//!
//! A copy is attached to the tensors of any source. Whatever a backend then [derives](super::tensors::Tensor::derived)
//! from a tensor is taken from the copy, so the tensor's values are never read. If there is no valid copy, what is
//! derived is gathered, and a [`Writer`] stores it. Any failure here only loses the speed-up.

mod file;
mod folder;
mod room;

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use file::{CopyFile, Origin, Records};
pub use folder::{CopyFolder, Listed};
use parking_lot::Mutex;

use super::Checkpoint;
use super::mapping::SharedBytes;
use super::version::Version;
use crate::error::Result;

/// It must go up whenever the same files would be packed to other bytes. A test holds each number to its bytes.
pub const LAYOUT: u32 = 1;

pub struct PackedCopy {
    folder: CopyFolder,
    path: PathBuf,
    format_name: String,
    origin: Origin,
    stored: Option<CopyFile>,
    gathered: Mutex<Records>,
}

impl PackedCopy {
    /// `None` if no copy is to be kept.
    pub fn open(folder: &CopyFolder, checkpoint: &Checkpoint, format_name: &str) -> Option<Self> {
        let origin = (folder.limit > 0).then(|| origin(checkpoint, format_name))?.ok()?;
        // The same paths give the same name, so the copy of a model that was saved again replaces the stale one.
        let paths = blake3::hash(origin.paths.join("\n").as_bytes()).to_hex();
        let label = format!("{:.40}-{format_name}", checkpoint.name).replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let path = folder.path.join(format!("{label}-{:.16}.{}", paths.as_str(), folder::EXTENSION));
        let stored = CopyFile::open_current(&path, &origin);
        stored.iter().for_each(CopyFile::start_using);
        Some(Self {
            folder: folder.clone(),
            path,
            format_name: format_name.to_owned(),
            origin,
            stored,
            gathered: Mutex::default(),
        })
    }

    pub(super) fn get_or_add(
        &self,
        name: String,
        compute: impl FnOnce() -> Result<SharedBytes>,
    ) -> Result<SharedBytes> {
        if let Some(record) = self.stored.as_ref().and_then(|file| file.record(&name)) {
            return Ok(Arc::new(record));
        }
        let bytes = compute()?;
        self.gathered.lock().push((name, Arc::clone(&bytes)));
        Ok(bytes)
    }

    /// To be called once the model is loaded. `None` if there is nothing to write, or it cannot be kept.
    pub fn writer(&self, checkpoint: &Checkpoint) -> Option<Writer> {
        let records = std::mem::take(&mut *self.gathered.lock());
        let is_unchanged = || origin(checkpoint, &self.format_name).is_ok_and(|now| now == self.origin);
        if self.stored.is_some() || file::size(&records) > self.folder.limit || !is_unchanged() {
            return None;
        }
        let new_folder = self.folder.make().ok()?.then(|| self.folder.clone());
        let (folder, path, origin) = (self.folder.clone(), self.path.clone(), self.origin.clone());
        let write = Box::new(move || _ = folder.add(&path, origin, &records));
        Some(Writer { new_folder, state: Mutex::new(State::Waiting(write)) })
    }
}

/// Identifies the files by their sizes and times, and by a few samples of their bytes, since some disks keep only
/// coarse times.
fn origin(checkpoint: &Checkpoint, format_name: &str) -> io::Result<Origin> {
    let mut key = blake3::Hasher::new();
    key.update(format!("{} {LAYOUT} {format_name}", env!("CARGO_PKG_VERSION")).as_bytes());
    let mut paths = Vec::new();
    for place in checkpoint.places().iter().filter(|place| place.has_weights_in_use) {
        paths.push(place.folder.canonicalize()?);
        for path in place.files.of_weights() {
            paths.push(path.canonicalize()?);
            key.update(format!("{:?}", Version::of(path)).as_bytes());
            hash_samples(path, &mut key)?;
        }
    }
    let paths = paths.iter().map(|path| path.to_string_lossy().into_owned()).collect();
    Ok(Origin { key: key.finalize().to_string(), paths })
}

fn hash_samples(path: &Path, into: &mut blake3::Hasher) -> io::Result<()> {
    const SAMPLES: u64 = 16;
    const SAMPLE_BYTES: u64 = 4096;
    let mut file = File::open(path)?;
    let len = file.metadata()?.len();
    for start in (0..len).step_by((len / SAMPLES).max(SAMPLE_BYTES) as usize) {
        file.seek(SeekFrom::Start(start))?;
        io::copy(&mut (&file).take(SAMPLE_BYTES), into)?;
    }
    Ok(())
}

/// Writes a copy on a thread of its own. Dropping it waits for the write to end, if it has begun.
pub struct Writer {
    /// The folder, if it was made for this copy.
    pub new_folder: Option<CopyFolder>,
    state: Mutex<State>,
}

enum State {
    Waiting(Box<dyn FnOnce() + Send>),
    Writing(JoinHandle<()>),
    Done,
}

impl Writer {
    /// Starts the write. Later calls do nothing.
    pub fn begin(&self) {
        let mut state = self.state.lock();
        *state = match std::mem::replace(&mut *state, State::Done) {
            State::Waiting(write) => std::thread::Builder::new().spawn(write).map_or(State::Done, State::Writing),
            other => other,
        };
    }

    /// Waits for the write to end. One that has not begun is cancelled.
    pub fn wait(&self) {
        if let State::Writing(thread) = std::mem::replace(&mut *self.state.lock(), State::Done) {
            thread.join().ok();
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.wait();
    }
}
