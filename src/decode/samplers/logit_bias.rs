//! Adds a given number to the logits of given tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Effect, LARGE, Sampler, Stage, within};
use crate::decode::{Context, Filter, Plan, Settings};
use crate::error::Result;

pub const SAMPLER: Sampler = Sampler { resolve, start };

fn resolve(given: &Settings, effective: &mut Settings) -> Result<()> {
    for &(_, bias) in given.logit_bias.iter().flatten().filter(|(_, bias)| *bias != f64::NEG_INFINITY) {
        within("logit_bias", Some(bias), -LARGE..=LARGE)?;
    }
    // A token that is named twice keeps its last bias.
    let biases: BTreeMap<_, _> = given.logit_bias.iter().flatten().copied().collect();
    let biases: Vec<_> = biases.into_iter().filter(|&(_, bias)| bias != 0.0).collect();
    effective.logit_bias = Some(biases).filter(|biases| !biases.is_empty());
    Ok(())
}

fn start(plan: &Plan) -> Option<Stage> {
    let biases = plan.settings.logit_bias.as_deref()?;
    let effect = match biases.iter().all(|&(_, bias)| bias <= 0.0) {
        true => Effect::Lowers(biases.iter().map(|&(token, _)| token).collect()),
        false => Effect::Other,
    };
    effect.of(LogitBias(biases.into()))
}

#[derive(Clone)]
struct LogitBias(Arc<[(u32, f64)]>);

impl Filter for LogitBias {
    fn name(&self) -> &str {
        "logit_bias"
    }

    fn apply(&mut self, logits: &mut [f32], _: &Context) -> Result<()> {
        self.0.iter().for_each(|&(token, bias)| logits[token as usize] += bias as f32);
        Ok(())
    }
}
