//! Scores every spelling of some labels after one prompt, which is computed once.
//!
//! One sequence walks the tree of the spellings' tokens, a path at a time. Going to the next path drops the tokens in
//! which the two differ from the cache, just as wrong guesses are dropped.
//!
//! ```text
//! prompt ─┬─ " positive"                first path:  prompt "Neg"      logits after both
//!         ├─ " negative"
//!         ├─ "Neg" ── "ative"           second path:        "Pos"      logits after it
//!         └─ "Pos" ── "itive"
//! ```

use std::ops::Range;
use std::sync::Arc;

use super::{Choice, Completion, Event, FinishReason, LabelSet, Need, Piece, Plan, Report, Row, Strategy, Task};
use super::{Timings, common_length, log_sum_exp};
use crate::error::{Cause, Result, fault};
use crate::kv::Footprint;

pub struct Labelling {
    plan: Arc<Plan>,
    labels: Arc<LabelSet>,
    /// The index of the path that is being read.
    path: usize,
    /// The prompt, and then that path.
    tokens: Vec<u32>,
    /// The first position whose logits have not been seen.
    next: usize,
    /// For each row of this step: the spellings that it predicts a token of, and those tokens' log-probabilities.
    fresh: Vec<(Range<usize>, Vec<f64>)>,
    /// For each spelling, the sum over its tokens so far.
    logprobs: Vec<f64>,
}

impl Labelling {
    pub fn new(plan: &Arc<Plan>, labels: &Arc<LabelSet>) -> Self {
        Self {
            plan: Arc::clone(plan),
            labels: Arc::clone(labels),
            path: 0,
            tokens: [&plan.prompt[..], &labels.paths[0]].concat(),
            next: plan.prompt.len() - 1,
            fresh: Vec::new(),
            logprobs: vec![0.0; labels.spellings.len()],
        }
    }

    /// Moves on to the next path. False if there is none left.
    fn start_next_path(&mut self) -> bool {
        let [done, path, ..] = &self.labels.paths[self.path..] else { return false };
        let common = common_length(done, path);
        self.next = self.plan.prompt.len() + common;
        self.tokens.truncate(self.next);
        self.tokens.extend(&path[common..]);
        self.path += 1;
        true
    }

    fn completion(&self, timings: Timings) -> Completion {
        let (shares, mass) = self.labels.shares(&self.logprobs);
        let labels: Vec<_> = self.labels.names.iter().cloned().zip(shares).collect();
        // A tie goes to the first label.
        let (best, _) = labels.iter().rev().max_by(|a, b| a.1.total_cmp(&b.1)).expect("there are labels");
        let choice = Choice {
            text: best.clone(),
            reasoning: None,
            tool_calls: Vec::new(),
            token_ids: Vec::new(),
            finish_reason: FinishReason::Eos,
            stop: None,
            score: None,
            logprobs: None,
            end_logprob: None,
        };
        Completion { labels, label_mass: Some(mass), ..self.plan.completion(vec![choice], timings) }
    }
}

impl Strategy for Labelling {
    fn need(&self, _: usize) -> Need<'_> {
        Need { tokens: &self.tokens, logits_from: self.next }
    }

    fn footprint(&self) -> Footprint {
        self.plan.footprint()
    }

    /// The paths are in order, so no later one shares more with this one than the next does.
    fn cuts(&self, _: usize) -> Range<usize> {
        let [path, next, ..] = &self.labels.paths[self.path..] else { return 0..0 };
        self.plan.prompt.len()..self.plan.prompt.len() + common_length(path, next) + 1
    }

    fn read<'a>(&'a mut self, rows: &[Row<'a>]) -> Vec<Task<'a>> {
        let (isa, labels) = (self.plan.language.isa, &*self.labels);
        let first_depth = self.next + 1 - self.plan.prompt.len();
        self.fresh.resize_with(rows.len(), Default::default);
        let mut tasks: Vec<Task> = Vec::new();
        for ((depth, fresh), &Row { logits, .. }) in (first_depth..).zip(&mut self.fresh).zip(rows) {
            let predicted = labels.extensions_of(&labels.paths[self.path][..depth]);
            tasks.push(Box::new(move || {
                let total = log_sum_exp(isa, logits);
                let tokens = labels.spellings[predicted.clone()].iter().map(|spelling| spelling.tokens[depth]);
                *fresh = (predicted, tokens.map(|token| f64::from(logits[token as usize]) - total).collect());
            }));
        }
        tasks
    }

    fn advance(&mut self, report: &mut Report) -> Result<Vec<usize>> {
        for (predicted, logprobs) in self.fresh.drain(..) {
            if let Some(logprob) = logprobs.iter().find(|logprob| !logprob.is_finite()) {
                let why = fault!(Decoding, "the model gave a label a log-probability of {logprob}");
                return Err(why.caused_by(Cause::ModelGaveNoNumber));
            }
            self.logprobs[predicted].iter_mut().zip(logprobs).for_each(|(sum, logprob)| *sum += logprob);
            self.next += 1;
        }
        if self.next < self.tokens.len() || self.start_next_path() {
            return Ok(vec![0]);
        }
        let best = self.completion(Timings::default()).text().to_owned();
        report.events.push(Event::Piece(Piece { text: best, ..Piece::default() }));
        Ok(Vec::new())
    }

    fn finish(self: Box<Self>, timings: Timings) -> Event {
        Event::Finished(Box::new(self.completion(timings)))
    }
}
