//! Causal attention of one key-value head over its pages.
//!
//! A *page* holds 16 consecutive positions, starting at a multiple of 16. Keys are stored by dimension, so that one
//! vector gives 16 scores, and values by position. Both products are then the register tile of the matrix product:
//! a score sums over dimensions in order, and an output over positions in order. The softmax's lanes are tied to
//! absolute positions. So a query's result does not depend on which other queries share its tile.

use super::math::exp;
use super::memory::with_thread_buffer;
use super::simd::{Isa, LANES, Lanes, Simd, dispatch};
use super::tile::{TILE_ROWS, add_products, even_part, with_tile};

pub const PAGE_TOKENS: usize = LANES;

/// Vectors in a page: one for each dimension of the keys, then 16 for each 16 dimensions of the values.
pub fn page_len(head_size: usize) -> usize {
    head_size + head_size.next_multiple_of(LANES)
}

/// Writes one position's key and value into slot `slot` of a page.
pub fn store(page: &mut [Lanes], slot: usize, key: &[f32], value: &[f32]) {
    let (keys, values) = page.split_at_mut(key.len());
    for (dimension, &element) in keys.iter_mut().zip(key) {
        dimension[slot] = element;
    }
    for (slots, elements) in values.as_chunks_mut::<PAGE_TOKENS>().0.iter_mut().zip(value.chunks(LANES)) {
        match elements.first_chunk() {
            Some(&full) => slots[slot] = full,
            None => slots[slot][..elements.len()].copy_from_slice(elements),
        }
    }
}

pub struct Query<'a> {
    pub vector: &'a [f32],
    /// How many positions it attends to. Never fewer than for the query before.
    pub visible: usize,
}

/// Calls `emit` with each query's index and result.
pub fn attend(isa: Isa, queries: &[Query], pages: &[&[Lanes]], scale: f32, emit: &mut dyn FnMut(usize, &[f32])) {
    let head_size = queries[0].vector.len();
    let (most_rows, vectors) = (queries.len().min(TILE_ROWS), head_size.div_ceil(LANES));
    with_thread_buffer(most_rows * (2 * vectors + pages.len()), |memory: &mut [Lanes]| {
        let (scaled, rest) = memory.split_at_mut(most_rows * vectors);
        let (results, scores) = rest.split_at_mut(most_rows * vectors);
        let mut workspace = Workspace { queries: scaled, scores, results };
        let tiles = queries.len().div_ceil(TILE_ROWS);
        for tile in 0..tiles {
            let rows = even_part(queries.len(), tiles, tile);
            dispatch!(isa, |s| workspace.tile(s, &queries[rows.clone()], pages, scale));
            for (index, result) in rows.zip(workspace.results.chunks(vectors)) {
                emit(index, &result.as_flattened()[..head_size]);
            }
        }
    });
}

struct Workspace<'a> {
    /// By 16 dimensions, then row.
    queries: &'a mut [Lanes],
    /// By page, then row.
    scores: &'a mut [Lanes],
    /// By row.
    results: &'a mut [Lanes],
}

impl Workspace<'_> {
    #[inline(always)]
    fn tile<S: Simd>(&mut self, s: S, queries: &[Query], pages: &[&[Lanes]], scale: f32) {
        let (head_size, visible) = (queries[0].vector.len(), queries[queries.len() - 1].visible);
        let pages = &pages[..visible.div_ceil(PAGE_TOKENS)];
        with_tile!(s, S::REGISTERS, queries.len(), |R, P| {
            let scaled = &mut self.queries.as_chunks_mut::<R>().0[..head_size.div_ceil(LANES)];
            for (row, query) in queries.iter().enumerate() {
                for (scaled, elements) in scaled.iter_mut().zip(query.vector.chunks(LANES)) {
                    s.store(s.mul(s.load_padded(elements, 0.0), s.splat(scale)), &mut scaled[row]);
                }
            }
            let scores = &mut self.scores.as_chunks_mut::<R>().0[..pages.len()];
            score::<S, R, P>(s, scaled, head_size, pages, scores);
            let mut totals = [0.0; R];
            for (row, total) in totals.iter_mut().enumerate() {
                *total = exponentiate(s, scores, row, queries[row].visible);
            }
            mix::<S, R, P>(s, scores, &totals, (pages, visible), head_size, self.results);
        });
    }
}

