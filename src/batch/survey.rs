//! Looks over the rows before they run, so that a misspelt option is noticed, and so is data that was taken for one.

use std::collections::BTreeSet;
use std::fmt;

use serde_json::json;

use super::FieldRoles;
use crate::Settings;
use crate::option_names::is_option;
use crate::rows::options::{OPTION_PREFIX, option_of, prefixed_option, typed};
use crate::rows::prompt::{is_named_for_turns, listed_turns};
use crate::rows::{Cell, Field, MESSAGES, Row, key};

const MOST_SHOWN: usize = 40;
/// Values that these options allow, but that are far more likely to be measurements or counts.
const PLAUSIBLE_UP_TO: [(&str, f64); 3] = [("temperature", 2.0), ("samples", 64.0), ("beams", 64.0)];

#[derive(Debug, Default)]
pub struct Survey {
    options: Vec<String>,
    passed_through: Vec<String>,
    /// The keys of the fields that have had a warning.
    warned_of: BTreeSet<String>,
    /// Whether a row has had a plain text as its prompt.
    pub has_text_prompt: bool,
}

/// What one row added to a survey.
#[derive(Default)]
pub struct News {
    pub has_new_name: bool,
    pub warnings: Vec<String>,
}

impl Survey {
    pub fn add(&mut self, row: &Row, roles: &FieldRoles) -> News {
        let (mut news, prompt_keys) = (News::default(), roles.prompt_keys(row));
        self.has_text_prompt |= roles.template.is_some();
        for Field { name, value } in row.fields.iter().flatten() {
            let key = key(name);
            let warning = if prompt_keys.contains(&key) {
                let is_prompt = key == self::key(&roles.prompt_field);
                is_prompt.then(|| self.see_prompt(name, value)).flatten()
            } else if key == "id" {
                None
            } else {
                let option = roles.option_of(&key);
                news.has_new_name |= self.list(name, option.is_some());
                // A name with the prefix was meant as an option, whatever its value.
                let needs_check = prefixed_option(&key).is_none() && !self.warned_of.contains(&key);
                option.filter(|_| needs_check).and_then(|option| warn_if_implausible(name, option, value, row.line))
            };
            news.warnings.extend(warning.filter(|_| self.warned_of.insert(key)));
        }
        news
    }

    /// Adds a field's name to those that are shown. False if it is there already, or the list is full.
    fn list(&mut self, name: &String, is_option: bool) -> bool {
        let list = if is_option { &mut self.options } else { &mut self.passed_through };
        let is_added = list.len() < MOST_SHOWN && !list.contains(name);
        if is_added {
            list.push(name.clone());
        }
        is_added
    }

    /// Gives a warning if a table's cell spells a conversation but is sent as text.
    fn see_prompt(&mut self, name: &str, cell: &Cell) -> Option<String> {
        let turns = listed_turns(cell);
        self.has_text_prompt |= turns.is_none();
        let is_sent_as_text = matches!(cell, Cell::Text(_)) && !is_named_for_turns(name);
        (is_sent_as_text && turns.is_some())
            .then(|| format!("the column {name} is read as text; if it holds lists of messages, name it {MESSAGES}"))
    }
}

/// Gives a warning if a column that is read as an option has a value that looks like data.
fn warn_if_implausible(column: &str, option: &str, cell: &Cell, line: u64) -> Option<String> {
    (!is_plausible(option, cell)).then(|| {
        format!(
            "the column {column} is read as the decoding option {option}, and {:.40} on line {line} is no likely value \
             for that; if it is data, add `data_columns`",
            cell.text()
        )
    })
}

fn is_plausible(option: &str, cell: &Cell) -> bool {
    let Ok(value) = typed(option, cell) else { return false };
    let is_too_high = |&(name, highest): &(&str, f64)| name == option && value.as_f64() > Some(highest);
    let settings = serde_json::from_value::<Settings>(json!({ option: value }));
    !PLAUSIBLE_UP_TO.iter().any(is_too_high) && settings.is_ok_and(|settings| settings.check_ranges().is_ok())
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let list = |names: &[String]| if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        write!(f, "fields taken as options: {}; passed through: {}", list(&self.options), list(&self.passed_through))?;
        // An option that needs no prefix passes through only if the user has said that it is data.
        let needs_prefix = |name: &String| is_option(name) && option_of(name).is_none();
        match self.passed_through.iter().map(|name| key(name)).find(needs_prefix) {
            Some(name) => write!(f, "; to give the option {name}, name its field {OPTION_PREFIX}{name}"),
            None => Ok(()),
        }
    }
}
