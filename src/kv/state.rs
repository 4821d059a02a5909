//! The *running state* of a model with recurrent layers: all that those layers remember of a sequence.
//!
//! Keys and values can be cut at any token, but a state stands for exactly the tokens that went into it. So a sequence
//! can go back only to a length at which its state was saved. A state takes a fixed number of the pool's blocks, and is
//! shared, evicted and counted as they are.
//!
//! ```text
//!  tokens   0        64       128      170 171 172 173
//!           ├────────┼────────┼────────┼───┼───┼───┤
//!                snapshot  snapshot    └ guesses ┘ running
//! ```
//!
//! A *snapshot* is a state that the prefix cache can find. The states before guesses belong to the sequence's table,
//! until it knows which guesses were right.

use std::ops::Range;

use super::allocator::Reason;
use super::prefix::Prefix;
use super::table::{Held, State};
use super::{BLOCK_TOKENS, BlockId, BlockPool, BlockTable, PromptMarks};

/// A sequence needs its running state, and one that it may go back to or that it shares with another.
pub(super) const STATES_PER_SEQUENCE: usize = 2;
/// Snapshots are this far apart where they are densest.
const SNAPSHOT_TOKENS: usize = 2 * BLOCK_TOKENS;
/// The end of a chat's prompt opens the reply, and a template may write that differently in the next turn.
const REWRITTEN_TOKENS: usize = 16;

/// Where a step finds one sequence's state, and where it leaves it.
#[derive(Debug, Default)]
pub struct Transition {
    /// `None` at the start of a sequence, where the state is all zeros.
    pub from: Option<State>,
    /// Each with the length of the sequence at which it is saved, ascending. The last is the step's end, and may be `from`.
    pub saves: Vec<(usize, State)>,
}

impl BlockPool {
    /// Notes the lengths to which the table may be cut back after its coming steps, and lets go of the states that were
    /// saved for earlier cuts.
    pub fn expect_cuts(&mut self, table: &mut BlockTable, cuts: Range<usize>) {
        table.cuts = cuts;
        let mut saved_at = table.states.iter().map(|state| state.tokens);
        let fallback = table.first_cut().and_then(|cut| saved_at.rfind(|&tokens| tokens <= cut));
        let is_stale = |state: &mut Held| state.tokens != table.cached && Some(state.tokens) != fallback;
        table.states.extract_if(.., is_stale).for_each(|state| self.let_go_of(&state));
    }

    /// Called once a step has run. Until then no block of a state that it uses may be given to another.
    pub fn end_step(&mut self) {
        std::mem::take(&mut self.pinned).iter().for_each(|state| self.let_go_of(state));
    }

    /// The blocks that the table's states cannot do without in a step that ends at `tokens`.
    pub(super) fn needed_for_states(&self, table: &BlockTable, tokens: usize) -> usize {
        let states = usize::from(!self.may_overwrite(table)) + usize::from(table.first_cut_within(tokens).is_some());
        states * self.groups.state_blocks
    }

    pub(super) fn lacking_for_states(&self, table: &BlockTable) -> usize {
        let own = table.states.iter().filter(|state| !self.blocks.is_shared(state.blocks[0])).count();
        STATES_PER_SEQUENCE.saturating_sub(own) * self.groups.state_blocks
    }

    /// Whether a step may write over the table's running state.
    fn may_overwrite(&self, table: &BlockTable) -> bool {
        let is_free = |state: &Held| !self.blocks.is_shared(state.blocks[0]) && table.first_cut() != Some(state.tokens);
        table.states.last().is_some_and(is_free)
    }

    /// Plans the table's states on its way to `end`. Without a `prompt` it takes no snapshots.
    pub(super) fn advance_state(
        &mut self,
        table: &mut BlockTable,
        end: usize,
        prompt: Option<PromptMarks>,
        reserved: usize,
    ) -> Transition {
        if !self.groups.have_a_state() {
            return Transition::default();
        }
        let mut spare = self.available().saturating_sub(self.needed_for_states(table, end) + reserved);
        let may_overwrite = self.may_overwrite(table);
        let running = table.states.pop();
        let mut transition = Transition { from: running.as_ref().map(|state| state.blocks.clone()), saves: Vec::new() };
        let mut overwritten = None;
        if let Some(state) = running {
            if may_overwrite && !self.spend_on(table, state.tokens, state.reason, &mut spare) {
                state.blocks.iter().for_each(|&id| self.blocks.index.forget(id));
                overwritten = Some(state.blocks);
            } else {
                self.keep(table, state);
            }
        }

        for tokens in table.cached + 1..=end {
            let reason = prompt.map_or(Reason::Spent, |prompt| self.snapshot_reason(tokens, prompt));
            let is_needed = tokens == end || table.first_cut() == Some(tokens);
            if !is_needed && !self.spend_on(table, tokens, reason, &mut spare) {
                continue;
            }
            let new_blocks = || (0..self.groups.state_blocks).map(|_| self.blocks.take()).collect();
            let blocks: State = overwritten.take_if(|_| tokens == end).unwrap_or_else(new_blocks);
            if reason != Reason::Spent {
                let prefix = table.prefixes[tokens / BLOCK_TOKENS - 1];
                self.snapshot_parts().zip(&*blocks).for_each(|(part, &id)| self.blocks.publish((prefix, part), id));
            }
            transition.saves.push((tokens, blocks.clone()));
            let state = Held { tokens, blocks, reason };
            if tokens == end { table.states.push(state) } else { self.keep(table, state) }
        }
        transition
    }

