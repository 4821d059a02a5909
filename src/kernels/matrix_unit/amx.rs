//! Intel's AMX, in assembly because Rust's intrinsics for it are not yet stable.
//!
//! Safety, for every block of assembly in this file: an [`Amx`] exists only once the CPU has shown the feature and Linux
//! has allowed it, and a [`Configured`] only while this thread's tiles have their full size. The compiler never uses
//! the tile registers, and keeps blocks of assembly in order, so a tile's value lasts from one block to the next.
#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::marker::PhantomData;
use std::sync::OnceLock;

use super::MatrixUnit;
use super::tiles::{Registers, TILE_LINES, TileUnit, Tiles};
use crate::kernels::simd::{Avx512Vnni, LANES, Sums};

#[derive(Debug, Clone, Copy)]
struct Amx(());

/// Proof that this thread's tiles are configured, and so it cannot be sent to another.
struct Configured(PhantomData<*const ()>);

pub fn detect() -> Option<&'static dyn MatrixUnit> {
    static UNIT: OnceLock<Option<TileUnit<Amx, Avx512Vnni>>> = OnceLock::new();
    let detect = || {
        const TILE_AND_INT8: u32 = 0b11 << 24;
        let vectors = Avx512Vnni::detect()?;
        let is_present = __cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8;
        (is_present && is_permitted()).then_some(TileUnit { tiles: Amx(()), vectors })
    };
    Some(UNIT.get_or_init(detect).as_ref()?)
}

/// The tiles add 8 KiB to each thread's saved state, so Linux lets a process use them only once it has asked.
fn is_permitted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes two numbers, and touches none of our memory.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

/// The operand of `ldtilecfg`.
#[repr(C, align(64))]
struct Configuration {
    palette: u8,
    reserved: [u8; 15],
    bytes_per_line: [[u16; 8]; 2],
    lines: [[u8; 8]; 2],
}

static EIGHT_FULL_TILES: Configuration = Configuration {
    palette: 1,
    reserved: [0; 15],
    bytes_per_line: [[size_of::<Sums>() as u16; 8], [0; 8]],
    lines: [[TILE_LINES as u8; 8], [0; 8]],
};

impl Tiles for Amx {
    type Registers = Configured;

    #[inline(always)]
    fn with_registers(self, work: impl FnOnce(&mut Configured)) {
        // SAFETY: see the top of this file. It reads the 64 bytes of a static.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) &raw const EIGHT_FULL_TILES, options(readonly, nostack, preserves_flags))
        };
        work(&mut Configured(PhantomData));
    }
}

impl Drop for Configured {
    /// Tiles that are in use make each switch between threads slower, and keep the core from its deepest sleep.
    fn drop(&mut self) {
        // SAFETY: see the top of this file.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
    }
}

impl Registers for Configured {
    #[inline(always)]
    fn zero<const T: u8>(&mut self) {
        // SAFETY: see the top of this file.
        unsafe { asm!("tilezero tmm{}", const T, options(nomem, nostack, preserves_flags)) };
    }

    #[inline(always)]
    fn load<const T: u8>(&mut self, words: &[i32], stride: usize) {
        assert!(stride < 1 << 32 && words.len() >= (TILE_LINES - 1) * stride + LANES);
        // SAFETY: see the top of this file. The assertion shows that all 16 lines lie in `words`.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {} * 4]",
                const T,
                in(reg) words.as_ptr(),
                in(reg) stride,
                options(readonly, nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn store<const T: u8>(&mut self, into: &mut [Sums; TILE_LINES]) {
        // SAFETY: see the top of this file. It writes exactly the 16 lines of `into`.
        unsafe {
            asm!(
                "tilestored [{} + {} * 4], tmm{}",
                in(reg) into.as_mut_ptr(),
                in(reg) LANES,
                const T,
                options(nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn multiply<const SUMS: u8, const ROWS: u8, const WEIGHTS: u8>(&mut self) {
        // SAFETY: see the top of this file.
        unsafe {
            asm!("tdpbsud tmm{}, tmm{}, tmm{}", const SUMS, const ROWS, const WEIGHTS, options(nomem, nostack, preserves_flags));
        }
    }
}
