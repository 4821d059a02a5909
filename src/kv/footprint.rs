//! How many blocks a request can come to hold.

use super::{BLOCK_TOKENS, LayerGroups};

/// The most that one request must have in the cache at once.
#[derive(Debug, Clone, Copy)]
pub struct Footprint {
    pub sequences: usize,
    /// Of each sequence.
    pub tokens: usize,
    /// The first of those, which all its sequences have in common.
    pub shared_tokens: usize,
}

impl Footprint {
    /// Without a cache that lasts from step to step, nothing is shared.
    pub fn sharing(self, shares: bool) -> Self {
        Self { shared_tokens: if shares { self.shared_tokens } else { 0 }, ..self }
    }

    /// Those that are sure to be held only once. Under a window or with a running state none is: a sequence that was
    /// preempted cannot borrow the prompt from a sibling that has moved on.
    pub fn shared_blocks(self, groups: &LayerGroups) -> usize {
        let in_full_blocks = self.shared_tokens - self.shared_tokens % BLOCK_TOKENS;
        if groups.can_be_cut_anywhere() { groups.blocks_for(in_full_blocks) } else { 0 }
    }

    pub fn blocks(self, groups: &LayerGroups) -> usize {
        let shared = self.shared_blocks(groups);
        shared + self.sequences * (groups.blocks_for(self.tokens) - shared)
    }
}

/// The blocks that a cache may have, and the layers that use them.
#[derive(Clone, Copy)]
pub struct Budget<'a> {
    pub blocks: usize,
    pub groups: &'a LayerGroups,
}

impl Budget<'_> {
    pub const UNLIMITED: Budget<'static> = Budget {
        blocks: usize::MAX,
        groups: &LayerGroups { windows: Vec::new(), longrope_switch: None, state_blocks: 0 },
    };

    /// The most tokens that each of so many sequences can have. It is never less than the full blocks that they share.
    pub fn longest(self, sequences: usize, shared_tokens: usize) -> usize {
        const MORE_THAN_ANY_CONTEXT: usize = 1 << 30;
        let (mut fitting, mut too_many) = (shared_tokens / BLOCK_TOKENS, MORE_THAN_ANY_CONTEXT / BLOCK_TOKENS);
        while fitting + 1 < too_many {
            let middle = fitting.midpoint(too_many);
            let footprint = Footprint { sequences, tokens: middle * BLOCK_TOKENS, shared_tokens };
            *if footprint.blocks(self.groups) <= self.blocks { &mut fitting } else { &mut too_many } = middle;
        }
        fitting * BLOCK_TOKENS
    }
}
