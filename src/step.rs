//! What one forward pass must compute. The tokens of all sequences lie end to end, with no padding.

use std::collections::HashSet;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::kv::{BlockCopy, BlockId, BlockRun, BlockTable, Growth, State, Transition};

#[derive(Debug, Default)]
pub struct Step {
    pub tokens: Vec<u32>,
    /// Each token's position in its own sequence.
    pub positions: Vec<u32>,
    /// One for each sequence, in the order of their rows.
    pub spans: Vec<Span>,
    /// The rows whose logits are wanted, ascending.
    pub logit_rows: Vec<usize>,
    /// One for each of the `logit_rows`, if none of them needs all its logits.
    pub shortlists: Option<Vec<Shortlist>>,
    /// To be made, in order, before the pass.
    pub copies: Vec<BlockCopy>,
    /// The model's narrow copy runs it, so its logits, keys and values are only near the right ones.
    pub is_for_narrow_copy: bool,
}

/// Says which of a row's logits can affect the choice.
///
/// Take the `count` highest logits of the tokens that are not demoted. Every logit that reaches the lowest of those must
/// be right, and any other may be anything below it.
#[derive(Debug, Clone)]
pub struct Shortlist {
    pub count: usize,
    /// The tokens whose logits may be lowered before the choice, in any order. No logit is ever raised.
    pub demoted: Vec<u32>,
    /// If set, the tokens outside it do not count, and their logits may be anything.
    pub mask: Option<LazyMask>,
}

impl Shortlist {
    pub fn new(count: usize, demoted: Vec<u32>) -> Self {
        Self { count, demoted, mask: None }
    }
}

/// Sets the logits of the tokens that a grammar rules out to minus infinity. Finding those takes work, so it is left to a
/// backend that can gain by it.
#[derive(Clone)]
pub struct LazyMask(pub Arc<ApplyMask>);

type ApplyMask = dyn Fn(&mut [f32]) + Send + Sync;

impl fmt::Debug for LazyMask {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("LazyMask")
    }
}

/// Consecutive tokens of one sequence.
#[derive(Debug)]
pub struct Span {
    pub rows: Range<usize>,
    /// The position of the first of them. The cache holds all earlier ones that they attend to.
    pub start: usize,
    /// The sequence's blocks for each group of layers, with room for these tokens.
    pub blocks: Vec<BlockRun>,
    /// Whether LongRoPE treats the sequence as a long one.
    pub is_long: bool,
    /// It is empty for a model without a running state.
    pub state: Transition,
}

impl Span {
    /// Its rows in runs, each with the state to save after it.
    pub fn runs_between_saves(&self) -> impl Iterator<Item = (Range<usize>, &State)> {
        let mut first = self.rows.start;
        self.state.saves.iter().map(move |(tokens, state)| {
            let end = self.rows.start + tokens - self.start;
            (std::mem::replace(&mut first, end)..end, state)
        })
    }

    /// The states that it reads or writes.
    pub fn states(&self) -> impl Iterator<Item = &State> {
        self.state.from.iter().chain(self.state.saves.iter().map(|(_, state)| state))
    }
}

impl Step {
    /// The blocks of each span, for one group of layers after another.
    pub fn block_ids(&self) -> impl Iterator<Item = BlockId> {
        self.spans.iter().flat_map(|span| &span.blocks).flat_map(BlockRun::ids).copied()
    }

    /// How many blocks a cache must have for this step.
    pub fn blocks_needed(&self) -> usize {
        let of_states = self.spans.iter().flat_map(Span::states).flat_map(|state| state.iter().copied());
        self.block_ids().chain(of_states).max().map_or(0, |highest| highest + 1)
    }

    /// The spans in *waves*, which a recurrent layer must take in order. A span that starts from a snapshot of this very
    /// step is in a later wave than the one that takes it.
    pub fn waves(&self) -> Vec<&[Span]> {
        let (mut waves, mut first, mut saved) = (Vec::new(), 0, HashSet::new());
        for (index, Span { state, .. }) in self.spans.iter().enumerate() {
            if state.from.as_ref().is_some_and(|from| saved.contains(&from[0])) {
                waves.push(&self.spans[std::mem::replace(&mut first, index)..index]);
                saved.clear();
            }
            saved.extend(state.saves.iter().map(|(_, blocks)| blocks[0]));
        }
        waves.push(&self.spans[first..]);
        waves
    }

    /// Adds the `tokens` by which `table` has just grown, and asks for the logits of the last `logits` of them.
    pub fn push(&mut self, tokens: &[u32], table: &BlockTable, Growth { copies, state }: Growth, logits: usize) {
        self.copies.extend(copies);
        let start = table.cached() - tokens.len();
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend(tokens);
        self.positions.extend((start as u32..).take(tokens.len()));
        self.logit_rows.extend(rows.end - logits..rows.end);
        self.spans.push(Span { rows, start, blocks: table.runs().to_vec(), is_long: table.is_long(), state });
    }
}
