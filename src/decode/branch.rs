//! One sample or beam: everything that is cloned at a fork.

use std::cell::Cell;
use std::sync::Arc;

use super::reply::Parts;
use super::{
    Chain, Choice, CompactLogprob, Compiled, Context, FinishReason, Guide, Piece, Plan, Plugins, TokenLogprob, Trace,
    describer, with_buffer,
};
use crate::error::Result;
use crate::text::{TextStream, ToolCall};

#[derive(Clone)]
pub struct Branch {
    pub plan: Arc<Plan>,
    pub sample: usize,
    /// The prompt and the output.
    pub tokens: Vec<u32>,
    pub chain: Chain,
    pub text: TextStream,
    pub(super) reasoning: TextStream,
    pub(super) calls: Vec<ToolCall>,
    /// How many of `calls` have been reported in a piece.
    pub(super) reported_calls: usize,
    pub(super) logprobs: Vec<CompactLogprob>,
    pub(super) end_logprob: Option<CompactLogprob>,
    /// If false, log-probabilities are reported only in the pieces, in their compact form.
    pub(super) spells_logprobs: bool,
}

/// Why a branch ended, and the stop text if one matched.
pub type Ending = (FinishReason, Option<String>);

impl Branch {
    pub fn new(plan: &Arc<Plan>, compiled: Compiled, plugins: Plugins) -> Self {
        let spells_logprobs = !plugins.compact_logprobs;
        let chain = Chain::new(plan, compiled, plugins);
        let text = plan.text_stream();
        let mut branch = Self {
            plan: Arc::clone(plan),
            sample: 0,
            tokens: plan.prompt.clone(),
            chain,
            text,
            reasoning: TextStream::new(&[]),
            calls: Vec::new(),
            reported_calls: 0,
            logprobs: Vec::new(),
            end_logprob: None,
            spells_logprobs,
        };
        // A prefill may hold a whole call.
        branch.take_parts();
        branch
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
        if self.plan.reply_form.is_some() {
            return self.clone().push(token, None).is_some();
        }
        self.next_is_last()
            || self.plan.end_tokens.contains(&token)
            || self.text.would_stop(self.plan.language.vocabulary.bytes(token))
            || self.chain.guide.as_ref().is_some_and(|guide| guide.would_complete(token))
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
            let stop = match self.plan.reply_form {
                Some(_) => self.take_parts(),
                None => self.text.push(self.plan.language.vocabulary.bytes(token)),
            };
            match stop {
                Some(stop) => (FinishReason::Stop, Some(stop)),
                None if self.chain.guide.as_ref().is_some_and(Guide::is_complete) => (FinishReason::Eos, None),
                None if is_last => (self.plan.limit.reason, None),
                None => return None,
            }
        };
        Some(self.end(ending))
    }

    /// Settles the text that was held back, in which a stop text may yet be found.
    fn end(&mut self, (mut reason, mut stop): Ending) -> Ending {
        if let Some(Guide::Reply(reader)) = self.chain.guide.as_mut().filter(|_| stop.is_none()) {
            reader.finish(reason != FinishReason::Eos);
            stop = self.take_parts();
        }
        self.text.end();
        if stop.is_some() {
            reason = FinishReason::Stop;
        }
        let has_called = !self.calls.is_empty() && matches!(reason, FinishReason::Eos | FinishReason::Stop);
        (if has_called { FinishReason::ToolCalls } else { reason }, stop)
    }

    /// Takes over what a reply's reader has settled. Gives the stop text that this completes, if any.
    fn take_parts(&mut self) -> Option<String> {
        let Some(Guide::Reply(reader)) = &mut self.chain.guide else { return None };
        let Parts { reasoning, text, calls } = std::mem::take(&mut reader.parts);
        self.reasoning.push(&reasoning);
        for (name, arguments) in calls {
            self.calls.push(ToolCall { id: self.next_call_id(), name, arguments });
        }
        self.text.push(&text)
    }

    /// A hash of the seed, the sample, the call's index and the tokens. The tokens are in it so that the calls of one
    /// conversation differ although each turn has the same seed.
    fn next_call_id(&self) -> String {
        let numbers = [self.plan.seed, self.sample as u64, self.calls.len() as u64];
        let mut hasher = blake3::Hasher::new();
        for number in numbers.into_iter().chain(self.tokens.iter().map(|&token| token.into())) {
            hasher.update(&number.to_le_bytes());
        }
        format!("call_{:.24}", hasher.finalize().to_hex().as_str())
    }

    /// The output that was not yet reported, which starts at its token `from`.
    pub(super) fn take_piece(&mut self, choice: usize, from: usize, traces: Vec<Trace>) -> Piece {
        let (logprobs, compact_logprobs) = match self.spells_logprobs {
            true => (self.spelled_logprobs(from), Vec::new()),
            false => (Vec::new(), self.logprobs.drain(..).collect()),
        };
        let (text, token_ids) = (self.text.take_new().to_owned(), self.generated()[from..].to_vec());
        let reasoning = self.reasoning.take_new().to_owned();
        let tool_calls = self.calls[std::mem::replace(&mut self.reported_calls, self.calls.len())..].to_vec();
        Piece { choice, text, reasoning, tool_calls, token_ids, logprobs, traces, compact_logprobs }
    }

    fn spelled_logprobs(&self, from: usize) -> Vec<TokenLogprob> {
        self.logprobs.iter().skip(from).map(|logprob| logprob.spell(&self.plan.language.vocabulary)).collect()
    }

    pub fn into_choice(self, (finish_reason, stop): Ending, score: Option<f64>) -> Choice {
        let (text, token_ids) = (self.text.text().to_owned(), self.generated().to_vec());
        let logprobs =
            (self.plan.settings.logprobs.is_some() && self.spells_logprobs).then(|| self.spelled_logprobs(0));
        let reasoning = Some(self.reasoning.text().to_owned()).filter(|thought| !thought.is_empty());
        let Self { calls: tool_calls, end_logprob, .. } = self;
        Choice { text, reasoning, tool_calls, token_ids, finish_reason, stop, score, logprobs, end_logprob }
    }
}
