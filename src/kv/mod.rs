//! Which cache blocks belong to which sequence. Integers only: the backend holds the keys and values.
//!
//! Blocks are reference-counted. A fork copies block ids, and a sequence that must write into a shared block gets a
//! copy of it first. A full block can be found again by its tokens, which is the prefix cache. A block that nobody
//! holds stays findable until its memory is needed. The pool grows to remember such blocks only as far as it is told to.

mod footprint;
mod prefix;

use std::collections::BTreeMap;

pub use footprint::Footprint;
use prefix::{PrefixId, PrefixIndex};

pub const BLOCK_TOKENS: usize = 32;

pub type BlockId = usize;

pub fn blocks_for(tokens: usize) -> usize {
    tokens.div_ceil(BLOCK_TOKENS)
}

/// The blocks of one sequence, and how many of its tokens they hold.
#[derive(Debug, Default)]
pub struct BlockTable {
    blocks: Vec<BlockId>,
    cached: usize,
}

impl BlockTable {
    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    pub fn cached(&self) -> usize {
        self.cached
    }
}

/// The first `tokens` entries of `from` must be copied to `to` before anything is written there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BlockCopy {
    pub from: BlockId,
    pub to: BlockId,
    pub tokens: usize,
}

#[derive(Default)]
struct Block {
    holders: usize,
    /// Set once the block is full: names every token up to its end.
    prefix: Option<PrefixId>,
    released_at: u64,
}

pub struct BlockPool {
    capacity: usize,
    /// While the pool has fewer blocks than this, it makes a new one rather than evict one that can still be found.
    retained: usize,
    blocks: Vec<Block>,
    /// Unheld blocks that nobody can ask for again.
    blank: Vec<BlockId>,
    /// Unheld blocks that the index can still find, oldest first.
    remembered: BTreeMap<u64, BlockId>,
    releases: u64,
    index: Option<PrefixIndex>,
}

impl BlockPool {
    pub fn new(capacity: usize, prefix_cache: bool, retained: usize) -> Self {
        Self {
            capacity,
            retained: retained.min(capacity),
            blocks: Vec::new(),
            blank: Vec::new(),
            remembered: BTreeMap::new(),
            releases: 0,
            index: prefix_cache.then(PrefixIndex::default),
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn in_use(&self) -> usize {
        self.blocks.len() - self.blank.len() - self.remembered.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.in_use()
    }

    /// How many blocks [`extend`](Self::extend) takes to hold `tokens` tokens.
    pub fn needed(&self, table: &BlockTable, tokens: usize) -> usize {
        blocks_for(tokens) - table.blocks.len() + usize::from(self.shared_tail(table).is_some())
    }

    /// Takes over the full blocks that already hold the next of `tokens`. One may replace a partly filled last block.
    pub fn reuse_prefix(&mut self, table: &mut BlockTable, tokens: &[u32]) {
        while let full = table.cached / BLOCK_TOKENS
            && let Some(next) = tokens.get(full * BLOCK_TOKENS..).and_then(<[u32]>::first_chunk)
            && let Some(index) = &self.index
            && let Some(id) = index.find(self.prefix_before(table, full), next)
        {
            self.hold(id);
            table.blocks.splice(full.., [id]).for_each(|partial| self.unhold(partial));
            table.cached = (full + 1) * BLOCK_TOKENS;
        }
    }

    /// Makes room for all of `tokens`, which the next forward pass will write. The blocks that this fills can be
    /// reused at once, even within that pass: each layer stores all its keys before any is read.
    pub fn extend(&mut self, table: &mut BlockTable, tokens: &[u32]) -> Option<BlockCopy> {
        assert!(self.needed(table, tokens.len()) <= self.available(), "the scheduler checks for room first");
        let copy = self.shared_tail(table).map(|from| {
            let to = self.take();
            self.blocks[from].holders -= 1;
            table.blocks[table.cached / BLOCK_TOKENS] = to;
            BlockCopy { from, to, tokens: table.cached % BLOCK_TOKENS }
        });
        // A block that was filled with wrong guesses is about to lose the contents that it is known by.
        if let (Some(index), Some(&tail)) = (&mut self.index, table.blocks.get(table.cached / BLOCK_TOKENS)) {
            index.forget(tail);
        }
        table.blocks.resize_with(blocks_for(tokens.len()), || self.take());
        for (at, content) in tokens.as_chunks().0.iter().enumerate().skip(table.cached / BLOCK_TOKENS) {
            let (before, id) = (self.prefix_before(table, at), table.blocks[at]);
            self.blocks[id].prefix = self.index.as_mut().map(|index| index.publish(before, content, id));
        }
        table.cached = tokens.len();
        copy
    }

    /// Shares at most the table's first `tokens`.
    pub fn fork(&mut self, table: &BlockTable, tokens: usize) -> BlockTable {
        let cached = table.cached.min(tokens);
        let blocks = table.blocks[..blocks_for(cached)].to_vec();
        blocks.iter().for_each(|&id| self.hold(id));
        BlockTable { blocks, cached }
    }

    /// Empties the table. Its last blocks are the first to be forgotten, since they are useless without the rest.
    pub fn release(&mut self, table: &mut BlockTable) {
        table.cached = 0;
        table.blocks.drain(..).rev().for_each(|id| self.unhold(id));
    }

    fn shared_tail(&self, table: &BlockTable) -> Option<BlockId> {
        let &last = table.blocks.last()?;
        (!table.cached.is_multiple_of(BLOCK_TOKENS) && self.blocks[last].holders > 1).then_some(last)
    }

    fn prefix_before(&self, table: &BlockTable, block: usize) -> Option<PrefixId> {
        self.blocks[table.blocks[block.checked_sub(1)?]].prefix
    }

    fn hold(&mut self, id: BlockId) {
        let block = &mut self.blocks[id];
        if block.holders == 0 {
            self.remembered.remove(&block.released_at);
        }
        block.holders += 1;
    }

    fn unhold(&mut self, id: BlockId) {
        let block = &mut self.blocks[id];
        block.holders -= 1;
        if block.holders > 0 {
            return;
        }
        if self.index.as_ref().is_some_and(|index| index.holds(id)) {
            self.releases += 1;
            block.released_at = self.releases;
            self.remembered.insert(self.releases, id);
        } else {
            self.blank.push(id);
        }
    }

    fn take(&mut self) -> BlockId {
        let mut unheld = self.blank.pop();
        if unheld.is_none() && self.blocks.len() >= self.retained {
            unheld = self.remembered.pop_first().map(|(_, oldest)| oldest);
        }
        let id = unheld.unwrap_or_else(|| {
            self.blocks.push(Block::default());
            self.blocks.len() - 1
        });
        if let Some(index) = &mut self.index {
            index.forget(id);
        }
        self.blocks[id] = Block { holders: 1, ..Block::default() };
        id
    }
}
