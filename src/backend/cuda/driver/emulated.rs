//! The host in a GPU's place. `emulation/` runs the kernels, and this file keeps their memory and counts the calls.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::Arc;

use parking_lot::Mutex;
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Driver, Graph};
use crate::backend::cuda::launch::{Address, Launch};
use crate::error::{Result, byte_size, fail, fault};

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
    /// The bytes of each.
    pub uploads: Vec<usize>,
    pub downloads: Vec<usize>,
    /// The kernels that were launched one by one.
    pub launches: Vec<&'static str>,
    pub captures: usize,
    /// The kernels of each graph that was replayed.
    pub replays: Vec<Vec<&'static str>>,
}

pub struct Emulator {
    allocations: Mutex<BTreeMap<Address, Layout>>,
    /// It picks the orders in which blocks and threads run.
    orders: Mutex<ChaCha8Rng>,
    skipped_barrier: CString,
    /// `None` unless a test has asked for them.
    calls: Mutex<Option<Calls>>,
}

impl Default for Emulator {
    fn default() -> Self {
        Self {
            allocations: Mutex::default(),
            orders: Mutex::new(ChaCha8Rng::seed_from_u64(0)),
            skipped_barrier: CString::default(),
            calls: Mutex::default(),
        }
    }
}

impl Emulator {
    /// For tests: the barrier at `place`, such as `attention.cuh:12`, does nothing.
    pub fn without_barrier(place: CString) -> Self {
        Self { skipped_barrier: place, ..Self::default() }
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
    /// So few that even a tiny model's products use every size of tile.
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
        let layout = self.allocations.lock().remove(&address).expect("the address was allocated");
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(address as *mut u8, layout) };
    }

    unsafe fn upload(&self, bytes: &[u8], to: Address) -> Result<()> {
        self.note(|calls| calls.uploads.push(bytes.len()));
        // SAFETY: `pointer` has checked the target.
        unsafe { self.pointer(to, bytes.len())?.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.note(|calls| calls.downloads.push(bytes.len()));
        // SAFETY: `pointer` has checked the source.
        unsafe { self.pointer(from, bytes.len())?.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        self.note(|calls| calls.launches.push(launch.kernel));
        // SAFETY: the caller's contract.
        unsafe { self.run(launch) }
    }

    fn capture(self: Arc<Self>, launches: &[Launch]) -> Result<Box<dyn Graph>> {
        self.note(|calls| calls.captures += 1);
        Ok(Box::new(EmulatedGraph { emulator: self, launches: launches.to_vec() }))
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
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
        // SAFETY: the caller's contract.
        self.launches.iter().try_for_each(|launch| unsafe { self.emulator.run(launch) })
    }
}
