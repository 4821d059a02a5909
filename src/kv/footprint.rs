//! How many blocks a request can come to hold.

use super::{BLOCK_TOKENS, blocks_for};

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
    /// The longest sequences that fit in `blocks`.
    pub fn filling(blocks: usize, sequences: usize, shared_tokens: usize) -> Self {
        let shared = shared_tokens / BLOCK_TOKENS;
        let tokens = (shared + blocks.saturating_sub(shared) / sequences).saturating_mul(BLOCK_TOKENS);
        Self { sequences, tokens, shared_tokens }
    }

    /// Without a cache that lasts from step to step, nothing is shared.
    pub fn sharing(self, shares: bool) -> Self {
        Self { shared_tokens: if shares { self.shared_tokens } else { 0 }, ..self }
    }

    /// Those that are held only once.
    pub fn shared_blocks(self) -> usize {
        self.shared_tokens / BLOCK_TOKENS
    }

    pub fn blocks(self) -> usize {
        self.shared_blocks() + self.sequences * (blocks_for(self.tokens) - self.shared_blocks())
    }
}
