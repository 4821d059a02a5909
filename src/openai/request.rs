//! From the JSON of OpenAI's two completion requests to prepared requests.

use std::collections::HashMap;

use axum::http::StatusCode;
use serde_json::Map;

use super::Endpoint;
use super::fields::Fields;
use super::refusal::Refusal;
use crate::{Message, Model, Prepared, Prompt, Request, Settings, Think};

const MOST_BEAMS: usize = 16;
const MOST_STOPS: usize = 16;
const MOST_BANS: usize = 256;
const MOST_ALTERNATIVES: usize = 20;
const MOST_NAMED_TOKENS: usize = 1024;
const MOST_CHOICES: usize = 128;
const MOST_ECHOED_LOGPROBS: usize = 1_000_000;

/// The model that requests are for.
pub struct Served {
    pub model: Model,
    /// The names that a request's `model` may have. The first is the one that is reported.
    pub names: Vec<String>,
    /// For the chat requests that say nothing of thinking.
    pub think: Option<Think>,
}

/// One request for completions, with its prompts prepared.
pub struct Order {
    pub endpoint: Endpoint,
    pub prompts: Vec<Prepared>,
    /// The text of each prompt, if it is to be echoed.
    pub echoes: Option<Vec<String>>,
    /// False for `max_tokens` 0.
    pub generates: bool,
    pub streams: bool,
    pub streams_usage: bool,
}

/// A prompt of `/v1/completions`.
#[derive(serde::Deserialize)]
#[serde(untagged)]
pub(super) enum TextOrTokens {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "expected a text, a list of token ids, or a list of either")]
pub(super) enum Prompts {
    One(TextOrTokens),
    Many(Vec<TextOrTokens>),
}

impl Order {
    pub fn parse(endpoint: Endpoint, body: &[u8], served: &Served) -> Result<Self, Refusal> {
        let (mut fields, model) = (served.fields(body)?, &served.model);
        let is_thinking_off = fields.turns_thinking_off();
        fields.translate(endpoint)?;
        let streams = fields.take("stream")? == Some(true);
        let streams_usage = fields
            .take::<Map<_, _>>("stream_options")?
            .is_some_and(|options| options.get("include_usage") == Some(&true.into()));
        let mut order = Self { endpoint, prompts: Vec::new(), echoes: None, generates: true, streams, streams_usage };

        if endpoint == Endpoint::Chat {
            let messages: Vec<Message> = fields.take_required("messages")?;
            let settings = fields.into_settings()?;
            check_limits(1, &settings)?;
            let request = Request::chat(messages).settings(settings).compact_logprobs();
            let request = match is_thinking_off {
                true => without_thinking(request),
                false => request.defaults(Settings { think: served.think, ..Settings::default() }),
            };
            order.prompts.push(model.prepare(request)?);
            return Ok(order);
        }
        let prompts = match fields.take("prompt")?.unwrap_or(Prompts::One(TextOrTokens::Text(String::new()))) {
            Prompts::One(TextOrTokens::Tokens(tokens)) if tokens.is_empty() => {
                return Err(Refusal::of_field("prompt", "is an empty list"));
            }
            Prompts::One(prompt) => vec![prompt],
            Prompts::Many(prompts) => prompts,
        };
        let echoes = fields.take("echo")? == Some(true);
        order.generates = !fields.raise_zero_max_tokens();
        let mut settings = fields.into_settings()?;
        check_limits(prompts.len(), &settings)?;
        let mut texts = Vec::new();
        let mut repeats = HashMap::new();
        for prompt in prompts {
            let (tokens, text) = match prompt {
                TextOrTokens::Text(text) => (model.tokenize(&text)?, Some(text)),
                TextOrTokens::Tokens(tokens) => (tokens, None),
            };
            // A repeated prompt gets the next seed, so that its answer differs.
            let repeat = *repeats.entry(tokens.clone()).and_modify(|count| *count += 1).or_insert(0);
            settings.seed = order.prompts.first().map(|first| first.seed().wrapping_add(repeat)).or(settings.seed);
            let request = Request::from(Prompt::Tokens(tokens)).settings(settings.clone());
            let request = model.prepare(request.compact_logprobs())?;
            let text = text.filter(|_| request.truncated_tokens() == 0);
            texts.extend(echoes.then(|| text.unwrap_or_else(|| model.detokenize(request.prompt()))));
            order.prompts.push(request);
        }
        let each = settings.logprobs.filter(|_| echoes).map_or(0, |top| (top + 1) * settings.samples.unwrap_or(1));
        if each * order.prompt_tokens() > MOST_ECHOED_LOGPROBS {
            let complaint = format!("asks for more than {MOST_ECHOED_LOGPROBS} log-probabilities; split the request");
            return Err(Refusal::of_field("echo", complaint));
        }
        Ok(Self { echoes: echoes.then_some(texts), ..order })
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(|request| request.prompt().len()).sum()
    }
}

/// What a `reasoning_effort` of `none` does to a request.
pub fn without_thinking(request: Request) -> Request {
    request.template_variable("enable_thinking", false)
}

impl Served {
    pub fn check_name(&self, name: &str) -> Result<(), Refusal> {
        if self.names.iter().any(|known| known.eq_ignore_ascii_case(name)) {
            return Ok(());
        }
        let refusal = Refusal::of_field("model", format!("must be {}, which is the only one served", self.names[0]));
        Err(refusal.with_code(StatusCode::NOT_FOUND, "model_not_found"))
    }

    /// Parses a body, and checks and removes its `model`.
    pub(super) fn fields(&self, body: &[u8]) -> Result<Fields, Refusal> {
        let mut fields = Fields::parse(body)?;
        fields.take::<String>("model")?.map_or(Ok(()), |name| self.check_name(&name))?;
        Ok(fields)
    }
}

/// Refuses a request so large that it would hold up the others.
fn check_limits(prompts: usize, settings: &Settings) -> Result<(), Refusal> {
    let stops = settings.stop.as_ref().map(Vec::len);
    for (name, count, most) in [
        ("beams", settings.beams, MOST_BEAMS),
        ("stop", stops, MOST_STOPS),
        ("ban", settings.ban.as_ref().map(Vec::len), MOST_BANS),
        ("logprobs", settings.logprobs, MOST_ALTERNATIVES),
        ("logit_bias", settings.logit_bias.as_ref().map(Vec::len), MOST_NAMED_TOKENS),
        ("stop_token_ids", settings.stop_token_ids.as_ref().map(Vec::len), MOST_NAMED_TOKENS),
    ] {
        if count > Some(most) {
            return Err(Refusal::of_field(name, format!("is above the server's limit of {most}")));
        }
    }
    match prompts.saturating_mul(settings.samples.unwrap_or(1).max(1)) {
        ..=MOST_CHOICES => Ok(()),
        _ => Err(Refusal::of_field(
            "n",
            format!("times the number of prompts is above the server's limit of {MOST_CHOICES}"),
        )),
    }
}
