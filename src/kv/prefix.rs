//! Finds a full block by its tokens and everything before them. Keys are compared whole, so there are no collisions.

use std::collections::HashMap;

use super::{BLOCK_TOKENS, BlockId};

/// Stands for one exact run of tokens from the start of a sequence. Never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PrefixId(u64);

type Key = (Option<PrefixId>, [u32; BLOCK_TOKENS]);

#[derive(Default)]
pub struct PrefixIndex {
    by_content: HashMap<Key, (PrefixId, BlockId)>,
    by_block: HashMap<BlockId, Key>,
    published: u64,
}

impl PrefixIndex {
    pub fn find(&self, before: Option<PrefixId>, tokens: &[u32; BLOCK_TOKENS]) -> Option<BlockId> {
        self.by_content.get(&(before, *tokens)).map(|&(_, block)| block)
    }

    /// If another block already has this content, that one stays the findable one.
    pub fn publish(&mut self, before: Option<PrefixId>, tokens: &[u32; BLOCK_TOKENS], block: BlockId) -> PrefixId {
        let key = (before, *tokens);
        let entry = self.by_content.entry(key).or_insert_with(|| {
            self.published += 1;
            self.by_block.insert(block, key);
            (PrefixId(self.published), block)
        });
        entry.0
    }

    pub fn holds(&self, block: BlockId) -> bool {
        self.by_block.contains_key(&block)
    }

    pub fn forget(&mut self, block: BlockId) {
        if let Some(key) = self.by_block.remove(&block) {
            self.by_content.remove(&key);
        }
    }
}
