//! Settings as the flags that would give them.

use nextok::Settings;
use nextok::internal::decode::Plan;
use serde_json::{Value, json};

use crate::cli::spelling::as_flag;

/// The settings that would make this plan again. An option that was given as off stays, since a default may turn it on.
pub fn settings_to_repeat(plan: &Plan, given: &Settings) -> Settings {
    let mut all = json!(given);
    for (option, value) in json!(plan.settings).as_object().into_iter().flatten() {
        all[option] = value.clone();
    }
    all["seed"] = plan.seed.into();
    serde_json::from_value(all).unwrap_or_else(|_| given.clone())
}

/// One item for each flag and its value, quoted for a shell.
pub fn as_flags(settings: &Settings) -> Vec<String> {
    let mut flags = Vec::new();
    for (option, value) in json!(settings).as_object().into_iter().flatten() {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let escaped = |stop: &Value| text(stop).replace('\\', r"\\").replace('\n', r"\n").replace('\t', r"\t");
        let values = match (option.as_str(), value) {
            ("logit_bias", Value::Object(biases)) => {
                biases.iter().map(|(id, bias)| format!("{id}={}", text(bias))).collect()
            }
            ("dry_sequence_breakers", Value::Array(list)) if list.is_empty() => vec!["none".into()],
            (_, Value::Array(list)) => list.iter().map(escaped).collect(),
            _ => vec![text(value)],
        };
        for given in values {
            let flag = as_flag(option);
            let takes_value = value != true || option == "json_schema";
            flags.extend(shlex::try_join([flag.as_str()].into_iter().chain(takes_value.then_some(given.as_str()))));
        }
    }
    flags
}
