//! The built-in ways to pick one token.

use super::Context;
use crate::kernels::scan::{self, RUN};
use crate::kernels::simd::Isa;

/// A chosen token, and how near the choice came to another.
#[derive(Clone, Copy)]
pub struct Pick {
    pub token: u32,
    /// About how much probability would have to move for another token to be picked. The wider it is, the more likely
    /// a similar model is to pick the same token.
    pub margin: f32,
}

/// The token with the highest logit. Ties go to the lowest id.
pub fn best_token(isa: Isa, logits: &[f32]) -> u32 {
    let mut first = usize::MAX;
    scan::visit_between(isa, logits, scan::max(isa, logits), f32::INFINITY, |token| {
        first = first.min(token);
        f32::INFINITY
    });
    first as u32
}

/// The best token. Its margin comes from its lead over the second best, which needs no softmax.
pub fn greedy(isa: Isa, logits: &[f32]) -> Pick {
    const MARGIN_PER_LOGIT: f32 = 0.1;
    let token = best_token(isa, logits);
    let (before, from_best) = logits.split_at(token as usize);
    let lead = from_best[0] - scan::max(isa, before).max(scan::max(isa, &from_best[1..]));
    Pick { token, margin: (MARGIN_PER_LOGIT * lead).min(0.5) }
}

/// Draws from the softmax: the tokens share the line from 0 to 1 in the order of their ids. The margin is the distance
/// from the random number to the nearest other token.
pub fn draw(logits: &[f32], context: &Context) -> Pick {
    let best = scan::max(context.isa, logits);
    let masses: Vec<_> = scan::run_masses(context.isa, logits, best).collect();
    let total = masses.iter().sum::<f64>();
    let (run, within_run) = locate(masses.iter().copied(), context.random() * total);

    let (logits, mut weights) = (&logits[run * RUN..logits.len().min((run + 1) * RUN)], [0.0; RUN]);
    scan::exponentiate(context.isa, logits, best, &mut weights);
    let (index, within_token) = locate(weights.into_iter().map(f64::from), within_run);
    let to_nearer_end = within_token.min(f64::from(weights[index]) - within_token).max(0.0);
    Pick { token: (run * RUN + index) as u32, margin: (to_nearer_end / total) as f32 }
}

/// The index of the mass that covers `point`, and how far into it that is. Past the end, the last one that is not 0.
fn locate(masses: impl Iterator<Item = f64>, mut point: f64) -> (usize, f64) {
    let mut found = (0, point);
    for (index, mass) in masses.enumerate().filter(|&(_, mass)| mass > 0.0) {
        found = (index, point);
        if point < mass {
            break;
        }
        point -= mass;
    }
    found
}
