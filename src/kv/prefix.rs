//! Finds a full block by its tokens and everything before them.

use std::collections::HashMap;

use super::{BLOCK_TOKENS, BlockId};

/// Stands for one run of tokens from the start of a sequence. It is a cryptographic hash, so no prompt can be made to
/// collide with another, and a block can be found even when the blocks before it are gone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Prefix([u8; 32]);

impl Prefix {
    /// The same tokens have other keys in a long sequence, so the two kinds start from different values.
    pub fn empty(is_long: bool) -> Self {
        Self([is_long.into(); 32])
    }

    pub fn followed_by(self, tokens: &[u32; BLOCK_TOKENS]) -> Self {
        Self(blake3::keyed_hash(&self.0, bytemuck::cast_slice(tokens)).into())
    }
}

/// The tokens up to a block's end, and its group of layers.
pub type Content = (Prefix, usize);

#[derive(Default)]
pub struct PrefixIndex {
    by_content: HashMap<Content, BlockId>,
    by_block: HashMap<BlockId, Content>,
}

impl PrefixIndex {
    pub fn find(&self, content: Content) -> Option<BlockId> {
        self.by_content.get(&content).copied()
    }

    /// Neither the content nor the block may be in the index.
    pub fn publish(&mut self, content: Content, block: BlockId) {
        self.by_content.insert(content, block);
        self.by_block.insert(block, content);
    }

    pub fn holds(&self, block: BlockId) -> bool {
        self.by_block.contains_key(&block)
    }

    pub fn forget(&mut self, block: BlockId) {
        if let Some(content) = self.by_block.remove(&block) {
            self.by_content.remove(&content);
        }
    }
}
