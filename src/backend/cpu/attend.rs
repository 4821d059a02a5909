//! Shares one layer's attention out among the threads.

use std::marker::PhantomData;
use std::ops::Range;

use super::Rows;
use super::cache::Cache;
use crate::backend::{Attention, KvFormat};
use crate::error::Result;
use crate::kernels::Cpu;
use crate::kernels::attention::{self, Context, Entry, PAGE_TOKENS, Page, Query, partial_len};
use crate::kernels::simd::Lanes;
use crate::kernels::window::Window;
use crate::step::Span;

/// Enough to pay for loading a head's pages into the cache, few enough to share a prompt among threads.
const QUERIES_PER_TASK: usize = 96;
/// With fewer tasks than this for each thread, a head's context is split among several.
const TASKS_PER_THREAD: usize = 4;
/// The most pages of the next task that are prefetched.
const UPCOMING_PAGES: usize = 8;

pub fn attend(cpu: &Cpu, cache: &Cache, attention: Attention, qkv: &Rows, output: &mut Rows) -> Result<()> {
    match cache.shape.kv {
        KvFormat::F32 => Layer::<f32>::new(cpu, cache, attention, qkv).attend(output),
        KvFormat::F16 => Layer::<half::f16>::new(cpu, cache, attention, qkv).attend(output),
    }
}

struct Layer<'a, T> {
    cpu: &'a Cpu,
    cache: &'a Cache,
    attention: Attention<'a>,
    qkv: &'a Rows,
    bands: Vec<Band<'a>>,
    /// How many queries share a key-value head.
    group: usize,
    entry: PhantomData<T>,
}

/// Some of the wanted rows, all of one sequence. A task is one band and one key-value head.
struct Band<'a> {
    span: &'a Span,
    /// Its places among the wanted rows, which are also its rows of the output.
    wanted: Range<usize>,
    /// How many positions its last row sees.
    visible: usize,
}

impl<'a, T: Entry> Layer<'a, T> {
    fn new(cpu: &'a Cpu, cache: &'a Cache, attention: Attention<'a>, qkv: &'a Rows) -> Self {
        let group = cache.shape.heads / cache.shape.kv_heads;
        let mut bands = Vec::new();
        let mut first = 0;
        for span in &attention.step.spans {
            let end = attention.rows.partition_point(|&row| row < span.rows.end);
            while first < end {
                let wanted = first..end.min(first + QUERIES_PER_TASK.div_ceil(group));
                first = wanted.end;
                let visible = attention.step.positions[attention.rows[first - 1]] as usize + 1;
                bands.push(Band { span, wanted, visible });
            }
        }
        Self { cpu, cache, attention, qkv, bands, group, entry: PhantomData }
    }

    fn attend(&self, output: &mut Rows) -> Result<()> {
        let is_decoding = self.bands.iter().all(|band| band.wanted.len() == 1);
        let has_few_tasks = self.bands.len() * self.cache.shape.kv_heads < TASKS_PER_THREAD * self.cpu.pool.threads();
        if is_decoding && has_few_tasks && self.bands.iter().any(|band| self.segments(band) > 1) {
            return self.attend_by_segment(output);
        }
        let cuts: Vec<_> = [0].into_iter().chain(self.bands.iter().map(|band| band.wanted.end)).collect();
        let width = self.group * self.cache.shape.head_size;
        self.cpu.pool.for_each_window(output.values.get_mut(), output.width, (&cuts, width), |mut window| {
            self.attend_in(&mut window);
        });
        Ok(())
    }

    fn segments(&self, band: &Band) -> usize {
        band.visible.div_ceil(PAGE_TOKENS).div_ceil(T::SEGMENT_PAGES)
    }

