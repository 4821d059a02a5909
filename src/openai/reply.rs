//! Turns the session's events into OpenAI's responses and chunks.
//!
//! Taking an event is cheap. The work of writing it is done by whoever reads the [`Fragments`].

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};

use super::Endpoint;
use super::lazy_json::Fragments;
use super::logprobs::{Tokens, characters};
use super::request::Order;
use crate::{CompactLogprob, Event, FinishReason, Model, Piece, Prepared, TokenScore, ToolCall};

/// What a whole response, or one chunk of a stream, says of one choice.
#[derive(Clone, Default)]
struct Part {
    index: usize,
    text: String,
    reasoning: String,
    calls: Vec<ToolCall>,
    /// How many calls this choice's earlier chunks had.
    earlier_calls: usize,
    logprobs: Arc<Vec<CompactLogprob>>,
    finish_reason: Option<FinishReason>,
    /// The characters of the tokens in this choice's earlier chunks. `None` if there was no earlier chunk.
    reported: Option<usize>,
}

/// What every part of a reply is written with. It does not change once the output has begun.
#[derive(Clone)]
struct Format {
    order: Arc<Order>,
    model: Model,
    /// The fields that every response and chunk has.
    envelope: Vec<(&'static str, Value)>,
    choices_per_prompt: usize,
    /// For an echo: the log-probabilities of each prompt's tokens.
    scores: Vec<Arc<Vec<CompactLogprob>>>,
    /// The `text_offset` of the first new token after each prompt.
    prompt_characters: Vec<usize>,
}

/// What identifies a response.
pub struct Stamp<'a> {
    pub id: u128,
    /// In seconds since 1970.
    pub created: u64,
    pub model: &'a str,
    pub fingerprint: &'a str,
}

pub struct Reply {
    format: Arc<Format>,
    /// One for each choice. For a stream, only `reported` and `earlier_calls` are kept up to date.
    parts: Arc<Vec<Part>>,
    completion_tokens: usize,
    cached_tokens: usize,
}

pub fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

pub fn server_sent_event(data: Fragments) -> Fragments {
    Fragments::text("data: ").then(data).then(Fragments::text("\n\n"))
}

impl Reply {
    pub fn new(order: &Arc<Order>, model: &Model, stamp: Stamp) -> Self {
        let (prefix, object) = match (order.endpoint, order.streams) {
            (Endpoint::Completions, _) => ("cmpl", "text_completion"),
            (Endpoint::Chat, false) => ("chatcmpl", "chat.completion"),
            (Endpoint::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
        };
        let first = &order.prompts[0];
        let mut envelope = vec![
            ("id", json!(format!("{prefix}-{:032x}", stamp.id))),
            ("object", json!(object)),
            ("created", json!(stamp.created)),
            ("model", json!(stamp.model)),
            ("system_fingerprint", json!(stamp.fingerprint)),
            ("seed", json!(first.seed())),
        ];
        if first.settings().truncate.is_some() {
            let truncated: usize = order.prompts.iter().map(Prepared::truncated_tokens).sum();
            envelope.push(("truncated_tokens", json!(truncated)));
        }
        let prompt_characters = |request: &Prepared| match order.echoes {
            Some(_) => request.prompt().iter().map(|&id| characters(model.token_bytes(id))).sum(),
            None => model.detokenize(request.prompt()).chars().count(),
        };
        let format = Format {
            order: Arc::clone(order),
            model: model.clone(),
            envelope,
            choices_per_prompt: first.settings().samples.unwrap_or(1),
            scores: order.prompts.iter().map(|_| Arc::default()).collect(),
            prompt_characters: order.prompts.iter().map(prompt_characters).collect(),
        };
        let parts = (0..order.prompts.len() * format.choices_per_prompt).map(|index| Part { index, ..Part::default() });
        Self { parts: Arc::new(parts.collect()), format: Arc::new(format), completion_tokens: 0, cached_tokens: 0 }
    }

    /// Gives what to send, if the reply is streamed and the event calls for anything.
    pub fn take(&mut self, prompt: usize, event: Event) -> Option<Fragments> {
        let first = prompt * self.format.choices_per_prompt;
        let (streams, echoes) = (self.format.order.streams, self.format.order.echoes.is_some());
        let parts = match event {
            Event::TokenScore(TokenScore { id, logprob, top, .. }) => {
                let token = CompactLogprob { id, logprob: logprob as f32, top: top.into() };
                Arc::make_mut(&mut Arc::make_mut(&mut self.format).scores[prompt]).push(token);
                return None;
            }
            Event::Piece(Piece { choice, text, reasoning, tool_calls: calls, compact_logprobs: logprobs, .. }) => {
                let part = Part { index: first + choice, logprobs: Arc::new(logprobs), ..Part::default() };
                vec![if streams { Part { text, reasoning, calls, ..part } } else { part }]
            }
            Event::Finished(completion) => {
                let (choices, timings) = (completion.choices, completion.timings);
                self.completion_tokens += choices.iter().map(|choice| choice.token_ids.len()).sum::<usize>();
                self.cached_tokens += timings.cached_tokens;
                let endings = (first..).zip(choices).map(|(index, choice)| {
                    // Evaluation harnesses drop the last token of an echo, so an end token must be there.
                    let logprobs = Arc::new(Vec::from_iter(choice.end_logprob.filter(|_| echoes)));
                    let part = Part { index, logprobs, finish_reason: Some(choice.finish_reason), ..Part::default() };
                    let (text, reasoning) = (choice.text, choice.reasoning.unwrap_or_default());
                    if streams { part } else { Part { text, reasoning, calls: choice.tool_calls, ..part } }
                });
                endings.collect()
            }
            _ => return None,
        };
        self.add(parts)
    }

    /// Ends every choice with no new token.
    pub fn end_without_output(&mut self) -> Option<Fragments> {
        let ending = |index| Part { index, finish_reason: Some(FinishReason::Length), ..Part::default() };
        self.add((0..self.parts.len()).map(ending).collect())
    }

    fn add(&mut self, mut parts: Vec<Part>) -> Option<Fragments> {
        let (kept, format) = (Arc::make_mut(&mut self.parts), Arc::clone(&self.format));
        if !format.order.streams {
            for Part { index, text, reasoning, calls, logprobs, finish_reason, .. } in parts {
                kept[index].text += &text;
                kept[index].reasoning += &reasoning;
                kept[index].calls.extend(calls);
                Arc::make_mut(&mut kept[index].logprobs).extend(Arc::unwrap_or_clone(logprobs));
                kept[index].finish_reason = finish_reason;
            }
            return None;
        }
        for part in &mut parts {
            let new: usize = part.logprobs.iter().map(|token| characters(format.model.token_bytes(token.id))).sum();
            part.reported = kept[part.index].reported;
            kept[part.index].reported = Some(part.reported.unwrap_or(0) + new);
            part.earlier_calls = kept[part.index].earlier_calls;
            kept[part.index].earlier_calls += part.calls.len();
        }
        Some(Fragments::join(parts.into_iter().map(move |part| {
            let usage = format.order.streams_usage.then_some(Value::Null);
            server_sent_event(format.wrap(std::iter::once(format.choice(&part)), usage))
        })))
    }

    /// The whole response, if it is not streamed.
    pub fn response(&self) -> Fragments {
        let (format, parts) = (Arc::clone(&self.format), Arc::clone(&self.parts));
        self.format.wrap((0..parts.len()).map(move |index| format.choice(&parts[index])), Some(self.usage()))
    }

    /// The events that end a stream.
    pub fn last_events(&self) -> Fragments {
        let done = server_sent_event(Fragments::text("[DONE]"));
        match self.format.order.streams_usage {
            true => server_sent_event(self.format.wrap(std::iter::empty(), Some(self.usage()))).then(done),
            false => done,
        }
    }

    fn usage(&self) -> Value {
        let prompt_tokens = self.format.order.prompt_tokens();
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        })
    }
}

