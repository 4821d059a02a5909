//! The log-probabilities of given tokens, a step's worth at a time.

use super::choosers::best_token;
use super::{Choice, CompactLogprob, Need, Report, Row, Strategy, Task, describer};
use crate::error::{Cause, Result, fault};
use crate::kernels::scan;
use crate::kernels::simd::Isa;
use crate::kv::Footprint;

/// The logarithm of the softmax's denominator.
pub fn log_sum_exp(isa: Isa, logits: &[f32]) -> f64 {
    let best = scan::max(isa, logits);
    f64::from(best) + libm::log(scan::run_masses(isa, logits, best).sum())
}

/// One given token.
#[derive(Debug, Clone, Default)]
pub struct Scored {
    pub logprob: f64,
    /// Whether greedy decoding would have chosen it.
    pub greedy: bool,
    /// That position's logits, if they were asked for.
    pub logits: Vec<f32>,
    /// If the scoring is [`describing`](Scoring::describing).
    pub described: Option<CompactLogprob>,
}

pub struct Scoring {
    isa: Isa,
    tokens: Vec<u32>,
    /// The first token that has no score yet.
    next: usize,
    keep_logits: bool,
    /// If set, each token is described with this many alternatives.
    alternatives: Option<usize>,
    fresh: Vec<Scored>,
}

impl Scoring {
    /// Scores `tokens[first..]`, which is not empty and has a token before it.
    pub fn new(isa: Isa, tokens: Vec<u32>, first: usize, keep_logits: bool) -> Self {
        assert!((1..tokens.len()).contains(&first));
        Self { isa, tokens, next: first, keep_logits, alternatives: None, fresh: Vec::new() }
    }

    pub fn describing(self, alternatives: usize) -> Self {
        Self { alternatives: Some(alternatives), ..self }
    }
}

impl Strategy for Scoring {
    fn need(&self, _: usize) -> Need<'_> {
        Need { tokens: &self.tokens[..self.tokens.len() - 1], logits_from: self.next - 1 }
    }

    fn footprint(&self) -> Footprint {
        Footprint { sequences: 1, tokens: self.tokens.len() - 1, shared_tokens: 0 }
    }

    fn read<'a>(&'a mut self, rows: &[Row<'a>]) -> Vec<Task<'a>> {
        let (isa, keep_logits, alternatives) = (self.isa, self.keep_logits, self.alternatives);
        self.fresh.resize_with(rows.len(), Scored::default);
        let task = |((scored, &token), &Row { logits, .. }): ((&'a mut Scored, &u32), &Row<'a>)| -> Task<'a> {
            Box::new(move || {
                scored.logprob = f64::from(logits[token as usize]) - log_sum_exp(isa, logits);
                scored.greedy = best_token(isa, logits) == token;
                scored.logits = if keep_logits { logits.to_vec() } else { Vec::new() };
                scored.described = alternatives.map(|count| describer(isa, logits, count)(token));
            })
        };
        self.fresh.iter_mut().zip(&self.tokens[self.next..]).zip(rows).map(task).collect()
    }

    fn advance(&mut self, report: &mut dyn FnMut(Report)) -> Result<Vec<usize>> {
        for scored in self.fresh.drain(..) {
            if !scored.logprob.is_finite() {
                let why = fault!(
                    Decoding,
                    "the model gave a log-probability of {} at position {}",
                    scored.logprob,
                    self.next
                );
                return Err(why.caused_by(Cause::ModelGaveNoNumber));
            }
            report(Report::Scored(scored));
            self.next += 1;
        }
        Ok(if self.next < self.tokens.len() { vec![0] } else { Vec::new() })
    }

    fn into_choices(self: Box<Self>) -> Vec<Choice> {
        Vec::new()
    }
}
