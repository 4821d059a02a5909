//! Bans each token that would complete a run of tokens which has occurred before.

use super::{CUT, Effect, Sampler, Stage};
use crate::decode::{Context, Filter, Plan, Settings};
use crate::error::Result;

pub const SAMPLER: Sampler = Sampler { resolve, start };

fn resolve(given: &Settings, effective: &mut Settings) -> Result<()> {
    effective.no_repeat_ngram = given.no_repeat_ngram.filter(|&size| size > 0);
    Ok(())
}

fn start(plan: &Plan) -> Option<Stage> {
    Effect::OnHistory { only_lowers: true }.of(NoRepeatNgram(plan.settings.no_repeat_ngram?))
}

#[derive(Clone)]
struct NoRepeatNgram(usize);

impl Filter for NoRepeatNgram {
    fn name(&self) -> &str {
        "no_repeat_ngram"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        for (&last, start) in context.tokens().windows(self.0).filter_map(<[u32]>::split_last) {
            if context.tokens().ends_with(start) {
                logits[last as usize] = CUT;
            }
        }
        Ok(())
    }
}
