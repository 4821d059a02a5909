//! From the JSON of OpenAI's two completion requests to plans.

use std::collections::HashMap;
use std::sync::Arc;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::refusal::Refusal;
use crate::api::Prompt;
use crate::api::runtime::Runtime;
use crate::decode::cells::accepts;
use crate::decode::{Plan, Settings};

const MOST_CHOICES: usize = 128;
const MOST_BEAMS: usize = 16;
const MOST_STOPS: usize = 16;
const MOST_ALTERNATIVES: usize = 20;
const MOST_NAMED_TOKENS: usize = 1024;
const MOST_ECHOED_LOGPROBS: usize = 1_000_000;

/// They change nothing in the answer.
const IGNORED: [&str; 10] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "parallel_tool_calls",
    "prediction",
];
/// They would change it, unless they ask for nothing.
const LACKING: [&str; 12] = [
    "tools",
    "tool_choice",
    "functions",
    "function_call",
    "audio",
    "modalities",
    "reasoning_effort",
    "verbosity",
    "web_search_options",
    "moderation",
    "suffix",
    "best_of",
];

const LACKING_IN_MESSAGES: [&str; 3] = ["tool_calls", "function_call", "audio"];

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

struct Fields(Map<String, Value>);

impl Fields {
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Refusal> {
        let value = self.0.shift_remove(name).map(serde_json::from_value).transpose();
        value.map_err(|why| Refusal::invalid(format!("`{name}` is not valid: {:.200}", why.to_string())))
    }

    /// Gives one of OpenAI's fields our name for it.
    fn set(&mut self, ours: &str, value: Option<impl Into<Value>>, theirs: &str) -> Result<(), Refusal> {
        let Some(value) = value.map(Into::into) else { return Ok(()) };
        match self.0.insert(ours.into(), value.clone()) {
            Some(other) if other != value => {
                Err(Refusal::invalid(format!("`{theirs}` contradicts {ours}; leave one out")))
            }
            _ => Ok(()),
        }
    }

    fn refuse_what_we_lack(&mut self) -> Result<(), Refusal> {
        let choices = self.0.get("n").cloned().unwrap_or(1.into());
        self.0.retain(|name, _| !IGNORED.contains(&name.as_str()));
        let nothing = [Value::Null, json!([]), json!(""), json!("none"), json!("auto"), json!(["text"])];
        let messages = self.0.get("messages").and_then(Value::as_array).into_iter().flatten();
        let in_messages = messages.flat_map(|message| LACKING_IN_MESSAGES.map(|name| (name, &message[name])));
        let given = LACKING.into_iter().filter_map(|name| Some((name, self.0.get(name)?))).chain(in_messages);
        let lacking = given.into_iter().find(|&field| !nothing.contains(field.1) && field != ("best_of", &choices));
        if let Some((name, _)) = lacking {
            let message = format!("`{name}` is not supported; leave it out");
            return Err(Refusal::new(StatusCode::BAD_REQUEST, "unsupported_parameter", message));
        }
        self.0.retain(|name, _| !LACKING.contains(&name.as_str()));
        Ok(())
    }

    fn translate(&mut self, endpoint: Endpoint) -> Result<(), Refusal> {
        let (choices, most) = (self.take::<usize>("n")?, self.take::<usize>("max_completion_tokens")?);
        self.set("samples", choices, "n")?;
        self.set("max_tokens", most, "max_completion_tokens")?;
        if let Some(seed) = self.0.get_mut("seed") {
            *seed = seed.as_i64().map_or(seed.clone(), |signed| signed.cast_unsigned().into());
        }
        // OpenAI's range includes 0, which keeps the best token.
        if let Some(top_p) = self.0.get_mut("top_p").filter(|top_p| top_p.as_f64() == Some(0.0)) {
            *top_p = 1e-9.into();
        }
        if endpoint == Endpoint::Chat {
            let (wanted, count) = (self.take::<bool>("logprobs")? == Some(true), self.take::<usize>("top_logprobs")?);
            if !wanted && count > Some(0) {
                return Err(Refusal::invalid("`top_logprobs` needs logprobs to be true"));
            }
            self.set("logprobs", wanted.then(|| count.unwrap_or(0)), "top_logprobs")?;
        }
        let format = self.take::<Value>("response_format")?;
        let schema = match format.as_ref().map(|format| (format["type"].as_str(), &format["json_schema"])) {
            None | Some((Some("text"), _)) => None,
            Some((Some("json_object"), _)) => Some(json!({"type": "object"})),
            Some((Some("json_schema"), named)) if named["schema"].is_object() => Some(named["schema"].clone()),
            _ => {
                return Err(Refusal::invalid(
                    "`response_format` needs the type text or json_object, or json_schema with a json_schema.schema",
                ));
            }
        };
        self.set("json_schema", schema, "response_format")
    }

    /// What is left must be our options.
    fn into_settings(self) -> Result<Settings, Refusal> {
        if let Some(name) = self.0.keys().find(|name| !accepts(name, &Value::Null)) {
            return Err(Refusal::new(
                StatusCode::BAD_REQUEST,
                "unknown_parameter",
                format!("`{name:.60}` is not a field of this request"),
            ));
        }
        let settings: Settings = serde_path_to_error::deserialize(Value::Object(self.0)).map_err(|why| {
            Refusal::invalid(format!("`{}` is not valid: {:.200}", why.path(), why.inner().to_string()))
        })?;
        let stops = settings.stop.as_ref().map(Vec::len);
        for (name, count, most) in [
            ("beams", settings.beams, MOST_BEAMS),
            ("stop", stops, MOST_STOPS),
            ("logprobs", settings.logprobs, MOST_ALTERNATIVES),
            ("logit_bias", settings.logit_bias.as_ref().map(Vec::len), MOST_NAMED_TOKENS),
            ("stop_token_ids", settings.stop_token_ids.as_ref().map(Vec::len), MOST_NAMED_TOKENS),
        ] {
            if count > Some(most) {
                return Err(Refusal::invalid(format!("`{name}` is above the server's limit of {most}")));
            }
        }
        Ok(settings)
    }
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
        let parsed = serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
        let mut fields = Fields(parsed.map_err(|why| {
            Refusal::invalid(format!("the body is not a JSON object: {:.200}", why.to_string().replace('`', "'")))
        })?);
        fields.0.retain(|_, value| !value.is_null());
        fields.take::<String>("model")?.map_or(Ok(()), |name| check_model(&name, names))?;
        fields.refuse_what_we_lack()?;
        fields.translate(endpoint)?;
        let streams = fields.take("stream")? == Some(true);
        let streams_usage = fields
            .take::<Map<_, _>>("stream_options")?
            .is_some_and(|options| options.get("include_usage") == Some(&true.into()));
        let mut order = Self { endpoint, plans: Vec::new(), echoes: None, generates: true, streams, streams_usage };

        if endpoint == Endpoint::Chat {
            let messages = fields.take("messages")?.ok_or_else(|| Refusal::invalid("`messages` is missing"))?;
            let settings = fields.into_settings()?;
            check_choices(1, &settings)?;
            order.plans.push(runtime.plan_within(&Prompt::Messages(messages), &[&settings], runtime.cache_tokens())?);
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
        if fields.0.get("max_tokens") == Some(&0.into()) {
            (order.generates, fields.0["max_tokens"]) = (false, 1.into());
        }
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
