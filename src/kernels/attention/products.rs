//! Attention's two products, for one tile of queries and a few pages.

use std::ops::Range;

use super::{Entry, PAGE_TOKENS, Page, Strip};
use crate::kernels::prefetch::Gather;
use crate::kernels::simd::{LANES, Lanes, Simd};
use crate::kernels::tile::{TILE_VECTORS, add_products};

pub const CHUNK_PAGES: usize = TILE_VECTORS;

/// The keys, or else the values, of up to four pages.
#[derive(Clone, Copy)]
pub struct Chunk<'a, T> {
    /// The last page stands in for any that are missing.
    pages: [Page<'a, T>; CHUNK_PAGES],
    /// How many positions are valid. Later slots may hold what another sequence left there.
    positions: usize,
}

impl<'a, T: Entry> Chunk<'a, T> {
    #[inline(always)]
    pub fn of(pages: &[Page<'a, T>], strips: Range<usize>) -> Self {
        Self {
            pages: std::array::from_fn(|page| &pages[page.min(pages.len() - 1)][strips.clone()]),
            positions: pages.len() * PAGE_TOKENS,
        }
    }

    pub fn first(self, positions: usize) -> Self {
        Self { positions: self.positions.min(positions), ..self }
    }

    fn count(&self) -> usize {
        self.positions.div_ceil(PAGE_TOKENS)
    }

    /// Copies this chunk into `buffer` as f32.
    #[inline(always)]
    pub fn widen<S: Simd>(self, s: S, buffer: &mut [Strip<f32>]) -> Chunk<'_, f32> {
        let strips = self.pages[0].len();
        for (page, wide) in self.pages[..self.count()].iter().zip(buffer.chunks_mut(strips)) {
            for (narrow, wide) in page.as_flattened().iter().zip(wide.as_flattened_mut()) {
                s.store(T::widen(s, narrow), wide);
            }
        }
        Chunk { pages: std::array::from_fn(|page| &buffer[page * strips..][..strips]), positions: self.positions }
    }

    /// `queries` are by strip and `scores` by page. The unit of work for `ahead` is a vector that is read.
    #[inline(always)]
    pub fn score<S: Simd, const R: usize, const P: usize>(
        self,
        s: S,
        queries: &[[Lanes; R]],
        scores: &mut [[Lanes; R]],
        ahead: &mut Gather,
    ) {
        for (first, scores) in (0..CHUNK_PAGES).step_by(P).zip(scores[..self.count()].chunks_mut(P)) {
            let mut sums = [[s.zero(); P]; R];
            for (strip, queries) in queries.iter().enumerate() {
                let keys: [&Strip<T>; P] = std::array::from_fn(|p| &self.pages[first + p][strip]);
                add_strips(s, &mut sums, queries, keys, scores.len(), ahead);
            }
            for p in 0..P {
                if let Some(scores) = scores.get_mut(p) {
                    for row in 0..R {
                        s.store(sums[row][p], &mut scores[row]);
                    }
                }
            }
        }
    }

    /// Adds the values, weighted, to each row's partial result. `weights` are by page.
    #[inline(always)]
    pub fn mix<S: Simd, const R: usize, const P: usize>(
        self,
        s: S,
        weights: &[[Lanes; R]],
        is_first: bool,
        partials: &mut [Lanes],
        ahead: &mut Gather,
    ) {
        let strips = self.pages[0].len();
        for first in (0..strips).step_by(P) {
            // The last strip stands in for any that are missing, and gives the same sums again.
            let strip = |p: usize| (first + p).min(strips - 1);
            let real_strips = P.min(strips - first);
            let mut sums = [[s.zero(); P]; R];
            if !is_first {
                for row in 0..R {
                    for p in 0..P {
                        sums[row][p] = s.load(&partials[row * (strips + 1) + strip(p)]);
                    }
                }
            }
            for (index, (page, weights)) in self.pages[..self.count()].iter().zip(weights).enumerate() {
                let values: [&Strip<T>; P] = std::array::from_fn(|p| &page[strip(p)]);
                let slots = self.positions - index * PAGE_TOKENS;
                if slots >= PAGE_TOKENS {
                    add_strips(s, &mut sums, weights, values, real_strips, ahead);
                } else {
                    ahead.advance(s, real_strips * LANES);
                    add_vectors(s, &mut sums, weights, values, 0..slots);
                }
            }
            for row in 0..R {
                for p in 0..P {
                    s.store(sums[row][p], &mut partials[row * (strips + 1) + strip(p)]);
                }
            }
        }
    }
}

/// Adds all 16 vectors of each strip, of which `real_strips` are not stand-ins.
#[inline(always)]
fn add_strips<S: Simd, T: Entry, const R: usize, const P: usize>(
    s: S,
    sums: &mut [[S::Vector; P]; R],
    scalars: &[Lanes; R],
    strips: [&Strip<T>; P],
    real_strips: usize,
    ahead: &mut Gather,
) {
    // A short tile means decoding, which waits for memory, and so asks for it in smaller bursts.
    let run = if R < 4 { 4 } else { LANES };
    for part in 0..LANES / run {
        ahead.advance(s, real_strips * run);
        add_vectors(s, sums, scalars, strips, part * run..(part + 1) * run);
    }
}

/// Adds `scalars[row][i] * strips[p][i]` to `sums[row][p]` for each `i` in `vectors`.
#[inline(always)]
fn add_vectors<S: Simd, T: Entry, const R: usize, const P: usize>(
    s: S,
    sums: &mut [[S::Vector; P]; R],
    scalars: &[Lanes; R],
    strips: [&Strip<T>; P],
    vectors: Range<usize>,
) {
    for i in vectors {
        let mut vectors = [s.zero(); P];
        for p in 0..P {
            vectors[p] = T::widen(s, &strips[p][i]);
        }
        add_products(s, sums, |row| scalars[row][i], &vectors);
    }
}
