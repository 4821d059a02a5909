//! The decoding options. One struct serves as flags, as batch fields and as the library's settings.

use std::collections::BTreeMap;
use std::path::Path;

use clap::builder::{StringValueParser, TypedValueParser};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::schema::compact;
use crate::encoding::{read_file, unescape};
use crate::error::Error;

/// How tokens are chosen. An option that is `None` comes from the model's `generation_config.json`, or else has the
/// default named below. A value out of range is refused when the request starts.
///
/// ```
/// let mut settings = nextok::Settings::default();
/// settings.temperature = Some(0.7);
/// settings.stop = Some(vec!["\n".into()]);
/// ```
#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, clap::Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "Decoding")]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// Most new tokens (default 128; for chat, the rest of the context)
    #[arg(short = 'n', long, aliases = ["max-new-tokens", "n-predict"], value_name = "N")]
    #[serde(alias = "max_new_tokens", alias = "n_predict")]
    pub max_tokens: Option<usize>,

    /// No end token before this many
    #[arg(long, alias = "min-new-tokens", value_name = "N")]
    #[serde(alias = "min_new_tokens")]
    pub min_tokens: Option<usize>,

    /// Higher is more surprising; 0 always takes the best token (default 0.8)
    #[arg(long, alias = "temp", value_name = "T")]
    pub temperature: Option<f64>,

    /// Keep the K best tokens; 0 or -1 is off
    #[arg(long, value_name = "K")]
    pub top_k: Option<i64>,

    /// Keep the fewest best tokens whose probabilities add up to P; 1 is off (default 0.95)
    #[arg(long, value_name = "P")]
    pub top_p: Option<f64>,

    /// Keep the tokens at least P times as likely as the best
    #[arg(long, value_name = "P")]
    pub min_p: Option<f64>,

    /// Divides a seen token's logit, or multiplies a negative one; 1 is off. GPT-2's logits are near -100, so 1.1 all
    /// but bans every seen token: try 1.02, or the presence penalty
    #[arg(long, alias = "repeat-penalty", value_name = "X")]
    #[serde(alias = "repeat_penalty")]
    pub repetition_penalty: Option<f64>,

    /// How many recent tokens the repetition penalty sees; -1 is all (the default)
    #[arg(long, alias = "repeat-last-n", value_name = "N")]
    #[serde(alias = "repeat_last_n")]
    pub repetition_window: Option<i64>,

    /// Subtracted from the logit of every token generated so far
    #[arg(long, value_name = "X")]
    pub presence_penalty: Option<f64>,

    /// Subtracted from a token's logit for each time that it was generated
    #[arg(long, value_name = "X")]
    pub frequency_penalty: Option<f64>,

    /// No run of N tokens occurs twice, prompt included; 0 is off
    #[arg(long, alias = "no-repeat-ngram-size", value_name = "N")]
    #[serde(alias = "no_repeat_ngram_size")]
    pub no_repeat_ngram: Option<usize>,

    /// Added to a token's logit; -inf bans the token. Repeatable
    #[arg(long, value_name = "ID=VALUE", value_parser = bias_from_flag)]
    #[serde(serialize_with = "bias_to_json", deserialize_with = "bias_from_json")]
    pub logit_bias: Option<Vec<(u32, f64)>>,

    /// End the output before this text; the flag understands \n and \t. Repeatable
    #[arg(long, value_name = "TEXT", value_parser = StringValueParser::new().map(|text| unescape(&text)), allow_hyphen_values = true)]
    #[serde(deserialize_with = "one_or_many")]
    pub stop: Option<Vec<String>>,

    /// More end tokens, beside the model's own
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub stop_token_ids: Option<Vec<u32>>,

    /// The model's end tokens do not end the output
    #[arg(long, num_args = 0, default_missing_value = "true")]
    pub ignore_eos: Option<bool>,

    /// The same seed gives the same text (default: random, and reported)
    #[arg(short, long, value_name = "N")]
    pub seed: Option<u64>,

    /// Completions to return; with beams, the best ones (default 1)
    #[arg(long, alias = "num-return-sequences", value_name = "N")]
    #[serde(alias = "num_return_sequences")]
    pub samples: Option<usize>,

    /// Search with this many beams instead of sampling
    #[arg(long, alias = "num-beams", value_name = "N")]
    #[serde(alias = "num_beams")]
    pub beams: Option<usize>,

    /// A beam's score is its log-probability over its length to this power (default 1)
    #[arg(long, value_name = "X")]
    pub length_penalty: Option<f64>,

    /// Report each token's log-probability and N alternatives, from the model's own distribution
    #[arg(long, value_name = "N")]
    pub logprobs: Option<usize>,

    /// The output is JSON that fits this schema, given as JSON text. The flag also takes a file
    #[arg(long, value_name = "JSON|FILE", value_parser = schema_from_flag)]
    #[serde(serialize_with = "schema_to_json", deserialize_with = "schema_from_json")]
    pub json_schema: Option<String>,

    /// The whole output matches this regular expression
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    pub regex: Option<String>,

    /// Drop the start of a prompt so that it and the new tokens fit the context
    #[arg(long, num_args = 0, default_missing_value = "true")]
    pub truncate: Option<bool>,

    /// Guess tokens ahead, so that one pass checks several. On the CPU it changes speed, never output (default auto)
    #[arg(long, value_enum, ignore_case = true)]
    pub draft: Option<Draft>,
}

