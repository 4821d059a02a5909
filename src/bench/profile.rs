//! Where a pass spends its time.

use serde::{Serialize, Serializer};

use super::{Achieved, Limits};
use crate::backend::{Cost, Usages};

/// The model's [parts](crate::backend::Part) in their order, and then the engine's.
const NAMES: [&str; 8] = ["embedding", "qkv", "attention", "attention_output", "mlp", "head", "sampling", "other"];

#[derive(Debug, Clone, Serialize)]
pub struct Profile {
    /// A pass is the reading of all the prompts.
    pub prefill: Breakdown,
    /// A pass is one step of all the sequences.
    pub decode: Breakdown,
}

/// Each part's milliseconds and cost, in one phase of one run.
#[derive(Debug, Clone, Default)]
pub struct Breakdown {
    parts: [(f64, Cost); NAMES.len()],
    passes: usize,
}

/// One line of a profile's table or picture.
pub struct PartFigures {
    pub name: &'static str,
    pub ms_per_pass: f64,
    pub share_of_time: f64,
    /// `None` for a part whose bytes and operations are not counted.
    pub achieved: Option<Achieved>,
}

impl Breakdown {
    /// The part `other` is what the rest leave of `total_ms`: scheduling, and copies within the cache.
    pub fn new(usages: Usages, sampling_ms: f64, total_ms: f64, passes: usize) -> Self {
        let mut breakdown = Self { passes, ..Self::default() };
        for (part, usage) in breakdown.parts.iter_mut().zip(usages) {
            *part = (usage.time.as_secs_f64() * 1e3, usage.cost);
        }
        breakdown.parts[usages.len()].0 = sampling_ms;
        breakdown.parts[usages.len() + 1].0 = (total_ms - breakdown.total_ms()).max(0.0);
        breakdown
    }

    fn total_ms(&self) -> f64 {
        self.parts.iter().map(|(ms, _)| ms).sum()
    }

    /// The run with the median time, or the two in the middle together, so that it matches the median rate.
    pub fn median<'a>(runs: impl Iterator<Item = &'a Self>) -> Self {
        let mut runs: Vec<_> = runs.collect();
        runs.sort_by(|a, b| a.total_ms().total_cmp(&b.total_ms()));
        let mut middle = Self::default();
        for run in &runs[(runs.len() - 1) / 2..=runs.len() / 2] {
            middle.passes += run.passes;
            for (sum, &(ms, cost)) in middle.parts.iter_mut().zip(&run.parts) {
                *sum = (sum.0 + ms, sum.1 + cost);
            }
        }
        middle
    }

    fn per_pass(&self, ms: f64) -> f64 {
        if self.passes == 0 { 0.0 } else { ms / self.passes as f64 }
    }

    pub fn ms_per_pass(&self) -> f64 {
        self.per_pass(self.total_ms())
    }

    pub fn figures(&self, limits: &Limits) -> Vec<PartFigures> {
        let figures = |(name, (ms, cost)): (&'static str, (f64, Cost))| PartFigures {
            name,
            ms_per_pass: self.per_pass(ms),
            share_of_time: ms / self.total_ms().max(f64::MIN_POSITIVE),
            achieved: (cost != Cost::default()).then(|| limits.compare(cost, ms / 1e3)),
        };
        NAMES.into_iter().zip(self.parts).map(figures).collect()
    }
}

/// Each part's milliseconds a pass.
impl Serialize for Breakdown {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(NAMES.into_iter().zip(self.parts.map(|(ms, _)| self.per_pass(ms))))
    }
}
