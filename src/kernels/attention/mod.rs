//! Causal attention of one key-value head over its pages, or over those within a sliding window.
//!
//! Both products are the register tile of the matrix product: a score sums over dimensions in order, and an output over
//! positions in order. The softmax's lanes are tied to absolute positions. So a query's result does not depend on which
//! other queries are computed with it.
//!
//! Each *segment* of 256 positions has a softmax of its own, and the segments are merged in order. Threads can then share
//! one head's context. Merging moves the last bits, so a caller can ask for the whole context as one segment.

mod page;
mod products;
mod softmax;

use std::ops::Range;

pub use page::{Entry, PAGE_TOKENS, Page, Strip, page_len, store};
use products::{CHUNK_PAGES, Chunk};
pub use softmax::{merge, partial_len};

use super::memory::with_thread_buffer;
use super::prefetch::Gather;
use super::simd::{Isa, LANES, Lanes, Simd, dispatch};
use super::tile::{TILE_ROWS, even_part, with_tile};

/// The most that the scores of the queries that are computed together may take, so that they stay in the cache.
const SCORE_BYTES: usize = 256 << 10;
/// From this many tiles on, widening a chunk once costs less than widening it in each tile.
const TILES_TO_WIDEN: usize = 3;

/// Part of the order of summation: changing it changes results in their last bits.
pub const SEGMENT_PAGES: usize = 16;

/// How many pages are prefetched while those before them are read.
pub const PAGES_AHEAD: usize = 16;

pub struct Query<'a> {
    pub vector: &'a [f32],
    /// The positions that it attends to. From one query to the next, neither end of the range moves back.
    pub visible: Range<usize>,
}

/// What some queries attend to.
#[derive(Clone, Copy)]
pub struct Context<'a, T> {
    pub pages: &'a [Page<'a, T>],
    /// How many of the sequence's pages come before those.
    pub first_page: usize,
    /// The pages that this thread is likely to read next, which are only prefetched.
    pub upcoming: &'a [Page<'a, T>],
    /// [`SEGMENT_PAGES`], or `usize::MAX` for one segment.
    pub segment_pages: usize,
    /// What scores are multiplied by.
    pub scale: f32,
}

impl<T> Context<'_, T> {
    /// What to prefetch while these pages are read: the starts of runs of memory, and their length.
    fn runs_ahead(&self) -> (Vec<*const u8>, usize) {
        let upcoming = &self.upcoming[..self.upcoming.len().min(PAGES_AHEAD)];
        let page_bytes = size_of_val(self.pages[0]);
        let start = |page: &Page<T>| page.as_ptr().cast::<u8>();
        if self.pages.len() <= PAGES_AHEAD {
            return (upcoming.iter().map(start).collect(), page_bytes);
        }
        // A long segment does not fit in the cache, so its keys and its values are each fetched shortly before their turn.
        let keys = self.pages[PAGES_AHEAD..].iter().map(start);
        let values = self.pages[PAGES_AHEAD..].iter().map(|page| start(page).wrapping_add(page_bytes / 2));
        let next = upcoming.iter().flat_map(|page| [start(page), start(page).wrapping_add(page_bytes / 2)]);
        (keys.chain(values).chain(next).collect(), page_bytes / 2)
    }
}

/// The pages that hold these positions, segment by segment.
pub fn segments(positions: Range<usize>, segment_pages: usize) -> impl Iterator<Item = Range<usize>> {
    let (first, end) = (positions.start / PAGE_TOKENS, positions.end.div_ceil(PAGE_TOKENS));
    let starts = (first - first % segment_pages..end).step_by(segment_pages);
    starts.map(move |start| start.max(first)..start.saturating_add(segment_pages).min(end))
}

/// Calls `emit` with each query's index and result.
pub fn attend<T: Entry>(isa: Isa, queries: &[Query], context: Context<T>, emit: &mut dyn FnMut(usize, &[f32])) {
    let head_size = queries[0].vector.len();
    let len = partial_len(head_size);
    let segment_pages = context.pages.len().min(context.segment_pages);
    let most_tiles = (SCORE_BYTES / (TILE_ROWS * segment_pages * size_of::<Lanes>())).max(1);
    let parts = queries.len().div_ceil(most_tiles * TILE_ROWS);
    for part in 0..parts {
        let part = even_part(queries.len(), parts, part);
        with_thread_buffer(2 * part.len() * len, |partials: &mut [Lanes]| {
            let (merged, latest) = partials.split_at_mut(part.len() * len);
            attend_all_segments(isa, &queries[part.clone()], context, merged, latest);
            dispatch!(isa, |s| for (index, merged) in part.zip(merged.chunks_mut(len)) {
                emit(index, &softmax::normalise(s, merged)[..head_size]);
            });
        });
    }
}

