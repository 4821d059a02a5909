//! Sorts a row's fields into its prompt, its decoding options and the rest.

use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::decode::{Settings, unescape};
use crate::rows::{Cell, Field, Row, key};

/// Passing these through would change their meaning on the day that they arrive.
const NOT_YET_SUPPORTED: [&str; 4] = ["messages", "json_schema", "regex", "draft"];

pub struct Sorted {
    pub prompt: String,
    pub settings: Settings,
    pub extra: Vec<(String, Box<RawValue>)>,
}

impl Sorted {
    pub fn new(mut row: Row, prompt_field: &str) -> Result<Self, String> {
        let prompt = row.take_text(prompt_field);
        let (mut options, mut extra) = (Map::new(), Vec::new());
        for Field { name, value } in row.fields? {
            let option = key(&name);
            if NOT_YET_SUPPORTED.contains(&option.as_str()) {
                return Err(format!("this release does not support {option}; remove or rename that field"));
            }
            if !accepts(&option, &Value::Null) {
                extra.push((name, value.json()));
            } else if options.insert(option.clone(), typed(&option, &value)?).is_some() {
                return Err(format!("the row has two fields named {option}; remove one"));
            }
        }
        let settings =
            serde_json::from_value(options.into()).map_err(|why| format!("{why}; give it under one name"))?;
        Ok(Self { prompt: prompt?, settings, extra })
    }
}

/// [`Settings`] is the one list of options and their types, so it is asked.
fn accepts(option: &str, value: &Value) -> bool {
    serde_json::from_value::<Settings>(json!({ option: value })).is_ok()
}

/// The value that a cell means for this option.
fn typed(option: &str, cell: &Cell) -> Result<Value, String> {
    let text = cell.text();
    let readings = match cell {
        Cell::Json(_) if text.is_empty() => vec![Value::Null],
        Cell::Json(json) => serde_json::from_str(json.get()).into_iter().chain(loose_readings(&text)).collect(),
        Cell::Text(_) if option == "stop" => {
            let list = serde_json::from_str::<Vec<String>>(&text).ok().filter(|list| !list.is_empty());
            vec![list.map_or_else(|| unescape(&text).into(), Value::from)]
        }
        Cell::Text(_) => loose_readings(&text),
    };
    readings.into_iter().find(|value| accepts(option, value)).ok_or_else(|| {
        let kinds = [
            (json!(0.5), "a number"),
            (json!([1]), "a token id or a list of them, such as [13, 198]"),
            (json!(-1), "a whole number without separators"),
            (json!(1), "a whole number without a sign or separators"),
            (json!(true), "true or false"),
            (json!("."), "a text or a list of texts"),
        ];
        let kind = kinds.iter().find(|(sample, _)| accepts(option, sample));
        let expected = kind.map_or(r#"token ids and numbers, such as {"198": -5}"#, |&(_, kind)| kind);
        format!("{option} must be {expected}, not {:?}", text.chars().take(60).collect::<String>())
    })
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
    let readings = [
        (text.is_empty() || text == "null").then_some(Value::Null),
        whole.parse::<u64>().ok().map(Value::from),
        whole.parse::<i64>().ok().map(Value::from),
        text.replace(',', ".").parse::<f64>().ok().filter(|number| number.is_finite()).map(Value::from),
        truth.map(Value::from),
        serde_json::from_str(&text).ok(),
        list.collect::<Option<Value>>(),
    ];
    readings.into_iter().flatten().collect()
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
            if is_known || key(name) == "id" || key(name) == key(prompt_field) {
                continue;
            }
            let list = if accepts(&key(name), &Value::Null) { &mut self.options } else { &mut self.passed_through };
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
        write!(f, "fields taken as options: {}; passed through: {}", list(&self.options), list(&self.passed_through))
    }
}