    fn queries(&self, band: &Band, head: usize) -> Vec<Query<'a>> {
        let size = self.cache.shape.head_size;
        let mut queries = Vec::with_capacity(band.wanted.len() * self.group);
        for &row in &self.attention.rows[band.wanted.clone()] {
            let visible = self.attention.step.positions[row] as usize + 1;
            let vectors = self.qkv.row(row).chunks(size).skip(head * self.group).take(self.group);
            queries.extend(vectors.map(|vector| Query { vector, visible }));
        }
        queries
    }

    /// The pages of one task, and then the first few of the next. Also gives how many are its own.
    fn pages(&self, band: usize, head: usize) -> (Vec<Page<'a, T>>, usize) {
        let pages_of = |band: &Band<'a>, head| self.cache.pages(band.span, self.attention.layer, head, band.visible);
        let own = self.bands[band].visible.div_ceil(PAGE_TOKENS);
        let mut pages = Vec::with_capacity(own + UPCOMING_PAGES);
        pages.extend(pages_of(&self.bands[band], head));
        let heads = self.cache.shape.kv_heads;
        if let Some(next) = self.bands.get(band + (head + 1) / heads) {
            pages.extend(pages_of(next, (head + 1) % heads).take(UPCOMING_PAGES));
        }
        (pages, own)
    }

    fn report_read(&self, positions: usize) {
        self.cpu.pool.report_read(positions * 2 * self.cache.shape.head_size * size_of::<T>());
    }

    fn attend_in(&self, window: &mut Window) {
        let size = self.cache.shape.head_size;
        let band = &self.bands[window.band()];
        let head = window.columns().start / (self.group * size);
        let queries = self.queries(band, head);
        let (pages, own) = self.pages(window.band(), head);
        let context = Context { pages: &pages[..own], upcoming: &pages[own..], scale: self.attention.scale };
        self.report_read(band.visible);

        let mut write = |query: usize, result: &[f32]| {
            window.row(band.wanted.start + query / self.group)[query % self.group * size..][..size]
                .copy_from_slice(result);
        };
        let mut suspects = Vec::new();
        attention::attend(self.cpu.isa, &queries, context, &mut |query, result| {
            write(query, result);
            if result.iter().fold(false, |found, value| found | value.is_nan()) {
                suspects.push(query);
            }
        });
        // The kernel gives the later tokens of a query's tile a weight of zero, but zero times NaN is NaN. A good
        // token must not pick that up, since other requests may share its block, so it is computed again alone.
        for query in suspects {
            attention::attend(self.cpu.isa, &queries[query..=query], context, &mut |_, result| write(query, result));
        }
    }

    /// A task is one segment of one head, and the caller merges their partial results. Each band is one row.
    fn attend_by_segment(&self, output: &mut Rows) -> Result<()> {
        let size = self.cache.shape.head_size;
        let len = partial_len(size);
        let heads =
            || (0..self.bands.len()).flat_map(|band| (0..self.cache.shape.kv_heads).map(move |head| (band, head)));
        let operands: Vec<_> = heads()
            .map(|(band, head)| (&self.bands[band], self.queries(&self.bands[band], head), self.pages(band, head)))
            .collect();
        let tasks = || operands.iter().flat_map(|head| (0..self.segments(head.0)).map(move |segment| (head, segment)));
        let mut partials = self.cpu.scratch.take::<Lanes>(tasks().count() * self.group * len)?;

        let tasks = tasks().zip(partials.get_mut().chunks_mut(self.group * len));
        self.cpu.pool.for_each(tasks, |(((band, queries, (pages, own)), segment), partials)| {
            let first = segment * T::SEGMENT_PAGES;
            let end = (first + T::SEGMENT_PAGES).min(*own);
            let context = Context { pages: &pages[first..end], upcoming: &pages[end..], scale: self.attention.scale };
            self.report_read(band.visible.min(end * PAGE_TOKENS) - first * PAGE_TOKENS);
            attention::attend_segment(self.cpu.isa, queries, context, first * PAGE_TOKENS, partials);
        });

        let mut by_segment: &[Lanes] = partials.get();
        for ((band, ..), results) in operands.iter().zip(output.values.get_mut().chunks_mut(self.group * size)) {
            let (own, later) = by_segment.split_at(self.segments(band) * self.group * len);
            for (query, result) in results.chunks_mut(size).enumerate() {
                attention::merge_all(self.cpu.isa, own.chunks(len).skip(query).step_by(self.group), result);
            }
            by_segment = later;
        }
        Ok(())
    }
}
