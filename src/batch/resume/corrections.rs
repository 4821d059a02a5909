//! The stored lines that this release would write otherwise, because a mistake has been corrected since.

use std::collections::BTreeMap;

use crate::batch::Shard;
use crate::batch::fields::RowRequest;
use crate::{Draft, Message, Model, Prepared, Prompt};

/// Indentation used to count towards a schema's limit of 256 KiB. A compact schema below this size cannot have hit it.
const SMALLEST_SCHEMA_PAST_LIMIT: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Correction {
    /// The row was read from the input otherwise.
    Reading,
    /// The decoding defaults in `config.json` were not applied.
    Defaults,
    /// The prompt had another number of tokens.
    Tokens,
    /// Everything that a result records is the same, but running the row gives another output.
    Output,
    NowWorks,
    NowFails,
}

#[derive(Default)]
pub struct Kept {
    /// For each correction, how many rows it would change, and the line of the first in the input.
    rows: BTreeMap<Correction, (u64, u64)>,
    /// Rows that the first release merged into others.
    pub rows_without_result: usize,
    pub is_renumbered: bool,
}

impl Kept {
    pub fn add(&mut self, correction: Option<Correction>, line: u64) {
        if let Some(correction) = correction {
            self.rows.entry(correction).or_insert((0, line)).0 += 1;
        }
    }

    pub fn warnings(&self, shard: Shard) -> Vec<String> {
        let warning = |(correction, &(count, line)): (&Correction, &(u64, u64))| {
            let rows = match count {
                1 => format!("1 row (line {line} of the input)"),
                _ => format!("{count} rows (from line {line} of the input)"),
            };
            let what = match correction {
                Correction::Reading => format!("{rows} that an earlier release read or numbered otherwise"),
                Correction::Defaults => format!("{rows} that an earlier release ran without config.json's defaults"),
                Correction::Tokens => format!("{rows} that an earlier release split into other tokens"),
                Correction::Output => "the results of an earlier release, though the first would now differ".to_owned(),
                Correction::NowWorks => format!("{rows} that failed in an earlier release and would now work"),
                Correction::NowFails => format!("{rows} that worked in an earlier release and would now fail"),
            };
            format!("kept {what}; for corrected results, run with `overwrite`")
        };
        let mut warnings: Vec<_> = self.rows.iter().map(warning).collect();
        if self.rows_without_result > 0 && self.rows.contains_key(&Correction::Reading) {
            warnings.push(format!("the kept results pass over {} of the input's rows", self.rows_without_result));
        }
        if self.is_renumbered {
            let shards = if shard.is_whole() { "" } else { ", and a row may be in two shards or in none" };
            warnings.push(format!(
                "the rows from here on get their correct numbers, so an id may repeat or be skipped{shards}"
            ));
        }
        warnings
    }
}

/// Whether a row that works now may have failed with this `error` of an earlier release without having been edited.
///
/// A failure does not store its row. So the error must be of a kind that was corrected, and what it complains of must
/// still be in the row.
pub fn explains_failure(error: &str, model: &Model, row: &RowRequest, request: &Prepared) -> bool {
    let (prompt, settings) = (&row.prompt, request.settings());
    let after = |start: &str| error.split_once(start).map(|(_, rest)| rest);
    let schema = settings.json_schema.as_deref();
    let schema_has = |word: &str| schema.is_some_and(|schema| schema.contains(&format!("\"{word}\"")));
    if let Some(rest) = after("the prompt has ") {
        let tokens = rest.split(' ').next().and_then(|count| count.parse().ok());
        settings.truncate.is_none() && tokens.is_some_and(|tokens: usize| tokens <= most_tokens(model, request))
    } else if error.contains("chat template") {
        // Any other invalid operation is the template's own refusal of the messages.
        let operation = after("invalid operation: ");
        let is_ours = operation.is_none_or(|what| what.starts_with("tried to use") || what.starts_with("tojson"));
        is_ours && !error.contains("larger than the limit") && matches!(prompt, Prompt::Messages(_))
    } else if let Some(keywords) = after("these keywords are not supported: ") {
        serde_json::from_str::<Vec<String>>(keywords).is_ok_and(|keywords| keywords.iter().all(|word| schema_has(word)))
    } else if let Some(format) = after("Unknown format: ") {
        schema_has(format)
    } else if error.starts_with("json_schema is larger than") {
        schema.is_some_and(|schema| schema.len() >= SMALLEST_SCHEMA_PAST_LIMIT)
    } else if error.starts_with("the filter json_schema:") {
        schema.is_some()
    } else if let Some(value) = after("draft must be auto, off or ngram, not ") {
        row.settings.draft == Some(Draft::NarrowCopy) && value.to_lowercase().contains("self")
    } else if let Some(field) = refused_field(error) {
        let Prompt::Messages(messages) = prompt else { return false };
        match field {
            "tools" | "tool_choice" => settings.tools.is_some(),
            "tool_calls" => messages.iter().any(|message| message.calls().next().is_some()),
            "think" | "reasoning_effort" => settings.think.is_some(),
            "chat_template_kwargs" | "template_arg" | "prefill" => settings.chat_option().is_some(),
            "continue_final_message" | "add_generation_prompt" => true,
            _ => false,
        }
    } else if error.contains("a message is {") || error.contains("a message's content must be") {
        let is_wordless = |message: &Message| message.content.is_empty() && message.role != "user";
        matches!(prompt, Prompt::Messages(messages) if messages.iter().any(is_wordless))
    } else if error.contains("has no start token") {
        matches!(prompt, Prompt::Text(text) if text.is_empty())
    } else {
        // On candle's devices, one row's NaN used to spread to later rows.
        error.contains("gave a logit of")
    }
}

/// The field that a row in OpenAI's form was refused for having.
fn refused_field(error: &str) -> Option<&str> {
    let complaints = [" is not supported; leave it out", " is not a field of this request"];
    complaints.iter().find_map(|complaint| error.strip_suffix(complaint))
}

/// The most tokens that any tokenizer could make of the prompt: one for each byte, and a few that it adds.
fn most_tokens(model: &Model, request: &Prepared) -> usize {
    const ADDED: usize = 4;
    request.prompt().iter().map(|&token| model.token_bytes(token).len().max(1)).sum::<usize>() + ADDED
}
