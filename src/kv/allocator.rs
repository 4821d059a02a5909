//! Counts the holders of each block, and chooses which block to hand out next.
//!
//! A block that nobody holds stays findable until its memory is needed. The pool grows to remember such blocks only as
//! far as its [`Limits`] say.

use std::collections::BTreeMap;

use super::BlockId;
use super::prefix::{Content, PrefixIndex};

/// Each is a number of blocks.
#[derive(Clone, Copy)]
pub struct Limits {
    pub capacity: usize,
    /// While the pool has fewer blocks than this, it makes a new one rather than evict one that a sequence ended with.
    pub retained: usize,
    /// The most blocks that stay findable after their sequence has moved past them, for each of the two [reasons](Reason)
    /// to keep them. They come on top of `retained`.
    pub passed: usize,
    pub at_branch_points: usize,
}

/// Why a sequence lets go of a block.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reason {
    SequenceEnded,
    /// The block has left a window or is part of a snapshot, and another prompt may start with its tokens.
    Passed,
    /// The same, at a point from which another prompt has gone on differently, or is likely to.
    BranchPoint,
    /// Nobody is likely to ask for it again.
    Spent,
}

#[derive(Default)]
struct Block {
    holders: usize,
    released_at: u64,
}

pub struct Allocator {
    pub limits: Limits,
    pub index: PrefixIndex,
    blocks: Vec<Block>,
    /// Unheld blocks that nobody can ask for again.
    blank: Vec<BlockId>,
    /// Unheld blocks that sequences ended with and that the index can still find, oldest first.
    remembered: BTreeMap<u64, BlockId>,
    /// The same for blocks that their sequences have moved past.
    passed: BTreeMap<u64, BlockId>,
    at_branch_points: BTreeMap<u64, BlockId>,
    releases: u64,
}

impl Allocator {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            index: PrefixIndex::default(),
            blocks: Vec::new(),
            blank: Vec::new(),
            remembered: BTreeMap::new(),
            passed: BTreeMap::new(),
            at_branch_points: BTreeMap::new(),
            releases: 0,
        }
    }

    pub fn in_use(&self) -> usize {
        self.blocks.len() - self.blank.len() - self.remembered.len() - self.left_behind()
    }

    fn left_behind(&self) -> usize {
        self.passed.len() + self.at_branch_points.len()
    }

    /// How many unheld blocks are kept for branch points. They are the last to be evicted.
    pub fn kept_for_branch_points(&self) -> usize {
        self.at_branch_points.len()
    }

    pub fn is_shared(&self, id: BlockId) -> bool {
        self.blocks[id].holders > 1
    }

    pub fn hold(&mut self, id: BlockId) {
        let block = &mut self.blocks[id];
        if block.holders == 0 {
            self.remembered.remove(&block.released_at);
            self.passed.remove(&block.released_at);
            self.at_branch_points.remove(&block.released_at);
        }
        block.holders += 1;
    }

    pub fn let_go(&mut self, id: BlockId, reason: Reason) {
        let block = &mut self.blocks[id];
        block.holders -= 1;
        if block.holders > 0 {
            return;
        }
        self.releases += 1;
        block.released_at = self.releases;
        let (kept, most) = match reason {
            Reason::SequenceEnded => (&mut self.remembered, usize::MAX),
            Reason::Passed => (&mut self.passed, self.limits.passed),
            Reason::BranchPoint => (&mut self.at_branch_points, self.limits.at_branch_points),
            Reason::Spent => return self.erase(id),
        };
        if !self.index.holds(id) {
            return self.erase(id);
        }
        kept.insert(self.releases, id);
        if kept.len() > most
            && let Some((_, oldest)) = kept.pop_first()
        {
            self.erase(oldest);
        }
    }

    /// Makes a held block findable. It takes the place of any other with the same content, which is likely to go sooner.
    pub fn publish(&mut self, content: Content, id: BlockId) {
        if let Some(earlier) = self.index.find(content) {
            // Holding it for a moment takes it off the list that it may be on.
            self.hold(earlier);
            self.index.forget(earlier);
            self.let_go(earlier, Reason::SequenceEnded);
        }
        self.index.publish(content, id);
    }

    fn erase(&mut self, id: BlockId) {
        self.index.forget(id);
        self.blank.push(id);
    }

    /// Fewer than `capacity` blocks must be in use.
    pub fn take(&mut self) -> BlockId {
        let is_full = self.blocks.len() >= self.limits.capacity;
        let mut unheld = self.blank.pop();
        if unheld.is_none() && (is_full || self.blocks.len() - self.left_behind() >= self.limits.retained) {
            unheld = self.remembered.pop_first().map(|(_, oldest)| oldest);
        }
        if unheld.is_none() && is_full {
            unheld = self.passed.pop_first().or_else(|| self.at_branch_points.pop_first()).map(|(_, oldest)| oldest);
        }
        let id = unheld.unwrap_or_else(|| {
            self.blocks.push(Block::default());
            self.blocks.len() - 1
        });
        self.index.forget(id);
        self.blocks[id].holders = 1;
        id
    }
}
