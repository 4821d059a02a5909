//! One request in the engine: its strategy, and the blocks of its sequences.

use super::stopwatch::Stopwatch;
use super::{GroupId, Slot};
use crate::decode::{Event, Report, Strategy, common_length};
use crate::error::Result;
use crate::kv::{BLOCK_TOKENS, BlockPool, BlockTable, Footprint, PromptMarks};

pub struct Request {
    pub id: Slot,
    pub group: GroupId,
    pub strategy: Box<dyn Strategy>,
    /// One for each of the strategy's sequences.
    pub tables: Vec<BlockTable>,
    pub footprint: Footprint,
    pub prompt: PromptMarks,
    /// The steps in which it was the oldest request, and yet held no block.
    pub steps_without_room: usize,
    pub stopwatch: Stopwatch,
}

/// The indexes of a request and of one of its sequences.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Owner {
    pub request: usize,
    pub sequence: usize,
}

/// Some tokens, and the blocks in which they are cached.
#[derive(Default)]
pub struct Kept {
    pub tokens: Vec<u32>,
    pub table: BlockTable,
}

impl Request {
    /// How many more blocks a sequence needs for all its tokens, apart from those that it can borrow from the first.
    pub fn lacks(&self, sequence: usize, blocks: &BlockPool) -> usize {
        let (need, table) = (self.strategy.need(sequence), &self.tables[sequence]);
        if need.is_waiting() || table.cached() == need.tokens.len() {
            return 0;
        }
        let shared = if sequence == 0 { 0 } else { self.footprint.shared_blocks(blocks.groups()) };
        blocks.lacks(table, need.tokens.len()) - shared.saturating_sub(blocks.groups().blocks_for(table.cached()))
    }

    /// Gives back the blocks that no later step will read.
    pub fn drop_stale_blocks(&mut self, blocks: &mut BlockPool) {
        for (sequence, table) in self.tables.iter_mut().enumerate() {
            let need = self.strategy.need(sequence);
            if !need.is_waiting() {
                blocks.restart_at_longrope_switch(table, need.logits_from);
            }
            blocks.slide(table, self.prompt);
            blocks.expect_cuts(table, self.strategy.cuts(sequence));
        }
    }

    /// A sequence that lost its blocks takes the prompt's from a sibling, so that they are never held twice.
    pub fn catch_up(&mut self, sequence: usize, blocks: &mut BlockPool) {
        let shared_blocks = self.footprint.shared_blocks(blocks.groups());
        let shared = |table: &&BlockTable| shared_blocks.min(table.cached() / BLOCK_TOKENS);
        let own = &self.tables[sequence];
        let is_ahead = |table: &&BlockTable| shared(table) > shared(&own) && table.is_long() == own.is_long();
        if shared(&own) < shared_blocks
            && let Some(ahead) = self.tables.iter().filter(is_ahead).max_by_key(shared)
        {
            let borrowed = blocks.fork(ahead, shared(&ahead) * BLOCK_TOKENS);
            blocks.release(&mut std::mem::replace(&mut self.tables[sequence], borrowed));
        }
    }

    /// Gives each sequence that goes on its parent's blocks. After an error there is none.
    pub fn advance(&mut self, blocks: &mut BlockPool, keep_cache: bool, events: &mut Vec<(Slot, Event)>) -> Result<()> {
        let mut report = Report::default();
        let parents = self.strategy.advance(&mut report);
        report.drafts.iter().for_each(|draft| self.stopwatch.count_draft(draft.drafted, draft.accepted));
        events.extend(report.events.into_iter().map(|event| (self.id, event)));
        let inherit = |(child, &parent): (usize, &usize)| {
            blocks.fork(&self.tables[parent], if keep_cache { self.strategy.need(child).logits_from } else { 0 })
        };
        let children = parents.iter().flatten().enumerate().map(inherit).collect();
        std::mem::replace(&mut self.tables, children).iter_mut().for_each(|table| blocks.release(table));
        parents.map(drop)
    }

    /// Shares what its first sequence has cached.
    pub fn keep(&self, blocks: &mut BlockPool) -> Kept {
        let tokens = self.strategy.need(0).tokens.to_vec();
        Kept { table: blocks.fork(&self.tables[0], tokens.len()), tokens }
    }

    /// Starts from as much of `kept` as its prompt has in common with it.
    pub fn inherit(&mut self, kept: Kept, blocks: &mut BlockPool) {
        let need = self.strategy.need(0);
        let common = common_length(&kept.tokens, &need.tokens[..need.logits_from]);
        self.tables[0] = blocks.fork(&kept.table, common);
        blocks.restart_at_longrope_switch(&mut self.tables[0], need.logits_from);
        let cached = self.tables[0].cached();
        self.stopwatch.count(cached..cached);
        kept.release(blocks);
    }
}

impl Kept {
    pub fn release(mut self, blocks: &mut BlockPool) {
        blocks.release(&mut self.table);
    }
}
