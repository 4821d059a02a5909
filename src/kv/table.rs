//! The blocks of one sequence.

use std::ops::Range;
use std::sync::Arc;

use super::allocator::Reason;
use super::prefix::Prefix;
use super::{BLOCK_TOKENS, BlockId};

#[derive(Debug, Clone, Default)]
pub struct BlockTable {
    /// One for each group of layers, or none while the table is empty.
    pub(super) runs: Vec<BlockRun>,
    /// One for each full block, if there is a prefix cache.
    pub(super) prefixes: Vec<Prefix>,
    pub(super) cached: usize,
    pub(super) is_long: bool,
    /// Its running states, earliest first. The last is the one after all `cached` tokens.
    pub(super) states: Vec<Held>,
    /// The lengths to which it may be cut back.
    pub(super) cuts: Range<usize>,
}

/// The consecutive blocks that a sequence holds for one group of layers.
#[derive(Debug, Clone, Default)]
pub struct BlockRun {
    /// How many earlier blocks have left the window.
    pub(super) first: usize,
    pub(super) ids: Vec<BlockId>,
}

/// The blocks that hold one running state, in order.
pub type State = Arc<[BlockId]>;

/// A state whose blocks count one more holder.
#[derive(Debug, Clone)]
pub(super) struct Held {
    /// How many tokens went into it.
    pub tokens: usize,
    pub blocks: State,
    /// How it is kept once nobody holds it. It is `Spent` unless it is a snapshot.
    pub reason: Reason,
}

impl BlockTable {
    pub fn runs(&self) -> &[BlockRun] {
        &self.runs
    }

    /// How many of the sequence's tokens have been computed.
    pub fn cached(&self) -> usize {
        self.cached
    }

    /// Whether its keys are those of a sequence past [`LayerGroups::longrope_switch`](super::LayerGroups::longrope_switch).
    pub fn is_long(&self) -> bool {
        self.is_long
    }

    /// Which of the sequence's blocks a group holds.
    pub(super) fn held(&self, group: usize) -> Range<usize> {
        self.runs.get(group).map_or(0..0, |run| run.first..run.first + run.ids.len())
    }

    /// The shortest length to which it may be cut back.
    pub(super) fn first_cut(&self) -> Option<usize> {
        self.cuts.clone().next()
    }

    /// That length, if growing to `tokens` goes past it.
    pub(super) fn first_cut_within(&self, tokens: usize) -> Option<usize> {
        self.first_cut().filter(|&cut| self.cached < cut && cut < tokens)
    }

    pub(super) fn last_prefix(&self) -> Prefix {
        self.prefixes.last().copied().unwrap_or_else(|| Prefix::empty(self.is_long))
    }
}

impl BlockRun {
    pub fn ids(&self) -> &[BlockId] {
        &self.ids
    }

    /// Which of the sequence's blocks the first id stands for.
    pub fn first(&self) -> usize {
        self.first
    }

    /// The block that holds a position.
    pub fn at(&self, position: usize) -> BlockId {
        self.ids[position / BLOCK_TOKENS - self.first]
    }
}
