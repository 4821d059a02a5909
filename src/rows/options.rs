//! Reads a decoding option from what a person typed or a spreadsheet saved.

use clap::ValueEnum;
use serde_json::{Map, Value, json};

use super::python::python_list;
use super::{Cell, Rules};
use crate::Draft;
use crate::encoding::unescape;
use crate::option_names::{accepts, is_option};

/// What a row must put before the name of any option that came after the first release.
pub const OPTION_PREFIX: &str = "nextok_";

/// The names that are options without [`OPTION_PREFIX`]. A column with any other name has always passed through, and
/// must go on doing so. Nothing is ever added to this list.
const BARE_NAMES: &str = "max_tokens max_new_tokens n_predict min_tokens min_new_tokens temperature top_k top_p min_p \
    repetition_penalty repeat_penalty repetition_window repeat_last_n presence_penalty frequency_penalty \
    no_repeat_ngram no_repeat_ngram_size logit_bias stop stop_token_ids ignore_eos seed samples num_return_sequences \
    beams num_beams length_penalty logprobs json_schema regex truncate draft";

/// The option that a field gives, from the field's [`key`](super::key).
pub fn option_of(key: &str) -> Option<&str> {
    prefixed_option(key).or(Some(key).filter(|key| BARE_NAMES.split(' ').any(|name| name == *key)))
}

pub fn prefixed_option(key: &str) -> Option<&str> {
    key.strip_prefix(OPTION_PREFIX).filter(|name| is_option(name))
}

/// The value that a cell means for this option.
pub fn typed(option: &str, cell: &Cell) -> Result<Value, String> {
    typed_by(Rules::Current, option, cell)
}

pub fn typed_by(rules: Rules, option: &str, cell: &Cell) -> Result<Value, String> {
    let accepted = readings(rules, option, cell)?.into_iter().find(|value| accepts(option, value));
    accepted.ok_or_else(|| format!("{option} must be {}, not {:?}", expected(option), format!("{:.60}", cell.text())))
}

/// The values that a cell may mean for this option, likeliest first.
fn readings(rules: Rules, option: &str, cell: &Cell) -> Result<Vec<Value>, String> {
    let text = cell.text();
    Ok(match cell {
        Cell::Json(_) if text.is_empty() => vec![Value::Null],
        // Any text is a tool's name, so OpenAI's object must be tried first.
        Cell::Json(_) if option == "tool_choice" => vec![cell.value()],
        Cell::Text(_) if option == "tool_choice" => vec![serde_json::from_str(&text).unwrap_or(text.into())],
        _ if takes_any_text(option) && !takes_texts(option) => vec![text.into()],
        Cell::Json(json) => serde_json::from_str(json.get()).into_iter().chain(loose_readings(&text)).collect(),
        Cell::Text(_) if option == "think" => [vec![text.as_str().into()], loose_readings(&text)].concat(),
        Cell::Text(_) if own_syntax(option).is_some() => vec![text.into()],
        Cell::Text(_) if takes_texts(option) => vec![texts(rules, option, &text)?],
        Cell::Text(_) => loose_readings(&text),
    })
}

/// What an option's value must be. For most options, that is found by trying a value of each kind.
fn expected(option: &str) -> &'static str {
    let kinds = [
        (json!(0.5), "a number"),
        (json!([1]), "a token id or a list of them, such as [13, 198]"),
        (json!(-1), "a whole number without separators"),
        (json!(1), "a whole number without a sign or separators"),
        (json!(true), "true or false"),
        (json!("."), "a text or a list of texts"),
        (json!("off"), "auto, off, ngram or self"),
    ];
    let kind = kinds.iter().find(|(sample, _)| accepts(option, sample)).map(|&(_, kind)| kind);
    own_syntax(option).or(kind).unwrap_or(r#"token ids and numbers, such as {"198": -5}"#)
}

/// Describes the value of an option that parses a text by itself. `None` for any other option.
fn own_syntax(option: &str) -> Option<&'static str> {
    match option {
        "json_schema" | "template_arg" | "chat_template_kwargs" => Some("a JSON object"),
        "tools" => Some("a JSON list of tools"),
        "tool_choice" => Some("auto, none, required or a tool's name"),
        "think" => Some("on, off or a number of tokens"),
        _ => None,
    }
}

fn takes_any_text(option: &str) -> bool {
    accepts(option, &json!("any text"))
}

pub fn takes_texts(option: &str) -> bool {
    accepts(option, &json!(["one text", "another"]))
}

/// A list as JSON or Python writes it, or else one text.
fn texts(rules: Rules, option: &str, text: &str) -> Result<Value, String> {
    let json = serde_json::from_str::<Vec<String>>(text).ok();
    let list = match rules {
        Rules::Current => json.or_else(|| python_list(text)),
        Rules::FirstRelease => json.filter(|list| !list.is_empty()),
    };
    if list.is_none() && rules == Rules::Current && looks_like_a_list(text.trim()) {
        return Err(format!(
            r#"{option} looks like a list, but cannot be read as one; write it as JSON, such as ["\n", "END"]"#
        ));
    }
    Ok(list.map_or_else(|| unescape(text).into(), Value::from))
}

/// Whether there are quoted texts in brackets. A list that was mistyped would otherwise be one text that never
/// matches. `[END]` and `"]` are plain texts.
fn looks_like_a_list(text: &str) -> bool {
    let is_quote = |letter: char| "\"'‘’“”".contains(letter);
    let opens = ["[", "c(", "array([", "list(["].iter().any(|opening| text.starts_with(opening));
    opens && text.matches(is_quote).count() >= 2 && (text.ends_with([']', ')']) || text.contains(','))
}

/// What a person or a spreadsheet may mean by this text, likeliest first.
fn loose_readings(text: &str) -> Vec<Value> {
    let text = text.trim().to_lowercase().replace('\u{2212}', "-");
    // Three zeros would be a thousands separator in some countries.
    let whole = [".0", ",0", ".00", ",00"].iter().find_map(|zeros| text.strip_suffix(zeros)).unwrap_or(&text);
    let truth = match whole {
        "true" | "yes" | "1" => Some(true),
        "false" | "no" | "0" => Some(false),
        _ => None,
    };
    let list = text
        .split([',', ';', ' '])
        .filter(|part| !part.is_empty())
        .map(|part| part.parse::<u32>().ok().filter(|id| id.to_string() == part));
    let biases = text.split([';', ' ']).filter(|part| !part.is_empty()).map(|part| {
        let (token, bias) = part.trim_end_matches(',').split_once('=')?;
        Some((token.parse::<u32>().ok()?.to_string(), bias.into()))
    });
    let readings = [
        (text.is_empty() || text == "null").then_some(Value::Null),
        whole.parse::<u64>().ok().map(Value::from),
        whole.parse::<i64>().ok().map(Value::from),
        text.replace(',', ".").parse::<f64>().ok().filter(|number| number.is_finite()).map(Value::from),
        truth.map(Value::from),
        serde_json::from_str(&text).ok(),
        list.collect::<Option<Value>>(),
        biases.collect::<Option<Map<_, _>>>().map(Value::from),
        Draft::from_str(&text, false).is_ok().then(|| text.clone().into()),
    ];
    readings.into_iter().flatten().collect()
}
