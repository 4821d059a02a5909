//! How keys and values are stored.
//!
//! A *page* holds 16 consecutive positions, starting at a multiple of 16. It is made of *strips* of 16 vectors, each for
//! 16 dimensions of the head: first the keys' strips, then the values'.
//!
//! ```text
//!  a strip of keys                          a strip of values
//!  dimension 0 │ position 0 … 15 │          position 0 │ dimension 0 … 15 │
//!  dimension 1 │ position 0 … 15 │          position 1 │ dimension 0 … 15 │
//! ```
//!
//! So one vector of keys advances 16 scores, and one vector of values 16 elements of a result.

use half::f16;

use crate::kernels::formats::Element;
use crate::kernels::simd::{LANES, Simd};

pub const PAGE_TOKENS: usize = LANES;

pub type Strip<T> = [[T; LANES]; LANES];
pub type Page<'a, T> = &'a [Strip<T>];

/// A type in which keys and values are kept.
pub trait Entry: Element {
    fn round<S: Simd>(s: S, values: S::Vector, into: &mut [Self; LANES]);
}

impl Entry for f32 {
    #[inline(always)]
    fn round<S: Simd>(s: S, values: S::Vector, into: &mut [f32; LANES]) {
        s.store(values, into);
    }
}

impl Entry for f16 {
    /// A value beyond the range of f16 becomes its largest, since an infinity would turn the whole result to NaN.
    #[inline(always)]
    fn round<S: Simd>(s: S, values: S::Vector, into: &mut [f16; LANES]) {
        let largest = f16::MAX.to_f32_const();
        s.store_f16(s.min(s.splat(largest), s.max(s.splat(-largest), values)), into);
    }
}

/// How many strips a page has.
pub fn page_len(head_size: usize) -> usize {
    2 * head_size.div_ceil(LANES)
}

/// Writes one position's key or value into slot `slot` of a page.
#[inline(always)]
pub fn store<S: Simd, T: Entry>(s: S, page: &mut [Strip<T>], slot: usize, vector: &[f32], is_key: bool) {
    let (keys, values) = page.split_at_mut(page.len() / 2);
    for ((keys, values), elements) in keys.iter_mut().zip(values).zip(vector.chunks(LANES)) {
        let mut rounded = [T::zeroed(); LANES];
        T::round(s, s.load_padded(elements, 0.0), &mut rounded);
        if is_key {
            keys.iter_mut().zip(rounded).for_each(|(dimension, element)| dimension[slot] = element);
        } else {
            values[slot] = rounded;
        }
    }
}
