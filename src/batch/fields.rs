//! Sorts a row's fields into its prompt, its decoding options and the rest.

use serde_json::Map;

use super::RowTemplate;
use crate::openai::Endpoint;
use crate::openai::batch_file::BatchRequest;
use crate::rows::options::{option_of, prefixed_option, typed_by};
use crate::rows::prompt::{prompt_names, take_prompt};
use crate::rows::{Cell, Extra, Field, MESSAGES, Row, Rules, key, named_twice};
use crate::{Prompt, Settings};

/// The fields of a line of OpenAI's batch files.
const OPENAI_FIELDS: [&str; 4] = ["custom_id", "method", "url", "body"];

/// What a row's fields are for.
pub struct FieldRoles {
    pub prompt_field: String,
    /// If there is one, it makes the prompt, and every field is data.
    pub template: Option<RowTemplate>,
    /// If set, only a field with the prefix, such as `nextok_top_k`, is an option.
    pub has_data_columns: bool,
}

/// What a row asks for, and the fields that only pass through.
pub struct RowRequest {
    pub prompt: Prompt,
    pub settings: Settings,
    pub extra: Extra,
    pub openai: Option<OpenAiRow>,
}

/// What a line of OpenAI's batch files has besides a prompt and settings.
pub struct OpenAiRow {
    pub custom_id: Cell,
    pub endpoint: Endpoint,
    pub is_thinking_off: bool,
}

impl FieldRoles {
    pub fn new(prompt_field: &str) -> Self {
        Self { prompt_field: prompt_field.to_owned(), template: None, has_data_columns: false }
    }

    /// The option that a field gives, from the field's [`key`].
    pub(super) fn option_of<'a>(&self, key: &'a str) -> Option<&'a str> {
        if self.has_data_columns || self.template.is_some() { prefixed_option(key) } else { option_of(key) }
    }

    /// Whether the row is a request in OpenAI's form. If it has another prompt, those fields pass through.
    pub(super) fn is_openai(&self, row: &Row) -> bool {
        let has = |name: &str| row.get(name).is_some();
        let has_prompt = self.template.is_some() || has(&self.prompt_field) || has(MESSAGES);
        !has_prompt && has("body") && (has("custom_id") || has("url") && has("method"))
    }

    /// The keys of the fields that the row's prompt is taken from.
    pub(super) fn prompt_keys(&self, row: &Row) -> Vec<String> {
        match self.template {
            Some(_) => Vec::new(),
            None if self.is_openai(row) => OPENAI_FIELDS.map(key).into(),
            None => prompt_names(row, &self.prompt_field).map(key).into(),
        }
    }

    /// Without `reads_prefix`, a field such as `nextok_top_k` passes through, as it did in earlier releases.
    pub(super) fn read(&self, id: &Cell, mut row: Row, rules: Rules, reads_prefix: bool) -> Result<RowRequest, String> {
        let (mut body_settings, mut openai) = (Settings::default(), None);
        let prompt = match &self.template {
            Some(template) => template.render(id, &row).map(Prompt::Text),
            None if rules == Rules::Current && self.is_openai(&row) => {
                let (custom_id, request) = take_openai_request(&mut row)?;
                let BatchRequest { endpoint, prompt, settings, is_thinking_off } = request;
                (body_settings, openai) = (settings, Some(OpenAiRow { custom_id, endpoint, is_thinking_off }));
                Ok(prompt)
            }
            None => take_prompt(&mut row, &self.prompt_field, rules),
        };
        let (mut options, mut extra) = (Map::new(), Vec::new());
        for Field { name, value } in row.fields? {
            let key = key(&name);
            let Some(option) = self.option_of(&key).filter(|_| reads_prefix || prefixed_option(&key).is_none()) else {
                extra.push(Field { name, value });
                continue;
            };
            if options.insert(option.into(), typed_by(rules, option, &value)?).is_some() {
                return Err(named_twice(option));
            }
        }
        let settings =
            serde_json::from_value(options.into()).map_err(|why| format!("{why}; give it under one name"))?;
        Ok(RowRequest { prompt: prompt?, settings: body_settings.or(settings), extra: Extra(extra), openai })
    }
}

/// Removes OpenAI's fields, and gives the row's `custom_id` and its request.
fn take_openai_request(row: &mut Row) -> Result<(Cell, BatchRequest), String> {
    let [custom_id, _, url, body] = OPENAI_FIELDS.map(|name| row.take(name));
    let (Some(custom_id), Some(url), Some(body)) = (custom_id?, url?, body?) else {
        return Err("a row in OpenAI's form needs a custom_id, and a url such as /v1/chat/completions".into());
    };
    Ok((custom_id, BatchRequest::parse(&url.text(), &body.text())?))
}