impl Part {
    fn message(&self) -> Value {
        let content = Some(&self.text).filter(|text| !text.is_empty() || self.calls.is_empty());
        self.add_other_parts(json!({"role": "assistant", "content": content, "refusal": null}), json!(self.calls))
    }

    fn delta(&self) -> Value {
        let has_other_part = !self.reasoning.is_empty() || !self.calls.is_empty();
        let delta = match self.reported {
            None => json!({"role": "assistant", "content": self.text}),
            Some(_) if self.finish_reason.is_some() || (has_other_part && self.text.is_empty()) => json!({}),
            Some(_) => json!({"content": self.text}),
        };
        let numbered = (self.earlier_calls..).zip(&self.calls).map(|(index, call)| {
            let mut call = json!(call);
            call["index"] = index.into();
            call
        });
        self.add_other_parts(delta, numbered.collect())
    }

    fn add_other_parts(&self, mut message: Value, calls: Value) -> Value {
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.as_str().into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = calls;
        }
        message
    }
}

impl Format {
    fn wrap(&self, choices: impl Iterator<Item = Fragments> + Send + 'static, usage: Option<Value>) -> Fragments {
        let envelope = self.envelope.iter().map(|(name, value)| (*name, Fragments::value(value)));
        let usage = usage.map(|usage| ("usage", Fragments::value(usage)));
        Fragments::object(envelope.chain([("choices", Fragments::array(choices))]).chain(usage))
    }

    fn choice(&self, part: &Part) -> Fragments {
        let (prompt, is_first) = (part.index / self.choices_per_prompt, part.reported.is_none());
        let request = &self.order.prompts[prompt];
        let echo = self.order.echoes.as_ref().filter(|_| is_first).map(|echoes| echoes[prompt].as_str());
        let text = [echo.unwrap_or_default(), &part.text].concat();
        let (field, content) = match (self.order.endpoint, self.order.streams) {
            (Endpoint::Completions, _) => ("text", json!(text)),
            (Endpoint::Chat, false) => ("message", part.message()),
            (Endpoint::Chat, true) => ("delta", part.delta()),
        };
        let tokens = Tokens {
            model: self.model.clone(),
            echo: echo.map(|_| (request.prompt()[0], Arc::clone(&self.scores[prompt]))),
            generated: Arc::clone(&part.logprobs),
        };
        let logprobs = match self.order.endpoint {
            _ if request.settings().logprobs.is_none() => Fragments::value(Value::Null),
            Endpoint::Chat => tokens.for_chat(),
            Endpoint::Completions if echo.is_some() => tokens.for_completion(0),
            Endpoint::Completions => tokens.for_completion(self.prompt_characters[prompt] + part.reported.unwrap_or(0)),
        };
        let finish_reason = part.finish_reason.map(|reason| match reason {
            FinishReason::Eos | FinishReason::Stop => "stop",
            FinishReason::Length | FinishReason::Context => "length",
            FinishReason::ToolCalls => "tool_calls",
        });
        Fragments::object([
            ("index", Fragments::value(part.index)),
            (field, Fragments::value(content)),
            ("logprobs", logprobs),
            ("finish_reason", Fragments::value(finish_reason)),
        ])
    }
}