#[inline(always)]
fn score<S: Simd, const R: usize, const P: usize>(
    s: S,
    queries: &[[Lanes; R]],
    head_size: usize,
    pages: &[&[Lanes]],
    scores: &mut [[Lanes; R]],
) {
    // Past the end, the last page stands in and its extra scores are dropped.
    let page = |index: usize| pages[index.min(pages.len() - 1)];
    for (first, scores) in (0..).step_by(P).zip(scores.chunks_mut(P)) {
        let keys: [&[Lanes]; P] = std::array::from_fn(|p| &page(first + p)[..head_size]);
        let next_keys: [*const Lanes; P] = std::array::from_fn(|p| page(first + P + p).as_ptr());
        let mut sums = [[s.zero(); P]; R];
        for dimension in 0..head_size {
            let query = &queries[dimension / LANES];
            let mut vectors = [s.zero(); P];
            for p in 0..P {
                // A short tile means decoding, which waits for memory: ask for these pages' values and the next keys.
                if R < 4 {
                    s.prefetch(keys[p].as_ptr().wrapping_add(head_size + dimension).cast());
                    s.prefetch(next_keys[p].wrapping_add(dimension).cast());
                }
                vectors[p] = s.load(&keys[p][dimension]);
            }
            add_products(s, &mut sums, |row| query[row][dimension % LANES], &vectors);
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

/// Turns one row's scores into unnormalised weights, zero beyond `visible`, and returns their total.
#[inline(always)]
fn exponentiate<S: Simd, const R: usize>(s: S, scores: &mut [[Lanes; R]], row: usize, visible: usize) -> f32 {
    for (page, scores) in scores.iter_mut().enumerate().skip(visible / PAGE_TOKENS) {
        scores[row][visible.saturating_sub(page * PAGE_TOKENS)..].fill(f32::NEG_INFINITY);
    }
    let mut highest = s.splat(f32::NEG_INFINITY);
    for scores in scores.iter() {
        highest = s.max(highest, s.load(&scores[row]));
    }
    let (highest, mut total) = (s.splat(s.max_lane(highest)), s.zero());
    for scores in scores.iter_mut() {
        let weights = exp(s, s.sub(s.load(&scores[row]), highest));
        s.store(weights, &mut scores[row]);
        total = s.add(total, weights);
    }
    s.sum_lanes(total)
}

#[inline(always)]
fn mix<S: Simd, const R: usize, const P: usize>(
    s: S,
    weights: &[[Lanes; R]],
    totals: &[f32; R],
    (pages, visible): (&[&[Lanes]], usize),
    head_size: usize,
    results: &mut [Lanes],
) {
    let vectors = head_size.div_ceil(LANES);
    for first in (0..vectors).step_by(P) {
        let mut sums = [[s.zero(); P]; R];
        for (index, (page, weights)) in pages.iter().zip(weights).enumerate() {
            let all = page[head_size..].as_chunks::<PAGE_TOKENS>().0;
            let values: [_; P] = std::array::from_fn(|p| &all[(first + p).min(vectors - 1)]);
            // Later slots may hold what another sequence left there.
            for slot in 0..PAGE_TOKENS.min(visible - index * PAGE_TOKENS) {
                let mut vectors = [s.zero(); P];
                for p in 0..P {
                    vectors[p] = s.load(&values[p][slot]);
                }
                add_products(s, &mut sums, |row| weights[row][slot], &vectors);
            }
        }
        for row in 0..R {
            for (p, &sum) in sums[row].iter().enumerate() {
                if first + p < vectors {
                    s.store(s.mul(sum, s.splat(1.0 / totals[row])), &mut results[row * vectors + first + p]);
                }
            }
        }
    }
}
