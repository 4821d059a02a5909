//! The host in a GPU's place. `emulation/` runs the kernels, and this file keeps their memory and counts the calls.
//!
//! Uploads and launches are put off until the host waits for them, which is the latest that a GPU could run them.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Driver, Graph};
use crate::backend::cuda::launch::{Address, Launch};
use crate::error::{Error, Result, byte_size, fail, fault};

/// Fresh memory is filled with this, which is a NaN in each type of float.
const POISON: u8 = 0xff;
const ALIGNMENT: usize = 256;

unsafe extern "C" {
    fn nextok_emulate(
        kernel: *const c_char,
        blocks_in_x: u32,
        blocks_in_y: u32,
        arguments: *const u64,
        argument_bytes: usize,
        seed: u32,
        skipped_barrier: *const c_char,
    ) -> *const c_char;
}

/// What the host has asked of the device.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Calls {
    pub allocations: usize,
    /// The size in bytes of each upload and each download.
    pub uploads: Vec<usize>,
    pub downloads: Vec<usize>,
    /// The kernels that were launched one by one.
    pub launches: Vec<&'static str>,
    pub captures: usize,
    /// The kernels of each graph that was replayed.
    pub replays: Vec<Vec<&'static str>>,
    /// How often it waited for work that had not run yet.
    pub waits: usize,
}

enum Work {
    Upload { from: usize, to: Address, bytes: usize },
    Launch(Box<Launch>),
}

#[derive(Default)]
struct Stream {
    waiting: Vec<Work>,
    /// The first failure, until the host has been told of it.
    fault: Option<Error>,
}

pub struct Emulator {
    allocations: Mutex<BTreeMap<Address, Layout>>,
    stream: Mutex<Stream>,
    /// It picks the orders in which blocks and threads run.
    orders: Mutex<ChaCha8Rng>,
    skipped_barrier: CString,
    captures_to_fail: Mutex<usize>,
    /// `None` unless a test has asked for them.
    calls: Mutex<Option<Calls>>,
}

impl Default for Emulator {
    fn default() -> Self {
        Self {
            allocations: Mutex::default(),
            orders: Mutex::new(ChaCha8Rng::seed_from_u64(0)),
            stream: Mutex::default(),
            skipped_barrier: CString::default(),
            captures_to_fail: Mutex::default(),
            calls: Mutex::default(),
        }
    }
}

impl Emulator {
    /// For tests: the barrier at `place`, such as `attention.cuh:12`, does nothing.
    pub fn without_barrier(place: CString) -> Self {
        Self { skipped_barrier: place, ..Self::default() }
    }

    /// For tests: the next `count` captures fail.
    pub fn fail_captures(&self, count: usize) {
        *self.captures_to_fail.lock() = count;
    }

    /// The calls since this was last called. They are noted only from the first time on.
    pub fn take_calls(&self) -> Calls {
        self.calls.lock().replace(Calls::default()).unwrap_or_default()
    }

    fn note(&self, call: impl FnOnce(&mut Calls)) {
        self.calls.lock().as_mut().map(call);
    }

    /// CUDA refuses a copy that leaves its allocation.
    fn pointer(&self, address: Address, bytes: usize) -> Result<*mut u8> {
        match self.allocations.lock().range(..=address).next_back() {
            Some((start, layout)) if (address - start) as usize + bytes <= layout.size() => Ok(address as *mut u8),
            _ => fail!(Device, "the emulated device was asked to copy outside its memory"),
        }
    }

