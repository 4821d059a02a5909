//! Says how a stored line differs from what this run would write, and which flags would make that difference.

use serde_json::Value;

use super::Stored;
use crate::rows::MESSAGES;

/// A longer value is not quoted, since its start may not show the difference.
const LONGEST_QUOTED: usize = 60;
/// The fields of a result that each come from one flag.
const FROM_FLAGS: [(&str, &str); 6] = [
    ("model", "model"),
    ("checkpoint", "model"),
    ("weights", "weights"),
    ("device", "device"),
    ("kv", "kv"),
    ("seed", "seed"),
];
/// Greedy decoding and beam search turn these on or off, without the user having changed them.
const FOLLOW_THE_STRATEGY: [&str; 5] = ["temperature", "top_k", "top_p", "min_p", "length_penalty"];

struct Difference {
    /// It follows the words "its line N".
    description: String,
    flag: Option<String>,
}

/// Describes the first difference, and names the flags of them all. `line` is where the row starts in the input.
///
/// Only what a result was made from is compared. Later releases may add fields, which older files lack.
pub fn differences(stored: &Stored, expected: &Stored, line: u64, has_template: bool) -> Option<String> {
    let field = |name: &str| {
        let implied = (name == "kv").then(|| Value::from("f32"));
        describe(name, stored.get(name).or(implied.as_ref()), expected.get(name).or(implied.as_ref()))
    };
    if let Some(id) = field("id") {
        return Some(format!("{id} (the rows of the input differ, or `shard` does)"));
    }
    if stored.contains_key("error") {
        return field("line");
    }
    // Other weights or another device bring their own cache and arithmetic, without the user having chosen them.
    let is_same_setup = field("weights").or_else(|| field("device")).is_none();
    let chosen = FROM_FLAGS.iter().filter(|(name, _)| is_same_setup || *name != "kv");
    let of_fields = chosen.filter_map(|&(name, flag)| Some(Difference::new(field(name)?, Some(flag))));
    let newer = field("arithmetic").filter(|_| is_same_setup).map(|what| format!("{what} (a later release wrote it)"));
    // Labels turn every sampling option off, which would hide the real difference among many.
    let of_decoding = match labels(stored, expected) {
        Some(labels) => vec![labels],
        None => settings(stored.get("settings").unwrap_or_default(), &expected["settings"]),
    };
    let unflagged = [newer, field("custom_id"), field("extra")];
    let all: Vec<_> = (prompts(stored, expected, line, has_template).into_iter())
        .chain(of_decoding)
        .chain(of_fields)
        .chain(unflagged.into_iter().flatten().map(|description| Difference::new(description, None)))
        .collect();
    let mut flags: Vec<_> = all.iter().filter_map(|one| Some(format!("`{}`", one.flag.as_ref()?))).collect();
    flags.dedup();
    // Another model may have other defaults, so it comes before the settings.
    let first = field("model").or_else(|| Some(all.first()?.description.clone()))?;
    let has_other_files = field("checkpoint").is_some() && field("model").is_none();
    let note = if has_other_files { " (the checkpoint also covers any `adapter` and `tokenizer`)" } else { "" };
    Some(if flags.is_empty() { first } else { format!("{first}; the options that differ: {}{note}", flags.join(", ")) })
}

impl Difference {
    fn new(description: String, flag: Option<&str>) -> Self {
        Self { description, flag: flag.map(String::from) }
    }
}

/// A result's system message, and the rest of its prompt. A text counts as the user's message.
fn conversation(result: &Stored) -> (Option<&Value>, Value) {
    let Some(messages) = result.get(MESSAGES).and_then(Value::as_array) else {
        return (None, result.get("prompt").cloned().unwrap_or_default());
    };
    let system = messages.first().filter(|first| first["role"] == "system");
    let rest = match &messages[usize::from(system.is_some())..] {
        [only] if *only == serde_json::json!({"role": "user", "content": only["content"]}) => only["content"].clone(),
        rest => rest.into(),
    };
    (system, rest)
}

