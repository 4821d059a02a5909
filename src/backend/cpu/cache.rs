//! The keys and values of every block.
//!
//! A block is one region, laid out by the layers of its group, then key-value head, then page. Or it holds part of a
//! running state.

use std::collections::BTreeSet;
use std::ops::Range;

use parking_lot::Mutex;

use super::states::States;
use crate::backend::{CacheLayer, CacheShape, KvFormat, KvShape, StateLayer};
use crate::error::Result;
use crate::kernels::Cpu;
use crate::kernels::attention::{self, Entry, PAGE_TOKENS, Page, Strip, page_len};
use crate::kernels::memory::{Arena, Region};
use crate::kernels::simd::{LANES, Simd};
use crate::kernels::window::Window;
use crate::kv::{BLOCK_TOKENS, BlockCopy, BlockId};
use crate::step::{Span, Step};

const PAGES_PER_BLOCK: usize = BLOCK_TOKENS / PAGE_TOKENS;

pub struct Cache {
    pub kv: KvFormat,
    lanes: usize,
    lane_bytes: usize,
    state_values_per_lane: usize,
    arena: Arena,
    blocks: Vec<Region>,
    /// For each group of layers, where this step's keys and values go, in the order of the blocks.
    writes: Vec<Vec<Write>>,
    /// The bytes of a page, if all layers have the same.
    page_bytes: Option<usize>,
}

/// Consecutive rows of a step that go to consecutive slots of one block.
struct Write {
    block: BlockId,
    first_slot: usize,
    rows: Range<usize>,
}

fn page_bytes(layer: &CacheLayer, kv: KvFormat) -> usize {
    page_len(layer.shape.head_size) * PAGE_TOKENS * LANES * kv.bytes()
}

/// Lends several blocks at once. Their ids must be ascending, with none twice.
fn blocks_mut(blocks: &mut [Region], ids: impl Iterator<Item = BlockId>) -> impl Iterator<Item = &mut Region> {
    let mut blocks = blocks.iter_mut();
    let mut next_id = 0;
    ids.map(move |id| {
        let block = blocks.nth(id - next_id).expect("the step's blocks exist");
        next_id = id + 1;
        block
    })
}

impl Cache {
    pub fn new(shape: &CacheShape) -> Self {
        let page_bytes = |layer| page_bytes(layer, shape.kv);
        let layer_bytes = shape.layers.iter().map(|layer| layer.shape.kv_heads * PAGES_PER_BLOCK * page_bytes(layer));
        let first = page_bytes(&shape.layers[0]);
        Self {
            kv: shape.kv,
            lanes: shape.lanes,
            lane_bytes: layer_bytes.max().unwrap_or(0),
            state_values_per_lane: shape.state_values_per_lane(),
            arena: Arena::default(),
            blocks: Vec::new(),
            writes: shape.groups.windows.iter().map(|_| Vec::new()).collect(),
            page_bytes: shape.layers.iter().all(|layer| page_bytes(layer) == first).then_some(first),
        }
    }

    pub fn prepare(&mut self, cpu: &Cpu, step: &Step) -> Result<()> {
        for _ in self.blocks.len()..step.blocks_needed() {
            self.blocks.push(self.arena.take(self.lanes * self.lane_bytes)?);
        }
        step.copies.iter().for_each(|copy| self.copy(cpu, copy));

        for (group, writes) in self.writes.iter_mut().enumerate() {
            writes.clear();
            for span in &step.spans {
                let mut row = span.rows.start;
                while row < span.rows.end {
                    let position = span.start + row - span.rows.start;
                    let first_slot = position % BLOCK_TOKENS;
                    let rows = row..span.rows.end.min(row + BLOCK_TOKENS - first_slot);
                    row = rows.end;
                    writes.push(Write { block: span.blocks[group].at(position), first_slot, rows });
                }
            }
            writes.sort_by_key(|write| write.block);
        }
        Ok(())
    }

    /// Copies the pages that are in use. If the layers' pages differ in size, it copies all of them.
    fn copy(&mut self, cpu: &Cpu, copy: &BlockCopy) {
        let (head_bytes, filled) = match self.page_bytes {
            Some(page) => (PAGES_PER_BLOCK * page, copy.tokens.div_ceil(PAGE_TOKENS) * page),
            None => (self.lane_bytes, self.lane_bytes),
        };
        let [from, to] = self.blocks.get_disjoint_mut([copy.from, copy.to]).expect("a copy joins two blocks");
        let lanes = from.get::<u8>().chunks(self.lane_bytes).zip(to.get_mut::<u8>().chunks_mut(self.lane_bytes));
        cpu.pool.for_each(lanes, |(from, to)| {
            for (from, to) in from.chunks(head_bytes).zip(to.chunks_mut(head_bytes)) {
                to[..filled].copy_from_slice(&from[..filled]);
            }
        });
    }

    /// Lets the tasks of a product store this step's keys and values for one layer.
    pub fn writer(&mut self, layer: CacheLayer) -> Writer<'_> {
        let head_bytes = PAGES_PER_BLOCK * page_bytes(&layer, self.kv);
        let writes = &self.writes[layer.group];
        let mut heads = Vec::with_capacity(writes.len() * layer.shape.kv_heads);
        for block in blocks_mut(&mut self.blocks, writes.iter().map(|write| write.block)) {
            let lane = &mut block.get_mut()[layer.lane * self.lane_bytes..];
            heads.extend(lane.chunks_mut(head_bytes).take(layer.shape.kv_heads).map(Mutex::new));
        }
        Writer { kv: self.kv, shape: layer.shape, writes, heads }
    }

    /// Lets tasks read and write one layer's part of the states that this step uses.
    pub fn states(&mut self, step: &Step, layer: &StateLayer) -> States<'_> {
        let len = self.state_values_per_lane;
        let in_layer = layer.values.start / len..layer.values.end.div_ceil(len);
        let states = step.spans.iter().flat_map(Span::states);
        let ids: BTreeSet<_> = states.flat_map(|state| &state[in_layer.clone()]).copied().collect();
        let first = layer.lane * self.lane_bytes / size_of::<f32>();
        let lanes = blocks_mut(&mut self.blocks, ids.iter().copied()).map(|block| &mut block.get_mut()[first..][..len]);
        States::new(ids.iter().copied().zip(lanes), len)
    }

    /// The pages of one head that hold these positions of a span.
    pub fn pages<'a, T: Entry>(
        &'a self,
        span: &'a Span,
        layer: CacheLayer,
        head: usize,
        positions: Range<usize>,
    ) -> impl Iterator<Item = Page<'a, T>> + use<'a, T> {
        let strips = page_len(layer.shape.head_size);
        let first_strip = layer.lane * self.lane_bytes / size_of::<Strip<T>>() + head * PAGES_PER_BLOCK * strips;
        (positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS)).map(move |page| {
            let block = self.blocks[span.blocks[layer.group].at(page * PAGE_TOKENS)].get();
            &block[first_strip + page % PAGES_PER_BLOCK * strips..][..strips]
        })
    }
}

pub struct Writer<'a> {
    kv: KvFormat,
    shape: KvShape,
    writes: &'a [Write],
    /// By write, then head. One task has a head's keys and another its values, so each has a lock.
    heads: Vec<Mutex<&'a mut [u8]>>,
}

impl Writer<'_> {
    /// Stores the rows of `window`, which is one head of the keys or of the values.
    #[inline(always)]
    pub fn store<S: Simd>(&self, s: S, window: &mut Window, head: usize, is_key: bool) {
        match self.kv {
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
