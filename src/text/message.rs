//! One message of a conversation.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

/// One message of a conversation. Its JSON is the usual `{"role": ..., "content": ...}`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// A control token that is spelled here stays text.
    pub content: String,
    /// Templates may read more, such as `name`.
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
        let (Some(Value::String(role)), Some(content)) = (take("role"), take("content")) else {
            return Err(SHAPE.into());
        };
        let role = role.trim().to_lowercase().replace("developer", "system");
        if !ROLES.contains(&role.as_str()) {
            return Err(format!("there is no role {role:.40}; use one of {}", ROLES.join(", ")));
        }
        let text = |part: &Value| part["text"].as_str().filter(|_| part["type"] == "text").map(String::from);
        let content = match content {
            Value::String(text) => Some(text),
            Value::Number(number) => Some(number.to_string()),
            Value::Array(parts) => parts.iter().map(text).collect(),
            Value::Null if role == "assistant" => Some(String::new()),
            _ => None,
        };
        others.retain(|_, value| !value.is_null());
        Ok(Self { role, content: content.ok_or("a message's content must be text, or a list of text parts")?, others })
    }
}
