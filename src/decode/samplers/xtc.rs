//! Exclude Top Choices: in a share of the steps, cuts all the likely tokens but the least likely of them.

use super::nucleus::with_weights;
use super::{CUT, Effect, SLACK, Sampler, Stage, within};
use crate::decode::ranking::by_rank;
use crate::decode::{Context, Filter, Plan, Settings};
use crate::error::Result;

pub const SAMPLER: Sampler = Sampler { resolve, start };

/// Whether XTC applies in a step must be independent of the number that draws the token, which is stream 0.
const RANDOM_STREAM: u64 = 1;

fn resolve(given: &Settings, effective: &mut Settings) -> Result<()> {
    let probability = within("xtc_probability", given.xtc_probability, 0.0..=1.0)?;
    let threshold = within("xtc_threshold", given.xtc_threshold, 0.0..=1.0)?.unwrap_or(0.1);
    // No two tokens can both be above one half.
    if probability.is_some_and(|probability| probability > 0.0) && threshold <= 0.5 {
        effective.xtc_probability = probability;
        effective.xtc_threshold = Some(threshold);
    }
    Ok(())
}

fn start(plan: &Plan) -> Option<Stage> {
    Effect::Other.of(Xtc { probability: plan.settings.xtc_probability?, threshold: plan.settings.xtc_threshold? })
}

#[derive(Clone)]
struct Xtc {
    probability: f64,
    threshold: f64,
}

impl Filter for Xtc {
    fn name(&self) -> &str {
        "xtc_probability"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        if context.random_of_stream(RANDOM_STREAM) >= self.probability {
            return Ok(());
        }
        with_weights(context.isa, logits, |logits, weights| {
            let least_weight = self.threshold * weights.total * (1.0 - SLACK);
            let is_likely =
                |&(token, logit): &(u32, f32)| logit != CUT && f64::from(weights.each[token as usize]) >= least_weight;
            let mut likely: Vec<_> = (0..).zip(logits.iter().copied()).filter(is_likely).collect();
            likely.sort_unstable_by(by_rank);
            likely.pop();
            likely.iter().for_each(|&(token, _)| logits[token as usize] = CUT);
        });
        Ok(())
    }
}
