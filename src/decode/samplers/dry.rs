//! DRY, for "Don't Repeat Yourself": lowers each token that would continue a repeat of earlier text.
//!
//! ```text
//! … the sea was calm . Later the sea was ▒      "calm" would continue a repeat of 3 tokens
//! ```
//!
//! It loses `multiplier * base ^ (3 - allowed_length)`. A repeat cannot reach back past a *sequence breaker*, such as a line
//! end, so that the layout of a list or a dialogue may recur.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Effect, LARGE, Sampler, Stage, check_texts, recent_tokens, within};
use crate::decode::{Context, Filter, Plan, Settings};
use crate::error::Result;

pub const SAMPLER: Sampler = Sampler { resolve, start };

const DEFAULT_BREAKERS: [&str; 4] = ["\n", ":", "\"", "*"];
const MAX_BREAKERS: usize = 64;
const MAX_BREAKER_BYTES: usize = 40;
/// Keeps a logit finite, so that a repeat can still be chosen when nothing else can.
const MAX_PENALTY: f64 = 1e30;

fn resolve(given: &Settings, effective: &mut Settings) -> Result<()> {
    let multiplier = within("dry_multiplier", given.dry_multiplier, 0.0..=LARGE)?;
    let base = within("dry_base", given.dry_base, 1.0..=LARGE)?;
    let window = within("dry_penalty_last_n", given.dry_penalty_last_n, -1..=u32::MAX.into())?;
    let breakers = check_texts("dry_sequence_breakers", &given.dry_sequence_breakers, MAX_BREAKERS, MAX_BREAKER_BYTES)?;
    if multiplier.is_some_and(|multiplier| multiplier > 0.0) && window != Some(0) {
        effective.dry_multiplier = multiplier;
        effective.dry_base = base.or(Some(1.75));
        effective.dry_allowed_length = given.dry_allowed_length.or(Some(2));
        effective.dry_penalty_last_n = window.filter(|&window| window > 0);
        effective.dry_sequence_breakers = Some(match breakers {
            None => DEFAULT_BREAKERS.map(String::from).into(),
            // A flag cannot give an empty list.
            Some(breakers) if breakers == ["none"] => Vec::new(),
            Some(breakers) => breakers.into_iter().filter(|breaker| !breaker.is_empty()).collect(),
        });
    }
    Ok(())
}

fn start(plan: &Plan) -> Option<Stage> {
    let settings = &plan.settings;
    Effect::OnHistory { only_lowers: true }.of(Dry {
        multiplier: settings.dry_multiplier?,
        base: settings.dry_base?,
        allowed_length: settings.dry_allowed_length?,
        window: settings.dry_penalty_last_n,
        breakers: settings.dry_sequence_breakers.as_deref()?.into(),
    })
}

#[derive(Clone)]
struct Dry {
    multiplier: f64,
    base: f64,
    allowed_length: usize,
    window: Option<i64>,
    breakers: Arc<[String]>,
}

impl Dry {
    /// Where the last breaker in these bytes ends.
    fn end_of_last_breaker(&self, bytes: &[u8]) -> Option<usize> {
        let end = |breaker: &String| {
            let start = bytes.windows(breaker.len()).rposition(|window| window == breaker.as_bytes())?;
            Some(start + breaker.len())
        };
        self.breakers.iter().filter_map(end).max()
    }

    /// How many whole tokens follow the last breaker, or `most` if that is less. A breaker may span tokens.
    fn tokens_after_breaker(&self, tokens: &[u32], most: usize, context: &Context) -> usize {
        let recent = &tokens[tokens.len().saturating_sub(most + MAX_BREAKER_BYTES)..];
        let bytes: Vec<u8> = recent.iter().flat_map(|&token| context.token_bytes(token)).copied().collect();
        let Some(end) = self.end_of_last_breaker(&bytes) else { return most };
        let mut start = bytes.len();
        let follows_it = |&&token: &&u32| {
            start -= context.token_bytes(token).len();
            start >= end
        };
        recent.iter().rev().take(most).take_while(follows_it).count()
    }
}

impl Filter for Dry {
    fn name(&self) -> &str {
        "dry_multiplier"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        let tokens = recent_tokens(context, self.window);
        let lengths = repeat_lengths(tokens);
        let unbroken = self.tokens_after_breaker(tokens, lengths.iter().copied().max().unwrap_or(0), context);

        let mut longest_continued = BTreeMap::<u32, usize>::new();
        for (back, &length) in lengths.iter().enumerate().skip(1) {
            if let Some(excess) = length.min(unbroken).checked_sub(self.allowed_length) {
                let longest = longest_continued.entry(tokens[tokens.len() - back]).or_default();
                *longest = excess.max(*longest);
            }
        }
        for (token, excess) in longest_continued {
            // A breaker is how a repeat ends, so it is never held back.
            if self.end_of_last_breaker(context.token_bytes(token)).is_none() {
                logits[token as usize] -=
                    (self.multiplier * libm::pow(self.base, excess as f64)).min(MAX_PENALTY) as f32;
            }
        }
        Ok(())
    }
}

/// Item `back` is the length of the longest run that ends both at the last token and `back` tokens before it. Item 0 is 0.
///
/// This is the Z algorithm, from the end. It takes linear time even when the text is one long loop.
fn repeat_lengths(tokens: &[u32]) -> Vec<usize> {
    let from_end = |back: usize| tokens[tokens.len() - 1 - back];
    let mut lengths = vec![0; tokens.len()];
    // The match that reaches furthest back. Within it, the lengths are those already found nearer the end.
    let mut known = 0..0;
    for back in 1..tokens.len() {
        let mut length = if known.contains(&back) { lengths[back - known.start].min(known.end - back) } else { 0 };
        while back + length < tokens.len() && from_end(length) == from_end(back + length) {
            length += 1;
        }
        lengths[back] = length;
        if back + length > known.end {
            known = back..back + length;
        }
    }
    lengths
}