/// Leaves each query's partial results, merged, in `merged`. `latest` is room for those of one segment.
fn attend_all_segments<T: Entry>(
    isa: Isa,
    queries: &[Query],
    context: Context<T>,
    merged: &mut [Lanes],
    latest: &mut [Lanes],
) {
    let len = merged.len() / queries.len();
    let visible = queries[0].visible.start..queries[queries.len() - 1].visible.end;
    let all_pages = &context.pages[..visible.end.div_ceil(PAGE_TOKENS) - context.first_page];
    for segment in segments(visible, context.segment_pages) {
        let (pages, later) = all_pages[segment.start - context.first_page..].split_at(segment.len());
        let upcoming = if later.is_empty() { context.upcoming } else { later };
        let context = Context { pages, first_page: segment.start, upcoming, ..context };

        // Of the queries that see this segment, those before `fresh` have seen an earlier one too.
        let first = queries.partition_point(|query| query.visible.end <= segment.start * PAGE_TOKENS);
        let fresh = queries.partition_point(|query| query.visible.start < segment.start * PAGE_TOKENS);
        let end = queries.partition_point(|query| query.visible.start < segment.end * PAGE_TOKENS);
        let merged = &mut merged[first * len..end * len];
        if first == fresh {
            attend_segment(isa, &queries[first..end], context, merged);
            continue;
        }
        attend_segment(isa, &queries[first..end], context, latest);
        dispatch!(isa, |s| for ((query, merged), latest) in
            (first..).zip(merged.chunks_mut(len)).zip(latest.chunks(len))
        {
            if query < fresh { merge(s, merged, latest) } else { merged.copy_from_slice(latest) }
        });
    }
}

/// Merges a query's partial results, one for each segment, as [`attend`] does.
pub fn merge_all<'a>(isa: Isa, partials: impl IntoIterator<Item = &'a [Lanes]>, result: &mut [f32]) {
    with_thread_buffer(partial_len(result.len()), |merged| {
        dispatch!(isa, |s| {
            for (segment, partial) in partials.into_iter().enumerate() {
                if segment == 0 { merged.copy_from_slice(partial) } else { merge(s, merged, partial) }
            }
            result.copy_from_slice(&softmax::normalise(s, merged)[..result.len()]);
        });
    });
}

/// Writes each query's [partial result](partial_len) for the pages of one segment. Each query must see some of them,
/// and the last must see the last page.
pub fn attend_segment<T: Entry>(isa: Isa, queries: &[Query], context: Context<T>, partials: &mut [Lanes]) {
    let start = context.first_page * PAGE_TOKENS;
    let strips = queries[0].vector.len().div_ceil(LANES);
    let is_widened = size_of::<T>() < size_of::<f32>() && queries.len().div_ceil(TILE_ROWS) >= TILES_TO_WIDEN;
    let wide_len = if is_widened { CHUNK_PAGES * strips * LANES } else { 0 };
    with_thread_buffer(wide_len + queries.len() * (strips + context.pages.len()), |memory: &mut [Lanes]| {
        let (wide, rest) = memory.split_at_mut(wide_len);
        let (scaled, scores) = rest.split_at_mut(queries.len() * strips);
        let mut segment = Segment { queries, start, strips, pages: context.pages.len(), scaled, scores, partials };
        dispatch!(isa, |s| segment.run(s, context, wide.as_chunks_mut().0));
    });
}

/// The queries are cut into tiles, and each buffer has the tiles one after another.
struct Segment<'a> {
    queries: &'a [Query<'a>],
    start: usize,
    /// How many vectors a query has.
    strips: usize,
    pages: usize,
    /// The scaled queries, indexed by tile, then strip, then row.
    scaled: &'a mut [Lanes],
    /// The scores, indexed by tile, then page, then row.
    scores: &'a mut [Lanes],
    /// Each query's partial result.
    partials: &'a mut [Lanes],
}

#[derive(Clone, Copy, PartialEq)]
enum Half {
    Keys,
    Values,
}

