//! Attention's two products, for one tile of queries and a few pages.

use std::ops::Range;

use super::{Context, Entry, PAGE_TOKENS, Page, Strip};
use crate::kernels::memory::CACHE_LINE;
use crate::kernels::simd::{LANES, Lanes, Simd};
use crate::kernels::tile::{TILE_VECTORS, add_products};

pub const CHUNK_PAGES: usize = TILE_VECTORS;
macro_rules! knob {
    ($n:ident, $v:expr) => {
        static $n: std::sync::LazyLock<usize> =
            std::sync::LazyLock::new(|| std::env::var(stringify!($n)).map_or($v, |v| v.parse().unwrap()));
    };
}
knob!(LOOKAHEAD_BYTES, 8192);

/// The keys, or else the values, of up to four pages.
#[derive(Clone, Copy)]
pub struct Chunk<'a, T> {
    /// The last page stands in for any that are missing.
    pages: [Page<'a, T>; CHUNK_PAGES],
    /// Later slots may hold what another sequence left there.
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

    /// The same in f32.
    #[inline(always)]
    pub fn widen<'w, S: Simd>(self, s: S, room: &'w mut [Strip<f32>], ahead: &mut Lookahead) -> Chunk<'w, f32> {
        let strips = self.pages[0].len();
        for (page, wide) in self.pages[..self.count()].iter().zip(room.chunks_mut(strips)) {
            for (strip, wide) in page.iter().zip(wide) {
                let later = [ahead.next_strip()];
                for vector in 0..LANES {
                    prefetch::<S, T, 1>(s, &later, vector);
                    s.store(T::widen(s, &strip[vector]), &mut wide[vector]);
                }
            }
        }
        Chunk { pages: std::array::from_fn(|page| &room[page * strips..][..strips]), positions: self.positions }
    }

    /// `queries` are by strip and `scores` by page.
    #[inline(always)]
    pub fn score<S: Simd, const R: usize, const P: usize>(
        self,
        s: S,
        queries: &[[Lanes; R]],
        scores: &mut [[Lanes; R]],
        mut ahead: Option<&mut Lookahead>,
    ) {
        for (first, scores) in (0..CHUNK_PAGES).step_by(P).zip(scores[..self.count()].chunks_mut(P)) {
            let mut sums = [[s.zero(); P]; R];
            for (strip, queries) in queries.iter().enumerate() {
                let keys: [&Strip<T>; P] = std::array::from_fn(|p| &self.pages[first + p][strip]);
                let later = ahead.as_mut().map(|ahead| ahead.next_strips(scores.len()));
                add_strips(s, &mut sums, queries, keys, LANES, later);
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
        mut ahead: Option<&mut Lookahead>,
    ) {
        let strips = self.pages[0].len();
        for first in (0..strips).step_by(P) {
            // The last strip stands in for any that are missing, and gives the same sums again.
            let strip = |p: usize| (first + p).min(strips - 1);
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
                let later = ahead.as_mut().map(|ahead| ahead.next_strips(strips - first));
                match self.positions - index * PAGE_TOKENS {
                    PAGE_TOKENS.. => add_strips(s, &mut sums, weights, values, PAGE_TOKENS, later),
                    slots => {
                        (0..LANES * P)
                            .for_each(|step| later.iter().for_each(|later| prefetch::<S, T, P>(s, later, step)));
                        add_strips(s, &mut sums, weights, values, slots, None);
                    }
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

/// Adds `scalars[row][i] * strips[p][i]` to `sums[row][p]` for each `i` below `count`, and prefetches the strips `later`.
#[inline(always)]
fn add_strips<S: Simd, T: Entry, const R: usize, const P: usize>(
    s: S,
    sums: &mut [[S::Vector; P]; R],
    scalars: &[Lanes; R],
    strips: [&Strip<T>; P],
    count: usize,
    later: Option<[*const u8; P]>,
) {
    macro_rules! add {
        ($i:expr) => {{
            let mut vectors = [s.zero(); P];
            for p in 0..P {
                vectors[p] = T::widen(s, &strips[p][$i]);
            }
            add_products(s, sums, |row| scalars[row][$i], &vectors);
        }};
    }
    let Some(later) = later else {
        for i in 0..count {
            add!(i);
        }
        return;
    };
    // The strips are asked for one after another, since memory is fastest when it is read in address order.
    for (part, later) in later.into_iter().enumerate() {
        for within in 0..LANES / P {
            for p in 0..P {
                prefetch::<S, T, 1>(s, &[later], within * P + p);
            }
            add!(part * (LANES / P) + within);
        }
    }
}

/// Asks for vector `step` of some strips, if a cache line starts there.
#[inline(always)]
fn prefetch<S: Simd, T, const P: usize>(s: S, strips: &[*const u8; P], step: usize) {
    let offset = step % LANES * size_of::<[T; LANES]>();
    if offset.is_multiple_of(CACHE_LINE) {
        s.prefetch(strips[step / LANES].wrapping_add(offset));
    }
}

/// Walks over the strips in the order in which they are read, some way ahead of the reading.
pub struct Lookahead {
    /// The start of the keys of each page, then of its values, and then of the upcoming pages' keys.
    halves: std::vec::IntoIter<*const u8>,
    next: *const u8,
    strips_left: usize,
    strips_per_half: usize,
    strip_bytes: usize,
}

impl Lookahead {
    pub fn new<T: Entry>(context: Context<T>, strips: usize) -> Self {
        let strip_bytes = size_of::<Strip<T>>();
        let halves_ahead = LOOKAHEAD_BYTES.div_ceil(strips * strip_bytes);
        let upcoming = &context.upcoming[..context.upcoming.len().min(halves_ahead)];
        let in_order = [context.pages, upcoming].into_iter().flat_map(|pages| {
            [0, strips].into_iter().flat_map(move |first| pages.iter().map(move |page| page[first..].as_ptr().cast()))
        });
        let mut halves = Vec::with_capacity(2 * (context.pages.len() + upcoming.len()));
        halves.extend(in_order.skip(halves_ahead));
        let next = context.pages[0].as_ptr().cast();
        Self { halves: halves.into_iter(), next, strips_left: 0, strips_per_half: strips, strip_bytes }
    }

    /// Past the end it gives the last strip again.
    #[inline(always)]
    fn next_strip(&mut self) -> *const u8 {
        if self.strips_left > 0 {
            self.strips_left -= 1;
            self.next = self.next.wrapping_add(self.strip_bytes);
        } else if let Some(half) = self.halves.next() {
            self.strips_left = self.strips_per_half - 1;
            self.next = half;
        }
        self.next
    }

    /// Moves on by at most `count` strips, and repeats the last of them if that is fewer than `P`.
    #[inline(always)]
    fn next_strips<const P: usize>(&mut self, count: usize) -> [*const u8; P] {
        let mut strips = [self.next; P];
        for p in 0..P {
            strips[p] = if p < count { self.next_strip() } else { self.next };
        }
        strips
    }
}
