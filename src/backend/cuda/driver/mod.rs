//! The few calls that differ between a GPU and its emulation. All that lies above them is shared.
#![allow(unsafe_code)]

#[cfg(feature = "cuda-emulated")]
pub mod emulated;
#[cfg(feature = "cuda")]
pub mod nvidia;

use std::sync::Arc;

use bytemuck::Pod;

use super::launch::{Address, Launch};
use crate::error::Result;

/// Copies and launches take effect in the order of the calls, but may not have finished when a call returns.
pub trait Driver: Send + Sync {
    /// How many streaming multiprocessors the device has.
    fn multiprocessors(&self) -> usize;

    /// The memory is aligned to 256 bytes, and is not initialised.
    fn allocate(&self, bytes: usize) -> Result<Address>;

    /// # Safety
    /// `address` must come from `allocate`, and no later call may use it.
    unsafe fn free(&self, address: Address);

    /// # Safety
    /// The target must be allocated, and `bytes` must stay as they are until the next `synchronize`.
    unsafe fn upload(&self, bytes: &[u8], to: Address) -> Result<()>;

    /// Returns once the bytes have arrived.
    ///
    /// # Safety
    /// The source must be allocated.
    unsafe fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()>;

    /// # Safety
    /// All the memory that its arguments describe must be allocated.
    unsafe fn launch(&self, launch: &Launch) -> Result<()>;

    /// Makes a graph of the launches, and runs none of them.
    fn capture(self: Arc<Self>, launches: &[Launch]) -> Result<Box<dyn Graph>>;

    fn synchronize(&self) -> Result<()>;
}

pub trait Graph: Send {
    /// # Safety
    /// As for each of its launches.
    unsafe fn replay(&mut self) -> Result<()>;
}

/// Memory on the device, which is freed when this is dropped.
pub struct Buffer {
    driver: Arc<dyn Driver>,
    address: Address,
    bytes: usize,
}

impl Buffer {
    pub fn new(driver: &Arc<dyn Driver>, bytes: usize) -> Result<Self> {
        Ok(Self { driver: Arc::clone(driver), address: driver.allocate(bytes)?, bytes })
    }

    /// There must be at least one value.
    pub fn with<T: Pod>(driver: &Arc<dyn Driver>, values: &[T]) -> Result<Self> {
        let buffer = Self::new(driver, size_of_val(values))?;
        // SAFETY: the buffer has the size of the values, and they are borrowed until the device has finished.
        unsafe { driver.upload(bytemuck::cast_slice(values), buffer.address) }?;
        driver.synchronize().map(|()| buffer)
    }

    pub fn address(&self) -> Address {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Fills `values` from the buffer's start, once all earlier launches have finished.
    pub fn download<T: Pod>(&self, values: &mut [T]) -> Result<()> {
        assert!(size_of_val(values) <= self.bytes);
        // SAFETY: the buffer is allocated, and has that many bytes.
        unsafe { self.driver.download(self.address, bytemuck::cast_slice_mut(values)) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the address came from this driver, and only this value owns it.
        unsafe { self.driver.free(self.address) }
    }
}
