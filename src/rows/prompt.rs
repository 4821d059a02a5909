//! A row's prompt, in the shapes that data sets have: a text, a list of messages, or ShareGPT's turns.

use serde_json::{Value, json};

use super::{Cell, MESSAGES, Row, Rules, key};
use crate::{Message, Prompt};

/// ShareGPT's name for its turns.
const CONVERSATIONS: &str = "conversations";
const SYSTEM: &str = "system";
const EXAMPLE: &str = r#"[{"role": "user", "content": "Hello"}]"#;

/// Removes the prompt: the row's `prompt_field`, or else its messages, or else its conversations.
pub fn take_prompt(row: &mut Row, prompt_field: &str, rules: Rules) -> Result<Prompt, String> {
    if rules == Rules::Current && uses_conversations(row, prompt_field) {
        return take_sharegpt(row);
    }
    let messages = if key(prompt_field) == MESSAGES { None } else { row.take(MESSAGES)? };
    match (take_field(row, prompt_field, rules), messages) {
        (prompt, None) => prompt,
        (Ok(Prompt::Text(_)), Some(_)) => Err(format!("the row has both {prompt_field} and messages; remove one")),
        (_, Some(cell)) => match serde_json::from_str(&cell.text()) {
            Ok(Value::Array(turns)) => conversation(turns, rules).map(Prompt::Messages),
            _ => Err(format!("messages must be a JSON list, such as {EXAMPLE}")),
        },
    }
}

/// The names of the fields that [`take_prompt`] reads.
pub fn prompt_names<'a>(row: &Row, prompt_field: &'a str) -> [&'a str; 2] {
    if uses_conversations(row, prompt_field) { [CONVERSATIONS, SYSTEM] } else { [prompt_field, MESSAGES] }
}

/// Some data sets in ShareGPT's form keep the system message in a field `system`, beside the turns.
fn take_sharegpt(row: &mut Row) -> Result<Prompt, String> {
    let mut prompt = take_field(row, CONVERSATIONS, Rules::Current)?;
    if let Prompt::Messages(messages) = &mut prompt
        && messages.first().is_some_and(|first| first.role != "system")
        && let Some(system) = row.take(SYSTEM)?.map(|cell| cell.text()).filter(|text| !text.is_empty())
    {
        messages.insert(0, Message::system(system));
    }
    Ok(prompt)
}

/// Whether the row's prompt is its field `conversations`. If the row has another prompt, that field passes through.
fn uses_conversations(row: &Row, prompt_field: &str) -> bool {
    row.get(CONVERSATIONS).is_some() && row.get(prompt_field).or(row.get(MESSAGES)).is_none()
}

pub fn is_named_for_turns(field: &str) -> bool {
    [MESSAGES, CONVERSATIONS].contains(&key(field).as_str())
}

/// Removes a field that holds a text or a conversation.
pub fn take_field(row: &mut Row, name: &str, rules: Rules) -> Result<Prompt, String> {
    // A text that looks like a list stays a text, unless its field's name says otherwise.
    let may_be_list =
        |cell: &&Cell| is_named_for_turns(name) || matches!(cell, Cell::Json(json) if json.get().starts_with('['));
    let turns = row.get(name).filter(may_be_list).and_then(listed_turns).filter(|_| rules == Rules::Current);
    let Some(turns) = turns else {
        let is_wrong_kind = row.get(name).is_some_and(|cell| !cell.is_scalar());
        let or_list = if is_wrong_kind { format!(", or a list of messages such as {EXAMPLE}") } else { String::new() };
        return row.take_text(name).map(Prompt::Text).map_err(|why| why + &or_list);
    };
    let mut messages = conversation(turns, rules)?;
    // ShareGPT's rows mostly end with a recorded answer. The model answers in its place, and the field passes through.
    let is_answer = |last: &mut Message| last.role == "assistant";
    if key(name) != CONVERSATIONS || messages.pop_if(is_answer).is_none() {
        row.take(name)?;
    }
    Ok(Prompt::Messages(messages))
}

/// The turns of a cell that holds a conversation as JSON.
pub fn listed_turns(cell: &Cell) -> Option<Vec<Value>> {
    let names_speaker = |name: &String| ["role", "from"].contains(&key(name).as_str());
    let turns: Vec<Value> = serde_json::from_str(&cell.text()).ok()?;
    turns.first()?.as_object()?.keys().any(names_speaker).then_some(turns)
}

fn conversation(turns: Vec<Value>, rules: Rules) -> Result<Vec<Message>, String> {
    let message = |turn: Value| match (turn["from"].as_str(), turn.get("value")) {
        (Some(from), Some(value)) if rules == Rules::Current && turn.get("role").is_none() => {
            json!({"role": role_of(&from.trim().to_lowercase()), "content": value}).try_into()
        }
        _ => turn.try_into(),
    };
    turns.into_iter().map(message).collect()
}

/// The role of one of ShareGPT's speakers.
fn role_of(speaker: &str) -> &str {
    match speaker {
        "human" => "user",
        "gpt" | "chatgpt" | "bard" | "bing" | "model" | "function_call" => "assistant",
        "observation" => "tool",
        role => role,
    }
}