fn prompts(stored: &Stored, expected: &Stored, line: u64, has_template: bool) -> Vec<Difference> {
    let ((old_system, old), (new_system, new)) = (conversation(stored), conversation(expected));
    let mut found = Vec::new();
    let (was_chat, is_chat) = (stored.contains_key(MESSAGES), expected.contains_key(MESSAGES));
    if was_chat != is_chat {
        let flag = if old_system.or(new_system).is_some() { "system" } else { "chat" };
        let (then, now) = if was_chat { ("with", "lacks") } else { ("without", "has") };
        found.push(Difference::new(format!("was written {then} `{flag}`, which this run {now}"), Some(flag)));
    } else if old_system != new_system {
        found.extend(
            describe("system message", old_system.map(text), new_system.map(text))
                .map(|description| Difference::new(description, Some("system"))),
        );
        if found.is_empty() {
            found.push(Difference::new("has a system message with other fields".into(), None));
        }
    }
    if let Some(description) = describe(if old.is_string() { "prompt" } else { MESSAGES }, Some(&old), Some(&new)) {
        let passed_through = expected.get("extra").and_then(Value::as_object);
        let is_other_column = passed_through.is_some_and(|extra| extra.values().any(|value| *value == old));
        found.push(Difference::new(
            format!("{description} (line {line} of the input)"),
            if has_template { Some("template") } else { is_other_column.then_some("prompt_field") },
        ));
    }
    found
}

fn labels(stored: &Stored, expected: &Stored) -> Option<Difference> {
    let [old, new] =
        [stored, expected].map(|result| result.get("labels").map(|labels| Value::from_iter(names(labels))));
    Some(Difference::new(describe("labels", old.as_ref(), new.as_ref())?, Some("labels")))
}

fn text(message: &Value) -> &Value {
    &message["content"]
}

fn settings(stored: &Value, expected: &Value) -> Vec<Difference> {
    let strategy_flag =
        match [stored, expected].map(|settings| (settings["beams"].is_null(), settings["temperature"] == 0.0)) {
            [(old, _), (new, _)] if old != new => Some("beams"),
            [(_, old), (_, new)] if old != new => Some("temperature"),
            _ => None,
        };
    let follows = |name: &str| strategy_flag.is_some_and(|flag| flag != name && FOLLOW_THE_STRATEGY.contains(&name));
    let only_new = names(expected).filter(|&name| stored.get(name).is_none());
    let difference =
        |name: &str| Some(Difference::new(describe(name, stored.get(name), expected.get(name))?, Some(name)));
    names(stored).chain(only_new).filter(|name| !follows(name)).filter_map(difference).collect()
}

fn names(object: &Value) -> impl Iterator<Item = &str> {
    object.as_object().into_iter().flat_map(|object| object.keys().map(String::as_str))
}

/// `None` if the two are equal. Of the fields that passed through, it names the one that differs.
fn describe(field: &str, stored: Option<&Value>, expected: Option<&Value>) -> Option<String> {
    if stored == expected {
        return None;
    }
    if let ("extra", Some(stored), Some(expected)) = (field, stored, expected) {
        let name = names(stored).chain(names(expected)).find(|&name| stored.get(name) != expected.get(name));
        if let Some(name) = name {
            return describe(&format!("field {name:.LONGEST_QUOTED$}"), stored.get(name), expected.get(name));
        }
    }
    let quoted = |value: &Value| Some(value.to_string()).filter(|text| text.chars().count() <= LONGEST_QUOTED);
    Some(match (stored.map(quoted), expected.map(quoted)) {
        (Some(Some(then)), Some(Some(now))) => format!("has {field} {then}, where this run has {now}"),
        (Some(Some(then)), None) => format!("has {field} {then}, where this run has none"),
        (None, Some(Some(now))) => format!("has no {field}, where this run has {now}"),
        (Some(_), Some(_)) => format!("has {field} other than this run's"),
        (Some(_), None) => format!("has {field} set, where this run has none"),
        (None, _) => format!("has no {field}, where this run has it set"),
    })
}
