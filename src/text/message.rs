//! One message of a conversation.

use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value, json};

const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];
/// What an assistant's message may have in place of content.
const WORDLESS_FIELDS: [&str; 6] = ["name", "refusal", "tool_calls", "function_call", "audio", "reasoning_content"];

/// One message of a conversation. Its JSON is the usual `{"role": ..., "content": ...}`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// A control token that is spelled here stays text.
    pub content: String,
    /// Its other fields, such as `name`, which a template may read.
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Message {
    fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), others: Map::new() }
    }

    /// Instructions that come before the conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model said earlier.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// What a tool gave for the call that has this [id](ToolCall::id).
    pub fn tool(call_id: &str, content: impl Into<String>) -> Self {
        Self { others: Map::from_iter([("tool_call_id".into(), call_id.into())]), ..Self::new("tool", content) }
    }

    /// A reply with all its parts, under the names that OpenAI's clients use.
    pub(crate) fn reply(content: &str, reasoning: Option<&str>, calls: &[ToolCall]) -> Self {
        let mut message = Self::assistant(content);
        message.others.extend(reasoning.map(|reasoning| ("reasoning_content".into(), reasoning.into())));
        message.others.extend((!calls.is_empty()).then(|| ("tool_calls".into(), json!(calls))));
        message
    }

    /// The id and the tool's name of each call in it.
    pub(crate) fn calls(&self) -> impl Iterator<Item = (&str, &str)> {
        let calls = self.others.get("tool_calls").and_then(Value::as_array).into_iter().flatten();
        calls.map(|call| {
            (call["id"].as_str().unwrap_or_default(), call["function"]["name"].as_str().unwrap_or_default())
        })
    }
}

/// A call that the model asks for. Its JSON is OpenAI's, with the name and the arguments under `function`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    /// It follows from the seed and the conversation, so a run that is repeated gives it again.
    pub id: String,
    /// One of the request's tools.
    pub name: String,
    /// A JSON object that fits that tool's schema.
    pub arguments: String,
}

impl Serialize for ToolCall {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { id, name, arguments } = self;
        json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}).serialize(serializer)
    }
}

#[doc(hidden)]
impl TryFrom<Value> for Message {
    type Error = String;

    fn try_from(json: Value) -> Result<Self, String> {
        const SHAPE: &str = r#"a message is {"role": "user", "content": "..."}"#;
        let Value::Object(mut others) = json else { return Err(SHAPE.into()) };
        let mut take = |name: &str| {
            let key = others.keys().find(|key| key.trim().eq_ignore_ascii_case(name))?.clone();
            others.shift_remove(&key)
        };
        let (Some(Value::String(role)), content) = (take("role"), take("content")) else {
            return Err(SHAPE.into());
        };
        let role = role.trim().to_lowercase().replace("developer", "system");
        if !ROLES.contains(&role.as_str()) {
            return Err(format!("there is no role {role:.40}; use one of {}", ROLES.join(", ")));
        }
        let text = |part: &Value| match part["type"].as_str()? {
            kind @ ("text" | "refusal") => part[kind].as_str().map(String::from),
            _ => None,
        };
        // A misspelt name is not an empty answer.
        let has_calls = others.get("tool_calls").is_some_and(|calls| calls[0].is_object());
        let is_wordless =
            role == "assistant" && (has_calls || others.keys().all(|name| WORDLESS_FIELDS.contains(&name.as_str())));
        let content = match content.or(is_wordless.then_some(Value::Null)).ok_or(SHAPE)? {
            Value::String(text) => Some(text),
            Value::Number(number) => Some(number.to_string()),
            Value::Array(parts) => parts.iter().map(text).collect(),
            Value::Null if role == "assistant" || role == "tool" => Some(String::new()),
            _ => None,
        };
        others.retain(|_, value| !value.is_null());
        Ok(Self { role, content: content.ok_or("a message's content must be text, or a list of text parts")?, others })
    }
}
