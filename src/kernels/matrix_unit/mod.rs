//! Instructions that multiply whole tiles of bytes: AMX on x86, and i8mm on Arm.
//!
//! A unit computes the same exact integer sums as the vector kernels, so it changes no result.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx;
#[cfg(target_arch = "aarch64")]
mod i8mm;
pub mod tiles;

use super::matmul::GroupProduct;

/// A function that computes a [`GroupProduct`].
pub type AddGroup<'a> = &'a mut dyn FnMut(GroupProduct);

pub trait MatrixUnit: Sync + std::fmt::Debug {
    /// Its name in `NEXTOK_ISA`.
    fn name(&self) -> &'static str;

    /// Sets the unit up on this thread, and lends its kernel to `work`.
    fn lend(&self, work: &mut dyn FnMut(AddGroup));

    /// Multiplies without reading memory for `rounds`, and gives the operations done. Timing it finds the unit's limit.
    fn spin(&self, rounds: usize) -> usize;
}

/// This CPU's unit, if it has one that the system lets us use.
pub fn detect() -> Option<&'static dyn MatrixUnit> {
    let units = [
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        amx::detect(),
        #[cfg(target_arch = "aarch64")]
        i8mm::detect(),
    ];
    units.into_iter().flat_map(|unit: Option<&'static dyn MatrixUnit>| unit).next()
}
