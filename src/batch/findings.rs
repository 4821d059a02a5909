//! What the user should know of a run's results, although no row failed.

use super::result_line::ResultLine;
use crate::FinishReason;

/// Below this `label_mass`, a row's shares say little: nine times in ten, the model would have written something else.
const LOW_MASS: f64 = 0.1;

#[derive(Default)]
pub struct Findings {
    /// The rows that did not fail.
    results: u64,
    at_max_tokens: u64,
    at_context: u64,
    /// Whether an output was cut off before it fitted its schema, expression or grammar, or where it may have had a call.
    pub has_broken_output: bool,
    low_mass: u64,
    total_mass: f64,
    /// Whether a prompt with a low mass ends with a space.
    has_trailing_space: bool,
}

impl Findings {
    pub(super) fn add(&mut self, result: &ResultLine) {
        let ends = |reason| result.choices.iter().any(|choice| choice.finish_reason == reason);
        let (at_max_tokens, at_context) = (ends(FinishReason::Length), ends(FinishReason::Context));
        self.results += u64::from(result.error.is_none());
        self.at_max_tokens += u64::from(at_max_tokens);
        self.at_context += u64::from(at_context);
        self.has_broken_output |= result.is_constrained() && (at_max_tokens || at_context);
        if let Some(mass) = result.label_mass {
            self.low_mass += u64::from(mass < LOW_MASS);
            self.total_mass += mass;
            self.has_trailing_space |=
                mass < LOW_MASS && result.prompt.as_str().is_some_and(|text| text.ends_with(' '));
        }
    }

    pub fn cut_off(&self) -> u64 {
        self.at_max_tokens + self.at_context
    }

    /// One line for each limit that cut rows off.
    pub fn limits_hit(&self) -> impl Iterator<Item = String> {
        let limits = [
            (self.at_max_tokens, "at the limit of new tokens; raise -n (`max_tokens`) and run again from the start"),
            (self.at_context, "where the model's context is full; shorten their prompts"),
        ];
        let rows = self.results;
        let hit = limits.into_iter().filter(|&(count, _)| count > 0);
        hit.map(move |(count, limit)| format!("{count} of {rows} rows were cut off {limit}"))
    }

    /// Set if the labels got little of the model's probability in a tenth of the rows or more.
    pub fn label_warning(&self) -> Option<String> {
        let Self { low_mass, results, .. } = *self;
        let mean = 100.0 * self.total_mass / results as f64;
        let mean = if mean < 0.1 { "under 0.1%".into() } else { format!("{mean:.1}%") };
        let fix = match self.has_trailing_space {
            true => "the prompt ends with a space, which belongs to the label's first token; remove it",
            false => {
                "reword the prompt so that a label is the next thing to write: ask for one word, or show a few \
                 examples, or try a larger model"
            }
        };
        (low_mass > 0 && 10 * low_mass >= results).then(|| {
            format!(
                "in {low_mass} of {results} rows the labels got under {:.0}% of the model's probability (label_mass \
                 averages {mean}), so their confidence means little; {fix}",
                100.0 * LOW_MASS
            )
        })
    }
}
