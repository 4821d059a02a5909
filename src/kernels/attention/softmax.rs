//! The softmax of one segment, and the merging of segments.

use std::ops::Range;

use super::PAGE_TOKENS;
use crate::kernels::math::exp;
use crate::kernels::simd::{LANES, Lanes, Simd};

// The lanes of a partial result's last vector.
const HIGHEST: usize = 0;
const TOTAL: usize = 1;

/// How many vectors a *partial result* has. It is the sum of the values, each weighted by `exp(score - highest)`, and
/// then one vector that holds the highest score and the total of the weights.
pub fn partial_len(head_size: usize) -> usize {
    head_size.div_ceil(LANES) + 1
}

/// Turns each row's scores into weights, zero outside of those that are `visible`, and notes their highest and total.
/// The scores are those of the pages from `first_page` on.
#[inline(always)]
pub fn exponentiate<S: Simd, const R: usize>(
    s: S,
    scores: &mut [[Lanes; R]],
    first_page: usize,
    visible: &[Range<usize>],
    partials: &mut [Lanes],
) {
    let mut highest = [s.splat(f32::NEG_INFINITY); R];
    for (page, scores) in (first_page..).zip(scores.iter_mut()) {
        let first = page * PAGE_TOKENS;
        let has_hidden_slots = visible[0].end < first + PAGE_TOKENS || visible[R - 1].start > first;
        for row in 0..R {
            let mut vector = s.load(&scores[row]);
            if has_hidden_slots {
                let start = s.splat(visible[row].start.saturating_sub(first) as f32);
                let end = s.splat(visible[row].end.saturating_sub(first) as f32);
                let hidden = s.splat(f32::NEG_INFINITY);
                let slots = s.load(&std::array::from_fn(|slot| slot as f32));
                vector = s.if_less(slots, start, hidden, s.if_less(slots, end, vector, hidden));
                s.store(vector, &mut scores[row]);
            }
            highest[row] = s.max(highest[row], vector);
        }
    }
    let len = partials.len() / R;
    for row in 0..R {
        let highest = s.max_lane(highest[row]);
        let mut total = s.zero();
        for scores in scores.iter_mut() {
            let weights = exp(s, s.sub(s.load(&scores[row]), s.splat(highest)));
            s.store(weights, &mut scores[row]);
            total = s.add(total, weights);
        }
        let summary = &mut partials[(row + 1) * len - 1];
        summary[HIGHEST] = highest;
        summary[TOTAL] = s.sum_lanes(total);
    }
}

/// Adds the partial result of the next segment to that of all before it.
#[inline(always)]
pub fn merge<S: Simd>(s: S, merged: &mut [Lanes], next: &[Lanes]) {
    let (summary, sums) = merged.split_last_mut().expect("a partial result has a summary");
    let next_summary = &next[sums.len()];
    let highest = summary[HIGHEST].max(next_summary[HIGHEST]);
    let own_factor = exp(s, s.splat(summary[HIGHEST] - highest));
    let next_factor = exp(s, s.splat(next_summary[HIGHEST] - highest));
    for (sums, next) in sums.iter_mut().zip(next) {
        s.store(s.mul_add(s.load(next), next_factor, s.mul(s.load(sums), own_factor)), sums);
    }
    let total = s.mul_add(s.splat(next_summary[TOTAL]), next_factor, s.mul(s.splat(summary[TOTAL]), own_factor));
    summary[HIGHEST] = highest;
    summary[TOTAL] = s.lanes(total)[0];
}

/// Turns a partial result that covers all segments into the result, which is padded to whole vectors.
#[inline(always)]
pub fn normalise<S: Simd>(s: S, partial: &mut [Lanes]) -> &[f32] {
    let (summary, sums) = partial.split_last_mut().expect("a partial result has a summary");
    let inverse = s.splat(1.0 / summary[TOTAL]);
    for sums in sums.iter_mut() {
        s.store(s.mul(s.load(sums), inverse), sums);
    }
    sums.as_flattened()
}
