//! From the JSON of OpenAI's two completion requests to plans.

use std::collections::HashMap;
use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::Map;

use super::fields::Fields;
use super::refusal::Refusal;
use crate::api::runtime::Runtime;
use crate::decode::{Plan, Settings};
use crate::text::Message;

const MOST_CHOICES: usize = 128;
const MOST_ECHOED_LOGPROBS: usize = 1_000_000;
/// About what a compiled grammar takes for each byte of its source. llguidance does not say, so this was measured.
const GRAMMAR_EXPANSION: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Endpoint {
    Completions,
    Chat,
}

pub struct Order {
    pub endpoint: Endpoint,
    /// One for each prompt.
    pub plans: Vec<Arc<Plan>>,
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
enum Given {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "expected a text, a list of token ids, or a list of either")]
enum Prompts {
    One(Given),
    Many(Vec<Given>),
}

impl Order {
    /// `names` are those that `model` may have.
    pub fn parse(endpoint: Endpoint, body: &[u8], runtime: &Runtime, names: &[String]) -> Result<Self, Refusal> {
        let mut fields = Fields::parse(body)?;
        fields.take::<String>("model")?.map_or(Ok(()), |name| check_model(&name, names))?;
        let template_arguments = fields.template_arguments();
        fields.refuse_what_we_lack()?;
        fields.translate(endpoint)?;
        let streams = fields.take("stream")? == Some(true);
        let streams_usage = fields
            .take::<Map<_, _>>("stream_options")?
            .is_some_and(|options| options.get("include_usage") == Some(&true.into()));
        let mut order = Self { endpoint, plans: Vec::new(), echoes: None, generates: true, streams, streams_usage };

        if endpoint == Endpoint::Chat {
            let messages: Vec<Message> =
                fields.take("messages")?.ok_or_else(|| Refusal::invalid("`messages` is missing"))?;
            let settings = fields.into_settings()?;
            check_choices(1, &settings)?;
            let prompt = runtime.encode_chat_with(&messages, &template_arguments)?;
            order.plans.push(Plan::reply(&runtime.language, prompt, &[&settings], runtime.cache_budget())?);
            return Ok(order);
        }
        let prompts = match fields.take("prompt")?.unwrap_or(Prompts::One(Given::Text(String::new()))) {
            Prompts::One(Given::Tokens(tokens)) if tokens.is_empty() => {
                return Err(Refusal::invalid("`prompt` is an empty list"));
            }
            Prompts::One(prompt) => vec![prompt],
            Prompts::Many(prompts) => prompts,
        };
        let echoes = fields.take("echo")? == Some(true);
        order.generates = !fields.wants_no_tokens();
        let mut settings = fields.into_settings()?;
        check_choices(prompts.len(), &settings)?;
        let mut texts = Vec::new();
        let mut repeats = HashMap::new();
        for prompt in prompts {
            let (tokens, text) = match prompt {
                Given::Text(text) => (runtime.encode(&text)?, Some(text)),
                Given::Tokens(tokens) => (tokens, None),
            };
            // A prompt that is listed again wants another answer.
            let repeat = *repeats.entry(tokens.clone()).and_modify(|count| *count += 1).or_insert(0);
            settings.seed = order.plans.first().map(|first| first.seed.wrapping_add(repeat)).or(settings.seed);
            let plan = Plan::new(&runtime.language, tokens, &[&settings])?;
            let text = text.filter(|_| plan.truncated_tokens == 0);
            texts.extend(echoes.then(|| text.unwrap_or_else(|| runtime.language.vocabulary.text(&plan.prompt))));
            order.plans.push(plan);
        }
        let each = settings.logprobs.filter(|_| echoes).map_or(0, |top| (top + 1) * settings.samples.unwrap_or(1));
        if each * order.plans.iter().map(|plan| plan.prompt.len()).sum::<usize>() > MOST_ECHOED_LOGPROBS {
            let message =
                format!("`echo` asks for more than {MOST_ECHOED_LOGPROBS} log-probabilities; split the request");
            return Err(Refusal::invalid(message));
        }
        Ok(Self { echoes: echoes.then_some(texts), ..order })
    }

    /// About the bytes that it holds before any output: a compiled grammar, each plan's settings, and each branch's
    /// copy of its prompt.
    pub fn memory(&self) -> usize {
        let of_plan = |plan: &Arc<Plan>| {
            let Settings { json_schema, regex, stop, logit_bias, samples, beams, .. } = &plan.settings;
            let texts = json_schema.iter().chain(regex).chain(stop.iter().flatten());
            let settings = texts.map(String::len).sum::<usize>() + logit_bias.as_deref().map_or(0, size_of_val);
            let tokens = plan.prompt.capacity() + beams.or(*samples).unwrap_or(1) * plan.prompt.len();
            size_of::<Plan>() + settings + (tokens + 2 * plan.end_tokens.len()) * size_of::<u32>()
        };
        let echoes = self.echoes.iter().flatten().map(String::len);
        grammar_memory(&self.plans[0]) + self.plans.iter().map(of_plan).chain(echoes).sum::<usize>()
    }
}

/// About the bytes of one copy of the plan's compiled schema or regular expression, if it has either.
pub fn grammar_memory(plan: &Plan) -> usize {
    let source = plan.settings.json_schema.as_ref().or(plan.settings.regex.as_ref());
    source.map_or(0, |source| source.len() * GRAMMAR_EXPANSION)
}

pub fn check_model(name: &str, names: &[String]) -> Result<(), Refusal> {
    if names.iter().any(|known| known.eq_ignore_ascii_case(name)) {
        return Ok(());
    }
    Err(Refusal::new(
        StatusCode::NOT_FOUND,
        "model_not_found",
        format!("`model` must be {}, which is the only one served", names[0]),
    ))
}

fn check_choices(prompts: usize, settings: &Settings) -> Result<(), Refusal> {
    match prompts.saturating_mul(settings.samples.unwrap_or(1).max(1)) {
        ..=MOST_CHOICES => Ok(()),
        _ => Err(Refusal::invalid(format!(
            "`n` times the number of prompts is above the server's limit of {MOST_CHOICES}"
        ))),
    }
}
