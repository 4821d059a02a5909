//! Bans the end tokens until the output is long enough.

use std::sync::Arc;

use super::{CUT, Effect, Sampler, Stage};
use crate::decode::{Context, Filter, Plan, Settings};
use crate::error::Result;

pub const SAMPLER: Sampler = Sampler { resolve, start };

fn resolve(given: &Settings, effective: &mut Settings) -> Result<()> {
    effective.min_tokens = given.min_tokens.filter(|&tokens| tokens > 0);
    Ok(())
}

fn start(plan: &Plan) -> Option<Stage> {
    let filter = MinTokens { count: plan.settings.min_tokens?, end_tokens: Arc::clone(&plan.end_tokens) };
    Effect::Lowers(plan.end_tokens.to_vec()).of(filter)
}

#[derive(Clone)]
struct MinTokens {
    count: usize,
    end_tokens: Arc<[u32]>,
}

impl Filter for MinTokens {
    fn name(&self) -> &str {
        "min_tokens"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        if context.generated().len() < self.count {
            self.end_tokens.iter().for_each(|&token| logits[token as usize] = CUT);
        }
        Ok(())
    }
}
