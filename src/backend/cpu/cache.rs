//! The keys and values of every block.
//!
//! A block is one region, laid out by layer, then key-value head, then page.

use std::ops::Range;

use parking_lot::Mutex;

use crate::backend::{AttentionShape, KvFormat};
use crate::error::Result;
use crate::kernels::Cpu;
use crate::kernels::attention::{self, Entry, PAGE_TOKENS, Page, Strip, page_len};
use crate::kernels::memory::{Arena, Region};
use crate::kernels::simd::{LANES, Simd};
use crate::kernels::window::Window;
use crate::kv::{BLOCK_TOKENS, BlockId};
use crate::step::{Span, Step};

const PAGES_PER_BLOCK: usize = BLOCK_TOKENS / PAGE_TOKENS;

pub struct Cache {
    pub shape: AttentionShape,
    arena: Arena,
    blocks: Vec<Region>,
    /// Where this step's keys and values go, in the order of the blocks.
    writes: Vec<Write>,
}

/// Consecutive rows of a step that go to consecutive slots of one block.
struct Write {
    block: BlockId,
    first_slot: usize,
    rows: Range<usize>,
}

impl Cache {
    pub fn new(shape: AttentionShape) -> Self {
        Self { shape, arena: Arena::default(), blocks: Vec::new(), writes: Vec::new() }
    }

    fn page_bytes(&self) -> usize {
        page_len(self.shape.head_size) * PAGE_TOKENS * LANES * self.shape.kv.bytes()
    }

    /// What one head has in one layer of a block.
    fn head_bytes(&self) -> usize {
        PAGES_PER_BLOCK * self.page_bytes()
    }

    fn layer_bytes(&self) -> usize {
        self.shape.kv_heads * self.head_bytes()
    }

    pub fn prepare(&mut self, cpu: &Cpu, step: &Step) -> Result<()> {
        let head_bytes = self.head_bytes();
        let layer_bytes = self.layer_bytes();
        let highest = step.spans.iter().flat_map(|span| &span.blocks).max();
        while highest.is_some_and(|&id| id >= self.blocks.len()) {
            self.blocks.push(self.arena.take(self.shape.layers * layer_bytes)?);
        }
        for copy in &step.copies {
            let filled = copy.tokens.div_ceil(PAGE_TOKENS) * self.page_bytes();
            let [from, to] = self.blocks.get_disjoint_mut([copy.from, copy.to]).expect("a copy joins two blocks");
            let layers = from.get::<u8>().chunks(layer_bytes).zip(to.get_mut::<u8>().chunks_mut(layer_bytes));
            cpu.pool.for_each(layers, |(from, to)| {
                for (from, to) in from.chunks(head_bytes).zip(to.chunks_mut(head_bytes)) {
                    to[..filled].copy_from_slice(&from[..filled]);
                }
            });
        }

        self.writes.clear();
        for span in &step.spans {
            let mut row = span.rows.start;
            while row < span.rows.end {
                let position = span.start + row - span.rows.start;
                let first_slot = position % BLOCK_TOKENS;
                let rows = row..span.rows.end.min(row + BLOCK_TOKENS - first_slot);
                row = rows.end;
                self.writes.push(Write { block: span.blocks[position / BLOCK_TOKENS], first_slot, rows });
            }
        }
        self.writes.sort_by_key(|write| write.block);
        Ok(())
    }

    /// Lets the tasks of a product store this step's keys and values for one layer.
    pub fn writer(&mut self, layer: usize) -> Writer<'_> {
        let head_bytes = self.head_bytes();
        let layer_bytes = self.layer_bytes();
        let mut heads = Vec::with_capacity(self.writes.len() * self.shape.kv_heads);
        let mut blocks = self.blocks.iter_mut();
        let mut next_id = 0;
        for write in &self.writes {
            let block = blocks.nth(write.block - next_id).expect("a step writes each block once");
            heads.extend(block.get_mut()[layer * layer_bytes..][..layer_bytes].chunks_mut(head_bytes).map(Mutex::new));
            next_id = write.block + 1;
        }
        Writer { shape: self.shape, writes: &self.writes, heads }
    }

    /// The pages of one head that hold a span's first `positions`.
    pub fn pages<'a, T: Entry>(
        &'a self,
        span: &'a Span,
        layer: usize,
        head: usize,
        positions: usize,
    ) -> impl Iterator<Item = Page<'a, T>> + use<'a, T> {
        let strips = page_len(self.shape.head_size);
        let first_page = (layer * self.shape.kv_heads + head) * PAGES_PER_BLOCK;
        (0..positions.div_ceil(PAGE_TOKENS)).map(move |page| {
            let block = self.blocks[span.blocks[page / PAGES_PER_BLOCK]].get();
            &block[(first_page + page % PAGES_PER_BLOCK) * strips..][..strips]
        })
    }
}

pub struct Writer<'a> {
    shape: AttentionShape,
    writes: &'a [Write],
    /// By write, then head. One task has a head's keys and another its values, so each has a lock.
    heads: Vec<Mutex<&'a mut [u8]>>,
}

impl Writer<'_> {
    /// Stores the rows of `window`, which is one head of the keys or of the values.
    #[inline(always)]
    pub fn store<S: Simd>(&self, s: S, window: &mut Window, head: usize, is_key: bool) {
        match self.shape.kv {
            KvFormat::F32 => self.store_as::<S, f32>(s, window, head, is_key),
            KvFormat::F16 => self.store_as::<S, half::f16>(s, window, head, is_key),
        }
    }

    #[inline(always)]
    fn store_as<S: Simd, T: Entry>(&self, s: S, window: &mut Window, head: usize, is_key: bool) {
        let strips = page_len(self.shape.head_size);
        for (write, heads) in self.writes.iter().zip(self.heads.chunks(self.shape.kv_heads)) {
            let rows = write.rows.start.max(window.rows().start)..write.rows.end.min(window.rows().end);
            if rows.is_empty() {
                continue;
            }
            let mut bytes = heads[head].lock();
            let pages: &mut [Strip<T>] = bytemuck::cast_slice_mut(&mut bytes);
            for row in rows {
                let slot = write.first_slot + row - write.rows.start;
                let page = &mut pages[slot / PAGE_TOKENS * strips..][..strips];
                attention::store(s, page, slot % PAGE_TOKENS, window.row(row), is_key);
            }
        }
    }
}
