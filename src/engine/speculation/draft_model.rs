//! Another model as a guesser. It has a KV cache of its own, and reads a prompt only when its first guess is wanted.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::estimates::Accuracy;
use super::guesser::CheaperModel;
use super::{EngineParts, SampleId, Sequence};
use crate::backend::Logits;
use crate::decode::common_length;
use crate::engine::EngineOptions;
use crate::engine::request::Kept;
use crate::error::Result;
use crate::kv::{BlockPool, PromptMarks};
use crate::model::{Forward, Network};
use crate::step::Step;

/// It catches up by at most this many tokens between two steps, so that the text keeps coming.
const STEP_TOKENS: usize = 64;

pub struct DraftModel {
    network: Arc<dyn Network>,
    forward: Forward,
    blocks: BlockPool,
    /// What it has read of each sample, wrong guesses included.
    cached: HashMap<SampleId, Kept>,
}

impl DraftModel {
    pub fn new(network: &Arc<dyn Network>, cache_bytes: usize) -> Self {
        let cache = &network.shape().cache;
        let limits = EngineOptions { cache_bytes, ..EngineOptions::default() }.limits(cache);
        Self {
            network: Arc::clone(network),
            forward: Arc::clone(network).start(limits.capacity),
            blocks: BlockPool::new(cache.groups.clone(), limits, true),
            cached: HashMap::new(),
        }
    }
}

impl CheaperModel for DraftModel {
    const ACCURACY: Accuracy = Accuracy::OF_DRAFT_MODEL;

    fn release_finished(&mut self, sequences: &[Sequence]) {
        let live: HashSet<_> = sequences.iter().map(|sequence| sequence.id).collect();
        self.cached.extract_if(|id, _| !live.contains(id)).for_each(|(_, kept)| kept.release(&mut self.blocks));
    }

    fn unread(&self, sequence: &Sequence) -> usize {
        let tokens = sequence.draft.tokens();
        let own = self.cached.get(&sequence.id).map_or(0, |kept| common_length(&kept.tokens, tokens));
        (tokens.len() - own.max(self.blocks.findable_tokens(tokens))).max(1)
    }

    fn read(&mut self, sequence: &mut Sequence, step: &mut Step, _: &mut EngineParts) -> bool {
        let (tokens, shape, blocks) = (sequence.draft.tokens(), self.network.shape(), &mut self.blocks);
        if tokens.len() > shape.context || tokens.iter().any(|&token| token as usize >= shape.vocabulary) {
            return false;
        }
        let Kept { tokens: read, table } = self.cached.entry(sequence.id).or_default();
        let before_last = &tokens[..tokens.len() - 1];
        blocks.truncate(table, common_length(read, before_last));
        blocks.restart_at_longrope_switch(table, before_last.len());
        if sequence.draft.guesses() == 0 {
            // A window must not move past a guess, which may have to be taken back.
            blocks.slide(table, PromptMarks::default());
            blocks.expect_cuts(table, tokens.len()..usize::MAX);
        }
        blocks.reuse_prefix(table, before_last);

        let start = table.cached();
        let end = blocks.step_end(table, tokens.len().min(start + STEP_TOKENS), blocks.available());
        let has_room = blocks.lacks(table, tokens.len()).max(blocks.needed(table, end)) <= blocks.available();
        if has_room {
            let growth = blocks.extend(table, &tokens[..end], PromptMarks { tokens: tokens.len(), branch_point: 0 }, 0);
            step.push(&tokens[start..end], table, growth, usize::from(end == tokens.len()));
        }
        tokens[..table.cached()].clone_into(read);
        table.cached() == tokens.len()
    }

    fn forward(&mut self, step: &Step, _: &mut EngineParts) -> Result<Logits> {
        (self.forward)(step).inspect(|_| self.blocks.end_step())
    }
}
