//! An earlier run's JSON, to compare with. It is a stored format: these fields keep their names and meanings.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Case, Outcome};
use crate::decode::Settings;
use crate::encoding::read_file;
use crate::error::{Result, fail, fault};
use crate::record::Numerics;

const LIMIT_MIB: usize = 16;

#[derive(Deserialize)]
struct Earlier {
    model: String,
    weights: String,
    device: String,
    #[serde(flatten)]
    numerics: Numerics,
    threads: usize,
    #[serde(flatten)]
    case: Case,
    settings: Settings,
    #[serde(flatten)]
    rates: Rates,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Rates {
    pub prefill_tokens_per_s: f64,
    pub decode_tokens_per_s: f64,
}

/// The same case's earlier rates, and how this run's differ: 0.1 is a tenth faster.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Change {
    #[serde(flatten)]
    pub earlier: Rates,
    pub prefill_change: Option<f64>,
    pub decode_change: Option<f64>,
}

pub struct Baseline(Vec<Earlier>);

impl Baseline {
    pub fn read(path: &Path) -> Result<Self> {
        const FIX: &str = "`baseline` takes the output of 'nextok bench --format json'";
        let text = read_file(path, LIMIT_MIB)?.replace('\u{feff}', "");
        let cases = match text.trim_start().starts_with('[') {
            true => serde_json::from_str(&text),
            false => serde_json::Deserializer::from_str(&text).into_iter().collect(),
        };
        // Backquotes would make a field's name read as an option's.
        let cases = cases.map_err(|why| why.to_string().replace('`', "\""));
        let cases: Vec<_> = cases.map_err(|why| fault!(Input, "cannot use {}: {why}; {FIX}", path.display()))?;
        if cases.is_empty() {
            fail!(Input, "{} is empty; {FIX}", path.display());
        }
        Ok(Self(cases))
    }

    /// Compares with the same case in the baseline. If runs were appended to one file, the latest counts.
    pub fn compare(&self, now: &Outcome) -> Option<Change> {
        let is_same = |earlier: &&Earlier| {
            (&*earlier.model, &*earlier.weights, &*earlier.device) == (&now.model, now.weights, now.device)
                && now.numerics.can_follow(earlier.numerics)
                && (earlier.threads, earlier.case, &earlier.settings) == (now.threads, now.case, &now.settings)
        };
        let earlier = self.0.iter().rfind(is_same)?.rates;
        let change = |now: f64, earlier: f64| (earlier > 0.0).then(|| now / earlier - 1.0);
        Some(Change {
            earlier,
            prefill_change: change(now.measurement.prefill_tokens_per_s, earlier.prefill_tokens_per_s),
            decode_change: change(now.measurement.decode_tokens_per_s, earlier.decode_tokens_per_s),
        })
    }
}
