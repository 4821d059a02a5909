//! Anonymous mappings for weights, cache blocks and activations: aligned, on large pages where the system has them,
//! and costing nothing until they are touched.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapMut, MmapRaw};
use parking_lot::Mutex;

use crate::checkpoint::mapping::LARGE_PAGE;
use crate::error::{Result, byte_size, fault};

pub const CACHE_LINE: usize = 64;
const ARENA_MAPPING: usize = 64 << 20;

/// Starts a local value on a cache line. That aligns the function's whole stack frame, so the vectors that it spills
/// never straddle two lines, which would make a tight loop's speed depend on its callers.
#[repr(C, align(64))]
pub struct LineAligned<T>(pub T);

/// Bytes that start on a cache line and are zero at first.
pub struct Region {
    mapping: Arc<MmapRaw>,
    offset: usize,
    len: usize,
}

impl Region {
    fn map(len: usize) -> Result<Self> {
        let refused = |why| fault!(Memory, "cannot get {} more memory: {why}", byte_size(len));
        // The spare page lets the region start on a large page's boundary.
        let spare = if len >= LARGE_PAGE { LARGE_PAGE } else { 0 };
        let mapping = MmapRaw::from(MmapMut::map_anon(len + spare).map_err(refused)?);
        #[cfg(target_os = "linux")]
        if spare > 0 {
            mapping.advise(memmap2::Advice::HugePage).ok();
        }
        let offset = mapping.as_ptr().align_offset(spare.max(CACHE_LINE));
        Ok(Self { mapping: Arc::new(mapping), offset, len })
    }

    fn split_off_front(&mut self, len: usize) -> Option<Self> {
        let front = Self { mapping: Arc::clone(&self.mapping), offset: self.offset, len };
        self.len = self.len.checked_sub(len)?;
        self.offset += len;
        Some(front)
    }

    /// The bytes as a slice of as many values as fit.
    #[inline]
    pub fn get<T: Pod>(&self) -> &[T] {
        // SAFETY: the range lies in the mapping, which `self` keeps mapped, and no other region overlaps it.
        let bytes = unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().add(self.offset), self.len) };
        bytemuck::cast_slice(&bytes[..self.len - self.len % size_of::<T>()])
    }

    #[inline]
    pub fn get_mut<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: as in `get`, and `&mut self` makes this the only borrow.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.mapping.as_mut_ptr().add(self.offset), self.len) };
        bytemuck::cast_slice_mut(&mut bytes[..self.len - self.len % size_of::<T>()])
    }
}

impl AsRef<[u8]> for Region {
    fn as_ref(&self) -> &[u8] {
        self.get()
    }
}

/// Cuts long-lived regions from big mappings, so that small ones share large pages.
#[derive(Default)]
pub struct Arena {
    rest: Option<Region>,
}

impl Arena {
    pub fn take(&mut self, len: usize) -> Result<Region> {
        let len = len.next_multiple_of(CACHE_LINE);
        if len >= ARENA_MAPPING / 2 {
            return Region::map(len);
        }
        loop {
            match self.rest.as_mut().and_then(|rest| rest.split_off_front(len)) {
                Some(region) => return Ok(region),
                None => self.rest = Some(Region::map(ARENA_MAPPING)?),
            }
        }
    }
}

/// Recycles short-lived buffers, which saves a page fault for every page of every activation.
#[derive(Default)]
pub struct ScratchPool {
    /// The buffers that are not in use, smallest first.
    idle: Arc<Mutex<Vec<Region>>>,
}

/// A buffer with arbitrary contents that goes back to its pool when dropped.
pub struct Scratch {
    region: Option<Region>,
    len: usize,
    home: Arc<Mutex<Vec<Region>>>,
}

impl ScratchPool {
    pub fn take<T: Pod>(&self, count: usize) -> Result<Scratch> {
        let len = count * size_of::<T>();
        let mut idle = self.idle.lock();
        let region = match idle.iter().position(|region| region.len >= len) {
            Some(smallest_fit) => idle.remove(smallest_fit),
            None => {
                // The new buffer replaces one that proved too small, so the pool holds no more than were used at once.
                idle.pop();
                Region::map(len.max(CACHE_LINE).next_power_of_two())?
            }
        };
        Ok(Scratch { region: Some(region), len, home: Arc::clone(&self.idle) })
    }
}

impl Scratch {
    pub fn get<T: Pod>(&self) -> &[T] {
        self.region.as_ref().map_or(&[], |region| &region.get()[..self.len / size_of::<T>()])
    }

    pub fn get_mut<T: Pod>(&mut self) -> &mut [T] {
        self.region.as_mut().map_or(&mut [], |region| &mut region.get_mut()[..self.len / size_of::<T>()])
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(region) = self.region.take() {
            let mut idle = self.home.lock();
            let place = idle.partition_point(|other| other.len < region.len);
            idle.insert(place, region);
        }
    }
}

/// Lends `count` arbitrary values that start on a cache line, and tend to be in this core's cache already. `task` may
/// borrow further buffers.
pub fn with_thread_buffer<T: Pod>(count: usize, task: impl FnOnce(&mut [T])) {
    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C, align(64))]
    struct Line([u8; CACHE_LINE]);
    thread_local!(static IDLE: RefCell<Vec<Vec<Line>>> = const { RefCell::new(Vec::new()) });

    let mut lines = IDLE.with_borrow_mut(Vec::pop).unwrap_or_default();
    let bytes = count * size_of::<T>();
    lines.resize(lines.len().max(bytes.div_ceil(CACHE_LINE)), Line::zeroed());
    task(bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<_, u8>(&mut lines)[..bytes]));
    IDLE.with_borrow_mut(|idle| idle.push(lines));
}