    /// Runs all the work that waits.
    fn catch_up(&self) -> MutexGuard<'_, Stream> {
        let mut stream = self.stream.lock();
        self.note(|calls| calls.waits += usize::from(!stream.waiting.is_empty()));
        // SAFETY: the contracts of the calls that added the work hold until now, and `pointer` checks a copy's target.
        let outcome = stream.waiting.drain(..).try_for_each(|work| unsafe {
            match work {
                Work::Upload { from, to, bytes } => self.pointer(to, bytes).map(|to| to.copy_from(from as _, bytes)),
                Work::Launch(launch) => self.run(&launch),
            }
        });
        stream.fault = stream.fault.take().or(outcome.err());
        stream
    }

    /// # Safety
    /// As for [`Driver::launch`].
    unsafe fn run(&self, &Launch { kernel, grid: [x, y], ref arguments, argument_bytes }: &Launch) -> Result<()> {
        let name = CString::new(kernel).expect("a kernel's name has no NUL");
        let (seed, skipped) = (self.orders.lock().next_u32(), self.skipped_barrier.as_ptr());
        // SAFETY: the caller's contract. The function checks the size of the arguments before it reads them.
        let fault = unsafe { nextok_emulate(name.as_ptr(), x, y, arguments.as_ptr(), argument_bytes, seed, skipped) };
        if fault.is_null() {
            return Ok(());
        }
        // SAFETY: any other result is a string literal.
        fail!(Device, "the emulated kernel {kernel} failed: {}", unsafe { CStr::from_ptr(fault) }.to_string_lossy())
    }
}

impl Driver for Emulator {
    /// There are so few that even a tiny model's products use every size of tile.
    fn multiprocessors(&self) -> usize {
        2
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        let refused = || fault!(Memory, "the emulated device cannot allocate {}", byte_size(bytes));
        let layout = Layout::from_size_align(bytes, ALIGNMENT).ok().filter(|_| bytes > 0).ok_or_else(refused)?;
        // SAFETY: the size is not 0.
        let memory = std::ptr::NonNull::new(unsafe { alloc::alloc(layout) }).ok_or_else(refused)?;
        // SAFETY: these are the bytes that were just allocated.
        unsafe { memory.write_bytes(POISON, bytes) };
        self.note(|calls| calls.allocations += 1);
        self.allocations.lock().insert(memory.as_ptr() as Address, layout);
        Ok(memory.as_ptr() as Address)
    }

    unsafe fn free(&self, address: Address) {
        drop(self.catch_up());
        let layout = self.allocations.lock().remove(&address).expect("the address was allocated");
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(address as *mut u8, layout) };
    }

    unsafe fn upload(&self, bytes: &[u8], to: Address) -> Result<()> {
        self.note(|calls| calls.uploads.push(bytes.len()));
        self.stream.lock().waiting.push(Work::Upload { from: bytes.as_ptr() as usize, to, bytes: bytes.len() });
        Ok(())
    }

    unsafe fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.note(|calls| calls.downloads.push(bytes.len()));
        self.synchronize()?;
        // SAFETY: `pointer` has checked the source.
        unsafe { self.pointer(from, bytes.len())?.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        self.note(|calls| calls.launches.push(launch.kernel));
        self.stream.lock().waiting.push(Work::Launch(launch.clone().into()));
        Ok(())
    }

    fn capture(self: Arc<Self>, launches: &[Launch]) -> Result<Box<dyn Graph>> {
        self.note(|calls| calls.captures += 1);
        if let to_fail @ 1.. = &mut *self.captures_to_fail.lock() {
            *to_fail -= 1;
            fail!(Device, "the emulated device was told to fail a capture");
        }
        Ok(Box::new(EmulatedGraph { emulator: self, launches: launches.to_vec() }))
    }

    fn synchronize(&self) -> Result<()> {
        self.catch_up().fault.take().map_or(Ok(()), Err)
    }
}

/// As on a GPU, it keeps the arguments that its launches had when they were captured.
struct EmulatedGraph {
    emulator: Arc<Emulator>,
    launches: Vec<Launch>,
}

impl Graph for EmulatedGraph {
    unsafe fn replay(&mut self) -> Result<()> {
        self.emulator.note(|calls| calls.replays.push(self.launches.iter().map(|launch| launch.kernel).collect()));
        self.emulator
            .stream
            .lock()
            .waiting
            .extend(self.launches.iter().map(|launch| Work::Launch(launch.clone().into())));
        Ok(())
    }
}
