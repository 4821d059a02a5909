//! A request for the log-probability of a given text.

use super::Prompt;
use crate::checkpoint::config::Json;
use crate::decode::{Scoring, ScoringOptions, Settings};
use crate::error::{Result, fail};
use crate::runtime::Runtime;

/// Asks how likely the model finds a continuation after a prompt. Nothing is generated.
#[derive(Debug, Clone)]
pub struct ScoreRequest {
    prompt: Prompt,
    continuation: Continuation,
    options: ScoringOptions,
    pub(super) group: u64,
}

#[derive(Debug, Clone)]
enum Continuation {
    Text(String),
    Tokens(Vec<u32>),
}

impl ScoreRequest {
    /// The two are split into tokens apart, so that no token lies across the boundary. A continuation that starts a
    /// new word therefore needs its space. An empty prompt starts from the model's start token.
    pub fn new(prompt: impl Into<String>, continuation: impl Into<String>) -> Self {
        Self::after(Prompt::Text(prompt.into()), continuation)
    }

    /// As [`new`](Self::new), after any kind of prompt. After messages, the continuation is the start of the reply.
    pub fn after(prompt: Prompt, continuation: impl Into<String>) -> Self {
        Self::of(prompt, Continuation::Text(continuation.into()))
    }

    /// As [`new`](Self::new), from tokens.
    pub fn tokens(prompt: impl Into<Vec<u32>>, continuation: impl Into<Vec<u32>>) -> Self {
        Self::of(Prompt::Tokens(prompt.into()), Continuation::Tokens(continuation.into()))
    }

    fn of(prompt: Prompt, continuation: Continuation) -> Self {
        Self { prompt, continuation, options: ScoringOptions::default(), group: 0 }
    }

    /// Gives each [`TokenScore`](crate::TokenScore) this many of its position's likeliest tokens.
    pub fn alternatives(mut self, count: usize) -> Self {
        self.options.alternatives = count;
        self
    }

    /// Gives each [`TokenScore`](crate::TokenScore) all the logits of its position.
    pub fn logits(mut self) -> Self {
        self.options.keeps_logits = true;
        self
    }

    /// Puts it in a group, as [`Prepared::group`](crate::Prepared::group) does.
    pub fn group(self, group: u64) -> Self {
        Self { group, ..self }
    }

    pub(super) fn strategy(self, runtime: &Runtime) -> Result<Scoring> {
        let language = &runtime.language;
        let prompt = self.prompt.tokens(runtime, &Settings::default(), &Ok(Json::new()))?;
        let continuation = match self.continuation {
            Continuation::Text(text) => runtime.tokenizer.encode_continuation(&text)?,
            Continuation::Tokens(tokens) => tokens,
        };
        let prompt = language.check_prompt(prompt)?;
        if continuation.is_empty() {
            fail!(Input, "the continuation is empty, so there is nothing to score");
        }
        let first_scored = prompt.len();
        let tokens = language.check_prompt([prompt, continuation].concat())?;
        // The last token is never read by the model, so it needs no room.
        if tokens.len() - 1 > language.context {
            let (tokens, context) = (tokens.len(), language.context);
            fail!(Input, "the pair has {tokens} tokens, but the context holds {context}; shorten the prompt");
        }
        Ok(Scoring::new(language.isa, tokens, first_scored, self.options))
    }
}
