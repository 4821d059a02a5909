//! Keeps the k best tokens.

use super::{CUT, Effect, Sampler, Stage, within};
use crate::decode::ranking::best_unordered;
use crate::decode::{Context, Filter, Plan, Settings};
use crate::error::Result;

pub const SAMPLER: Sampler = Sampler { resolve, start };

fn resolve(given: &Settings, effective: &mut Settings) -> Result<()> {
    effective.top_k = within("top_k", given.top_k, -1..=u32::MAX.into())?.filter(|&k| k > 0);
    Ok(())
}

fn start(plan: &Plan) -> Option<Stage> {
    let k = plan.settings.top_k? as usize;
    Effect::KeepsBest(k).of(TopK(k))
}

#[derive(Clone)]
struct TopK(usize);

impl Filter for TopK {
    fn name(&self) -> &str {
        "top_k"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        let kept = best_unordered(context.isa, logits, self.0);
        logits.fill(CUT);
        kept.into_iter().for_each(|(token, logit)| logits[token as usize] = logit);
        Ok(())
    }
}
