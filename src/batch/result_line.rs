//! What a line of the output says of its row. The summary and the table are both made from the lines, so they are the
//! same whether a row was just run or was resumed.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::FinishReason;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ResultLine {
    /// A string, or a list of token ids.
    pub prompt: Value,
    pub settings: Constraints,
    pub choices: Vec<Output>,
    pub labels: Map<String, Value>,
    pub label_mass: Option<f64>,
    pub error: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Constraints {
    pub json_schema: Option<Box<RawValue>>,
    regex: Option<IgnoredAny>,
    grammar: Option<IgnoredAny>,
    pub tools: Option<IgnoredAny>,
}

#[derive(Deserialize)]
pub struct Output {
    pub text: String,
    pub reasoning: Option<String>,
    #[serde(default)]
    pub tool_calls: Vec<Call>,
    pub finish_reason: FinishReason,
}

#[derive(Deserialize)]
pub struct Call {
    pub function: Function,
}

#[derive(Deserialize)]
pub struct Function {
    pub name: String,
    pub arguments: String,
}

impl ResultLine {
    /// A line that cannot be parsed, because someone edited it, counts as a failure.
    pub fn of(line: &str) -> Self {
        let unreadable = |why| Self { error: Some(format!("its result cannot be read: {why}")), ..Self::default() };
        serde_json::from_str(line).unwrap_or_else(unreadable)
    }

    pub fn is_constrained(&self) -> bool {
        let Constraints { json_schema, regex, grammar, tools } = &self.settings;
        json_schema.is_some() || regex.is_some() || grammar.is_some() || tools.is_some()
    }
}
