//! One packed copy on the disk.
//!
//! ```text
//! │ record │ record │ … │ index, as JSON │ the index's length │ its hash │
//! ```
//!
//! Each record starts on a cache line. The index comes last, so a file that was cut short has none.
//!
//! Reading a copy never hashes the records. Instead, its time of modification is always set to a whole millisecond,
//! which no other program's write is likely to leave it at. That time is also when the copy was last used.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::checkpoint::mapping::{LARGE_PAGE, Mapped, SharedBytes, modified};

const ALIGNMENT: usize = 64;
const TRAILER: usize = size_of::<u64>() + blake3::OUT_LEN;

/// What a copy was made from.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// A hash that changes with the model's files, the weights' format and the layout.
    pub key: String,
    /// The model's files and their folders.
    pub paths: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Index {
    origin: Origin,
    records: HashMap<String, Range<usize>>,
    /// The hash of all that comes before the index.
    contents: String,
}

pub struct CopyFile {
    file: File,
    records: Mapped,
    index: Index,
}

pub type Records = Vec<(String, SharedBytes)>;

/// About how large the file of these records is.
pub fn size(records: &Records) -> u64 {
    const FOR_THE_INDEX: usize = 256;
    let sizes = records.iter().map(|(_, bytes)| (**bytes).as_ref().len() + FOR_THE_INDEX);
    sizes.sum::<usize>() as u64 + 4096
}

pub fn write(file: &File, origin: Origin, records: &Records) -> io::Result<()> {
    // Linux caches a file that was written in whole large pages on such pages, and maps it as fast as our own memory.
    let mut writer = BufWriter::with_capacity(LARGE_PAGE, file);
    let mut hasher = blake3::Hasher::new();
    let mut written = 0;
    let mut ranges = HashMap::new();
    for (name, bytes) in records {
        let bytes = (**bytes).as_ref();
        ranges.insert(name.clone(), written..written + bytes.len());
        for mut rest in [bytes, &[0; ALIGNMENT][..bytes.len().next_multiple_of(ALIGNMENT) - bytes.len()]] {
            // No piece crosses the end of a large page, so the buffer is written only when it is full.
            while let Some(piece) = rest.split_off(..rest.len().min(LARGE_PAGE - written % LARGE_PAGE))
                && !piece.is_empty()
            {
                hasher.update(piece);
                writer.write_all(piece)?;
                written += piece.len();
            }
        }
    }
    let index = serde_json::to_vec(&Index { origin, records: ranges, contents: hasher.finalize().to_string() })?;
    writer.write_all(&[&index[..], &(index.len() as u64).to_le_bytes(), blake3::hash(&index).as_bytes()].concat())?;
    writer.flush()?;
    mark_as_used(file)?;
    // Otherwise a power cut could leave the file's name on the disk without all of its contents.
    file.sync_all()
}

fn mark_as_used(file: &File) -> io::Result<()> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    file.set_modified(UNIX_EPOCH + Duration::from_millis(now.as_millis() as u64))
}

impl CopyFile {
    /// `None` if there is no such file, or it has no valid index.
    pub fn open(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let whole = Mapped::of(&file).ok()?;
        let (rest, trailer) = whole.as_ref().split_last_chunk::<TRAILER>()?;
        let (index_len, hash) = trailer.split_first_chunk()?;
        let index_start = rest.len().checked_sub(u64::from_le_bytes(*index_len).try_into().ok()?)?;
        let index = Some(&rest[index_start..]).filter(|index| blake3::hash(index) == *hash)?;
        let index: Index = serde_json::from_slice(index).ok()?;
        let end = index.records.values().map(|record| record.end.next_multiple_of(ALIGNMENT)).max()?;
        (end == index_start).then_some(Self { file, records: whole.part(0..index_start)?, index })
    }

    /// As [`open`](Self::open), but `None` also if the copy was made from something else, or has been written to.
    pub fn open_current(path: &Path, origin: &Origin) -> Option<Self> {
        Self::open(path).filter(|file| file.index.origin == *origin && file.is_untouched())
    }

    /// Whether one of its files lies at or below one of `paths`.
    pub fn comes_from(&self, paths: &[PathBuf]) -> bool {
        self.index.origin.paths.iter().any(|own| paths.iter().any(|path| Path::new(own).starts_with(path)))
    }

    /// Whether no other program has written to it.
    fn is_untouched(&self) -> bool {
        let since_epoch = modified(&self.file).and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        since_epoch.is_some_and(|time| time.subsec_nanos().is_multiple_of(1_000_000))
    }

    /// Whether the records still have the hash that they were written with. This reads the whole file.
    pub fn is_intact(&self) -> bool {
        self.is_untouched() && blake3::hash(self.records.as_ref()).to_string() == self.index.contents
    }

    /// Marks the copy as recently used, unless its disk is read-only, and maps all its pages.
    pub fn start_using(&self) {
        mark_as_used(&self.file).ok();
        self.records.populate();
    }

    pub fn record(&self, name: &str) -> Option<Mapped> {
        self.records.part(self.index.records.get(name)?.clone())
    }
}
