//! Which cache blocks belong to which sequence. Integers only: the backend holds the keys and values.
//!
//! Blocks are reference-counted. A fork copies block ids, and a sequence that must write into a shared block gets a
//! copy of it first. A full block can be found again by its tokens, which is the prefix cache. A sequence has a run of
//! blocks for each [group of layers](LayerGroups), and all of them come from one pool. So do the blocks of a
//! [running state](state).

mod allocator;
mod footprint;
mod groups;
mod prefix;
mod state;
mod table;

pub use allocator::Limits;
use allocator::{Allocator, Reason};
pub use footprint::{Budget, Footprint};
pub use groups::{LayerGroups, Window, first_visible};
use groups::{first_kept, most_held};
use prefix::Prefix;
pub use state::Transition;
use table::Held;
pub use table::{BlockRun, BlockTable, State};

pub const BLOCK_TOKENS: usize = 32;

pub type BlockId = usize;

pub fn blocks_for(tokens: usize) -> usize {
    tokens.div_ceil(BLOCK_TOKENS)
}

/// The first `tokens` entries of `from` must be copied to `to` before anything is written there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BlockCopy {
    pub from: BlockId,
    pub to: BlockId,
    pub tokens: usize,
}

/// The places in a sequence from which a later prompt is likely to go on.
#[derive(Debug, Clone, Copy, Default)]
pub struct PromptMarks {
    /// The length of its prompt.
    pub tokens: usize,
    /// How many tokens it has in common with the prompt before or after it.
    pub branch_point: usize,
}

/// What a step must do for a table that has grown, besides storing the new keys and values.
#[derive(Debug, Default)]
pub struct Growth {
    pub copies: Vec<BlockCopy>,
    pub state: Transition,
}

/// What the prefix cache has of a sequence's next tokens.
#[derive(Default)]
struct Found {
    /// One for each block after the table's full ones, up to the last from which the sequence can go on.
    prefixes: Vec<Prefix>,
    /// How many tokens have their keys and values. This reaches beyond `prefixes` where a snapshot is missing.
    tokens_with_keys: usize,
}

pub struct BlockPool {
    groups: LayerGroups,
    blocks: Allocator,
    has_prefix_cache: bool,
    /// The states that the coming step reads or writes, and that no table holds for it.
    pinned: Vec<Held>,
}

impl BlockPool {
    pub fn new(groups: LayerGroups, limits: Limits, has_prefix_cache: bool) -> Self {
        Self { groups, blocks: Allocator::new(limits), has_prefix_cache, pinned: Vec::new() }
    }

    pub fn groups(&self) -> &LayerGroups {
        &self.groups
    }

    pub fn capacity(&self) -> usize {
        self.blocks.limits.capacity
    }

    pub fn in_use(&self) -> usize {
        self.blocks.in_use()
    }

    pub fn available(&self) -> usize {
        self.capacity() - self.in_use()
    }

    /// How many blocks [`extend`](Self::extend) takes to hold `tokens` tokens.
    pub fn needed(&self, table: &BlockTable, tokens: usize) -> usize {
        let new = (blocks_for(tokens) - blocks_for(table.cached)) * self.groups.windows.len();
        new + self.shared_tails(table) + self.needed_for_states(table, tokens)
    }

    /// How many more blocks a table must hold at once on its way to `tokens`, if it may take several steps.
    pub fn lacks(&self, table: &BlockTable, tokens: usize) -> usize {
        let lacking = self.groups.windows.iter().enumerate().map(|(group, &window)| {
            let held = table.held(group);
            (blocks_for(tokens) - held.start).min(most_held(window)).saturating_sub(held.len())
        });
        lacking.sum::<usize>() + self.shared_tails(table) + self.lacking_for_states(table)
    }

    /// How far towards `tokens` a table should grow in one step, when `free` blocks are to be had. A window's blocks come
    /// back after each step, so shorter steps need fewer. So does a step that ends before any guess, since it
    /// saves no state to roll back to.
    pub fn step_end(&self, table: &BlockTable, tokens: usize, free: usize) -> usize {
        let mut end = self.groups.longrope_switch.filter(|_| !table.is_long).map_or(tokens, |short| short.min(tokens));
        let least = table.cached + BLOCK_TOKENS;
        while self.groups.have_a_window() && end > least && self.needed(table, end) > free {
            end = least.max(end - BLOCK_TOKENS);
        }
        let is_short = || self.needed(table, end) + self.blocks.kept_for_branch_points() > free;
        table.first_cut_within(end).filter(|_| self.groups.have_a_state() && is_short()).unwrap_or(end)
    }

