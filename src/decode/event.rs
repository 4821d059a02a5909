//! What a request reports as it runs. A strategy makes these, and they reach the library's user unchanged.

use serde::{Serialize, Serializer};

use super::{Choice, Extension, Piece, Settings, Timings};
use crate::error::Error;

/// What has happened to one request of a [`Session`](crate::Session).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Event {
    /// More of its output.
    Piece(Piece),
    /// The last event of a request that generated.
    Finished(Box<Completion>),
    /// The next token of the continuation that it scores.
    TokenScore(TokenScore),
    /// The last event of a request that scored.
    Scored(Score),
    /// The last event of a request that failed. The others go on.
    Failed(Error),
    /// One step of a beam search that is traced, best first.
    #[doc(hidden)]
    Beams(Vec<Extension>),
}

impl Event {
    /// Whether the request has ended.
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Finished(_) | Self::Scored(_) | Self::Failed(_))
    }
}

/// The result of a request.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Completion {
    /// The prompt's tokens that the model read.
    pub prompt_tokens: usize,
    /// How many tokens `truncate` dropped from the prompt's start.
    #[serde(skip_serializing_if = "is_zero")]
    pub truncated_tokens: usize,
    /// The seed that was given, or the one that was drawn.
    pub seed: u64,
    /// The settings that shaped the output. Here `None` means off.
    pub settings: Settings,
    /// One for each sample; with beams, best first.
    pub choices: Vec<Choice>,
    /// For a request with [labels](crate::Request::labels): each, in their order, with its share of their probability.
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "as_object")]
    pub labels: Vec<(String, f64)>,
    /// The probability of all those labels together. If it is low, the model would rather have written something else.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label_mass: Option<f64>,
    /// Left out when serialised, so that equal runs are equal byte for byte.
    #[serde(skip)]
    pub timings: Timings,
}

fn as_object<S: Serializer>(labels: &[(String, f64)], json: S) -> Result<S::Ok, S::Error> {
    json.collect_map(labels.iter().map(|(label, share)| (label, share)))
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl Completion {
    /// The text of the first choice.
    pub fn text(&self) -> &str {
        self.choices.first().map_or("", |choice| &choice.text)
    }
}

/// How likely the model finds one given token.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct TokenScore {
    /// The token's id.
    pub id: u32,
    /// The natural logarithm of its probability.
    pub logprob: f64,
    /// Whether greedy decoding would have chosen it.
    pub greedy: bool,
    /// The ids and log-probabilities of the [alternatives](crate::ScoreRequest::alternatives), best first.
    pub top: Vec<(u32, f32)>,
    /// Its position's logits, [if they were asked for](crate::ScoreRequest::logits).
    pub logits: Vec<f32>,
}

/// The result of a [`ScoreRequest`](crate::ScoreRequest).
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The natural logarithm of the whole continuation's probability.
    pub logprob: f64,
    /// The same for each of its tokens.
    pub logprobs: Vec<f64>,
    /// Whether greedy decoding would have written it.
    pub greedy: bool,
    /// Where the time went.
    pub timings: Timings,
}
