//! What decoding hands back.

use serde::{Deserialize, Serialize};

use super::{CompactLogprob, TokenLogprob, Trace};
use crate::text::{Message, ToolCall};

/// One completion of a prompt.
#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Choice {
    /// The output, which ends before any stop text.
    pub text: String,
    /// What the model thought first. It is split from the text only with `think`, or with `tools` that may be called.
    pub reasoning: Option<String>,
    /// The calls that the model finished. One that a limit cut off is left out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// Its tokens, those of thinking and calls too, without the end token that ended the output.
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

impl Choice {
    /// The assistant's message, with its thinking and its calls, to go on with a conversation.
    pub fn message(&self) -> Message {
        Message::reply(&self.text, self.reasoning.as_deref(), &self.tool_calls)
    }
}

/// Why an output ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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
    /// The model has called tools, and waits for their results.
    ToolCalls,
}

/// What one step added to an output. The pieces of one choice join to its text and its tokens.
///
/// Beams are only ranked at the end, so each arrives as one piece.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// The index of the choice that it belongs to.
    pub choice: usize,
    /// Whole characters. Empty while a character is unfinished, or the text may be the start of a stop text.
    pub text: String,
    /// More of the choice's thinking.
    pub reasoning: String,
    /// The calls that this step finished. Each comes whole, so that none is ever begun and then cut off.
    pub tool_calls: Vec<ToolCall>,
    /// The tokens added.
    pub token_ids: Vec<u32>,
    /// One for each of `token_ids`, if `logprobs` is set.
    pub logprobs: Vec<TokenLogprob>,
    /// If the request is [traced](crate::Request::trace), one for each token chosen, an end token too.
    pub traces: Vec<Trace>,
    /// Takes the place of `logprobs` if the request [asks for that](crate::Request::compact_logprobs).
    pub compact_logprobs: Vec<CompactLogprob>,
}
