//! One sample or beam: everything that is cloned at a fork.

use std::cell::Cell;
use std::sync::Arc;

use super::{Chain, Choice, Constraint, Context, FinishReason, Plan, TokenLogprob, Trace, describer, with_buffer};
use crate::error::Result;
use crate::text::TextStream;

#[derive(Clone)]
pub struct Branch {
    pub plan: Arc<Plan>,
    pub sample: usize,
    /// The prompt and the output.
    pub tokens: Vec<u32>,
    pub chain: Chain,
    pub text: TextStream,
    /// Shared, since beams are cloned at every step.
    pub logprobs: Vec<Arc<TokenLogprob>>,
    pub end_logprob: Option<Arc<TokenLogprob>>,
}

/// Why a branch ended, and the stop text if one matched.
pub type Ending = (FinishReason, Option<String>);

impl Branch {
    pub fn new(plan: &Arc<Plan>, chain: Chain) -> Self {
        let text = plan.text_stream();
        Self {
            plan: Arc::clone(plan),
            sample: 0,
            tokens: plan.prompt.clone(),
            chain,
            text,
            logprobs: Vec::new(),
            end_logprob: None,
        }
    }

    pub fn generated(&self) -> &[u32] {
        &self.tokens[self.plan.prompt.len()..]
    }

    /// Lends the chain a copy of the logits, since several branches may read one row.
    pub fn with_copy<R>(&mut self, logits: &[f32], work: impl FnOnce(&mut Chain, &mut [f32], &Context) -> R) -> R {
        thread_local!(static COPY: Cell<Vec<f32>> = const { Cell::new(Vec::new()) });
        with_buffer(&COPY, logits.len(), |copy| {
            copy.copy_from_slice(logits);
            work(&mut self.chain, copy, &self.plan.context(&self.tokens, self.sample))
        })
    }

    pub fn trace(&mut self, raw: &[f32], candidates: usize) -> Result<Trace> {
        self.with_copy(raw, |chain, logits, context| chain.trace(raw, logits, context, candidates))
    }

    /// If log-probabilities are wanted, a function that describes any token under these logits.
    pub fn describer<'a>(&'a self, logits: &'a [f32]) -> Option<impl Fn(u32) -> TokenLogprob + 'a> {
        Some(describer(&self.plan.language, logits, self.plan.settings.logprobs?))
    }

    pub fn next_is_last(&self) -> bool {
        self.generated().len() + 1 >= self.plan.limit.0
    }

    pub fn would_end(&self, token: u32) -> bool {
        self.next_is_last()
            || self.plan.end_tokens.contains(&token)
            || self.text.would_stop(self.plan.language.vocabulary.bytes(token))
            || self.chain.constraint.as_ref().is_some_and(|constraint| constraint.would_complete(token))
    }

    pub fn push(&mut self, token: u32, logprob: Option<TokenLogprob>) -> Option<Ending> {
        let ending = if self.plan.end_tokens.contains(&token) {
            self.end_logprob = logprob.map(Arc::new);
            (FinishReason::Eos, None)
        } else {
            let is_last = self.next_is_last();
            self.tokens.push(token);
            self.logprobs.extend(logprob.map(Arc::new));
            self.chain.accept(token);
            match self.text.push(self.plan.language.vocabulary.bytes(token)) {
                Some(stop) => (FinishReason::Stop, Some(stop)),
                None if self.chain.constraint.as_ref().is_some_and(Constraint::is_complete) => {
                    (FinishReason::Eos, None)
                }
                None if is_last => (self.plan.limit.1, None),
                None => return None,
            }
        };
        self.text.end();
        Some(ending)
    }

    pub fn into_choice(self, (finish_reason, stop): Ending, score: Option<f64>) -> Choice {
        let (text, token_ids) = (self.text.text().to_owned(), self.generated().to_vec());
        let logprobs =
            self.plan.settings.logprobs.map(|_| self.logprobs.into_iter().map(Arc::unwrap_or_clone).collect());
        Choice {
            text,
            token_ids,
            finish_reason,
            stop,
            score,
            logprobs,
            end_logprob: self.end_logprob.map(Arc::unwrap_or_clone),
        }
    }
}