    /// Empties the table if the logits at `position` need the other set of LongRoPE's frequencies than its keys have.
    pub fn restart_at_longrope_switch(&mut self, table: &mut BlockTable, position: usize) {
        let is_long = self.groups.longrope_switch.is_some_and(|short| position >= short);
        if table.is_long != is_long {
            self.release(table);
            table.is_long = is_long;
        }
    }

    /// Gives back the blocks that have left their windows. No step may still have to read them.
    pub fn slide(&mut self, table: &mut BlockTable, prompt: PromptMarks) {
        let mut left = Vec::new();
        for (run, &window) in table.runs.iter_mut().zip(&self.groups.windows) {
            let count = first_kept(window, table.cached).saturating_sub(run.first);
            left.extend((run.first..).zip(run.ids.drain(..count)).map(|(block, id)| (block, id, window)));
            run.first += count;
        }
        left.sort_unstable();
        for (block, id, window) in left {
            let is_in_window_at = |point: usize| (first_kept(window, point)..point / BLOCK_TOKENS).contains(&block);
            let reason = match block {
                _ if self.branch_points(prompt).any(is_in_window_at) => Reason::BranchPoint,
                // A snapshot within the output is of use only together with the window before it.
                _ if block * BLOCK_TOKENS < prompt.tokens || self.groups.have_a_state() => Reason::Passed,
                _ => Reason::Spent,
            };
            self.blocks.let_go(id, reason);
        }
    }

    /// Takes over the full blocks that already hold the next of `tokens`. They may replace a partly filled last block.
    pub fn reuse_prefix(&mut self, table: &mut BlockTable, tokens: &[u32]) {
        let found = self.findable(table, tokens).prefixes;
        if found.is_empty() {
            return;
        }
        let own = table.prefixes.len();
        let prefixes = [&table.prefixes[..], &found].concat();
        let cached = prefixes.len() * BLOCK_TOKENS;
        let run = |(group, &window): (usize, &Window)| {
            let id = |block: usize| match block < own {
                true => table.runs[group].at(block * BLOCK_TOKENS),
                false => self.blocks.index.find((prefixes[block], group)).expect("it was findable"),
            };
            let first = first_kept(window, cached);
            BlockRun { first, ids: (first..prefixes.len()).map(id).collect() }
        };
        let runs = self.groups.windows.iter().enumerate().map(run).collect();
        let states = self.snapshot_at(&prefixes).into_iter().collect();
        let longer = self.hold(BlockTable { runs, prefixes, cached, states, cuts: table.cuts.clone(), ..*table });
        self.release(&mut std::mem::replace(table, longer));
    }

    /// How many of the first `tokens` a new sequence would find in the cache.
    pub fn findable_tokens(&self, tokens: &[u32]) -> usize {
        self.findable(&BlockTable::default(), tokens).prefixes.len() * BLOCK_TOKENS
    }

    /// How many of the first `tokens` have their keys and values in the cache, with or without a snapshot after them.
    pub fn tokens_with_keys(&self, tokens: &[u32]) -> usize {
        self.findable(&BlockTable::default(), tokens).tokens_with_keys
    }

