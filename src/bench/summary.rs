//! What tables and plots share: a run's cases by phase, named by what tells them apart.

use super::{Achieved, Breakdown, Machine, Outcome};
use crate::backend::KvFormat;

/// Repeats that spread further than this say more about the machine's other work than about the case.
const WIDEST_SPREAD: f64 = 0.1;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Phase {
    Prefill,
    Decode,
}

/// One phase of one case.
pub struct Figures {
    pub rate: f64,
    pub spread: f64,
    pub achieved: Achieved,
    /// The baseline's rate, and the change from it.
    pub baseline: Option<(f64, f64)>,
}

impl Phase {
    pub const BOTH: [Self; 2] = [Self::Prefill, Self::Decode];

    /// `None` if the case had no such phase.
    pub fn of(self, outcome: &Outcome) -> Option<Figures> {
        let (measured, baseline) = (&outcome.measurement, outcome.baseline.as_ref());
        match self {
            Self::Prefill => Some(Figures {
                rate: measured.prefill_tokens_per_s,
                spread: measured.prefill_spread,
                achieved: outcome.prefill_achieved,
                baseline: baseline.and_then(|to| Some((to.earlier.prefill_tokens_per_s, to.prefill_change?))),
            }),
            Self::Decode => (outcome.case.decode_steps > 0).then(|| Figures {
                rate: measured.decode_tokens_per_s,
                spread: measured.decode_spread,
                achieved: outcome.decode_achieved,
                baseline: baseline.and_then(|to| Some((to.earlier.decode_tokens_per_s, to.decode_change?))),
            }),
        }
    }

    /// `None` if the case had no such phase, or no profile.
    pub fn breakdown(self, outcome: &Outcome) -> Option<&Breakdown> {
        let profile = &outcome.measurement.profiled.as_ref()?.profile;
        match self {
            Self::Prefill => Some(&profile.prefill),
            Self::Decode => (outcome.case.decode_steps > 0).then_some(&profile.decode),
        }
    }

    /// The name of one pass, for the title of a profile.
    pub fn pass(self) -> &'static str {
        match self {
            Self::Prefill => "One prefill",
            Self::Decode => "One decoding step",
        }
    }

    pub fn title(self, outcome: &Outcome) -> &'static str {
        match self {
            Self::Prefill => "Prefill",
            Self::Decode if outcome.case.beams > 1 => "Decode (a token is a step of all beams)",
            Self::Decode => "Decode",
        }
    }
}

/// Something that can be swept: its name, and its value in a case.
pub type Dimension = (&'static str, fn(&Outcome) -> String);

const DIMENSIONS: [Dimension; 8] = [
    ("model", |outcome| outcome.model.replace(char::is_control, " ")),
    ("weights", |outcome| outcome.weights.into()),
    ("kv", |outcome| outcome.numerics.kv.name().into()),
    ("threads", |outcome| outcome.threads.to_string()),
    ("batch", |outcome| outcome.case.batch.to_string()),
    ("depth", |outcome| outcome.case.depth.to_string()),
    ("prompt", |outcome| outcome.case.prompt_tokens.to_string()),
    ("steps", |outcome| outcome.case.decode_steps.to_string()),
];

/// The cases of a run, of which there is at least one.
pub struct Summary<'a> {
    pub outcomes: &'a [Outcome],
    pub swept: Vec<Dimension>,
    /// The model and the machine, and then what all cases share.
    pub heading: [String; 2],
}

impl<'a> Summary<'a> {
    pub fn new(outcomes: &'a [Outcome]) -> Self {
        let first = &outcomes[0];
        let (swept, fixed): (Vec<_>, Vec<_>) =
            DIMENSIONS.iter().partition(|(_, value)| outcomes.iter().any(|other| value(other) != value(first)));
        // The model is named in the first line, and an f32 cache and a depth of 0 go without saying.
        let is_listed = |name: &str| match name {
            "model" => false,
            "kv" => first.numerics.kv != KvFormat::F32,
            "depth" => first.case.depth > 0,
            _ => true,
        };
        let mut shared: Vec<_> = fixed
            .iter()
            .filter(|(name, _)| is_listed(name))
            .map(|(name, value)| format!("{name} {}", value(first)))
            .collect();
        shared.extend((first.case.beams > 1).then(|| format!("beams {}", first.case.beams)));
        shared.extend(first.settings.temperature.filter(|&t| t > 0.0).map(|t| format!("temperature {t}")));
        shared.extend((!first.case.kv_cache).then(|| "no KV cache".into()));
        shared.push(format!("median of {}", first.measurement.repeats));
        let Machine { cpu, isa, accelerator, .. } = &first.machine;
        let models = if swept.iter().any(|(name, _)| *name == "model") { "Models" } else { &first.model };
        let place = format!("{models} on {}", accelerator.clone().unwrap_or_else(|| format!("{cpu} ({isa})")));
        Self { outcomes, swept, heading: [place.replace(char::is_control, " "), shared.join(", ")] }
    }

    /// The swept values of a case, such as `weights q8, batch 4`.
    pub fn label(&self, outcome: &Outcome) -> String {
        self.label_without(outcome, "")
    }

    /// The label as it follows a word, such as ` (batch 4)`. It is empty if nothing was swept.
    pub fn label_in_brackets(&self, outcome: &Outcome) -> String {
        let label = self.label(outcome);
        if label.is_empty() { label } else { format!(" ({label})") }
    }

    pub fn label_without(&self, outcome: &Outcome, dimension: &str) -> String {
        let others = self.swept.iter().filter(|(name, _)| *name != dimension);
        others.map(|(name, value)| format!("{name} {}", value(outcome))).collect::<Vec<_>>().join(", ")
    }

    /// A warning that names the worst case, if some rates vary too much to be trusted.
    pub fn spread_warning(&self) -> Option<String> {
        let all =
            Phase::BOTH.into_iter().flat_map(|phase| self.cases(phase).into_iter().map(move |case| (phase, case)));
        let wide: Vec<_> = all.filter(|(_, (_, figures))| figures.spread > WIDEST_SPREAD).collect();
        let (phase, (outcome, figures)) =
            wide.iter().max_by(|(_, (_, a)), (_, (_, b))| a.spread.total_cmp(&b.spread))?;
        let phase = if *phase == Phase::Prefill { "prefill" } else { "decode" };
        let case = self.label_in_brackets(outcome);
        let others = match wide.len() - 1 {
            0 => String::new(),
            count => format!(", and {count} more by over ±{:.0}%", WIDEST_SPREAD * 100.0),
        };
        Some(format!(
            "the {phase} rate{case} varies by ±{:.0}% between repeats{others}, which is too much to trust; close other \
             programs, or time a longer case",
            figures.spread * 100.0
        ))
    }

    pub fn cases(&self, phase: Phase) -> Vec<(&'a Outcome, Figures)> {
        self.outcomes.iter().filter_map(|outcome| Some((outcome, phase.of(outcome)?))).collect()
    }
}
