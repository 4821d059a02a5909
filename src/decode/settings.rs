//! The decoding options. One struct serves as flags, as batch fields and as the library's settings.

use serde::{Deserialize, Serialize};

use super::chat_syntax::{
    Think, ToolChoice, argument_from_flag, arguments_from_json, arguments_to_json, tools_from_flag, tools_from_json,
};
use super::settings_syntax::{
    bias_from_flag, bias_from_json, bias_to_json, escaped_text, grammar_from_flag, one_or_many, schema_from_flag,
    schema_from_json, schema_to_json,
};

const TOOLS_AND_THINKING: &str = "Tools and thinking";
const MORE_SAMPLERS: &str = "More samplers";

/// Declares the struct as it is written, and the two methods that must visit every one of its fields.
macro_rules! with_field_methods {
    ($(#[$attribute:meta])* pub struct $name:ident { $($(#[$about:meta])* pub $field:ident: Option<$type:ty>,)* }) => {
        $(#[$attribute])*
        pub struct $name { $($(#[$about])* pub $field: Option<$type>,)* }

        impl $name {
            /// Takes from `other` each option that these leave out.
            pub(crate) fn or(self, other: Self) -> Self {
                Self { $($field: self.$field.or(other.$field),)* }
            }

            /// The names of the options that are not `None`.
            pub(crate) fn given_options(&self) -> impl Iterator<Item = &'static str> {
                [$(self.$field.as_ref().map(|_| stringify!($field)),)*].into_iter().flatten()
            }
        }
    };
}

with_field_methods! {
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
    /// The output's maximum length, in new tokens (default 128; for chat, the rest of the context)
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

    /// Nucleus sampling: keep the fewest best tokens whose probabilities add up to P; 1 is off (default 0.95)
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

    /// This text never occurs in the output; the flag understands \n and \t. Repeatable
    #[arg(long, value_name = "TEXT", value_parser = escaped_text(), allow_hyphen_values = true)]
    #[serde(deserialize_with = "one_or_many")]
    pub ban: Option<Vec<String>>,

    /// End the output before this text; the flag understands \n and \t. Repeatable
    #[arg(long, value_name = "TEXT", value_parser = escaped_text(), allow_hyphen_values = true)]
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

    /// Beam search with this many beams, instead of sampling
    #[arg(long, alias = "num-beams", value_name = "N")]
    #[serde(alias = "num_beams")]
    pub beams: Option<usize>,

    /// A beam's score is its log-probability over its length to this power (default 1)
    #[arg(long, value_name = "X")]
    pub length_penalty: Option<f64>,

    /// Report each token's log-probability and N alternatives, from the model's own distribution
    #[arg(long, value_name = "N")]
    pub logprobs: Option<usize>,

    /// Structured output: it is JSON that fits this schema, given as JSON text. The flag also takes a file
    #[arg(long, value_name = "JSON|FILE", value_parser = schema_from_flag)]
    #[serde(serialize_with = "schema_to_json", deserialize_with = "schema_from_json")]
    pub json_schema: Option<String>,

    /// The whole output matches this regular expression
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    pub regex: Option<String>,

    /// The whole output fits this Lark grammar, given as text. The flag also takes a file
    #[arg(long, value_name = "LARK|FILE", value_parser = grammar_from_flag)]
    pub grammar: Option<String>,

    /// Drop the start of a prompt so that it and the new tokens fit the context
    #[arg(long, num_args = 0, default_missing_value = "true")]
    pub truncate: Option<bool>,

    /// Speculative decoding: guess tokens ahead, so that one pass checks several. On the CPU it changes speed, never output (default auto)
    #[arg(long, value_enum, ignore_case = true)]
    pub draft: Option<Draft>,

    /// Tools that the model may call, as JSON text in OpenAI's form. The flag also takes a file. No tool is ever run
    #[arg(long, value_name = "FILE|JSON", value_parser = tools_from_flag, help_heading = TOOLS_AND_THINKING)]
    #[serde(serialize_with = "schema_to_json", deserialize_with = "tools_from_json")]
    pub tools: Option<String>,

    /// Whether the model may call a tool, must call one, or must call the one named (default auto)
    #[arg(long, value_name = "auto|none|required|NAME", help_heading = TOOLS_AND_THINKING)]
    pub tool_choice: Option<ToolChoice>,

    /// Whether a reply may have several calls (default true)
    #[arg(long, value_name = "true|false", hide_possible_values = true, help_heading = TOOLS_AND_THINKING)]
    pub parallel_tool_calls: Option<bool>,

    /// Switch the model's thinking on or off, or end it after N tokens. It then comes apart from the answer
    #[arg(long, value_name = "on|off|N", help_heading = TOOLS_AND_THINKING)]
    pub think: Option<Think>,

    /// A variable for the chat template, and its value as JSON text. Repeatable
    #[arg(long, value_name = "NAME=JSON", value_parser = argument_from_flag, help_heading = TOOLS_AND_THINKING)]
    #[serde(alias = "chat_template_kwargs")]
    #[serde(serialize_with = "arguments_to_json", deserialize_with = "arguments_from_json")]
    pub template_arg: Option<Vec<(String, String)>>,

    /// The start of the reply, which the model goes on from; the flag understands \n and \t
    #[arg(long, value_name = "TEXT", help_heading = TOOLS_AND_THINKING)]
    #[arg(value_parser = escaped_text(), allow_hyphen_values = true)]
    pub prefill: Option<String>,

    /// The model goes on from the last message, as it would from a `prefill`
    #[arg(skip)]
    pub continue_final_message: Option<bool>,

    /// Keep the logits within N standard deviations of the best; 0 or -1 is off
    #[arg(long, alias = "top-nsigma", value_name = "N", help_heading = MORE_SAMPLERS)]
    pub top_n_sigma: Option<f64>,

    /// Keep the tokens of most typical surprise whose probabilities add up to P; 1 is off
    #[arg(long, alias = "typical", value_name = "P", help_heading = MORE_SAMPLERS)]
    pub typical_p: Option<f64>,

    /// Turns DRY on: subtracted from a token that would continue a repeat; try 0.8
    #[arg(long, value_name = "X", help_heading = MORE_SAMPLERS)]
    pub dry_multiplier: Option<f64>,

    /// DRY's penalty grows by this factor with each further repeated token (default 1.75)
    #[arg(long, value_name = "X", help_heading = MORE_SAMPLERS)]
    pub dry_base: Option<f64>,

    /// DRY lets a repeat of this many tokens pass (default 2)
    #[arg(long, value_name = "N", help_heading = MORE_SAMPLERS)]
    pub dry_allowed_length: Option<usize>,

    /// How many recent tokens DRY sees; -1 is all (the default)
    #[arg(long, value_name = "N", help_heading = MORE_SAMPLERS)]
    pub dry_penalty_last_n: Option<i64>,

    /// A text that ends a repeat for DRY, or none (default: a line end, a colon, a double quote and an asterisk).
    /// Repeatable
    #[arg(long, alias = "dry-sequence-breaker", value_name = "TEXT", help_heading = MORE_SAMPLERS)]
    #[arg(value_parser = escaped_text(), allow_hyphen_values = true)]
    #[serde(deserialize_with = "one_or_many")]
    pub dry_sequence_breakers: Option<Vec<String>>,

    /// Turns XTC on: in this share of the steps, cut all the likely tokens but the least likely of them; try 0.5
    #[arg(long, value_name = "P", help_heading = MORE_SAMPLERS)]
    pub xtc_probability: Option<f64>,

    /// XTC counts a token as likely from this probability up; above 0.5 is off (default 0.1)
    #[arg(long, value_name = "P", help_heading = MORE_SAMPLERS)]
    pub xtc_threshold: Option<f64>,
}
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