    /// A sequence can go on from the end of a block if every group has its keys up to there. A group with a window
    /// needs only the blocks within it. A model with a running state also needs a snapshot at that place.
    fn findable(&self, table: &BlockTable, tokens: &[u32]) -> Found {
        let own = table.cached / BLOCK_TOKENS;
        if !self.has_prefix_cache || own >= tokens.len() / BLOCK_TOKENS {
            return Found::default();
        }
        let windows = &self.groups.windows;
        // For each group, the block from which there is no gap.
        let mut unbroken_from: Vec<_> = (0..windows.len()).map(|group| table.held(group).start).collect();
        let (mut prefixes, mut usable, mut with_keys) = (Vec::new(), 0, 0);
        let mut prefix = table.last_prefix();
        'blocks: for (block, content) in tokens.as_chunks().0.iter().enumerate().skip(own) {
            prefix = prefix.followed_by(content);
            prefixes.push(prefix);
            for group in (0..windows.len()).filter(|&group| self.blocks.index.find((prefix, group)).is_none()) {
                match windows[group] {
                    Some(_) => unbroken_from[group] = block + 1,
                    None => break 'blocks,
                }
            }
            let end = (block + 1) * BLOCK_TOKENS;
            if windows.iter().zip(&unbroken_from).all(|(&window, &from)| from <= first_kept(window, end)) {
                with_keys = end;
                if self.snapshot_blocks(prefix).is_some() {
                    usable = prefixes.len();
                }
            }
        }
        prefixes.truncate(usable);
        Found { prefixes, tokens_with_keys: with_keys }
    }

    /// Makes room for all of `tokens`, which the next forward pass will write. The blocks that this fills can be
    /// reused at once, even within that pass: each layer stores all its keys before any is read.
    ///
    /// Snapshots and other states that it could do without are saved only if that leaves `reserved` blocks.
    pub fn extend(&mut self, table: &mut BlockTable, tokens: &[u32], prompt: PromptMarks, reserved: usize) -> Growth {
        let copies = self.add_blocks(table, tokens.len());
        if self.has_prefix_cache {
            for (block, content) in tokens.as_chunks().0.iter().enumerate().skip(table.prefixes.len()) {
                let prefix = table.last_prefix().followed_by(content);
                table.prefixes.push(prefix);
                for (group, run) in table.runs.iter().enumerate() {
                    self.blocks.publish((prefix, group), run.at(block * BLOCK_TOKENS));
                }
            }
        }
        let state = self.advance_state(table, tokens.len(), self.has_prefix_cache.then_some(prompt), reserved);
        table.cached = tokens.len();
        Growth { copies, state }
    }

    /// As [`extend`](Self::extend), but the prefix cache will not find the blocks.
    pub fn extend_privately(&mut self, table: &mut BlockTable, tokens: usize) -> Growth {
        let growth =
            Growth { copies: self.add_blocks(table, tokens), state: self.advance_state(table, tokens, None, 0) };
        table.cached = tokens;
        growth
    }

    fn add_blocks(&mut self, table: &mut BlockTable, tokens: usize) -> Vec<BlockCopy> {
        assert!(self.needed(table, tokens) <= self.available(), "the caller checks for room first");
        table.runs.resize_with(self.groups.windows.len(), BlockRun::default);
        let mut copies = Vec::new();
        let in_tail = table.cached % BLOCK_TOKENS;
        for run in &mut table.runs {
            if let Some(tail) = run.ids.last_mut().filter(|_| in_tail > 0) {
                if self.blocks.is_shared(*tail) {
                    let from = std::mem::replace(tail, self.blocks.take());
                    self.blocks.let_go(from, Reason::SequenceEnded);
                    copies.push(BlockCopy { from, to: *tail, tokens: in_tail });
                }
                // A block that was filled with wrong guesses is about to lose the contents that it is known by.
                self.blocks.index.forget(*tail);
            }
            run.ids.resize_with(blocks_for(tokens) - run.first, || self.blocks.take());
        }
        copies
    }

    /// Keeps what a [`fork`](Self::fork) would.
    pub fn truncate(&mut self, table: &mut BlockTable, tokens: usize) {
        let shorter = self.fork(table, tokens);
        self.release(&mut std::mem::replace(table, shorter));
    }

    /// Shares at most the table's first `tokens`, and none if a window has moved too far to go on from there. With a
    /// running state, it ends at the last state that the table holds within them.
    pub fn fork(&mut self, table: &BlockTable, tokens: usize) -> BlockTable {
        let mut fork = BlockTable { cached: table.cached.min(tokens), ..table.clone() };
        if self.groups.have_a_state() {
            fork.states.retain(|state| state.tokens <= tokens);
            fork.cached = fork.states.last().map_or(0, |state| state.tokens);
        }
        fork.prefixes.truncate(fork.cached / BLOCK_TOKENS);
        for (run, &window) in fork.runs.iter_mut().zip(&self.groups.windows) {
            if run.first * BLOCK_TOKENS > first_visible(window, fork.cached) {
                return BlockTable::default();
            }
            run.ids.truncate(blocks_for(fork.cached) - run.first);
        }
        self.hold(fork)
    }

    /// Empties the table. Its last blocks are the first to be forgotten, since they are useless without the rest.
    pub fn release(&mut self, table: &mut BlockTable) {
        while table.runs.iter().any(|run| !run.ids.is_empty()) {
            let last = table.runs.iter_mut().filter_map(|run| run.ids.pop());
            last.for_each(|id| self.blocks.let_go(id, Reason::SequenceEnded));
        }
        table.states.drain(..).for_each(|state| self.let_go_of(&state));
        *table = BlockTable { is_long: table.is_long, cuts: table.cuts.clone(), ..BlockTable::default() };
    }

    fn hold(&mut self, table: BlockTable) -> BlockTable {
        let of_states = table.states.iter().flat_map(|state| &*state.blocks);
        table.runs.iter().flat_map(BlockRun::ids).chain(of_states).for_each(|&id| self.blocks.hold(id));
        table
    }

    /// How many of the table's last blocks must be copied before it writes into them.
    fn shared_tails(&self, table: &BlockTable) -> usize {
        let tails = table.runs.iter().filter_map(|run| run.ids.last());
        tails.filter(|&&id| !table.cached.is_multiple_of(BLOCK_TOKENS) && self.blocks.is_shared(id)).count()
    }
}
