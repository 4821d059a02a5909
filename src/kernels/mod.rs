//! The CPU's arithmetic: slices in, slices out.
//!
//! Every result has the same bits on every instruction set, at any thread count, and whatever other rows are
//! computed beside it. Three rules give that:
//!
//! - An output sums its terms in one fixed order. Threads and register tiles split outputs, never a sum.
//! - There is one logical vector of 16 floats ([`simd`]), and products are always fused with their addition.
//! - `exp` is our own ([`math`]), and other transcendentals come from `libm`, never from the system.

#![allow(clippy::needless_range_loop, reason = "a register tile is indexed by row and by vector, in step")]

pub mod attention;
pub mod formats;
pub mod math;
pub mod matmul;
pub mod matrix;
pub mod matrix_unit;
pub mod memory;
pub mod norm;
pub mod pool;
pub mod prefetch;
pub mod recurrence;
pub mod rowwise;
pub mod scan;
pub mod simd;
mod tile;
pub mod window;

use memory::ScratchPool;
use pool::Pool;
use simd::Isa;

use crate::error::Result;

/// What a kernel runs on.
pub struct Cpu {
    pub isa: Isa,
    pub pool: Pool,
    pub scratch: ScratchPool,
}

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        Ok(Self { isa, pool: Pool::new(threads)?, scratch: ScratchPool::default() })
    }
}
