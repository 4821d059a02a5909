//! Keeps the logits within n standard deviations of the best (Tang et al., 2024). The temperature scales both alike, so it
//! does not change which tokens stay.

use super::{CUT, Effect, LARGE, SLACK, Sampler, Stage, within};
use crate::decode::{Context, Filter, Plan, Settings};
use crate::error::Result;
use crate::kernels::scan;

pub const SAMPLER: Sampler = Sampler { resolve, start };

fn resolve(given: &Settings, effective: &mut Settings) -> Result<()> {
    effective.top_n_sigma = within("top_n_sigma", given.top_n_sigma, -1.0..=LARGE)?.filter(|&n| n > 0.0);
    Ok(())
}

fn start(plan: &Plan) -> Option<Stage> {
    Effect::Other.of(TopNSigma(plan.settings.top_n_sigma?))
}

#[derive(Clone)]
struct TopNSigma(f64);

impl Filter for TopNSigma {
    fn name(&self) -> &str {
        "top_n_sigma"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        let uncut = || logits.iter().filter(|&&logit| logit != CUT).map(|&logit| f64::from(logit));
        let count = uncut().count() as f64;
        let mean = uncut().sum::<f64>() / count;
        let variance = uncut().map(|logit| (logit - mean) * (logit - mean)).sum::<f64>() / count;
        let threshold = f64::from(scan::max(context.isa, logits)) - self.0 * variance.sqrt() * (1.0 + SLACK);
        scan::cut_below(context.isa, logits, threshold as f32);
        Ok(())
    }
}
