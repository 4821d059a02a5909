//! The names of the decoding options. Each function tries to read [`Settings`] from JSON, so there is no second list.

use serde_json::{Value, json};

use crate::Settings;

/// Whether there is such an option, and it can have this value.
pub fn accepts(option: &str, value: &Value) -> bool {
    serde_json::from_value::<Settings>(json!({ option: value })).is_ok()
}

pub fn is_option(name: &str) -> bool {
    accepts(name, &Value::Null)
}

/// The first name of an option that has several.
pub fn canonical(option: &str) -> String {
    let read = serde_json::from_value::<Settings>(json!({ option: 1 })).map(|settings| json!(settings));
    read.ok().and_then(|set| set.as_object()?.keys().next().cloned()).unwrap_or_else(|| option.to_owned())
}
