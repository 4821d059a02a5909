//! A request's fields: OpenAI's are translated to our options, passed over or refused.

use std::collections::HashMap;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::Endpoint;
use super::refusal::Refusal;
use crate::encoding::BOM;
use crate::option_names::{canonical, is_option};
use crate::{Settings, Think};

/// Fields that are ignored, since they change nothing in the answer.
const IGNORED: [&str; 9] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "prediction",
];
/// Fields that are refused unless their value is empty or the default. Chat supports those for tools and thinking.
const UNSUPPORTED: [&str; 12] = [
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

/// The `think` of each `reasoning_effort` but `none`. Small models have no such levels, so the lower ones are budgets.
const EFFORTS: [(&str, Think); 6] = [
    ("minimal", Think::Budget(256)),
    ("low", Think::Budget(1024)),
    ("medium", Think::Budget(4096)),
    ("high", Think::On),
    ("xhigh", Think::On),
    ("max", Think::On),
];

/// What a `json_schema` format may have when it leaves the schema out.
const SCHEMA_METADATA: [&str; 3] = ["name", "description", "strict"];
const UNSUPPORTED_IN_MESSAGES: [&str; 3] = ["tool_calls", "function_call", "audio"];

pub struct Fields(Map<String, Value>);

impl Fields {
    /// A field that is null is unset.
    pub fn parse(body: &[u8]) -> Result<Self, Refusal> {
        let parsed = serde_json::from_slice(body.strip_prefix(BOM).unwrap_or(body));
        let mut fields = Self(
            parsed
                .map_err(|why| Refusal::invalid(format!("the body is not a JSON object: {:.200}", why.to_string())))?,
        );
        fields.0.retain(|_, value| !value.is_null());
        Ok(fields)
    }

    /// Raises a `max_tokens` of 0 to 1, the least that the engine takes. True if it did.
    pub fn raise_zero_max_tokens(&mut self) -> bool {
        self.0.get_mut("max_tokens").filter(|most| **most == 0).map(|most| *most = 1.into()).is_some()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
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

    /// A `reasoning_effort` of `none` only tells the template. Unlike `think`, it does not split the reply.
    pub fn turns_thinking_off(&self) -> bool {
        !self.has("think") && self.0.get("reasoning_effort").is_some_and(|effort| effort == "none")
    }

    /// Whether a chat request may have this value in one of the [`UNSUPPORTED`] fields.
    fn is_supported_in_chat(name: &str, value: &Value) -> bool {
        match name {
            "tools" | "tool_calls" => value.as_array().is_some_and(|list| list.iter().any(Value::is_object)),
            "tool_choice" => value.is_object() || value.as_str().is_some_and(|choice| !choice.is_empty()),
            "reasoning_effort" => EFFORTS.iter().any(|(effort, _)| value == effort),
            _ => false,
        }
    }

    fn refuse_unsupported(&mut self, endpoint: Endpoint) -> Result<(), Refusal> {
        let choices = self.0.get("n").cloned().unwrap_or(1.into());
        self.0.retain(|name, _| !IGNORED.contains(&name.as_str()));
        // Tools that may not be called, and the default verbosity, ask for nothing.
        for (choice, offered) in [("tool_choice", "tools"), ("function_call", "functions")] {
            if self.0.get(choice).is_some_and(|choice| choice == "none") {
                self.0.shift_remove(offered);
            }
        }
        self.0.retain(|name, value| !(name == "verbosity" && value == "medium"));
        let is_supported =
            |name: &str, value: &Value| endpoint == Endpoint::Chat && Self::is_supported_in_chat(name, value);
        let nothing = [Value::Null, json!([]), json!(""), json!("none"), json!("auto"), json!(["text"])];
        let messages = self.0.get("messages").and_then(Value::as_array).into_iter().flatten();
        let in_messages = messages.flat_map(|message| UNSUPPORTED_IN_MESSAGES.map(|name| (name, &message[name])));
        let given = UNSUPPORTED.into_iter().filter_map(|name| Some((name, self.0.get(name)?))).chain(in_messages);
        let asking = given.filter(|&field| !nothing.contains(field.1) && field != ("best_of", &choices));
        let unsupported = asking.filter(|&(name, value)| !is_supported(name, value)).map(|(name, _)| name).next();
        if let Some(name) = unsupported {
            let complaint = match (endpoint, name) {
                (Endpoint::Chat, "tools" | "tool_calls") => "must be a list of objects",
                (Endpoint::Chat, "tool_choice") => "must be auto, none, required or an object that names a function",
                (Endpoint::Chat, "reasoning_effort") => "must be none, minimal, low, medium or high",
                (Endpoint::Chat, "functions" | "function_call") => "is not supported; use tools and tool_choice",
                _ => "is not supported; leave it out",
            };
            return Err(Refusal::of_field(name, complaint).with_code(StatusCode::BAD_REQUEST, "unsupported_parameter"));
        }
        self.0.retain(|name, value| !UNSUPPORTED.contains(&name.as_str()) || is_supported(name, value));
        // Without tools, `parallel_tool_calls` has no effect, so a value of the wrong type is dropped and not refused.
        let has_tools = self.has("tools");
        self.0.retain(|name, value| name != "parallel_tool_calls" || has_tools || value.is_boolean());
        Ok(())
    }

    fn translate_chat(&mut self) -> Result<(), Refusal> {
        let (wanted, count) = (self.take::<bool>("logprobs")? == Some(true), self.take::<usize>("top_logprobs")?);
        if !wanted && count > Some(0) {
            return Err(Refusal::of_field("top_logprobs", "needs logprobs to be true"));
        }
        self.set("logprobs", wanted.then(|| count.unwrap_or(0)), "top_logprobs")?;
        let effort = self.take::<String>("reasoning_effort")?;
        if let Some((_, think)) = EFFORTS.iter().find(|(name, _)| Some(*name) == effort.as_deref()) {
            self.0.entry("think").or_insert(json!(think));
        }
        // vLLM's clients send the two together.
        let continues = self.0.get("continue_final_message").is_some_and(|continues| continues == true);
        if self.take("add_generation_prompt")? == Some(continues) {
            return Err(Refusal::of_field("add_generation_prompt", "must be the opposite of continue_final_message"));
        }
        Ok(())
    }

    /// Gives OpenAI's fields our names, and refuses those that we lack.
    pub fn translate(&mut self, endpoint: Endpoint) -> Result<(), Refusal> {
        self.refuse_unsupported(endpoint)?;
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
            self.translate_chat()?;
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
                if named.keys().all(|key| SCHEMA_METADATA.contains(&key.as_str())) =>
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

    pub fn refuse_the_rest(self) -> Result<(), Refusal> {
        refuse_unknown(self.0.keys().next())
    }

    /// Reads the remaining fields as our options, and refuses any that is not one.
    pub fn into_settings(self) -> Result<Settings, Refusal> {
        refuse_unknown(self.0.keys().find(|name| !is_option(name)))?;
        let mut seen = HashMap::new();
        if let Some((name, other)) = self.0.keys().find_map(|name| Some((name, seen.insert(canonical(name), name)?))) {
            return Err(Refusal::of_field(name, format!("is another name for {other}; leave one out")));
        }
        serde_path_to_error::deserialize(Value::Object(self.0)).map_err(|why| {
            Refusal::of_field(&why.path().to_string(), format!("is not valid: {:.200}", why.inner().to_string()))
        })
    }
}

fn refuse_unknown(field: Option<&String>) -> Result<(), Refusal> {
    let Some(name) = field else { return Ok(()) };
    let refusal = Refusal::of_field(&format!("{name:.60}"), "is not a field of this request");
    Err(refusal.with_code(StatusCode::BAD_REQUEST, "unknown_parameter"))
}
