//! Makes the steps of one sequence by hand, without an engine.

use nextok::internal::kv::{BlockPool, BlockTable, LayerGroups, Limits};
use nextok::internal::step::Step;

pub struct Sequence {
    pool: BlockPool,
    table: BlockTable,
    tokens: Vec<u32>,
}

impl Sequence {
    pub fn new(groups: &LayerGroups) -> Self {
        let limits = Limits { capacity: usize::MAX, retained: 0, passed: 0, at_branch_points: 0 };
        Self { pool: BlockPool::new(groups.clone(), limits, false), table: BlockTable::default(), tokens: Vec::new() }
    }

    /// The step that adds `tokens`, and asks for the logits of the last `logits` of them.
    pub fn step(&mut self, tokens: &[u32], logits: usize) -> Step {
        self.tokens.extend(tokens);
        self.pool.restart_at_longrope_switch(&mut self.table, self.tokens.len() - 1);
        self.pool.slide(&mut self.table, Default::default());
        let start = self.table.cached();
        let growth = self.pool.extend(&mut self.table, &self.tokens, Default::default(), 0);
        let mut step = Step::default();
        step.push(&self.tokens[start..], &self.table, growth, logits);
        step
    }
}
