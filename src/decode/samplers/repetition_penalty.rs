//! Scales the logits of recent tokens, as in CTRL (Keskar et al., 2019).

use super::{Effect, Sampler, Stage, recent_tokens, within};
use crate::decode::{Context, Filter, Plan, Settings};
use crate::error::Result;

pub const SAMPLER: Sampler = Sampler { resolve, start };

fn resolve(given: &Settings, effective: &mut Settings) -> Result<()> {
    let penalty = within("repetition_penalty", given.repetition_penalty, 0.001..=1000.0)?;
    let window = within("repetition_window", given.repetition_window, -1..=u32::MAX.into())?;
    if penalty.is_some_and(|penalty| penalty != 1.0) && window != Some(0) {
        effective.repetition_penalty = penalty;
        effective.repetition_window = window.filter(|&window| window > 0);
    }
    Ok(())
}

fn start(plan: &Plan) -> Option<Stage> {
    let penalty = plan.settings.repetition_penalty?;
    let window = plan.settings.repetition_window;
    Effect::OnHistory { only_lowers: penalty >= 1.0 }.of(RepetitionPenalty { penalty: penalty as f32, window })
}

#[derive(Clone)]
struct RepetitionPenalty {
    penalty: f32,
    window: Option<i64>,
}

impl Filter for RepetitionPenalty {
    fn name(&self) -> &str {
        "repetition_penalty"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        let seen = recent_tokens(context, self.window);
        // All are read before any is written, so a token that was seen twice is penalised once.
        let before: Vec<_> = seen.iter().map(|&token| logits[token as usize]).collect();
        for (&token, logit) in seen.iter().zip(before) {
            logits[token as usize] = if logit < 0.0 { logit * self.penalty } else { logit / self.penalty };
        }
        Ok(())
    }
}
