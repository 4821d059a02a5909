//! Finds the fewest tokens, in the order of some key, whose weights reach a target. It sorts only those near the cut.

use std::cell::Cell;

use super::SLACK;
use crate::decode::ranking::{Ranked, by_rank};
use crate::decode::with_buffer;
use crate::kernels::scan;
use crate::kernels::simd::Isa;

const FEW_ENOUGH_TO_SORT: usize = 128;

/// The softmax's numerators, with the best at 1.
pub struct Weights<'a> {
    pub each: &'a [f32],
    pub total: f64,
    pub best_logit: f32,
}

impl Weights<'_> {
    /// The weight that a share `p` of the probability has.
    pub fn target(&self, p: f64) -> f64 {
        (p * self.total * (1.0 - SLACK)).max(f64::MIN_POSITIVE)
    }
}

/// Lends `work` the weights of these logits, and the logits themselves.
pub fn with_weights(isa: Isa, logits: &mut [f32], work: impl FnOnce(&mut [f32], Weights)) {
    thread_local!(static WEIGHTS: Cell<Vec<f32>> = const { Cell::new(Vec::new()) });
    with_buffer(&WEIGHTS, logits.len(), |each| {
        let best_logit = scan::max(isa, logits);
        let total = scan::exponentiate(isa, logits, best_logit, each);
        work(logits, Weights { each, total, best_logit });
    });
}

/// Where the nucleus ends.
pub struct Edge {
    /// Every token with a lower key is outside it.
    pub low: f32,
    /// The tokens from that key up that are outside it too.
    pub outside: Vec<Ranked>,
    /// The lowest key inside it.
    pub last_key: f32,
}

/// Finds the edge by bisection. The tokens with a key from `low` up must weigh at least `target`, and none may have a
/// key of `high` or more.
pub fn edge(isa: Isa, keys: &[f32], weights: &[f32], target: f64, mut low: f32, mut high: f32) -> Edge {
    let mut count_from_low = keys.len();
    let mut count_from_high = 0;
    let mut mass = 0.0;
    for _ in 0..f32::MANTISSA_DIGITS {
        if count_from_low - count_from_high <= FEW_ENOUGH_TO_SORT {
            break;
        }
        let middle = low.midpoint(high);
        match scan::count_and_mass(isa, keys, weights, middle) {
            (count, from_middle) if from_middle >= target => (low, count_from_low) = (middle, count),
            (count, from_middle) => (high, count_from_high, mass) = (middle, count, from_middle),
        }
    }

    let mut near_edge = Vec::new();
    scan::visit_between(isa, keys, low, high, |token| {
        near_edge.push((token as u32, keys[token]));
        low
    });
    near_edge.sort_unstable_by(by_rank);
    let is_needed = |&&(token, _): &&Ranked| {
        let is_short = mass < target;
        mass += f64::from(weights[token as usize]);
        is_short
    };
    let outside = near_edge.split_off(near_edge.iter().take_while(is_needed).count());
    Edge { low, outside, last_key: near_edge.last().map_or(low, |&(_, key)| key) }
}
