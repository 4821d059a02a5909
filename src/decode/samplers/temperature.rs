//! Divides the logits. At 0 there is no draw, and the best token is taken.

use super::{Effect, LARGE, Sampler, Stage, within};
use crate::decode::{Context, Filter, Plan, Settings};
use crate::error::Result;
use crate::kernels::scan;

pub const SAMPLER: Sampler = Sampler { resolve, start };

fn resolve(given: &Settings, effective: &mut Settings) -> Result<()> {
    effective.temperature = within("temperature", given.temperature, 0.0..=LARGE)?;
    Ok(())
}

fn start(plan: &Plan) -> Option<Stage> {
    Effect::KeepsOrder.of(Temperature(plan.settings.temperature.filter(|&temperature| temperature > 0.0)?))
}

#[derive(Clone)]
struct Temperature(f64);

impl Filter for Temperature {
    fn name(&self) -> &str {
        "temperature"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        // With the best logit at 0, no temperature can overflow it.
        let best = scan::max(context.isa, logits);
        scan::shift_and_divide(context.isa, logits, best, (self.0 as f32).max(f32::MIN_POSITIVE));
        Ok(())
    }
}
