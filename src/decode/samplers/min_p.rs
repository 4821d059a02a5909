//! Keeps the tokens that are at least p times as likely as the best (Nguyen et al., 2024).

use super::{Effect, SLACK, Sampler, Stage, within};
use crate::decode::{Context, Filter, Plan, Settings};
use crate::error::Result;
use crate::kernels::scan;

pub const SAMPLER: Sampler = Sampler { resolve, start };

fn resolve(given: &Settings, effective: &mut Settings) -> Result<()> {
    effective.min_p = within("min_p", given.min_p, 0.0..=1.0)?.filter(|&p| p > 0.0);
    Ok(())
}

fn start(plan: &Plan) -> Option<Stage> {
    Effect::Other.of(MinP(plan.settings.min_p?))
}

#[derive(Clone)]
struct MinP(f64);

impl Filter for MinP {
    fn name(&self) -> &str {
        "min_p"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        let threshold = f64::from(scan::max(context.isa, logits)) + libm::log(self.0) - SLACK;
        scan::cut_below(context.isa, logits, threshold as f32);
        Ok(())
    }
}
