//! Keeps the fewest best tokens whose probabilities reach p (Holtzman et al., 2020).

use super::nucleus::{edge, with_weights};
use super::{CUT, Effect, Sampler, Stage, share_to_keep};
use crate::decode::{Context, Filter, Plan, Settings};
use crate::error::Result;
use crate::kernels::scan;

pub const SAMPLER: Sampler = Sampler { resolve, start };

fn resolve(given: &Settings, effective: &mut Settings) -> Result<()> {
    effective.top_p = share_to_keep("top_p", given.top_p)?;
    Ok(())
}

fn start(plan: &Plan) -> Option<Stage> {
    Effect::Other.of(TopP(plan.settings.top_p?))
}

#[derive(Clone)]
struct TopP(f64);

impl Filter for TopP {
    fn name(&self) -> &str {
        "top_p"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        with_weights(context.isa, logits, |logits, weights| {
            let (target, best) = (weights.target(self.0), weights.best_logit);
            // All the tokens below this logit together weigh less than what is to be cut.
            let floor = best + libm::log((weights.total - target) / logits.len() as f64).min(0.0) as f32 - 1.0;
            let edge = edge(context.isa, logits, weights.each, target, floor, best.next_up());
            scan::cut_below(context.isa, logits, edge.low);
            edge.outside.iter().for_each(|&(token, _)| logits[token as usize] = CUT);
        });
        Ok(())
    }
}
