//! How a chat model marks its thinking and its tool calls, as its template shows.

mod formats;
mod translate;

use formats::THINKING_FORMATS;
pub use formats::{CALL_FORMATS, CallFormat, Notation, Opening, Quote, THINK_TAGS, ThinkingFormat};
use serde_json::{Value, json};
pub use translate::Cursor;

use crate::error::Result;

#[derive(Clone, Copy, Default)]
pub struct Markup {
    pub calls: Option<&'static CallFormat>,
    pub thinking: Option<&'static ThinkingFormat>,
    /// Whether the template tells the model of any tools, even in a format that we do not know.
    pub shows_tools: bool,
}

impl Markup {
    /// `render` gives the template's text for these messages and tools.
    pub fn recognise(source: &str, render: impl Fn(Value, Value) -> Result<String>) -> Self {
        let parameters = json!({"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]});
        let tool = json!({"name": "declared_probe", "description": "A tool", "parameters": parameters});
        let tools = json!([{"type": "function", "function": tool}]);
        let question = json!({"role": "user", "content": "Hello"});
        let call = json!({"name": "called_probe", "arguments": {"key": "value"}});
        let calls = json!([{"id": "call12345", "type": "function", "function": call}]);
        let answer = json!({"role": "assistant", "content": "", "tool_calls": calls});

        let prompt = render(json!([question]), tools.clone()).unwrap_or_default();
        let with_call = render(json!([question, answer]), tools).unwrap_or_default();
        // Some templates leave earlier calls out. Their prompt is then the only evidence.
        let is_its_format = |format: &&CallFormat| match with_call.contains("called_probe") {
            true => with_call.contains(format.example),
            false => format.in_prompt.is_some_and(|words| prompt.contains(words)),
        };
        let shows_tools = prompt.contains("declared_probe");
        Self {
            calls: CALL_FORMATS.into_iter().find(is_its_format).filter(|_| shows_tools),
            thinking: THINKING_FORMATS.into_iter().find(|format| source.contains(format.close)),
            shows_tools,
        }
    }
}
