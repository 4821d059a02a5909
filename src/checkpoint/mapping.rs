//! Files mapped for reading.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use super::config::refuse_lfs_pointer;
use crate::error::{Result, cannot};

/// Some bytes of a file.
#[derive(Clone)]
pub struct Mapped {
    map: Arc<Mmap>,
    range: Range<usize>,
}

impl Mapped {
    /// A whole file of weights.
    pub fn open(path: &Path) -> Result<Self> {
        let mapped = Self::of(&File::open(path).map_err(cannot("read", path))?).map_err(cannot("map", path))?;
        refuse_lfs_pointer(path, mapped.as_ref())?;
        Ok(mapped)
    }

    pub fn of(file: &File) -> io::Result<Self> {
        // SAFETY: the map is only read, as bytes. If a model's file is rewritten meanwhile, the values are wrong, and
        // the load is refused when it ends. A packed copy is replaced only by renaming. If a file is cut short, a read
        // raises SIGBUS, which the program reports.
        let map = unsafe { Mmap::map(file) }?;
        Ok(Self { range: 0..map.len(), map: Arc::new(map) })
    }

    /// `None` if `range` reaches past the end.
    pub fn part(&self, range: Range<usize>) -> Option<Self> {
        self.as_ref().get(range.clone())?;
        Some(Self { map: Arc::clone(&self.map), range: self.range.start + range.start..self.range.start + range.end })
    }

    /// Lets the system take back the pages of these bytes, which count as the program's memory while they are mapped.
    pub fn release(&self, _bytes: Range<usize>) {
        #[cfg(unix)]
        {
            // Reading a page maps its neighbours too.
            const NEIGHBOURS: usize = 2 << 20;
            let start = (self.range.start + _bytes.start).saturating_sub(NEIGHBOURS);
            let end = (self.range.start + _bytes.end + NEIGHBOURS).min(self.map.len());
            // SAFETY: the map is a read-only view of a file, so a later read brings the same bytes back.
            unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, end - start) }.ok();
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
