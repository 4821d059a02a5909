//! The filters that shape the draw: temperature, top-k, top-p and min-p. None sorts the vocabulary.

use std::cell::Cell;
use std::cmp::Ordering;

use super::{Context, Filter, with_buffer};
use crate::error::Result;
use crate::kernels::scan;
use crate::kernels::simd::Isa;

const CUT: f32 = f32::NEG_INFINITY;

/// A token id and its logit.
pub type Ranked = (u32, f32);

/// Best first; ties go to the lowest id.
fn by_rank(a: &Ranked, b: &Ranked) -> Ordering {
    b.1.partial_cmp(&a.1).unwrap_or(Ordering::Equal).then(a.0.cmp(&b.0))
}

/// The `count` best tokens that are not banned, in no order.
fn best_unordered(isa: Isa, logits: &[f32], count: usize) -> Vec<Ranked> {
    let (mut found, mut bar) = (Vec::new(), f32::MIN);
    let Some(last) = count.checked_sub(1) else { return found };
    let keep_best = |found: &mut Vec<Ranked>| {
        let worst = found.select_nth_unstable_by(last, by_rank).1.1;
        found.truncate(count);
        worst
    };
    scan::visit_between(isa, logits, bar, f32::INFINITY, |token| {
        found.push((token as u32, logits[token]));
        if found.len() / 2 > count {
            bar = keep_best(&mut found).next_up();
        }
        bar
    });
    if found.len() > count {
        keep_best(&mut found);
    }
    found
}

/// The `count` best tokens that are not banned, best first.
pub fn best(isa: Isa, logits: &[f32], count: usize) -> Vec<Ranked> {
    let mut best = best_unordered(isa, logits, count);
    best.sort_unstable_by(by_rank);
    best
}

#[derive(Clone)]
pub struct Temperature(pub f64);

impl Filter for Temperature {
    fn name(&self) -> &str {
        "temperature"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        // With the best logit at 0, no temperature can overflow it.
        let best = scan::max(context.isa, logits);
        scan::shift_and_divide(context.isa, logits, best, (self.0 as f32).max(f32::MIN_POSITIVE));
        Ok(())
    }
}

#[derive(Clone)]
pub struct TopK(pub usize);

impl Filter for TopK {
    fn name(&self) -> &str {
        "top_k"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        let kept = best_unordered(context.isa, logits, self.0);
        logits.fill(CUT);
        kept.into_iter().for_each(|(token, logit)| logits[token as usize] = logit);
        Ok(())
    }
}

#[derive(Clone)]
pub struct TopP(pub f64);

impl TopP {
    /// Lets probabilities that add up to exactly p reach it, however they were rounded.
    const SLACK: f64 = 1e-6;
    const FEW_ENOUGH_TO_SORT: usize = 128;

    /// Bisects for logits `low..high` between which the cut falls. Gives them and the mass at or above `high`.
    fn bracket(
        isa: Isa,
        logits: &[f32],
        weights: &[f32],
        target: f64,
        (mut low, mut high): (f32, f32),
    ) -> (f32, f32, f64) {
        let (mut count_from_low, mut count_from_high, mut mass_from_high) = (logits.len(), 0, 0.0);
        for _ in 0..f32::MANTISSA_DIGITS {
            if count_from_low - count_from_high <= Self::FEW_ENOUGH_TO_SORT {
                break;
            }
            let middle = low.midpoint(high);
            match scan::count_and_mass(isa, logits, weights, middle) {
                (count, mass) if mass >= target => (low, count_from_low) = (middle, count),
                (count, mass) => (high, count_from_high, mass_from_high) = (middle, count, mass),
            }
        }
        (low, high, mass_from_high)
    }
}

impl Filter for TopP {
    fn name(&self) -> &str {
        "top_p"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        thread_local!(static WEIGHTS: Cell<Vec<f32>> = const { Cell::new(Vec::new()) });
        with_buffer(&WEIGHTS, logits.len(), |weights| {
            let (isa, best) = (context.isa, scan::max(context.isa, logits));
            let total = scan::exponentiate(isa, logits, best, weights);
            let target = (self.0 * total * (1.0 - Self::SLACK)).max(f64::MIN_POSITIVE);
            // All the tokens below this logit together weigh less than what is to be cut.
            let floor = best + libm::log((total - target) / logits.len() as f64).min(0.0) as f32 - 1.0;
            let (low, high, mut mass) = Self::bracket(isa, logits, weights, target, (floor, best.next_up()));

            let mut doubtful = Vec::new();
            scan::visit_between(isa, logits, low, high, |token| {
                doubtful.push((token as u32, logits[token]));
                low
            });
            doubtful.sort_unstable_by(by_rank);
            scan::cut_below(isa, logits, low);
            for (token, _) in doubtful {
                if mass >= target {
                    logits[token as usize] = CUT;
                }
                mass += f64::from(weights[token as usize]);
            }
        });
        Ok(())
    }
}

#[derive(Clone)]
pub struct MinP(pub f64);

impl Filter for MinP {
    fn name(&self) -> &str {
        "min_p"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        // As for top-p: a token at exactly the limit stays, however it was rounded.
        let bar = f64::from(scan::max(context.isa, logits)) + libm::log(self.0) - TopP::SLACK;
        scan::cut_below(context.isa, logits, bar as f32);
        Ok(())
    }
}
