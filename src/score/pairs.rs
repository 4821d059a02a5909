//! The log-probability of each row's continuation after its prompt.

use serde::Serialize;
use serde_json::value::RawValue;

use crate::api::pipeline::{Work, json_line};
use crate::api::runtime::Runtime;
use crate::decode::{Scoring, Strategy};
use crate::engine::Done;
use crate::error::{Result, fail};
use crate::rows::{CONTINUATION, Cell, Extra, Row};

pub struct Pairs<'a> {
    pub runtime: &'a Runtime,
    pub prompt_field: &'a str,
}

#[derive(Serialize)]
struct Line<'a> {
    id: &'a RawValue,
    logprob: f64,
    tokens: usize,
    greedy: bool,
    #[serde(skip_serializing_if = "Extra::is_empty")]
    extra: Extra,
}

impl Pairs<'_> {
    /// The two are split into tokens apart, so that no token lies across the boundary.
    fn scoring(&self, prompt: &str, continuation: &str) -> Result<Scoring> {
        let Runtime { language, tokenizer, .. } = self.runtime;
        let prompt = language.check_prompt(self.runtime.encode(prompt)?)?;
        let continuation = tokenizer.encode_continuation(continuation)?;
        if continuation.is_empty() {
            fail!(Input, "the continuation is empty, so there is nothing to score");
        }
        let (first, tokens) = (prompt.len(), language.check_prompt([prompt, continuation].concat())?);
        if tokens.len() - 1 > language.context {
            let (tokens, context) = (tokens.len(), language.context);
            fail!(Input, "the pair has {tokens} tokens, but the context holds {context}; shorten the prompt");
        }
        Ok(Scoring::new(language.isa, tokens, first, false))
    }
}

impl Work for Pairs<'_> {
    type Job = Extra;

    fn start(&mut self, _: &Cell, mut row: Row) -> Result<(Extra, Box<dyn Strategy>), String> {
        let (prompt, continuation) = (row.take_text(self.prompt_field)?, row.take_text(CONTINUATION)?);
        Ok((Extra(row.fields?), Box::new(self.scoring(&prompt, &continuation).map_err(|why| why.to_string())?)))
    }

    fn finish(&self, id: &RawValue, Done { job, scores, outcome, .. }: Done<Extra>) -> Result<String> {
        outcome?;
        let (logprob, greedy) =
            (scores.iter().map(|token| token.logprob).sum(), scores.iter().all(|token| token.greedy));
        Ok(json_line(&Line { id, logprob, tokens: scores.len(), greedy, extra: job }))
    }
}