impl Segment<'_> {
    /// All tiles pass over one chunk of pages while it is in the first-level cache.
    #[inline(always)]
    fn run<S: Simd, T: Entry>(&mut self, s: S, context: Context<T>, wide: &mut [Strip<f32>]) {
        let (runs, run_bytes) = context.runs_ahead();
        let vectors = 2 * self.pages * self.strips * LANES;
        let mut ahead = Gather::new(&runs, run_bytes, self.queries.len().div_ceil(TILE_ROWS) * vectors);
        for rows in self.tiles() {
            let scaled = &mut self.scaled[rows.start * self.strips..];
            for (row, query) in self.queries[rows.clone()].iter().enumerate() {
                for (strip, elements) in query.vector.chunks(LANES).enumerate() {
                    s.store(
                        s.mul(s.load_padded(elements, 0.0), s.splat(context.scale)),
                        &mut scaled[strip * rows.len() + row],
                    );
                }
            }
        }
        for half in [Half::Keys, Half::Values] {
            for (index, pages) in context.pages.chunks(CHUNK_PAGES).enumerate() {
                let first_strip = if half == Half::Keys { 0 } else { self.strips };
                let chunk = Chunk::of(pages, first_strip..first_strip + self.strips);
                if wide.is_empty() {
                    self.pass(s, half, index * CHUNK_PAGES, chunk, &mut ahead);
                } else {
                    self.pass(s, half, index * CHUNK_PAGES, chunk.widen(s, wide), &mut ahead);
                }
            }
            if half == Half::Keys {
                self.exponentiate(s);
            }
        }
    }

    fn tiles(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let queries = self.queries.len();
        let tiles = queries.div_ceil(TILE_ROWS);
        (0..tiles).map(move |tile| even_part(queries, tiles, tile))
    }

    /// Which of this segment's positions a query sees.
    fn visible(&self, query: usize) -> Range<usize> {
        let Range { start, end } = self.queries[query].visible;
        start.saturating_sub(self.start)..(end - self.start).min(self.pages * PAGE_TOKENS)
    }

    /// The first page of the first chunk that a tile sees.
    fn first_seen(&self, rows: &Range<usize>) -> usize {
        self.visible(rows.start).start / (CHUNK_PAGES * PAGE_TOKENS) * CHUNK_PAGES
    }

    fn pass<S: Simd, T: Entry>(&mut self, s: S, half: Half, first_page: usize, chunk: Chunk<T>, ahead: &mut Gather) {
        let len = self.strips + 1;
        for rows in self.tiles() {
            let visible = self.visible(rows.end - 1).end.saturating_sub(first_page * PAGE_TOKENS);
            let first_seen = self.first_seen(&rows);
            if visible == 0 || first_page < first_seen {
                continue;
            }
            let chunk = chunk.first(visible);
            let scaled = &self.scaled[rows.start * self.strips..rows.end * self.strips];
            let scores = &mut self.scores[rows.start * self.pages + first_page * rows.len()..];
            let partials = &mut self.partials[rows.start * len..rows.end * len];
            with_tile!(s, S::REGISTERS, rows.len(), |R, P| {
                // A copy can stay in registers.
                let mut copy = *ahead;
                match half {
                    Half::Keys => chunk.score::<S, R, P>(s, scaled.as_chunks().0, scores.as_chunks_mut().0, &mut copy),
                    Half::Values => {
                        chunk.mix::<S, R, P>(s, scores.as_chunks().0, first_page == first_seen, partials, &mut copy)
                    }
                }
                *ahead = copy;
            });
        }
    }

    #[inline(always)]
    fn exponentiate<S: Simd>(&mut self, s: S) {
        for rows in self.tiles() {
            let pages = self.first_seen(&rows)..self.visible(rows.end - 1).end.div_ceil(PAGE_TOKENS);
            let mut visible = [const { 0..0 }; TILE_ROWS];
            for (visible, query) in visible.iter_mut().zip(rows.clone()) {
                *visible = self.visible(query);
            }
            let scores = &mut self.scores[rows.start * self.pages..][pages.start * rows.len()..pages.end * rows.len()];
            let partials = &mut self.partials[rows.start * (self.strips + 1)..rows.end * (self.strips + 1)];
            with_tile!(s, S::REGISTERS, rows.len(), |R, _P| softmax::exponentiate::<S, R>(
                s,
                scores.as_chunks_mut().0,
                pages.start,
                &visible,
                partials
            ));
        }
    }
}
