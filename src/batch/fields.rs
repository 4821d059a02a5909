//! Sorts a row's fields into its prompt, its decoding options and the rest.

use serde_json::{Map, Value};

use crate::option_names::is_option;
use crate::rows::options::{OPTION_PREFIX, option_of, prefixed_option, typed_by};
use crate::rows::{Cell, Extra, Field, MESSAGES, Row, Rules, key};
use crate::{Prompt, Settings};

/// What a row asks for, and the fields that only pass through.
pub struct RowRequest {
    pub prompt: Prompt,
    pub settings: Settings,
    pub extra: Extra,
}

impl RowRequest {
    /// Without `reads_prefix`, a field such as `nextok_top_k` passes through, as it did in earlier releases.
    pub fn new(mut row: Row, prompt_field: &str, rules: Rules, reads_prefix: bool) -> Result<Self, String> {
        let prompt = take_prompt(&mut row, prompt_field);
        let (mut options, mut extra) = (Map::new(), Vec::new());
        for Field { name, value } in row.fields? {
            let key = key(&name);
            let Some(option) = option_of(&key).filter(|_| reads_prefix || prefixed_option(&key).is_none()) else {
                extra.push(Field { name, value });
                continue;
            };
            if options.insert(option.into(), typed_by(rules, option, &value)?).is_some() {
                return Err(format!("the row has two fields named {option}; remove one"));
            }
        }
        let settings =
            serde_json::from_value(options.into()).map_err(|why| format!("{why}; give it under one name"))?;
        Ok(Self { prompt: prompt?, settings, extra: Extra(extra) })
    }
}

fn take_prompt(row: &mut Row, prompt_field: &str) -> Result<Prompt, String> {
    let messages = if key(prompt_field) == MESSAGES { None } else { row.take(MESSAGES)? };
    match (row.take_text(prompt_field), messages.as_ref().map(Cell::text)) {
        (text, None) => text.map(Prompt::Text),
        (Ok(_), Some(_)) => Err(format!("the row has both {prompt_field} and messages; remove one")),
        (Err(_), Some(json)) => match serde_json::from_str(&json) {
            Ok(Value::Array(messages)) => {
                messages.into_iter().map(TryInto::try_into).collect::<Result<_, _>>().map(Prompt::Messages)
            }
            _ => Err(r#"messages must be a JSON list, such as [{"role": "user", "content": "Hello"}]"#.into()),
        },
    }
}

/// The names that rows have used, so that a misspelt option is noticed.
#[derive(Debug, Default)]
pub struct FieldNames {
    options: Vec<String>,
    passed_through: Vec<String>,
}

impl FieldNames {
    const MOST_SHOWN: usize = 40;

    /// Whether the row has a new one.
    pub fn add(&mut self, row: &Row, prompt_field: &str) -> bool {
        let mut is_new = false;
        for Field { name, .. } in row.fields.iter().flatten() {
            let is_known = self.options.contains(name) || self.passed_through.contains(name);
            if is_known || ["id", MESSAGES, &key(prompt_field)].contains(&key(name).as_str()) {
                continue;
            }
            let list = if option_of(&key(name)).is_some() { &mut self.options } else { &mut self.passed_through };
            if list.len() < Self::MOST_SHOWN {
                list.push(name.clone());
                is_new = true;
            }
        }
        is_new
    }
}

impl std::fmt::Display for FieldNames {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let list = |names: &[String]| if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        write!(f, "fields taken as options: {}; passed through: {}", list(&self.options), list(&self.passed_through))?;
        match self.passed_through.iter().map(|name| key(name)).find(|name| is_option(name)) {
            Some(name) => write!(f, "; to give the option {name}, name its field {OPTION_PREFIX}{name}"),
            None => Ok(()),
        }
    }
}
