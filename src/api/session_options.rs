//! How a session batches its requests, and what it keeps of them.

use crate::engine::EngineOptions;
use crate::runtime::Runtime;

/// Short steps let the user interrupt a long prompt.
const CONVERSATION_STEP_TOKENS: usize = 256;

/// Options for [`Model::session_with`](crate::Model::session_with). On the CPU they change speed and memory, never a result.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SessionOptions {
    batch_size: usize,
    prefix_cache: PrefixCache,
}

/// How much a session keeps of its requests, so that a later prompt with the same start need not compute that again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PrefixCache {
    /// Nothing is reused.
    Off,
    /// What fits in the memory that the running requests have needed anyway. It suits a batch job.
    #[default]
    Lean,
    /// The cache grows towards [`Model::cache_size`](crate::Model::cache_size) before anything is evicted. It suits a
    /// server.
    Retained,
    /// As `Retained`, for a chat: requests run one at a time, and each goes on from the last one's very last token.
    Conversation,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self { batch_size: 32, prefix_cache: PrefixCache::default() }
    }
}

impl SessionOptions {
    /// How many requests run together, which is at least 1. The default is 32. The others wait, and a free place goes
    /// to the oldest of the [group](crate::Prepared::group) that has the fewest running.
    pub fn batch_size(self, requests: usize) -> Self {
        Self { batch_size: requests.max(1), ..self }
    }

    /// How much is kept for later prompts.
    pub fn prefix_cache(self, prefix_cache: PrefixCache) -> Self {
        Self { prefix_cache, ..self }
    }

    pub(super) fn most_running(&self) -> usize {
        if self.prefix_cache == PrefixCache::Conversation { 1 } else { self.batch_size }
    }

    pub(super) fn for_engine(&self, runtime: &Runtime) -> EngineOptions {
        let lean = EngineOptions::default().with_room_for(self.most_running());
        match self.prefix_cache {
            PrefixCache::Off => EngineOptions { prefix_cache: false, ..lean },
            PrefixCache::Lean => lean,
            PrefixCache::Retained => EngineOptions { retained_bytes: runtime.retained_cache_bytes(), ..lean },
            PrefixCache::Conversation => EngineOptions {
                retained_bytes: runtime.retained_cache_bytes(),
                hand_over: true,
                step_tokens: CONVERSATION_STEP_TOKENS,
                ..lean
            },
        }
    }
}
