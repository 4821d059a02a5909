//! The keys and values of every block, and attention over them.
//!
//! A block is one region, laid out by layer, then key-value head, then page.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Rows;
use crate::backend::{Attention, AttentionShape};
use crate::error::Result;
use crate::kernels::Cpu;
use crate::kernels::attention::{self, PAGE_TOKENS, Query, page_len};
use crate::kernels::memory::{Arena, Region};
use crate::kernels::simd::Lanes;
use crate::kv::{BLOCK_TOKENS, BlockId};
use crate::step::{Span, Step};

const PAGES_PER_BLOCK: usize = BLOCK_TOKENS / PAGE_TOKENS;
/// Enough to pay for loading a head's pages into the cache, few enough to share a prompt among threads.
const QUERIES_PER_TASK: usize = 96;

pub struct Cache {
    pub shape: AttentionShape,
    arena: Arena,
    blocks: Vec<Region>,
}

impl Cache {
    pub fn new(shape: AttentionShape) -> Self {
        Self { shape, arena: Arena::default(), blocks: Vec::new() }
    }

    /// Vectors that one head has in one layer of a block.
    fn head_len(&self) -> usize {
        PAGES_PER_BLOCK * page_len(self.shape.head_size)
    }

    fn layer_len(&self) -> usize {
        self.shape.kv_heads * self.head_len()
    }

    pub fn prepare(&mut self, cpu: &Cpu, step: &Step) -> Result<()> {
        let highest = step.spans.iter().flat_map(|span| &span.blocks).max();
        while highest.is_some_and(|&id| id >= self.blocks.len()) {
            self.blocks.push(self.arena.take(self.shape.layers * self.layer_len() * size_of::<Lanes>())?);
        }
        let (head_len, layer_len) = (self.head_len(), self.layer_len());
        for copy in &step.copies {
            let filled = copy.tokens.div_ceil(PAGE_TOKENS) * page_len(self.shape.head_size);
            let [from, to] = self.blocks.get_disjoint_mut([copy.from, copy.to]).expect("a copy joins two blocks");
            let layers = from.get::<Lanes>().chunks(layer_len).zip(to.get_mut::<Lanes>().chunks_mut(layer_len));
            cpu.pool.for_each(layers, |(from, to)| {
                for (from, to) in from.chunks(head_len).zip(to.chunks_mut(head_len)) {
                    to[..filled].copy_from_slice(&from[..filled]);
                }
            });
        }
        Ok(())
    }

    pub fn store(&mut self, cpu: &Cpu, attention: Attention, qkv: &Rows) {
        // For each block that is written: its first new slot, and the rows that go there.
        let mut writes = BTreeMap::<BlockId, (usize, Range<usize>)>::new();
        for span in &attention.step.spans {
            for (position, row) in (span.start..).zip(span.rows.clone()) {
                let block = span.blocks[position / BLOCK_TOKENS];
                writes.entry(block).or_insert((position % BLOCK_TOKENS, row..row)).1.end += 1;
            }
        }
        let (AttentionShape { heads, kv_heads, head_size, .. }, head_len) = (self.shape, self.head_len());
        let layer = attention.layer * self.layer_len()..(attention.layer + 1) * self.layer_len();
        let written = self.blocks.iter_mut().enumerate().filter_map(|(id, block)| Some((writes.get(&id)?, block)));
        let tasks = written.flat_map(|(write, block)| {
            block.get_mut::<Lanes>()[layer.clone()].chunks_mut(head_len).enumerate().map(move |head| (write, head))
        });
        cpu.pool.for_each(tasks, |((first_slot, rows), (head, pages))| {
            for (slot, row) in (*first_slot..).zip(rows.clone()) {
                let part = |index: usize| &qkv.row(row)[index * head_size..][..head_size];
                let page = &mut pages[slot / PAGE_TOKENS * page_len(head_size)..][..page_len(head_size)];
                attention::store(page, slot % PAGE_TOKENS, part(heads + head), part(heads + kv_heads + head));
            }
        });
    }

    pub fn attend(&self, cpu: &Cpu, attention: Attention, qkv: &Rows, output: &mut Rows) {
        let AttentionShape { heads, kv_heads, head_size, .. } = self.shape;
        let group = heads / kv_heads;
        let (mut bands, mut cuts) = (Vec::<&Span>::new(), vec![0]);
        for span in &attention.step.spans {
            let end = attention.rows.partition_point(|&row| row < span.rows.end);
            while let Some(&cut) = cuts.last().filter(|&&cut| cut < end) {
                bands.push(span);
                cuts.push(end.min(cut + QUERIES_PER_TASK.div_ceil(group)));
            }
        }
        cpu.pool.for_each_window(output.values.get_mut(), output.width, (&cuts, group * head_size), |mut window| {
            let (span, wanted) = (bands[window.band()], cuts[window.band()]..cuts[window.band() + 1]);
            let columns = window.columns();
            let queries = attention.rows[wanted.clone()].iter().flat_map(|&row| {
                let visible = span.start + row - span.rows.start + 1;
                qkv.row(row)[columns.clone()].chunks(head_size).map(move |vector| Query { vector, visible })
            });
            let head = attention.layer * self.layer_len() + columns.start / columns.len() * self.head_len();
            let pages = span.blocks.iter().flat_map(|&block| {
                self.blocks[block].get::<Lanes>()[head..][..self.head_len()].chunks(page_len(head_size))
            });
            let (queries, pages): (Vec<_>, Vec<_>) = (queries.collect(), pages.collect());
            let mut write = |query: usize, result: &[f32]| {
                window.row(wanted.start + query / group)[query % group * head_size..][..head_size]
                    .copy_from_slice(result);
            };
            let mut suspects = Vec::new();
            attention::attend(cpu.isa, &queries, &pages, attention.scale, &mut |query, result| {
                write(query, result);
                if result.iter().fold(false, |found, value| found | value.is_nan()) {
                    suspects.push(query);
                }
            });
            // The kernel gives the later tokens of a query's tile a weight of zero, but zero times NaN is NaN. A good
            // token must not pick that up, since other requests may share its block, so it is computed again alone.
            for query in suspects {
                let alone = &queries[query..=query];
                attention::attend(cpu.isa, alone, &pages, attention.scale, &mut |_, result| write(query, result));
            }
        });
    }
}
