//! Shares one layer's attention out among the threads.

use std::marker::PhantomData;
use std::ops::Range;

use super::Rows;
use super::cache::Cache;
use crate::backend::{Attention, KvFormat, KvShape};
use crate::error::Result;
use crate::kernels::Cpu;
use crate::kernels::attention::{
    self, Context, Entry, PAGE_TOKENS, PAGES_AHEAD, Page, Query, SEGMENT_PAGES, partial_len, segments,
};
use crate::kernels::simd::Lanes;
use crate::kernels::window::Window;
use crate::step::Span;

/// Enough to pay for loading a head's pages into the cache, few enough to share a prompt among threads.
const QUERIES_PER_TASK: usize = 96;
/// With fewer tasks than this for each thread, a head's context is split among several.
const TASKS_PER_THREAD: usize = 4;

pub fn attend(cpu: &Cpu, cache: &Cache, attention: Attention, qkv: &Rows, output: &mut Rows) -> Result<()> {
    match cache.kv {
        KvFormat::F32 => Layer::<f32>::new(cpu, cache, attention, qkv).attend(output),
        KvFormat::F16 => Layer::<half::f16>::new(cpu, cache, attention, qkv).attend(output),
    }
}

struct Layer<'a, T> {
    cpu: &'a Cpu,
    cache: &'a Cache,
    attention: Attention<'a>,
    shape: KvShape,
    qkv: &'a Rows,
    bands: Vec<Band<'a>>,
    /// How many queries share a key-value head.
    group: usize,
    segment_pages: usize,
    entry: PhantomData<T>,
}

/// Some of the wanted rows, all of one sequence. A task is one band and one key-value head.
struct Band<'a> {
    span: &'a Span,
    /// Its places among the wanted rows, which are also its rows of the queries and of the output.
    wanted: Range<usize>,
    /// The positions that any of its rows sees.
    visible: Range<usize>,
}

/// One key-value head of one band.
struct Head<'a, T> {
    band: &'a Band<'a>,
    queries: Vec<Query<'a>>,
    pages: Vec<Page<'a, T>>,
}

impl<'a, T: Entry> Layer<'a, T> {
    fn new(cpu: &'a Cpu, cache: &'a Cache, attention: Attention<'a>, qkv: &'a Rows) -> Self {
        let shape = attention.layer.shape;
        let group = attention.query_heads / shape.kv_heads;
        let mut bands = Vec::new();
        let mut first = 0;
        for span in &attention.step.spans {
            let end = attention.rows.partition_point(|&row| row < span.rows.end);
            while first < end {
                let wanted = first..end.min(first + QUERIES_PER_TASK.div_ceil(group));
                first = wanted.end;
                let [earliest, latest] = [wanted.start, first - 1].map(|row| attention.visible(attention.rows[row]));
                bands.push(Band { span, wanted, visible: earliest.start..latest.end });
            }
        }
        let segment_pages = if attention.is_one_segment(cache.kv) { usize::MAX } else { SEGMENT_PAGES };
        Self { cpu, cache, attention, shape, qkv, bands, group, segment_pages, entry: PhantomData }
    }

    fn attend(&self, output: &mut Rows) -> Result<()> {
        let is_decoding = self.bands.iter().all(|band| band.wanted.len() == 1);
        let has_few_tasks = self.bands.len() * self.shape.kv_heads < TASKS_PER_THREAD * self.cpu.pool.threads();
        if is_decoding && has_few_tasks && self.bands.iter().any(|band| self.segments(band) > 1) {
            return self.attend_by_segment(output);
        }
        let cuts: Vec<_> = [0].into_iter().chain(self.bands.iter().map(|band| band.wanted.end)).collect();
        let width = self.group * self.shape.head_size;
        self.cpu.pool.for_each_window(output.values.get_mut(), output.width, (&cuts, width), |mut window| {
            self.attend_in(&mut window);
        });
        Ok(())
    }

    fn segments(&self, band: &Band) -> usize {
        segments(band.visible.clone(), self.segment_pages).count()
    }

