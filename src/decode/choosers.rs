//! The built-in ways to pick one token.

use super::{Chooser, Context};
use crate::error::Result;
use crate::kernels::scan::{self, RUN};
use crate::kernels::simd::Isa;

/// The best token; ties go to the lowest id.
#[derive(Clone)]
pub struct Greedy;

pub fn best_token(isa: Isa, logits: &[f32]) -> u32 {
    let mut first = usize::MAX;
    scan::visit_between(isa, logits, scan::max(isa, logits), f32::INFINITY, |token| {
        first = first.min(token);
        f32::INFINITY
    });
    first as u32
}

impl Chooser for Greedy {
    fn choose(&mut self, logits: &[f32], context: &Context) -> Result<u32> {
        Ok(best_token(context.isa, logits))
    }
}

/// Draws from the softmax: the tokens share the line from 0 to 1 in the order of their ids.
#[derive(Clone)]
pub struct Draw;

impl Chooser for Draw {
    fn choose(&mut self, logits: &[f32], context: &Context) -> Result<u32> {
        let best = scan::max(context.isa, logits);
        let masses: Vec<_> = scan::run_masses(context.isa, logits, best).collect();
        let (run, rest) = locate(masses.iter().copied(), context.random() * masses.iter().sum::<f64>());

        let (logits, mut weights) = (&logits[run * RUN..logits.len().min((run + 1) * RUN)], [0.0; RUN]);
        scan::exponentiate(context.isa, logits, best, &mut weights);
        Ok((run * RUN + locate(weights.into_iter().map(f64::from), rest).0) as u32)
    }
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
