//! A conversation's tokens. Only the template may write control tokens.
//!
//! A control token that is spelled in a message is broken by a *mark*, which is taken out again once the real ones
//! have been found.

use std::collections::HashSet;

use serde_json::Value;

use super::{Message, Template, Tokenizer};
use crate::checkpoint::config::Json;
use crate::error::{Result, fail};

/// Templates differ in which of these they read an assistant's earlier thinking from.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

impl Tokenizer {
    /// The template writes any start token, so none is added. `arguments` are further variables for it.
    pub fn encode_chat(&self, template: &Template, messages: &[Message], arguments: &Json) -> Result<Vec<u32>> {
        if messages.is_empty() {
            fail!(Input, "there are no messages; give at least one");
        }
        let mut messages = serde_json::json!(messages);
        messages.as_array_mut().into_iter().flatten().for_each(alias_reasoning);
        // Unicode sets these aside for a program's own use.
        let marks = '\u{fdd0}'..='\u{fdef}';
        let taken: HashSet<_> = messages.to_string().chars().filter(|letter| marks.contains(letter)).collect();
        let Some(mark) = marks.into_iter().find(|mark| !taken.contains(mark)) else {
            fail!(Input, "the messages have every noncharacter from U+FDD0 to U+FDEF; remove one");
        };
        break_controls(&mut messages, &Vec::from_iter(self.controls().map(|(_, text)| text)), mark);

        let text = template.render(messages, arguments)?;
        if text.is_empty() {
            fail!(Model, "the model's chat template gives nothing for these messages; mend it or get it again");
        }
        self.encode_marked(&text, mark)
    }
}

/// Gives the thinking under its other names too, as transformers does.
fn alias_reasoning(message: &mut Value) {
    let Some(fields) = message.as_object_mut() else { return };
    let Some(reasoning) = REASONING_FIELDS.iter().find_map(|name| fields.get(*name)).cloned() else { return };
    let thinking = fields.shift_remove("thinking").unwrap_or_else(|| reasoning.clone());
    fields.shift_insert(0, "thinking".into(), thinking);
    fields.insert("reasoning_content".into(), reasoning);
}

fn break_controls(json: &mut Value, controls: &[&str], mark: char) {
    match json {
        Value::String(text) => {
            for control in controls {
                let (first, rest) = control.split_at(control.ceil_char_boundary(1));
                while !rest.is_empty() && text.contains(control) {
                    *text = text.replace(control, &format!("{first}{mark}{rest}"));
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| break_controls(item, controls, mark)),
        Value::Object(fields) => {
            for (name, mut value) in std::mem::take(fields) {
                let mut name = Value::String(name);
                [&mut name, &mut value].into_iter().for_each(|part| break_controls(part, controls, mark));
                fields.insert(name.as_str().unwrap_or_default().into(), value);
            }
        }
        _ => {}
    }
}