    fn queries(&self, band: &Band, head: usize) -> Vec<Query<'a>> {
        let size = self.shape.head_size;
        let mut queries = Vec::with_capacity(band.wanted.len() * self.group);
        for row in band.wanted.clone() {
            let visible = self.attention.visible(self.attention.rows[row]);
            let vectors = self.qkv.row(row).chunks(size).skip(head * self.group).take(self.group);
            queries.extend(vectors.map(|vector| Query { vector, visible: visible.clone() }));
        }
        queries
    }

    fn pages(&self, band: &Band<'a>, head: usize) -> impl Iterator<Item = Page<'a, T>> + use<'a, T> {
        self.cache.pages(band.span, self.attention.layer, head, band.visible.clone())
    }

    fn context<'b>(&self, pages: &'b [Page<'b, T>], first_page: usize, upcoming: &'b [Page<'b, T>]) -> Context<'b, T> {
        Context { pages, first_page, upcoming, segment_pages: self.segment_pages, scale: self.attention.scale }
    }

    fn report_read(&self, positions: usize) {
        self.cpu.pool.report_read(positions * 2 * self.shape.head_size * size_of::<T>());
    }

    fn attend_in(&self, window: &mut Window) {
        let size = self.shape.head_size;
        let band = &self.bands[window.band()];
        let head = window.columns().start / (self.group * size);
        let queries = self.queries(band, head);
        let pages: Vec<_> = self.pages(band, head).collect();
        let heads = self.shape.kv_heads;
        let task = window.band() * heads + head;
        let mut upcoming = Vec::new();
        if self.cpu.pool.has_successor(self.bands.len() * heads, task) {
            upcoming.extend(self.pages(&self.bands[(task + 1) / heads], (task + 1) % heads).take(PAGES_AHEAD));
        }
        let context = self.context(&pages, band.visible.start / PAGE_TOKENS, &upcoming);
        self.report_read(band.visible.len());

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
        // The kernel gives the tokens that a query does not see a weight of zero, but zero times NaN is NaN. A good
        // token must not pick that up, since other requests may share its block, so it is computed again alone.
        for query in suspects {
            attention::attend(self.cpu.isa, &queries[query..=query], context, &mut |_, result| write(query, result));
        }
    }

    /// A task is one segment of one head, and the caller merges their partial results. Each band is one row.
    fn attend_by_segment(&self, output: &mut Rows) -> Result<()> {
        let size = self.shape.head_size;
        let len = partial_len(size);
        let heads = self.bands.iter().flat_map(|band| (0..self.shape.kv_heads).map(move |head| (band, head)));
        let heads: Vec<_> = heads
            .map(|(band, head)| Head {
                band,
                queries: self.queries(band, head),
                pages: self.pages(band, head).collect(),
            })
            .collect();
        let segments = heads
            .iter()
            .flat_map(|head| segments(head.band.visible.clone(), self.segment_pages).map(move |pages| (head, pages)));
        let segments: Vec<_> = segments.collect();
        let pages_of = |task: usize| {
            let (head, pages) = &segments[task];
            &head.pages[pages.start - head.band.visible.start / PAGE_TOKENS..][..pages.len()]
        };
        let mut partials = self.cpu.scratch.take::<Lanes>(segments.len() * self.group * len)?;

        self.cpu.pool.for_each(partials.get_mut().chunks_mut(self.group * len).enumerate(), |(task, partials)| {
            let (head, pages) = &segments[task];
            let upcoming = if self.cpu.pool.has_successor(segments.len(), task) { pages_of(task + 1) } else { &[] };
            self.report_read((head.band.visible.end - pages.start * PAGE_TOKENS).min(pages.len() * PAGE_TOKENS));
            let context = self.context(pages_of(task), pages.start, upcoming);
            attention::attend_segment(self.cpu.isa, &head.queries, context, partials);
        });

        let mut by_segment: &[Lanes] = partials.get();
        for (head, results) in heads.iter().zip(output.values.get_mut().chunks_mut(self.group * size)) {
            let (own, later) = by_segment.split_at(self.segments(head.band) * self.group * len);
            for (query, result) in results.chunks_mut(size).enumerate() {
                attention::merge_all(self.cpu.isa, own.chunks(len).skip(query).step_by(self.group), result);
            }
            by_segment = later;
        }
        Ok(())
    }
}
