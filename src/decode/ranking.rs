//! The best tokens of a row of logits, without sorting the vocabulary.

use std::cmp::Ordering;

use crate::kernels::scan;
use crate::kernels::simd::Isa;

/// A token id and its logit.
pub type Ranked = (u32, f32);

/// Best first; ties go to the lowest id.
pub fn by_rank(a: &Ranked, b: &Ranked) -> Ordering {
    b.1.partial_cmp(&a.1).unwrap_or(Ordering::Equal).then(a.0.cmp(&b.0))
}

/// The `count` best tokens that are not banned, in no order.
pub fn best_unordered(isa: Isa, logits: &[f32], count: usize) -> Vec<Ranked> {
    let mut found = Vec::new();
    // A token below this logit cannot be among the best.
    let mut threshold = f32::MIN;
    let Some(last) = count.checked_sub(1) else { return found };
    let keep_best = |found: &mut Vec<Ranked>| {
        let worst = found.select_nth_unstable_by(last, by_rank).1.1;
        found.truncate(count);
        worst
    };
    scan::visit_between(isa, logits, threshold, f32::INFINITY, |token| {
        found.push((token as u32, logits[token]));
        if found.len() / 2 > count {
            threshold = keep_best(&mut found).next_up();
        }
        threshold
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
