//! How far quantized or half-precision weights move a model's answers from those of a reference.

use serde::Serialize;

use crate::api::inside::runtime_of;
use crate::decode::choosers::best_token;
use crate::decode::log_sum_exp;
use crate::kernels::scan;
use crate::kernels::simd::Isa;
use crate::{Model, TokenScore};

#[derive(Debug, Default, Clone, Serialize)]
pub struct Damage {
    /// The mean KL divergence from the reference's distribution, in nats.
    pub kl: f64,
    pub top1_agreement: f64,
}

impl Damage {
    /// Compares the logits of one position.
    pub fn between(isa: Isa, reference: &[f32], logits: &[f32]) -> Self {
        let mut weights = vec![0.0; reference.len()];
        let total = scan::exponentiate(isa, reference, scan::max(isa, reference), &mut weights);
        let shift = log_sum_exp(isa, reference) - log_sum_exp(isa, logits);
        let terms = weights.iter().zip(reference).zip(logits);
        let sum: f64 = terms.map(|((&weight, &a), &b)| f64::from(weight) * (f64::from(a) - f64::from(b) - shift)).sum();
        Self { kl: sum / total, top1_agreement: f64::from(best_token(isa, reference) == best_token(isa, logits)) }
    }

    /// Adds the damage at each of these positions, which is computed on `model`'s threads.
    pub(super) fn add(&mut self, model: &Model, reference: &[TokenScore], scores: &[TokenScore]) {
        let cpu = &runtime_of(model).cpu;
        let mut each = vec![Self::default(); reference.len()];
        cpu.pool.for_each(each.iter_mut().zip(reference.iter().zip(scores)), |(one, (from, to))| {
            *one = Self::between(cpu.isa, &from.logits, &to.logits);
        });
        for one in each {
            self.kl += one.kl;
            self.top1_agreement += one.top1_agreement;
        }
    }
}
