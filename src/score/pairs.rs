//! The log-probability of each row's continuation after its prompt.

use serde::Serialize;
use serde_json::value::RawValue;

use crate::record::json_line;
use crate::rows::pipeline::{Work, bad_row};
use crate::rows::prompt::{take_field, take_prompt};
use crate::rows::{CONTINUATION, Cell, Extra, Row, Rules};
use crate::{Event, Prompt, RequestId, Result, ScoreRequest, Session};

pub struct Pairs<'a> {
    pub prompt_field: &'a str,
    /// May turn a row's text into a conversation.
    pub apply_chat_flags: &'a dyn Fn(Prompt) -> Prompt,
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

impl Work for Pairs<'_> {
    type Job = Extra;

    fn start(&mut self, session: &mut Session, _: &Cell, mut row: Row) -> Result<(Extra, RequestId)> {
        // Beside a prompt, messages are data and pass through.
        let take = if row.get(self.prompt_field).is_some() { take_field } else { take_prompt };
        let prompt = (self.apply_chat_flags)(take(&mut row, self.prompt_field, Rules::Current).map_err(bad_row)?);
        let continuation = row.take_text(CONTINUATION).map_err(bad_row)?;
        Ok((Extra(row.fields.map_err(bad_row)?), session.submit_score(ScoreRequest::after(prompt, continuation))?))
    }

    fn line(&self, id: &RawValue, extra: Extra, last: Event) -> String {
        let Event::Scored(score) = last else { unreachable!("a request to score ends with its score") };
        json_line(&Line { id, logprob: score.logprob, tokens: score.logprobs.len(), greedy: score.greedy, extra })
    }
}
