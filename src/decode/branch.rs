//! One sample or beam: everything that is cloned at a fork.

use std::cell::Cell;
use std::sync::Arc;

use super::{
    Chain, Choice, CompactLogprob, Constraint, Context, FinishReason, Grammar, Piece, Plan, Plugins, TokenLogprob,
    Trace, describer, with_buffer,
};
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
    pub(super) logprobs: Vec<CompactLogprob>,
    pub(super) end_logprob: Option<CompactLogprob>,
    /// If false, log-probabilities leave with the pieces, in their compact form.
    pub(super) spells_logprobs: bool,
}

/// Why a branch ended, and the stop text if one matched.
pub type Ending = (FinishReason, Option<String>);

impl Branch {
    pub fn new(plan: &Arc<Plan>, grammar: Option<Grammar>, plugins: Plugins) -> Self {
        let spells_logprobs = !plugins.compact_logprobs;
        let chain = Chain::new(plan, grammar, plugins);
        let text = plan.text_stream();
        Self {
            plan: Arc::clone(plan),
            sample: 0,
            tokens: plan.prompt.clone(),
            chain,
            text,
            logprobs: Vec::new(),
            end_logprob: None,
            spells_logprobs,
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
    pub fn describer<'a>(&'a self, logits: &'a [f32]) -> Option<impl Fn(u32) -> CompactLogprob + 'a> {
        Some(describer(self.plan.language.isa, logits, self.plan.settings.logprobs?))
    }

    pub fn next_is_last(&self) -> bool {
        self.generated().len() + 1 >= self.plan.limit.tokens
    }

    pub fn would_end(&self, token: u32) -> bool {
        self.next_is_last()
            || self.plan.end_tokens.contains(&token)
            || self.text.would_stop(self.plan.language.vocabulary.bytes(token))
            || self.chain.constraint.as_ref().is_some_and(|constraint| constraint.would_complete(token))
    }

    pub fn push(&mut self, token: u32, logprob: Option<CompactLogprob>) -> Option<Ending> {
        let ending = if self.plan.end_tokens.contains(&token) {
            self.end_logprob = logprob;
            (FinishReason::Eos, None)
        } else {
            let is_last = self.next_is_last();
            self.tokens.push(token);
            self.logprobs.extend(logprob);
            self.chain.accept(token);
            match self.text.push(self.plan.language.vocabulary.bytes(token)) {
                Some(stop) => (FinishReason::Stop, Some(stop)),
                None if self.chain.constraint.as_ref().is_some_and(Constraint::is_complete) => {
                    (FinishReason::Eos, None)
                }
                None if is_last => (self.plan.limit.reason, None),
                None => return None,
            }
        };
        self.text.end();
        Some(ending)
    }

    /// The output that was not yet reported, which starts at its token `from`.
    pub(super) fn take_piece(&mut self, choice: usize, from: usize, traces: Vec<Trace>) -> Piece {
        let (logprobs, compact_logprobs) = match self.spells_logprobs {
            true => (self.spelled_logprobs(from), Vec::new()),
            false => (Vec::new(), self.logprobs.drain(..).collect()),
        };
        let (text, token_ids) = (self.text.take_new().to_owned(), self.generated()[from..].to_vec());
        Piece { choice, text, token_ids, logprobs, traces, compact_logprobs }
    }

    fn spelled_logprobs(&self, from: usize) -> Vec<TokenLogprob> {
        self.logprobs.iter().skip(from).map(|logprob| logprob.spell(&self.plan.language.vocabulary)).collect()
    }

    pub fn into_choice(self, (finish_reason, stop): Ending, score: Option<f64>) -> Choice {
        let (text, token_ids) = (self.text.text().to_owned(), self.generated().to_vec());
        let logprobs =
            (self.plan.settings.logprobs.is_some() && self.spells_logprobs).then(|| self.spelled_logprobs(0));
        Choice { text, token_ids, finish_reason, stop, score, logprobs, end_logprob: self.end_logprob }
    }
}
