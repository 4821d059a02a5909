//! How an engine schedules its steps, and how much it keeps for later prompts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Guessers;
use crate::backend::CacheShape;
use crate::kv::{Limits, blocks_for};

/// Under a sliding window, a prompt can reuse the one before it if they part within this many tokens of that one's end.
const BRANCHING_TOKENS: usize = 512;
/// Even a cache that retains nothing keeps the snapshots of this many branch points, and this much of other snapshots.
const LEAST_BRANCH_POINTS: usize = 16;
const LEAST_SNAPSHOT_BYTES: usize = 64 << 20;

/// The time since some fixed moment.
pub type Clock = Arc<dyn Fn() -> Duration + Send + Sync>;

#[derive(Clone)]
pub struct EngineOptions {
    pub cache_bytes: usize,
    /// The most tokens in one forward pass, which bounds the activations' memory.
    pub step_tokens: usize,
    /// The most rows of logits in one forward pass.
    pub step_logits: usize,
    pub prefix_cache: bool,
    /// How far the cache may grow, within its budget, to keep the prefixes of finished requests. At 0 it keeps them only
    /// until their blocks are needed, so its memory is that of the requests that run together.
    pub retained_bytes: usize,
    /// Without it, every step computes each sequence from its start.
    pub keep_cache: bool,
    /// No request decodes while another has yet to read its prompt, so that the two phases can be timed apart.
    pub prefill_first: bool,
    /// No sequence is computed past this many tokens, so that a benchmark can fill the cache before it starts timing.
    pub pause_at: usize,
    /// For a conversation, whose requests come one at a time: each starts from the last one's cache, to the token.
    pub hand_over: bool,
    pub guessers: Guessers,
    pub clock: Clock,
}

impl Default for EngineOptions {
    fn default() -> Self {
        let origin = Instant::now();
        Self {
            cache_bytes: usize::MAX,
            step_tokens: 512,
            step_logits: 128,
            prefix_cache: true,
            retained_bytes: 0,
            keep_cache: true,
            prefill_first: false,
            pause_at: usize::MAX,
            hand_over: false,
            guessers: Guessers::default(),
            clock: Arc::new(move || origin.elapsed()),
        }
    }
}

impl EngineOptions {
    /// Lets one step take a token of each of so many sequences.
    pub fn with_room_for(self, sequences: usize) -> Self {
        Self { step_tokens: self.step_tokens.max(sequences), step_logits: self.step_logits.max(sequences), ..self }
    }

    pub(super) fn limits(&self, cache: &CacheShape) -> Limits {
        let (groups, block_bytes) = (&cache.groups, cache.bytes_per_block());
        let capacity = self.cache_bytes / block_bytes;
        let retained = capacity.min(self.retained_bytes / block_bytes);
        // A later prompt can go on only from a point whose whole window is still there.
        let windows_and = |more: usize| groups.windows.iter().flatten().map(|window| blocks_for(window + more)).sum();
        let (of_a_prompt, of_a_point): (usize, usize) = (windows_and(BRANCHING_TOKENS), windows_and(0));
        if !groups.have_a_state() {
            // One conversation has no use for more than those, and its memory should level off.
            let for_many_users = if self.hand_over { 0 } else { retained / 4 };
            let [passed, at_branch_points] = [of_a_prompt, of_a_point].map(|least| least.max(for_many_users));
            return Limits { capacity, retained, passed, at_branch_points };
        }
        // Keys and values are of no use without a snapshot after them, so branch points may take much of the cache.
        let for_branch_points = retained / if self.hand_over { 4 } else { 2 };
        let point = groups.state_blocks + of_a_point;
        let points = (for_branch_points / point).max(LEAST_BRANCH_POINTS).min(capacity / 2 / point).max(2);
        let for_others = (retained / 8).max(LEAST_SNAPSHOT_BYTES / block_bytes).min(capacity / 4);
        let others = (for_others / groups.state_blocks).max(2);
        Limits {
            capacity,
            retained,
            passed: of_a_prompt + others * groups.state_blocks,
            at_branch_points: points * point,
        }
    }
}
