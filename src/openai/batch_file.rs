//! One line of OpenAI's batch files: its request, and the `response` that its result carries.

use std::sync::Arc;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Endpoint;
use super::fields::Fields;
use super::lazy_json::Fragments;
use super::refusal::Refusal;
use super::reply::{Reply, Stamp};
use super::request::{Order, Prompts, TextOrTokens};
use crate::{CompactLogprob, Completion, Event, Model, Piece, Prepared, Prompt, Settings, Timings, TokenLogprob};

pub struct BatchRequest {
    pub endpoint: Endpoint,
    pub prompt: Prompt,
    pub settings: Settings,
    pub is_thinking_off: bool,
}

impl BatchRequest {
    /// The `body` is read as the server reads one, but it may name any model: the run has only one.
    pub fn parse(url: &str, body: &str) -> Result<Self, String> {
        let endpoint = match url.trim_start_matches('/').trim_start_matches("v1/") {
            "chat/completions" => Endpoint::Chat,
            "completions" => Endpoint::Completions,
            _ => return Err(format!("url must be /v1/chat/completions or /v1/completions, not {url:.60}")),
        };
        Self::of_body(endpoint, body).map_err(|refusal| refusal.message)
    }

    fn of_body(endpoint: Endpoint, body: &str) -> Result<Self, Refusal> {
        let mut fields = Fields::parse(body.as_bytes())?;
        for unused in ["model", "stream", "stream_options"] {
            fields.take::<Value>(unused)?;
        }
        let is_thinking_off = fields.turns_thinking_off();
        fields.translate(endpoint)?;
        let prompt = match endpoint {
            Endpoint::Chat => Prompt::Messages(fields.take_required("messages")?),
            Endpoint::Completions => take_only_prompt(&mut fields)?,
        };
        Ok(Self { endpoint, prompt, settings: fields.into_settings()?, is_thinking_off })
    }
}

fn take_only_prompt(fields: &mut Fields) -> Result<Prompt, Refusal> {
    if fields.take("echo")? == Some(true) {
        return Err(Refusal::of_field("echo", "is not supported in a batch; leave it out"));
    }
    let only = match fields.take_required("prompt")? {
        Prompts::One(only) => only,
        Prompts::Many(mut prompts) if prompts.len() == 1 => prompts.remove(0),
        Prompts::Many(_) => return Err(Refusal::of_field("prompt", "lists several prompts; give each its own row")),
    };
    Ok(match only {
        TextOrTokens::Text(text) => Prompt::Text(text),
        TextOrTokens::Tokens(tokens) => Prompt::Tokens(tokens),
    })
}

/// The server's answer to the request. Its id comes from `custom_id` and the seed, and its time and its count of cached
/// tokens are 0, so that every run writes the same bytes.
pub fn response(
    model: &Model,
    fingerprint: &str,
    custom_id: &str,
    endpoint: Endpoint,
    request: &Prepared,
    completion: &Completion,
) -> Box<RawValue> {
    let digest = blake3::hash(format!("{}:{custom_id}", completion.seed).as_bytes());
    let id = u128::from_be_bytes(*digest.as_bytes().first_chunk().expect("a digest has 32 bytes"));
    let prompts = vec![request.clone()];
    let order = Order { endpoint, prompts, echoes: None, generates: true, streams: false, streams_usage: false };
    let mut reply = Reply::new(&Arc::new(order), model, Stamp { id, created: 0, model: model.name(), fingerprint });
    for (index, choice) in completion.choices.iter().enumerate() {
        let compact_logprobs = choice.logprobs.iter().flatten().map(compact).collect();
        reply.take(0, Event::Piece(Piece { choice: index, compact_logprobs, ..Piece::default() }));
    }
    reply.take(0, Event::Finished(Box::new(Completion { timings: Timings::default(), ..completion.clone() })));
    let response = Fragments::object([
        ("status_code", Fragments::value(200)),
        ("request_id", Fragments::value(format!("{id:032x}"))),
        ("body", reply.response()),
    ]);
    RawValue::from_string(response.write(usize::MAX).0).expect("fragments join to JSON")
}

fn compact(token: &TokenLogprob) -> CompactLogprob {
    let top = token.top.iter().map(|other| (other.id, other.logprob)).collect();
    CompactLogprob { id: token.id, logprob: token.logprob, top }
}

/// The `response` of a request that failed.
pub fn failure(why: &str) -> Value {
    json!({"status_code": 400, "request_id": "", "body": Refusal::invalid(why).body()})
}
