//! What tables and plots share: a run's cases by phase, named by what tells them apart.

use super::{Achieved, Machine, Outcome};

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

const DIMENSIONS: [Dimension; 5] = [
    ("weights", |outcome| outcome.weights.into()),
    ("threads", |outcome| outcome.threads.to_string()),
    ("batch", |outcome| outcome.case.batch.to_string()),
    ("prompt", |outcome| outcome.case.prompt_tokens.to_string()),
    ("steps", |outcome| outcome.case.decode_steps.to_string()),
];

/// `outcomes` is not empty.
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
        let mut shared: Vec<_> = fixed.iter().map(|(name, value)| format!("{name} {}", value(first))).collect();
        shared.extend((first.case.beams > 1).then(|| format!("beams {}", first.case.beams)));
        shared.extend(first.settings.temperature.filter(|&t| t > 0.0).map(|t| format!("temperature {t}")));
        shared.extend((!first.case.kv_cache).then(|| "no KV cache".into()));
        shared.push(format!("median of {}", first.measurement.repeats));
        let Machine { cpu, isa, accelerator, .. } = &first.machine;
        let place = format!("{} on {}", first.model, accelerator.clone().unwrap_or_else(|| format!("{cpu} ({isa})")));
        Self { outcomes, swept, heading: [place.replace(char::is_control, " "), shared.join(", ")] }
    }

    pub fn cases(&self, phase: Phase) -> Vec<(&'a Outcome, Figures)> {
        self.outcomes.iter().filter_map(|outcome| Some((outcome, phase.of(outcome)?))).collect()
    }
}