/// When to guess the next tokens, so that one pass of the model can confirm several.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Draft {
    /// By earlier text, an 8-bit copy of the model or a draft model, whichever pays
    #[default]
    Auto,
    /// Never
    Off,
    /// By earlier text, whenever the last two tokens occurred before
    Ngram,
    /// By an 8-bit copy of the model, whether or not that pays
    #[value(name = "self")]
    #[serde(rename = "self")]
    NarrowCopy,
}

fn bias_from_flag(flag: &str) -> Result<(u32, f64), &'static str> {
    let (token, bias) = flag.split_once('=').unwrap_or_default();
    token.trim().parse().ok().zip(bias.trim().parse().ok()).ok_or("expected a token id and a number, such as 198=-5")
}

/// JSON has no infinity, so a ban is the text "-inf".
fn bias_to_json<S: Serializer>(biases: &Option<Vec<(u32, f64)>>, serializer: S) -> Result<S::Ok, S::Error> {
    let value = |bias: f64| if bias.is_finite() { Value::from(bias) } else { bias.to_string().into() };
    serializer.collect_map(biases.iter().flatten().map(|&(token, bias)| (token.to_string(), value(bias))))
}

fn bias_from_json<'de, D: Deserializer<'de>>(json: D) -> Result<Option<Vec<(u32, f64)>>, D::Error> {
    let entry = |(token, bias): (String, Value)| {
        let bias = bias.as_f64().or_else(|| bias.as_str()?.parse().ok());
        token.parse().ok().zip(bias).ok_or_else(|| D::Error::custom(r#"expected token ids and numbers: {"198": -5}"#))
    };
    Option::<BTreeMap<_, _>>::deserialize(json)?.map(|biases| biases.into_iter().map(entry).collect()).transpose()
}

fn schema_from_flag(flag: &str) -> Result<String, Error> {
    let is_text = flag.trim_start().starts_with('{') || flag == "true";
    let text = if is_text { flag.into() } else { read_file(Path::new(flag), 1)? };
    Ok(compact(&text).unwrap_or(text))
}

fn schema_to_json<S: Serializer>(schema: &Option<String>, serializer: S) -> Result<S::Ok, S::Error> {
    schema.as_deref().map(|text| serde_json::from_str(text).unwrap_or_else(|_| Value::from(text))).serialize(serializer)
}

/// The schema itself, or its text. Never a file's name.
fn schema_from_json<'de, D: Deserializer<'de>>(json: D) -> Result<Option<String>, D::Error> {
    match Value::deserialize(json)? {
        Value::Null => Ok(None),
        Value::String(text) if text.trim_start().starts_with('{') => Ok(Some(compact(&text).unwrap_or(text))),
        schema @ (Value::Object(_) | Value::Bool(true)) => Ok(Some(schema.to_string())),
        _ => Err(D::Error::custom(r#"expected a JSON schema, such as {"type": "integer"}"#)),
    }
}

fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(json: D) -> Result<Option<Vec<T>>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected one value or a list of them")]
    enum OneOrMany<T> {
        One(T),
        Many(Vec<T>),
    }
    Ok(Option::deserialize(json)?.map(|given| match given {
        OneOrMany::One(one) => vec![one],
        OneOrMany::Many(many) => many,
    }))
}
