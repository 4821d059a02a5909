//! Turns the engine's updates into OpenAI's responses and chunks.

use std::time::UNIX_EPOCH;

use serde_json::{Value, json};

use super::logprobs;
use super::request::{Endpoint, Order};
use super::worker::Update;
use crate::decode::{Choice, FinishReason, Piece, TokenLogprob};

/// What is said of one choice at one time.
#[derive(Default)]
struct Part {
    index: usize,
    text: String,
    /// For an echo with log-probabilities: the prompt's first token, which has none.
    opening: Option<Vec<u8>>,
    logprobs: Vec<TokenLogprob>,
    finish_reason: Option<FinishReason>,
}

pub struct Reply {
    order: Order,
    /// The fields that every response and chunk has.
    envelope: Value,
    choices_per_prompt: usize,
    /// Of each prompt's tokens.
    scores: Vec<Vec<TokenLogprob>>,
    /// For each choice that has begun, the bytes of the tokens that were reported.
    spoken: Vec<Option<Vec<u8>>>,
    finished: Vec<Part>,
    completion_tokens: usize,
    cached_tokens: usize,
}

pub fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Reply {
    pub fn new(order: Order, model: &str, fingerprint: &str) -> Self {
        let (prefix, object) = match (order.endpoint, order.streams) {
            (Endpoint::Completions, _) => ("cmpl", "text_completion"),
            (Endpoint::Chat, false) => ("chatcmpl", "chat.completion"),
            (Endpoint::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
        };
        let (id, prompts, plan) =
            (format!("{prefix}-{:032x}", rand::random::<u128>()), order.plans.len(), &order.plans[0]);
        let mut envelope = json!({"id": id, "object": object, "created": now(), "model": model, "system_fingerprint": fingerprint, "seed": plan.seed});
        if plan.settings.truncate.is_some() {
            envelope["truncated_tokens"] = order.plans.iter().map(|plan| plan.truncated_tokens).sum::<usize>().into();
        }
        let choices_per_prompt = plan.settings.samples.unwrap_or(1);
        let (scores, spoken) = (vec![Vec::new(); prompts], vec![None; prompts * choices_per_prompt]);
        Self {
            order,
            envelope,
            choices_per_prompt,
            scores,
            spoken,
            finished: Vec::new(),
            completion_tokens: 0,
            cached_tokens: 0,
        }
    }

    pub fn order(&self) -> &Order {
        &self.order
    }

    /// Gives the chunks to send, if the reply is streamed.
    pub fn take(&mut self, prompt: usize, update: Update) -> Vec<Value> {
        let first = prompt * self.choices_per_prompt;
        let parts = match update {
            Update::Scored(token) => {
                self.scores[prompt].push(token);
                Vec::new()
            }
            Update::Piece(Piece { choice, text, logprobs, .. }) if !(text.is_empty() && logprobs.is_empty()) => {
                vec![Part { index: first + choice, text, logprobs, ..Part::default() }]
            }
            Update::Piece(_) => Vec::new(),
            Update::Finished(choices, timings) => {
                self.completion_tokens += choices.iter().map(|choice| choice.token_ids.len()).sum::<usize>();
                self.cached_tokens += timings.cached_tokens;
                let ending = |(index, choice): (usize, Choice)| {
                    let mut part = Part { index, finish_reason: Some(choice.finish_reason), ..Part::default() };
                    if !self.order.streams {
                        (part.text, part.logprobs) = (choice.text, choice.logprobs.unwrap_or_default());
                    }
                    // Evaluation harnesses drop the last token of an echo, so an end token must be there.
                    part.logprobs.extend(choice.end_logprob.filter(|_| self.order.echoes.is_some()));
                    part
                };
                (first..).zip(choices).map(ending).collect()
            }
        };
        self.emit(parts)
    }

    /// Ends every choice with no new token.
    pub fn end_without_output(&mut self) -> Vec<Value> {
        self.emit(
            (0..self.spoken.len())
                .map(|index| Part { index, finish_reason: Some(FinishReason::Length), ..Part::default() })
                .collect(),
        )
    }

    fn emit(&mut self, parts: Vec<Part>) -> Vec<Value> {
        if !self.order.streams {
            self.finished.extend(parts);
            return Vec::new();
        }
        let choices: Vec<_> = parts.into_iter().map(|part| self.choice(part)).collect();
        let usage = self.order.streams_usage.then_some(Value::Null);
        choices.into_iter().map(|choice| self.wrap(vec![choice], usage.clone())).collect()
    }

    /// The whole response, or a stream's chunk of usage if it was asked for.
    pub fn end(mut self) -> Option<Value> {
        self.finished.sort_by_key(|part| part.index);
        let choices = std::mem::take(&mut self.finished).into_iter().map(|part| self.choice(part)).collect();
        let prompt_tokens: usize = self.order.plans.iter().map(|plan| plan.prompt.len()).sum();
        let usage = json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        });
        (!self.order.streams || self.order.streams_usage).then(|| self.wrap(choices, Some(usage)))
    }

    fn wrap(&self, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let mut json = self.envelope.clone();
        json["choices"] = choices.into();
        usage.into_iter().for_each(|usage| json["usage"] = usage);
        json
    }

    fn choice(&mut self, mut part: Part) -> Value {
        let (prompt, is_first) = (part.index / self.choices_per_prompt, self.spoken[part.index].is_none());
        let plan = &self.order.plans[prompt];
        if let Some(echoes) = self.order.echoes.as_ref().filter(|_| is_first) {
            part.text.insert_str(0, &echoes[prompt]);
            part.opening = Some(plan.language.vocabulary.bytes(plan.prompt[0]).to_vec());
            part.logprobs.splice(..0, self.scores[prompt].clone());
        }
        let before = || {
            if part.opening.is_some() { Vec::new() } else { plan.language.vocabulary.text(&plan.prompt).into_bytes() }
        };
        let wants_logprobs = plan.settings.logprobs.is_some();
        let spoken = self.spoken[part.index].get_or_insert_with(|| if wants_logprobs { before() } else { Vec::new() });
        let (field, content, logprobs) = match (self.order.endpoint, self.order.streams) {
            (Endpoint::Completions, _) => (
                "text",
                json!(part.text),
                wants_logprobs.then(|| logprobs::for_completion(part.opening.as_ref(), &part.logprobs, spoken)),
            ),
            (Endpoint::Chat, streams) => {
                let (field, message) = match (streams, is_first) {
                    (false, _) => ("message", json!({"role": "assistant", "content": part.text, "refusal": null})),
                    (true, true) => ("delta", json!({"role": "assistant", "content": part.text})),
                    (true, false) if part.finish_reason.is_some() => ("delta", json!({})),
                    (true, false) => ("delta", json!({"content": part.text})),
                };
                (field, message, wants_logprobs.then(|| logprobs::for_chat(&part.logprobs)))
            }
        };
        let finish_reason = part.finish_reason.map(|reason| match reason {
            FinishReason::Eos | FinishReason::Stop => "stop",
            FinishReason::Length | FinishReason::Context => "length",
        });
        json!({"index": part.index, field: content, "logprobs": logprobs, "finish_reason": finish_reason})
    }
}
