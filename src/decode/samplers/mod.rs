//! The built-in filters. Each is one file, which says what its options may be, when it is on, and what it does.
//!
//! The three lists below give their order. A constraint runs before all of them, and plugged-in filters after [`EDITS`].

mod ban;
mod count_penalty;
mod dry;
mod logit_bias;
mod min_p;
mod min_tokens;
mod no_repeat_ngram;
mod nucleus;
mod repetition_penalty;
mod temperature;
mod top_k;
mod top_n_sigma;
mod top_p;
mod typical;
mod xtc;

use std::fmt::Display;
use std::ops::RangeInclusive;

use super::{Context, Filter, Plan, Settings};
use crate::error::{Result, fail};
pub use crate::kernels::scan::CUT;

/// The samplers that run before the temperature, and so also apply to greedy decoding and to beams. They may ban every token.
pub const EDITS: &[Sampler] = &[
    logit_bias::SAMPLER,
    ban::SAMPLER,
    min_tokens::SAMPLER,
    repetition_penalty::SAMPLER,
    count_penalty::SAMPLER,
    no_repeat_ngram::SAMPLER,
    dry::SAMPLER,
];

/// The samplers that shape the distribution which top-p sees. They apply only to a random draw, and always leave a
/// token.
pub const SHAPING: &[Sampler] = &[temperature::SAMPLER, top_n_sigma::SAMPLER, top_k::SAMPLER];

/// Top-p and the samplers after it. They too apply only to a random draw, and always leave a token.
pub const CUTS: &[Sampler] = &[top_p::SAMPLER, min_p::SAMPLER, typical::SAMPLER, xtc::SAMPLER];

pub struct Sampler {
    /// Refuses its options in `given` if they are out of range. If they turn it on, copies them to `effective`, with
    /// their defaults. It must leave them `None` otherwise, so that stored results still resume.
    pub resolve: fn(given: &Settings, effective: &mut Settings) -> Result<()>,
    /// Its filter, if the plan's settings turn it on.
    pub start: fn(&Plan) -> Option<Stage>,
}

pub struct Stage {
    pub filter: Box<dyn Filter>,
    pub effect: Effect,
}

/// What a filter does to the logits. From this the engine knows whether it may compute only the highest ones.
pub enum Effect {
    /// It lowers these tokens, and changes no other.
    Lowers(Vec<u32>),
    /// It changes only the tokens of the prompt and the output.
    OnHistory { only_lowers: bool },
    /// It changes all logits, but not their order.
    KeepsOrder,
    /// It cuts all but this many of the best.
    KeepsBest(usize),
    /// It needs every logit that is not yet cut. This is always safe.
    Other,
}

impl Effect {
    fn of(self, filter: impl Filter + 'static) -> Option<Stage> {
        Some(Stage { filter: Box::new(filter), effect: self })
    }
}

/// A bound on options that keeps every logit finite.
pub const LARGE: f64 = 1e9;

/// A token at exactly a limit counts as reaching it, however its probability was rounded.
const SLACK: f64 = 1e-6;

/// Gives the value back, unless it is out of range.
pub fn within<T: PartialOrd + Display>(option: &str, value: Option<T>, range: RangeInclusive<T>) -> Result<Option<T>> {
    match value {
        Some(value) if !range.contains(&value) => {
            fail!(Settings, "`{option}` must be from {} to {}, not {value}", range.start(), range.end())
        }
        value => Ok(value),
    }
}

/// The last `window` tokens of the prompt and the output, or all of them if there is no window.
fn recent_tokens<'a>(context: &Context<'a>, window: Option<i64>) -> &'a [u32] {
    let tokens = context.tokens();
    window.map_or(tokens, |window| &tokens[tokens.len().saturating_sub(window as usize)..])
}

/// Gives back the share of the probability that a cut is to keep, or `None` if that is all of it.
fn share_to_keep(option: &str, p: Option<f64>) -> Result<Option<f64>> {
    if p == Some(0.0) {
        fail!(Settings, "`{option}` must be above 0; 1 turns it off");
    }
    Ok(within(option, p, 0.0..=1.0)?.filter(|&p| p < 1.0))
}

/// Gives a list of texts back, unless it is past these limits.
pub fn check_texts(
    option: &str,
    texts: &Option<Vec<String>>,
    most: usize,
    bytes: usize,
) -> Result<Option<Vec<String>>> {
    if texts.as_ref().is_some_and(|texts| texts.len() > most) {
        fail!(Settings, "`{option}` takes up to {most} texts; leave some out");
    }
    if let Some(long) = texts.iter().flatten().find(|text| text.len() > bytes) {
        fail!(Settings, "`{option}` has a text of {} bytes; shorten it to {bytes} or fewer", long.len());
    }
    Ok(texts.clone())
}
