//! Tells whether a file has changed since it was first seen.

use std::fs::Metadata;
use std::path::Path;
use std::time::SystemTime;

use super::Files;

/// What the file system says of a file. Writing or replacing the file changes it.
#[derive(Debug, PartialEq)]
pub(super) struct Version {
    pub(super) size: u64,
    modified: Option<SystemTime>,
    /// The inode, and when it last changed. A copy that keeps the time of modification cannot keep these.
    inode: Option<(u64, i64, i64)>,
}

impl Version {
    /// `None` for a file that is gone.
    pub(super) fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok()?;
        Some(Self { size: file.len(), modified: file.modified().ok(), inode: inode(&file) })
    }

    pub(super) fn of_all(files: &Files) -> Vec<Option<Self>> {
        files.all().map(Self::of).collect()
    }
}

#[cfg(unix)]
fn inode(file: &Metadata) -> Option<(u64, i64, i64)> {
    use std::os::unix::fs::MetadataExt;
    Some((file.ino(), file.ctime(), file.ctime_nsec()))
}

#[cfg(not(unix))]
fn inode(_: &Metadata) -> Option<(u64, i64, i64)> {
    None
}
