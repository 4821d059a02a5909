//! Asking memory for bytes before they are needed, at an even pace.
//!
//! The plain way is one stream, in address order. A Xeon's core reads a third more when eight pages are under way at
//! once, and a Zen 3 core a quarter more. That needs no other layout, only another order of asking. While the page on
//! the left is read, an eighth of each of the next eight is asked for:
//!
//! ```text
//! │ being read │ ▓▓▓▓▓▓▓█ │ ▓▓▓▓▓▓█· │ ▓▓▓▓▓█·· │ … │ █······· │      ▓ asked for earlier, █ now
//! ```

use std::sync::LazyLock;

use super::memory::CACHE_LINE;
use super::simd::Simd;

const PAGE: usize = 4096;
const STREAMS: usize = 8;
/// What is asked for at once: a line from each stream.
pub const STRIPE: usize = STREAMS * CACHE_LINE;

/// Intel's cores with AVX-512 are nearly all Xeons. Zen 3 shares its family with Zen 4, which has AVX-512.
static WANTS_STREAMS: LazyLock<bool> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid;
        let family = (__cpuid(1).eax >> 8 & 0xf) + (__cpuid(1).eax >> 20 & 0xff);
        match &__cpuid(0).ebx.to_le_bytes() {
            b"Genu" => is_x86_feature_detected!("avx512f"),
            b"Auth" => family == 0x19 && !is_x86_feature_detected!("avx512f"),
            _ => false,
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
});

/// Asks for some bytes at once, from code that has no [`Simd`]. Any address is allowed.
#[inline(always)]
#[allow(unsafe_code)]
pub fn span(_start: *const u8, _bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0.._bytes).step_by(CACHE_LINE) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 has this instruction, and it reads nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(_start.wrapping_add(offset).cast()) };
    }
}

/// Spreads some number of requests evenly over some amount of work.
#[derive(Clone, Copy)]
pub struct Pace {
    requests: isize,
    work: isize,
    credit: isize,
}

impl Pace {
    pub fn new(requests: usize, work: usize) -> Self {
        Self { requests: requests as isize, work: work.max(1) as isize, credit: 0 }
    }

    /// Calls `request` as often as `work` more units of work have earned.
    #[inline(always)]
    pub fn advance(&mut self, work: usize, mut request: impl FnMut()) {
        self.credit += work as isize * self.requests;
        while self.credit > 0 {
            self.credit -= self.work;
            request();
        }
    }
}

/// Prefetches ahead of a reader that goes through memory in address order.
#[derive(Clone, Copy)]
pub struct Prefetch {
    /// The reader is about here, and what is asked for lies beyond it.
    stripe: *const u8,
    pace: Pace,
    has_streams: bool,
}

impl Prefetch {
    /// A prefetcher that never asks for anything.
    pub const NONE: Self =
        Self { stripe: std::ptr::null(), pace: Pace { requests: 0, work: 1, credit: 0 }, has_streams: false };

    /// `bytes` will be read `passes` times over, and what follows them in memory after that.
    pub fn after<T>(bytes: &[T], passes: usize, is_in_order: bool) -> Self {
        let start = if passes == 1 && is_in_order { bytes.as_ptr() } else { bytes.as_ptr_range().end };
        Self {
            stripe: start.cast::<u8>().map_addr(|address| address / STRIPE * STRIPE),
            pace: Pace::new(1, STRIPE * passes),
            has_streams: *WANTS_STREAMS,
        }
    }

    /// To be called for about each [`STRIPE`] that is read.
    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, s: S, bytes_read: usize) {
        self.pace.advance(
            bytes_read,
            #[inline(always)]
            || {
                let in_page = self.stripe.addr() % PAGE;
                let (first, step) = match self.has_streams {
                    true => (2 * PAGE - STRIPE - in_page + in_page / STREAMS, PAGE - STRIPE),
                    false => (PAGE, CACHE_LINE),
                };
                for stream in 0..STREAMS {
                    s.prefetch(self.stripe.wrapping_add(first + stream * step));
                }
                self.stripe = self.stripe.wrapping_add(STRIPE);
            },
        );
    }
}

/// Prefetches runs of equal length that lie anywhere, eight at a time.
#[derive(Clone, Copy)]
pub struct Gather<'a> {
    starts: &'a [*const u8],
    run_bytes: usize,
    /// How far the first eight runs have come.
    offset: usize,
    pace: Pace,
}

impl<'a> Gather<'a> {
    /// All runs are asked for by the time that `work` units have been done.
    pub fn new(starts: &'a [*const u8], run_bytes: usize, work: usize) -> Self {
        let requests = starts.len().div_ceil(STREAMS) * run_bytes.div_ceil(CACHE_LINE);
        Self { starts, run_bytes, offset: 0, pace: Pace::new(requests, work) }
    }

    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, s: S, work: usize) {
        self.pace.advance(
            work,
            #[inline(always)]
            || {
                let (now, later) = self.starts.split_at(self.starts.len().min(STREAMS));
                for start in now {
                    s.prefetch(start.wrapping_add(self.offset));
                }
                self.offset += CACHE_LINE;
                if self.offset >= self.run_bytes {
                    self.offset = 0;
                    self.starts = later;
                }
            },
        );
    }
}
