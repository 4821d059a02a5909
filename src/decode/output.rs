//! What decoding hands back.

use serde::{Deserialize, Serialize};

use super::{CompactLogprob, TokenLogprob, Trace};

/// One completion of a prompt.
#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Choice {
    /// The output, which ends before any stop text.
    pub text: String,
    /// Its tokens, without the end token that ended the output.
    pub token_ids: Vec<u32>,
    /// Why the output ended.
    pub finish_reason: FinishReason,
    /// The stop text that matched.
    pub stop: Option<String>,
    /// A beam's log-probability, over its length to the power `length_penalty`.
    pub score: Option<f64>,
    /// One for each of `token_ids`, if `logprobs` is set.
    pub logprobs: Option<Vec<TokenLogprob>>,
    /// The log-probability of the end token that ended the output, if one did and `logprobs` is set.
    #[serde(skip)]
    pub end_logprob: Option<CompactLogprob>,
}

/// Why an output ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// An end token, or a value that `json_schema`, `regex` or `grammar` allows nothing to follow. A label ends so too.
    Eos,
    /// A stop text.
    Stop,
    /// It reached `max_tokens`.
    Length,
    /// The model's context is full.
    Context,
}

/// What one step added to an output. The pieces of one choice join to its text and its tokens.
///
/// Beams are only ranked at the end, so each arrives as one piece.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// The index of the choice that it belongs to.
    pub choice: usize,
    /// Whole characters. Empty while a character is unfinished, or the text may be the start of a stop text.
    pub text: String,
    /// The tokens added.
    pub token_ids: Vec<u32>,
    /// One for each of `token_ids`, if `logprobs` is set.
    pub logprobs: Vec<TokenLogprob>,
    /// If the request is [traced](crate::Request::trace), one for each token chosen, an end token too.
    pub traces: Vec<Trace>,
    /// Takes the place of `logprobs` if the request [asks for that](crate::Request::compact_logprobs).
    pub compact_logprobs: Vec<CompactLogprob>,
}

impl Piece {
    /// A piece without tokens.
    pub(crate) fn of_text(choice: usize, text: String) -> Self {
        Self { choice, text, token_ids: vec![], logprobs: vec![], traces: vec![], compact_logprobs: vec![] }
    }
}
