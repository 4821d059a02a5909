//! The log-probabilities of given tokens, a step's worth at a time.

use super::choosers::best_token;
use super::logprob::top_logprobs;
use super::{Event, Need, Report, Row, Score, Strategy, Task, Timings, TokenScore, log_sum_exp};
use crate::error::{Cause, Result, fault};
use crate::kernels::simd::Isa;
use crate::kv::Footprint;

/// What each token's score has besides its log-probability.
#[derive(Debug, Clone, Copy, Default)]
pub struct ScoringOptions {
    pub alternatives: usize,
    pub keeps_logits: bool,
}

pub struct Scoring {
    isa: Isa,
    tokens: Vec<u32>,
    /// The index of the first token that has no score yet.
    next: usize,
    options: ScoringOptions,
    /// The scores of this step.
    fresh: Vec<TokenScore>,
    /// The log-probabilities of all the tokens scored so far.
    logprobs: Vec<f64>,
    is_greedy: bool,
}

impl Scoring {
    /// Scores `tokens[first..]`, which is not empty and has a token before it.
    pub fn new(isa: Isa, tokens: Vec<u32>, first: usize, options: ScoringOptions) -> Self {
        assert!((1..tokens.len()).contains(&first));
        Self { isa, tokens, next: first, options, fresh: Vec::new(), logprobs: Vec::new(), is_greedy: true }
    }
}

fn score_token(isa: Isa, logits: &[f32], id: u32, options: ScoringOptions) -> TokenScore {
    let total = log_sum_exp(isa, logits);
    TokenScore {
        id,
        logprob: f64::from(logits[id as usize]) - total,
        greedy: best_token(isa, logits) == id,
        top: top_logprobs(isa, logits, total, options.alternatives).collect(),
        logits: if options.keeps_logits { logits.to_vec() } else { Vec::new() },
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
        let (isa, options) = (self.isa, self.options);
        self.fresh.resize_with(rows.len(), TokenScore::default);
        let task = |((score, &token), &Row { logits, .. }): ((&'a mut TokenScore, &u32), &Row<'a>)| -> Task<'a> {
            Box::new(move || *score = score_token(isa, logits, token, options))
        };
        self.fresh.iter_mut().zip(&self.tokens[self.next..]).zip(rows).map(task).collect()
    }

    fn advance(&mut self, report: &mut Report) -> Result<Vec<usize>> {
        for score in self.fresh.drain(..) {
            if !score.logprob.is_finite() {
                let (logprob, position) = (score.logprob, self.next);
                let why = fault!(Decoding, "the model gave a log-probability of {logprob} at position {position}");
                return Err(why.caused_by(Cause::ModelGaveNoNumber));
            }
            self.logprobs.push(score.logprob);
            self.is_greedy &= score.greedy;
            self.next += 1;
            report.events.push(Event::TokenScore(score));
        }
        Ok(if self.next < self.tokens.len() { vec![0] } else { Vec::new() })
    }

    fn finish(self: Box<Self>, timings: Timings) -> Event {
        let logprob = self.logprobs.iter().sum();
        Event::Scored(Score { logprob, logprobs: self.logprobs, greedy: self.is_greedy, timings })
    }
}
