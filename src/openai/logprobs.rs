//! Log-probabilities in OpenAI's two shapes.

use std::borrow::Cow;
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value};

use super::lazy_json::Fragments;
use crate::{CompactLogprob, Model};

/// The tokens that one response or chunk reports for a choice.
#[derive(Clone)]
pub struct Tokens {
    pub model: Model,
    /// For an echo: the prompt's first token, which has no log-probability, and the tokens after it.
    pub echo: Option<(u32, Arc<Vec<CompactLogprob>>)>,
    pub generated: Arc<Vec<CompactLogprob>>,
}

#[derive(Serialize)]
struct ChatEntry<'a> {
    token: Cow<'a, str>,
    logprob: f64,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<ChatEntry<'a>>>,
}

impl Tokens {
    /// `offset` counts the characters of the prompt and the output before the first of the tokens.
    pub fn for_completion(&self, mut offset: usize) -> Fragments {
        let tokens = self.array(|model, id, _| Fragments::value(spelling(model.token_bytes(id))));
        let logprobs = self.array(|_, _, token| Fragments::value(token.map(|token| number(token.logprob))));
        let tops = self.array(|model, _, token| {
            let entry = |(id, logprob)| (spelling(model.token_bytes(id)).into_owned(), Value::from(number(logprob)));
            Fragments::value(token.map(|token| {
                token.top.iter().copied().chain([(token.id, token.logprob)]).map(entry).collect::<Map<_, _>>()
            }))
        });
        let offsets = self.array(move |model, id, _| {
            let start = offset;
            offset += characters(model.token_bytes(id));
            Fragments::value(start)
        });
        Fragments::object([
            ("tokens", tokens),
            ("token_logprobs", logprobs),
            ("top_logprobs", tops),
            ("text_offset", offsets),
        ])
    }

    pub fn for_chat(&self) -> Fragments {
        let content = self.array(|model, _, token| {
            let entry = |(id, logprob)| {
                let bytes = model.token_bytes(id);
                ChatEntry { token: spelling(bytes), logprob: number(logprob), bytes, top_logprobs: None }
            };
            Fragments::value(token.map(|token| ChatEntry {
                top_logprobs: Some(token.top.iter().copied().map(entry).collect()),
                ..entry((token.id, token.logprob))
            }))
        });
        Fragments::object([("content", content), ("refusal", Fragments::value(Value::Null))])
    }

    /// An array with one item for each token, made from its id and its log-probability.
    fn array(
        &self,
        mut item: impl FnMut(&Model, u32, Option<&CompactLogprob>) -> Fragments + Send + 'static,
    ) -> Fragments {
        let Self { model, echo, generated } = self.clone();
        let echoed = echo.as_ref().map_or(0, |(_, rest)| 1 + rest.len());
        Fragments::array((0..echoed + generated.len()).map(move |at| {
            let token = match &echo {
                Some((first, _)) if at == 0 => return item(&model, *first, None),
                Some((_, rest)) if at < echoed => &rest[at - 1],
                _ => &generated[at - echoed],
            };
            item(&model, token.id, Some(token))
        }))
    }
}

/// Counts the characters that start in these bytes.
pub fn characters(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&byte| byte & 0xC0 != 0x80).count()
}

/// Keeps the digits that `generate --json` prints, and not those of the nearest f64. An infinity is written as null.
fn number(logprob: f32) -> f64 {
    logprob.to_string().parse().unwrap_or(f64::NAN)
}

/// Spells a token as OpenAI's completions do.
fn spelling(bytes: &[u8]) -> Cow<'_, str> {
    let escaped = || bytes.iter().fold(String::from("bytes:"), |text, byte| format!("{text}\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(|_| escaped().into(), Cow::from)
}
