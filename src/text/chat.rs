//! A conversation's tokens. Only the template may write control tokens.
//!
//! A control token that is spelled in a message is broken by a *mark*, which is taken out again once the real ones
//! have been found.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{Message, Template, Tokenizer};
use crate::checkpoint::config::Json;
use crate::error::{Result, fail};

/// Templates differ in which of these they read an assistant's earlier thinking from.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// transformers puts this after a message that is to be continued, and cuts the prompt there. Some templates look for it.
const CONTINUE_TAG: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

/// All that a template is given.
#[derive(Default)]
pub struct TemplateInput {
    pub messages: Vec<Message>,
    /// Further variables, such as `tools`. Like the messages, they are only text.
    pub arguments: Json,
    /// Variables from the program itself, which may hold control tokens. They override `arguments`.
    pub variables: Json,
    /// Whether the prompt ends inside the last message, and not where a new one begins.
    pub continues: bool,
}

impl Tokenizer {
    /// The template writes any start token, so none is added.
    pub fn encode_chat(&self, template: &Template, conversation: TemplateInput) -> Result<Vec<u32>> {
        let TemplateInput { mut messages, mut arguments, variables, continues } = conversation;
        let Some(last) = messages.last_mut() else { fail!(Input, "there are no messages; give at least one") };
        if continues {
            last.content += CONTINUE_TAG;
        }
        let mut messages = json!(messages);
        let mut has_bad_arguments = false;
        for message in messages.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
            alias_reasoning(message);
            has_bad_arguments |= !unquote_arguments(message);
        }
        arguments.insert("messages".into(), messages);
        let mut context = Value::Object(arguments);

        // Unicode sets these aside for a program's own use.
        let marks = '\u{fdd0}'..='\u{fdef}';
        let taken: HashSet<_> = context.to_string().chars().filter(|letter| marks.contains(letter)).collect();
        let Some(mark) = marks.into_iter().find(|mark| !taken.contains(mark)) else {
            fail!(Input, "the messages have every noncharacter from U+FDD0 to U+FDEF; remove one");
        };
        let is_marked = break_controls(&mut context, &Vec::from_iter(self.controls().map(|(_, text)| text)), mark);
        for (name, value) in variables.into_iter().filter(|(name, _)| !["messages", "tools"].contains(&name.as_str())) {
            context[name] = value;
        }
        context["add_generation_prompt"] = (!continues).into();

        let mut text = template.render(context).map_err(|why| match has_bad_arguments {
            true => why.suffixed("; the arguments of an earlier tool call are not a JSON object"),
            false => why,
        })?;
        if text.is_empty() {
            fail!(Model, "the model's chat template gives nothing for these messages; mend it or get it again");
        }
        if continues {
            cut_at_tag(&mut text)?;
        }
        // A template that prints a whole tool may have escaped the mark.
        if is_marked {
            text = text.replace(&format!("\\u{:04x}", mark as u32), &mark.to_string());
        }
        self.encode_marked(&text, mark)
    }
}

/// Ends a rendered prompt where [`CONTINUE_TAG`] begins.
fn cut_at_tag(text: &mut String) -> Result<()> {
    let Some(at) = text.rfind(CONTINUE_TAG.trim_end()) else {
        fail!(Input, "the model's chat template leaves out the message that is to be continued; end with a whole one");
    };
    // If the template has trimmed the tag, it would have trimmed the message too.
    let end = if text[at..].starts_with(CONTINUE_TAG) { at } else { text[..at].trim_end().len() };
    text.truncate(end);
    Ok(())
}

/// OpenAI's clients send a call's arguments as JSON in a string, and templates expect the object. An empty list of
/// calls is removed, since some templates look only for its name. False if some arguments are no object.
fn unquote_arguments(message: &mut Json) -> bool {
    let Some(calls) = message.get_mut("tool_calls").and_then(Value::as_array_mut) else { return true };
    let mut are_objects = true;
    for arguments in calls.iter_mut().filter_map(|call| call.pointer_mut("/function/arguments")) {
        let text = arguments.as_str().map(|text| if text.trim().is_empty() { "{}" } else { text });
        if let Some(object) = text.and_then(|text| serde_json::from_str(text).ok()) {
            *arguments = Value::Object(object);
        }
        are_objects &= arguments.is_object();
    }
    if calls.is_empty() {
        message.shift_remove("tool_calls");
    }
    are_objects
}

/// Gives the thinking under its other names too, as transformers does.
fn alias_reasoning(fields: &mut Json) {
    let Some(reasoning) = REASONING_FIELDS.iter().find_map(|name| fields.get(*name)).cloned() else { return };
    let thinking = fields.shift_remove("thinking").unwrap_or_else(|| reasoning.clone());
    fields.shift_insert(0, "thinking".into(), thinking);
    fields.insert("reasoning_content".into(), reasoning);
}

/// Puts `mark` inside each control token that the JSON's strings spell. False if there was none.
fn break_controls(json: &mut Value, controls: &[&str], mark: char) -> bool {
    let mut has_found = false;
    match json {
        Value::String(text) => {
            for control in controls {
                let (first, rest) = control.split_at(control.ceil_char_boundary(1));
                while !rest.is_empty() && text.contains(control) {
                    *text = text.replace(control, &format!("{first}{mark}{rest}"));
                    has_found = true;
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| has_found |= break_controls(item, controls, mark)),
        Value::Object(fields) => {
            for (name, mut value) in std::mem::take(fields) {
                let mut name = Value::String(name);
                [&mut name, &mut value].into_iter().for_each(|part| has_found |= break_controls(part, controls, mark));
                fields.insert(name.as_str().unwrap_or_default().into(), value);
            }
        }
        _ => {}
    }
    has_found
}
