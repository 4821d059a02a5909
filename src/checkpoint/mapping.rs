//! Files mapped for reading.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use memmap2::Mmap;

use super::config::refuse_lfs_pointer;
use crate::error::{Result, cannot, fail};

/// The size of a transparent huge page.
pub const LARGE_PAGE: usize = 2 << 20;

/// Bytes that are in memory or mapped from a file.
pub type SharedBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Some bytes of a file.
#[derive(Clone)]
pub struct Mapped {
    map: Arc<Mmap>,
    range: Range<usize>,
    /// Set for a model's own files, to notice if one is rewritten. A packed copy has none.
    source: Option<Arc<SourceFile>>,
}

struct SourceFile {
    path: PathBuf,
    file: File,
    modified: Option<SystemTime>,
}

pub(super) fn modified(file: &File) -> Option<SystemTime> {
    file.metadata().and_then(|metadata| metadata.modified()).ok()
}

impl Mapped {
    /// A whole file of weights.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(cannot("read", path))?;
        let mapped = Self::of(&file).map_err(cannot("map", path))?;
        refuse_lfs_pointer(path, mapped.as_ref())?;
        Ok(Self {
            source: Some(Arc::new(SourceFile { path: path.to_owned(), modified: modified(&file), file })),
            ..mapped
        })
    }

    pub fn of(file: &File) -> io::Result<Self> {
        // SAFETY: the map is only read, as bytes. If a model's file is rewritten meanwhile, the values are wrong, and
        // the load is refused when it ends, as is any later lookup. A packed copy is replaced only by renaming. If a
        // file is cut short, a read raises SIGBUS, which the program reports.
        let map = unsafe { Mmap::map(file) }?;
        Ok(Self { range: 0..map.len(), map: Arc::new(map), source: None })
    }

    /// `None` if `range` reaches past the end.
    pub fn part(&self, range: Range<usize>) -> Option<Self> {
        self.as_ref().get(range.clone())?;
        Some(Self { range: self.range.start + range.start..self.range.start + range.end, ..self.clone() })
    }

    /// Lets the system take back the pages of these bytes, which count as the program's memory while they are mapped.
    pub fn release(&self, _bytes: Range<usize>) {
        #[cfg(unix)]
        {
            // Reading a page maps its neighbours too, up to a large page of them.
            let start = (self.range.start + _bytes.start).saturating_sub(LARGE_PAGE);
            let end = (self.range.start + _bytes.end + LARGE_PAGE).min(self.map.len());
            // SAFETY: the map is a read-only view of a file, so a later read brings the same bytes back.
            unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, end - start) }.ok();
        }
    }

    pub fn release_file(&self) {
        Self { range: 0..self.map.len(), ..self.clone() }.release(0..self.map.len());
    }

    /// A file that was deleted, or replaced by renaming, is still whole in the mapping, and is not refused.
    pub fn refuse_if_rewritten(&self) -> Result<()> {
        match self.source.as_ref().filter(|source| modified(&source.file) != source.modified) {
            Some(source) => fail!(Model, "{} changed while the model was in use; load it again", source.path.display()),
            None => Ok(()),
        }
    }

    /// Maps every page of the file now, on large pages if the system can. That is much faster than a fault for each.
    pub fn populate(&self) {
        #[cfg(target_os = "linux")]
        for advice in [memmap2::Advice::HugePage, memmap2::Advice::PopulateRead] {
            self.map.advise(advice).ok();
        }
    }
}

impl AsRef<[u8]> for Mapped {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }
}