    /// Says whether a state that the table could do without is worth its blocks, and if so takes them from `spare`.
    fn spend_on(&self, table: &BlockTable, tokens: usize, reason: Reason, spare: &mut usize) -> bool {
        let size = self.groups.state_blocks;
        let passed_in_step = || size * self.pinned.iter().filter(|state| state.reason == Reason::Passed).count();
        // Only the snapshot of a branch point may evict another such.
        let protected = self.blocks.kept_for_branch_points();
        let is_worth_it = match reason {
            Reason::BranchPoint => *spare >= size,
            _ if table.cuts.contains(&tokens) => *spare >= size + protected,
            // It also leaves room for the next branch point.
            Reason::Passed => *spare >= 2 * size + protected && passed_in_step() + size <= self.blocks.limits.passed,
            Reason::Spent | Reason::SequenceEnded => false,
        };
        *spare -= if is_worth_it { size } else { 0 };
        is_worth_it
    }

    /// Holds a state that is not the running one: in the table if that may go back to it, and else until the step ends.
    fn keep(&mut self, table: &mut BlockTable, state: Held) {
        if table.cuts.contains(&state.tokens) { table.states.push(state) } else { self.pinned.push(state) }
    }

    /// The points from which a later prompt is likeliest to go on. A cache that retains prompts expects a next turn.
    pub(super) fn branch_points(&self, prompt: PromptMarks) -> impl Iterator<Item = usize> {
        let expects_next_turn = self.groups.have_a_state() && self.blocks.limits.retained > 0;
        let before_reply = expects_next_turn.then(|| prompt.tokens.saturating_sub(REWRITTEN_TOKENS));
        before_reply.into_iter().chain([prompt.branch_point])
    }

    /// Why a snapshot after so many tokens would be kept. It is `Spent` if none should be taken.
    ///
    /// Within a long prompt they thin out towards its start, so that a prompt which parts from it recomputes only a
    /// fraction more than its own new tokens. The more of them the cache keeps, the later they thin out.
    fn snapshot_reason(&self, tokens: usize, prompt: PromptMarks) -> Reason {
        if !tokens.is_multiple_of(BLOCK_TOKENS) {
            return Reason::Spent;
        }
        if self.branch_points(prompt).any(|point| point / BLOCK_TOKENS == tokens / BLOCK_TOKENS) {
            return Reason::BranchPoint;
        }
        let density = (self.blocks.limits.passed / self.groups.state_blocks / 8).max(1);
        let spacing = (prompt.tokens.saturating_sub(tokens) / density).next_power_of_two().max(SNAPSHOT_TOKENS);
        if tokens.is_multiple_of(spacing) { Reason::Passed } else { Reason::Spent }
    }

    /// In the prefix cache, the blocks of a snapshot count as further groups of layers.
    fn snapshot_parts(&self) -> Range<usize> {
        self.groups.windows.len()..self.groups.windows.len() + self.groups.state_blocks
    }

    /// `None` if any of them is gone. A model without a state needs none, and so always finds them.
    pub(super) fn snapshot_blocks(&self, prefix: Prefix) -> Option<Vec<BlockId>> {
        self.snapshot_parts().map(|part| self.blocks.index.find((prefix, part))).collect()
    }

    /// The snapshot after the last of these blocks. That a sequence goes on from it makes it a branch point.
    pub(super) fn snapshot_at(&self, prefixes: &[Prefix]) -> Option<Held> {
        let blocks = self.snapshot_blocks(*prefixes.last()?).filter(|blocks| !blocks.is_empty())?;
        Some(Held { tokens: prefixes.len() * BLOCK_TOKENS, blocks: blocks.into(), reason: Reason::BranchPoint })
    }

    pub(super) fn let_go_of(&mut self, state: &Held) {
        state.blocks.iter().for_each(|&id| self.blocks.let_go(id, state.reason));
    }
}
