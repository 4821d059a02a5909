//! OpenAI's presence and frequency penalties, which subtract from the logits of the tokens in the output.

use std::collections::BTreeMap;

use super::{Effect, LARGE, Sampler, Stage, within};
use crate::decode::{Context, Filter, Plan, Settings};
use crate::error::Result;

pub const SAMPLER: Sampler = Sampler { resolve, start };

fn resolve(given: &Settings, effective: &mut Settings) -> Result<()> {
    let is_on = |&penalty: &f64| penalty != 0.0;
    effective.presence_penalty = within("presence_penalty", given.presence_penalty, -LARGE..=LARGE)?.filter(is_on);
    effective.frequency_penalty = within("frequency_penalty", given.frequency_penalty, -LARGE..=LARGE)?.filter(is_on);
    Ok(())
}

fn start(plan: &Plan) -> Option<Stage> {
    plan.settings.presence_penalty.or(plan.settings.frequency_penalty)?;
    let presence = plan.settings.presence_penalty.unwrap_or(0.0) as f32;
    let frequency = plan.settings.frequency_penalty.unwrap_or(0.0) as f32;
    let only_lowers = presence >= 0.0 && frequency >= 0.0;
    Effect::OnHistory { only_lowers }.of(CountPenalty { presence, frequency, counts: BTreeMap::new() })
}

#[derive(Clone)]
struct CountPenalty {
    presence: f32,
    frequency: f32,
    /// How often each token was generated.
    counts: BTreeMap<u32, u32>,
}

impl Filter for CountPenalty {
    fn name(&self) -> &str {
        if self.frequency == 0.0 { "presence_penalty" } else { "frequency_penalty" }
    }

    fn apply(&mut self, logits: &mut [f32], _: &Context) -> Result<()> {
        for (&token, &count) in &self.counts {
            logits[token as usize] -= self.presence + self.frequency * count as f32;
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) {
        *self.counts.entry(token).or_default() += 1;
    }
}
