//! Summaries of repeated measurements. Each is 0 when there are none.

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p95: f64,
    pub p99: f64,
}

impl Percentiles {
    pub fn of<'a>(values: impl Iterator<Item = &'a f64>) -> Self {
        let values: Vec<_> = values.copied().collect();
        Self { p50: quantile(&values, 0.5), p95: quantile(&values, 0.95), p99: quantile(&values, 0.99) }
    }
}

/// Interpolates between the two nearest values.
fn quantile(values: &[f64], fraction: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let Some(last) = sorted.len().checked_sub(1) else { return 0.0 };
    let place = fraction * last as f64;
    let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    below + (above - below) * place.fract()
}

pub fn median(values: &[f64]) -> f64 {
    quantile(values, 0.5)
}

/// Half the range, over the median.
pub fn spread(values: &[f64]) -> f64 {
    let middle = median(values);
    if middle > 0.0 { (quantile(values, 1.0) - quantile(values, 0.0)) / 2.0 / middle } else { 0.0 }
}
