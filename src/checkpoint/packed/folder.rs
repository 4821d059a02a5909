//! The folder of packed copies, and the limit on its size.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::file::{self, CopyFile, Origin, Records};
use super::room::free_bytes;
use crate::checkpoint::environment;
use crate::checkpoint::files::{create_parent, entries_of};
use crate::error::{Result, cannot, fault};

const DEFAULT_LIMIT: u64 = 10_000_000_000;
/// A copy leaves this much of the disk free, so that it never takes the room of a run's results.
const SPARE_BYTES: u64 = 256 << 20;
pub(super) const EXTENSION: &str = "packed";
const UNFINISHED: &str = "unfinished";

#[derive(Debug, Clone)]
pub struct CopyFolder {
    pub path: PathBuf,
    pub limit: u64,
}

/// A file in the folder.
pub struct Listed {
    pub path: PathBuf,
    pub bytes: u64,
    last_used: SystemTime,
}

impl CopyFolder {
    pub fn from_environment() -> Result<Self> {
        let usual = || dirs::cache_dir().unwrap_or_else(std::env::temp_dir).join("nextok");
        let limit = environment::text("NEXTOK_CACHE_LIMIT").map_or(Ok(DEFAULT_LIMIT), |size| {
            let wrong =
                |_| fault!(Settings, "NEXTOK_CACHE_LIMIT is {size:?}; give a size such as 20GB, or 0 for no copies");
            size.parse().map(|size: bytesize::ByteSize| size.as_u64()).map_err(wrong)
        })?;
        Ok(Self { path: environment::path("NEXTOK_CACHE").unwrap_or_else(usual).join("packed"), limit })
    }

    /// Makes the folder, and says whether it is new.
    pub(super) fn make(&self) -> io::Result<bool> {
        create_parent(&self.path)?;
        match fs::create_dir(&self.path) {
            Err(why) if why.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            made => made.map(|()| true),
        }
    }

    /// The files with this extension, least recently used first.
    fn files(&self, extension: &str) -> Vec<Listed> {
        let paths = entries_of(&self.path).map(|entry| entry.path());
        let listed = |path: PathBuf| {
            let metadata = path.metadata().ok().filter(|_| path.extension().is_some_and(|own| own == extension))?;
            Some(Listed { bytes: metadata.len(), last_used: metadata.modified().ok()?, path })
        };
        let mut files: Vec<_> = paths.filter_map(listed).collect();
        files.sort_by_key(|file| file.last_used);
        files
    }

    pub fn copies(&self) -> Vec<Listed> {
        self.files(EXTENSION)
    }

    /// The copies that were made from a file at or below one of `paths`.
    pub fn copies_of(&self, paths: &[PathBuf]) -> Vec<Listed> {
        let paths = absolute(paths);
        let mut copies = self.copies();
        copies.retain(|copy| CopyFile::open(&copy.path).is_some_and(|file| file.comes_from(&paths)));
        copies
    }

    /// Hashes the copies of `paths`. Gives those that are damaged, and any file too damaged to say whose copy it is.
    pub fn damaged_copies(&self, paths: &[PathBuf]) -> Vec<Listed> {
        let paths = absolute(paths);
        let mut copies = self.copies();
        copies.retain(|copy| match CopyFile::open(&copy.path) {
            Some(file) => file.comes_from(&paths) && !file.is_intact(),
            None => !is_forbidden(&copy.path),
        });
        copies
    }

    /// Removes what the runs that were killed left behind. Gives the files that other runs are still writing.
    pub fn remove_abandoned(&self) -> Vec<Listed> {
        // A writer holds a lock on its file, and the system releases that when the writer ends.
        let is_abandoned = |path: &Path| {
            File::open(path).is_ok_and(|file| !matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)))
        };
        let mut unfinished = self.files(UNFINISHED);
        unfinished.retain(|file| !(is_abandoned(&file.path) && fs::remove_file(&file.path).is_ok()));
        unfinished
    }

    /// Removes the least recently used copies until they take at most `bytes`.
    fn shrink_to(&self, bytes: u64) {
        let copies = self.copies();
        let mut total: u64 = copies.iter().map(|copy| copy.bytes).sum();
        for copy in copies {
            if total > bytes && fs::remove_file(&copy.path).is_ok() {
                total -= copy.bytes;
            }
        }
    }

    /// Writes the copy under another name and then renames it, so that no run ever sees a part of one.
    pub(super) fn add(&self, path: &Path, origin: Origin, records: &Records) -> io::Result<()> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let is_same_copy =
            |file: &Listed| file.path.file_name().is_some_and(|own| own.to_string_lossy().starts_with(&*name));
        let is_written = || CopyFile::open_current(path, &origin).is_some();
        if self.remove_abandoned().iter().any(is_same_copy) || is_written() || is_forbidden(path) {
            return Ok(());
        }
        let bytes = file::size(records);
        fs::remove_file(path).ok();
        if free_bytes(&self.path, SPARE_BYTES) < bytes {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.shrink_to(self.limit.saturating_sub(bytes));
        let temporary =
            tempfile::Builder::new().prefix(&*name).suffix(&format!(".{UNFINISHED}")).tempfile_in(&self.path)?;
        temporary.as_file().lock().ok();
        file::write(temporary.as_file(), origin, records)?;
        temporary.persist(path)?;
        // Other runs may have added copies meanwhile.
        self.shrink_to(self.limit);
        Ok(())
    }
}

/// The paths as a copy records them. A file may be gone while its copies remain.
fn absolute(paths: &[PathBuf]) -> Vec<PathBuf> {
    paths.iter().filter_map(|path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok()).collect()
}

/// A copy holds weights that may be private, so only the user who wrote it can read it.
fn is_forbidden(path: &Path) -> bool {
    File::open(path).is_err_and(|why| why.kind() == io::ErrorKind::PermissionDenied)
}

impl Listed {
    pub fn remove(&self) -> Result<()> {
        fs::remove_file(&self.path).map_err(cannot("remove", &self.path))
    }
}
