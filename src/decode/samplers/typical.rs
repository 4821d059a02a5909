//! Locally typical sampling (Meister et al., 2023): keeps the tokens whose surprise is nearest to the entropy, until their
//! probabilities reach p. Unlike top-p, it may cut the best token.

use std::cell::Cell;

use super::nucleus::{edge, with_weights};
use super::{CUT, Effect, Sampler, Stage, share_to_keep};
use crate::decode::{Context, Filter, Plan, Settings, with_buffer};
use crate::error::Result;

pub const SAMPLER: Sampler = Sampler { resolve, start };

fn resolve(given: &Settings, effective: &mut Settings) -> Result<()> {
    effective.typical_p = share_to_keep("typical_p", given.typical_p)?;
    Ok(())
}

fn start(plan: &Plan) -> Option<Stage> {
    Effect::Other.of(Typical(plan.settings.typical_p?))
}

#[derive(Clone)]
struct Typical(f64);

impl Filter for Typical {
    fn name(&self) -> &str {
        "typical_p"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        thread_local!(static CLOSENESS: Cell<Vec<f32>> = const { Cell::new(Vec::new()) });
        with_weights(context.isa, logits, |logits, weights| {
            // A token's surprise less the entropy equals the mean logit less its own, so no logarithm is needed.
            let likely = logits.iter().zip(weights.each).filter(|&(_, &weight)| weight > 0.0);
            let weighted: f64 = likely.map(|(&logit, &weight)| f64::from(logit) * f64::from(weight)).sum();
            let mean = (weighted / weights.total) as f32;
            with_buffer(&CLOSENESS, logits.len(), |closeness| {
                closeness.iter_mut().zip(&*logits).for_each(|(closeness, logit)| *closeness = -(logit - mean).abs());
                // Further from the mean than this, a token's weight is 0.
                const FARTHEST: f32 = 128.0;
                let edge = edge(context.isa, closeness, weights.each, weights.target(self.0), -FARTHEST, 1.0);
                // As in transformers, a token that ties with the last one stays too.
                for (logit, &closeness) in logits.iter_mut().zip(&*closeness) {
                    *logit = if closeness < edge.last_key { CUT } else { *logit };
                }
            });
        });
        Ok(())
    }
}
