//! Cases that differ only in depth, or only in batch size, as curves of latency.

use super::{Outcome, Summary};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Sweep {
    /// Latency against the context that a pass starts from.
    Depth,
    /// Latency against throughput.
    Batch,
}

pub struct Curve {
    /// What tells it from the other curves. Empty if there is no other.
    pub label: String,
    /// In the order of the swept value. There are at least two.
    pub points: Vec<Point>,
}

#[derive(Clone, Copy)]
pub struct Point {
    /// The depth or the batch size.
    pub swept: usize,
    /// Tokens of context, or tokens a second.
    pub x: f64,
    /// The time of a decoding step, or of the prefill if the case has no step.
    pub latency_ms: f64,
}

impl Sweep {
    fn dimension(self) -> &'static str {
        match self {
            Self::Depth => "depth",
            Self::Batch => "batch",
        }
    }

    fn point(self, Outcome { case, measurement, .. }: &Outcome) -> Point {
        let (latency_ms, throughput, context) = match case.decode_steps {
            0 => (measurement.costs[0].1 * 1e3, measurement.prefill_tokens_per_s, case.depth),
            _ => (measurement.inter_token_ms.p50, measurement.decode_tokens_per_s, case.depth + case.prompt_tokens),
        };
        match self {
            Self::Depth => Point { swept: case.depth, x: context as f64, latency_ms },
            Self::Batch => Point { swept: case.batch, x: throughput, latency_ms },
        }
    }

    /// A curve for each combination of the other dimensions. There are none if this one was not swept.
    pub fn curves(self, summary: &Summary) -> Vec<Curve> {
        let mut curves = Vec::<Curve>::new();
        for outcome in summary.outcomes {
            let label = summary.label_without(outcome, self.dimension());
            match curves.iter_mut().find(|curve| curve.label == label) {
                Some(curve) => curve.points.push(self.point(outcome)),
                None => curves.push(Curve { label, points: vec![self.point(outcome)] }),
            }
        }
        for curve in &mut curves {
            curve.points.sort_by_key(|point| point.swept);
            curve.points.dedup_by_key(|point| point.swept);
        }
        curves.retain(|curve| curve.points.len() > 1);
        curves
    }
}

impl Curve {
    /// The index of the batch with the most throughput for its latency. Before it, a larger batch adds more to the
    /// throughput than to the latency, in proportion, and after it less.
    pub fn knee(&self) -> usize {
        let power = |index: usize| self.points[index].x / self.points[index].latency_ms;
        (0..self.points.len()).max_by(|&a, &b| power(a).total_cmp(&power(b))).unwrap_or(0)
    }

    /// At either end of the sweep, the true knee may lie outside it.
    pub fn knee_in_words(&self) -> String {
        let knee = self.knee();
        let beyond = match knee {
            0 => " or below",
            _ if knee + 1 == self.points.len() => " or above",
            _ => "",
        };
        format!("batch {}{beyond}", self.points[knee].swept)
    }
}
