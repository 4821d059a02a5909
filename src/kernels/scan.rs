//! Passes over one row of logits. Sums are taken in f32 within short runs and in f64 across them, so that the many
//! small terms of a large vocabulary are not lost beside a large one.

use super::math::exp;
use super::simd::{Isa, LANES, Simd, dispatch};

/// Values summed in f32 before the sum is carried over to f64.
pub const RUN: usize = 32 * LANES;

/// The logit of a token that has been ruled out.
pub const CUT: f32 = f32::NEG_INFINITY;

/// The largest value, or NaN if any value is NaN.
pub fn max(isa: Isa, values: &[f32]) -> f32 {
    dispatch!(isa, |s| {
        let (mut highest, mut numbers) = (s.splat(CUT), u16::MAX);
        for chunk in values.chunks(LANES) {
            let vector = s.load_padded(chunk, CUT);
            numbers &= s.at_least(vector, vector);
            highest = s.max(highest, vector);
        }
        if numbers == u16::MAX { s.max_lane(highest) } else { f32::NAN }
    })
}

/// `value = (value - shift) / divisor`.
pub fn shift_and_divide(isa: Isa, values: &mut [f32], shift: f32, divisor: f32) {
    dispatch!(isa, |s| for chunk in values.chunks_mut(LANES) {
        s.store_clipped(s.div(s.sub(s.load_padded(chunk, 0.0), s.splat(shift)), s.splat(divisor)), chunk);
    });
}

/// Sets the values below `threshold` to minus infinity.
pub fn cut_below(isa: Isa, values: &mut [f32], threshold: f32) {
    dispatch!(isa, |s| for chunk in values.chunks_mut(LANES) {
        let vector = s.load_padded(chunk, 0.0);
        s.store_clipped(s.if_less(vector, s.splat(threshold), s.splat(CUT), vector), chunk);
    });
}

/// Sets `weight = exp(value - shift)`, and gives the sum of the weights.
pub fn exponentiate(isa: Isa, values: &[f32], shift: f32, weights: &mut [f32]) -> f64 {
    dispatch!(isa, |s| {
        let mut total = 0.0;
        for (values, weights) in values.chunks(RUN).zip(weights.chunks_mut(RUN)) {
            let mut sum = s.zero();
            for (values, weights) in values.chunks(LANES).zip(weights.chunks_mut(LANES)) {
                let vector = exp(s, s.sub(s.load_padded(values, CUT), s.splat(shift)));
                s.store_clipped(vector, weights);
                sum = s.add(sum, vector);
            }
            total += f64::from(s.sum_lanes(sum));
        }
        total
    })
}

/// The sum of `exp(value - shift)` for each `RUN` of values.
pub fn run_masses(isa: Isa, values: &[f32], shift: f32) -> impl Iterator<Item = f64> {
    values.chunks(RUN).map(move |run| {
        dispatch!(isa, |s| {
            let mut sum = s.zero();
            for chunk in run.chunks(LANES) {
                sum = s.add(sum, exp(s, s.sub(s.load_padded(chunk, CUT), s.splat(shift))));
            }
            f64::from(s.sum_lanes(sum))
        })
    })
}

/// How many values reach `threshold`, and the sum of their weights.
pub fn count_and_mass(isa: Isa, values: &[f32], weights: &[f32], threshold: f32) -> (usize, f64) {
    dispatch!(isa, |s| {
        let (threshold, mut count, mut mass) = (s.splat(threshold), 0, 0.0);
        for (values, weights) in values.chunks(RUN).zip(weights.chunks(RUN)) {
            let mut sum = s.zero();
            for (values, weights) in values.chunks(LANES).zip(weights.chunks(LANES)) {
                let values = s.load_padded(values, f32::NAN);
                count += s.at_least(values, threshold).count_ones() as usize;
                sum = s.add(sum, s.if_less(values, threshold, s.zero(), s.load_padded(weights, 0.0)));
            }
            mass += f64::from(s.sum_lanes(sum));
        }
        (count, mass)
    })
}

/// Calls `visit`, in order, with each index whose value is at least `low` and below `high`.
/// It returns the `low` to go on with, which may take a few more values to have effect.
pub fn visit_between(isa: Isa, values: &[f32], mut low: f32, high: f32, mut visit: impl FnMut(usize) -> f32) {
    dispatch!(isa, |s| for (index, chunk) in values.chunks(LANES).enumerate() {
        let vector = s.load_padded(chunk, f32::NAN);
        let mut hits = s.at_least(vector, s.splat(low)) & !s.at_least(vector, s.splat(high));
        while hits != 0 {
            low = visit(index * LANES + hits.trailing_zeros() as usize);
            hits &= hits - 1;
        }
    });
}
