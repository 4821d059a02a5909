//! A request's fields: OpenAI's are translated to our options, passed over or refused.

use std::collections::HashMap;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::Endpoint;
use super::refusal::Refusal;
use crate::Settings;
use crate::option_names::{canonical, is_option};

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

/// What a `json_schema` format may have when it leaves the schema out.
const NAMING: [&str; 3] = ["name", "description", "strict"];
const LACKING_IN_MESSAGES: [&str; 3] = ["tool_calls", "function_call", "audio"];

pub struct Fields(Map<String, Value>);

impl Fields {
    /// A field that is null is unset.
    pub fn parse(body: &[u8]) -> Result<Self, Refusal> {
        let parsed = serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
        let mut fields = Self(
            parsed
                .map_err(|why| Refusal::invalid(format!("the body is not a JSON object: {:.200}", why.to_string())))?,
        );
        fields.0.retain(|_, value| !value.is_null());
        Ok(fields)
    }

    /// Whether `max_tokens` is 0. The engine's least is 1, which takes its place.
    pub fn wants_no_tokens(&mut self) -> bool {
        self.0.get_mut("max_tokens").filter(|most| **most == 0).map(|most| *most = 1.into()).is_some()
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Refusal> {
        let value = self.0.shift_remove(name).map(serde_json::from_value).transpose();
        value.map_err(|why| Refusal::of_field(name, format!("is not valid: {:.200}", why.to_string())))
    }

    pub fn take_required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Refusal> {
        self.take(name)?.ok_or_else(|| Refusal::of_field(name, "is missing"))
    }

    /// Gives one of OpenAI's fields our name for it.
    fn set(&mut self, ours: &str, value: Option<impl Into<Value>>, theirs: &str) -> Result<(), Refusal> {
        let Some(value) = value.map(Into::into) else { return Ok(()) };
        match self.0.insert(ours.into(), value) {
            Some(other) if other != self.0[ours] => {
                Err(Refusal::of_field(theirs, format!("contradicts {ours}; leave one out")))
            }
            _ => Ok(()),
        }
    }

    /// The variables that the request gives to the chat template.
    pub fn template_variables(&self) -> Map<String, Value> {
        let is_thinking_off = self.0.get("reasoning_effort").is_some_and(|effort| effort == "none");
        Map::from_iter(is_thinking_off.then(|| ("enable_thinking".into(), false.into())))
    }

    pub fn refuse_what_we_lack(&mut self) -> Result<(), Refusal> {
        let choices = self.0.get("n").cloned().unwrap_or(1.into());
        self.0.retain(|name, _| !IGNORED.contains(&name.as_str()));
        // Tools that may not be called, and the default verbosity, ask for nothing.
        for (choice, offered) in [("tool_choice", "tools"), ("function_call", "functions")] {
            if self.0.get(choice).is_some_and(|choice| choice == "none") {
                self.0.shift_remove(offered);
            }
        }
        self.0.retain(|name, value| !(name == "verbosity" && value == "medium"));
        let nothing = [Value::Null, json!([]), json!(""), json!("none"), json!("auto"), json!(["text"])];
        let messages = self.0.get("messages").and_then(Value::as_array).into_iter().flatten();
        let in_messages = messages.flat_map(|message| LACKING_IN_MESSAGES.map(|name| (name, &message[name])));
        let given = LACKING.into_iter().filter_map(|name| Some((name, self.0.get(name)?))).chain(in_messages);
        let lacking = given.into_iter().find(|&field| !nothing.contains(field.1) && field != ("best_of", &choices));
        if let Some((name, _)) = lacking {
            let refusal = Refusal::of_field(name, "is not supported; leave it out");
            return Err(refusal.with_code(StatusCode::BAD_REQUEST, "unsupported_parameter"));
        }
        self.0.retain(|name, _| !LACKING.contains(&name.as_str()));
        Ok(())
    }

    pub fn translate(&mut self, endpoint: Endpoint) -> Result<(), Refusal> {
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
                return Err(Refusal::of_field("top_logprobs", "needs logprobs to be true"));
            }
            self.set("logprobs", wanted.then(|| count.unwrap_or(0)), "top_logprobs")?;
        }
        // A schema is moved and never copied, since as a `Value` it can take fifty times its text.
        let mut format = self.0.shift_remove("response_format");
        let given = format.as_mut().and_then(|format| format.pointer_mut("/json_schema/schema"));
        let given = given.filter(|schema| schema.is_object()).map(Value::take);
        let schema = match format.as_ref().map(|format| (format["type"].as_str(), &format["json_schema"])) {
            None | Some((Some("text"), _)) => None,
            Some((Some("json_object"), _)) => Some(json!({"type": "object"})),
            Some((Some("json_schema"), _)) if given.is_some() => given,
            Some((Some("json_schema"), Value::Object(named)))
                if named.keys().all(|key| NAMING.contains(&key.as_str())) =>
            {
                Some(json!({"type": "object"}))
            }
            _ => {
                return Err(Refusal::of_field(
                    "response_format",
                    "needs the type text or json_object, or json_schema with a json_schema.schema",
                ));
            }
        };
        self.set("json_schema", schema, "response_format")
    }

    /// What is left must be our options.
    pub fn into_settings(self) -> Result<Settings, Refusal> {
        if let Some(name) = self.0.keys().find(|name| !is_option(name)) {
            let refusal = Refusal::of_field(&format!("{name:.60}"), "is not a field of this request");
            return Err(refusal.with_code(StatusCode::BAD_REQUEST, "unknown_parameter"));
        }
        let mut seen = HashMap::new();
        if let Some((name, other)) = self.0.keys().find_map(|name| Some((name, seen.insert(canonical(name), name)?))) {
            return Err(Refusal::of_field(name, format!("is another name for {other}; leave one out")));
        }
        serde_path_to_error::deserialize(Value::Object(self.0)).map_err(|why| {
            Refusal::of_field(&why.path().to_string(), format!("is not valid: {:.200}", why.inner().to_string()))
        })
    }
}
