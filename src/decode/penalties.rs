//! The filters that look at the history, or at nothing: bias, bans and penalties.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Context, Filter};
use crate::error::Result;

const BANNED: f32 = f32::NEG_INFINITY;

#[derive(Clone)]
pub struct LogitBias(pub Arc<[(u32, f64)]>);

impl Filter for LogitBias {
    fn name(&self) -> &str {
        "logit_bias"
    }

    fn apply(&mut self, logits: &mut [f32], _: &Context) -> Result<()> {
        self.0.iter().for_each(|&(token, bias)| logits[token as usize] += bias as f32);
        Ok(())
    }
}

#[derive(Clone)]
pub struct MinTokens {
    pub count: usize,
    pub end_tokens: Arc<[u32]>,
}

impl Filter for MinTokens {
    fn name(&self) -> &str {
        "min_tokens"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        if context.generated().len() < self.count {
            self.end_tokens.iter().for_each(|&token| logits[token as usize] = BANNED);
        }
        Ok(())
    }
}

#[derive(Clone)]
pub struct RepetitionPenalty {
    pub penalty: f32,
    pub window: usize,
}

impl Filter for RepetitionPenalty {
    fn name(&self) -> &str {
        "repetition_penalty"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        let seen = &context.tokens()[context.tokens().len().saturating_sub(self.window)..];
        // All are read before any is written, so a token that was seen twice is penalised once.
        let before: Vec<_> = seen.iter().map(|&token| logits[token as usize]).collect();
        for (&token, logit) in seen.iter().zip(before) {
            logits[token as usize] = if logit < 0.0 { logit * self.penalty } else { logit / self.penalty };
        }
        Ok(())
    }
}

/// The presence and frequency penalties.
#[derive(Clone)]
pub struct CountPenalty {
    presence: f32,
    frequency: f32,
    counts: BTreeMap<u32, u32>,
}

impl CountPenalty {
    pub fn new(presence: f32, frequency: f32) -> Self {
        Self { presence, frequency, counts: BTreeMap::new() }
    }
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

#[derive(Clone)]
pub struct NoRepeatNgram(pub usize);

impl Filter for NoRepeatNgram {
    fn name(&self) -> &str {
        "no_repeat_ngram"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        for (&last, start) in context.tokens().windows(self.0).filter_map(<[u32]>::split_last) {
            if context.tokens().ends_with(start) {
                logits[last as usize] = BANNED;
            }
        }
        Ok(())
    }
}
