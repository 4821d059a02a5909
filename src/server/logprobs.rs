//! Log-probabilities in OpenAI's two shapes.

use serde_json::{Map, Value, json};

use crate::decode::TokenLogprob;

/// An offset counts the characters of the prompt and the output before a token. `spoken` is their bytes so far, and
/// `opening` a token that has no log-probability.
pub fn for_completion(opening: Option<&Vec<u8>>, scored: &[TokenLogprob], spoken: &mut Vec<u8>) -> Value {
    let is_start = |byte: &&u8| **byte & 0xC0 != 0x80;
    let (mut characters, [mut tokens, mut logprobs, mut tops, mut offsets]) =
        (spoken.iter().filter(is_start).count(), [const { Vec::new() }; 4]);
    let opening = opening.into_iter().map(|bytes| (bytes, None));
    for (bytes, token) in opening.chain(scored.iter().map(|token| (&token.bytes, Some(token)))) {
        let top = |token: &TokenLogprob| {
            let all = token.top.iter().map(|other| (&other.bytes, other.logprob)).chain([(bytes, token.logprob)]);
            all.map(|(bytes, logprob)| (spelling(bytes), number(logprob))).collect::<Map<_, _>>()
        };
        tokens.push(json!(spelling(bytes)));
        logprobs.push(json!(token.map(|token| number(token.logprob))));
        tops.push(json!(token.map(top)));
        offsets.push(json!(characters));
        characters += bytes.iter().filter(is_start).count();
        spoken.extend(bytes);
    }
    json!({"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets})
}

pub fn for_chat(tokens: &[TokenLogprob]) -> Value {
    let entry =
        |bytes: &[u8], logprob: f32| json!({"token": spelling(bytes), "logprob": number(logprob), "bytes": bytes});
    let with_top = |token: &TokenLogprob| {
        let mut json = entry(&token.bytes, token.logprob);
        json["top_logprobs"] = token.top.iter().map(|other| entry(&other.bytes, other.logprob)).collect();
        json
    };
    json!({"content": Value::from_iter(tokens.iter().map(with_top)), "refusal": null})
}

/// With the digits that `generate --json` prints, and not those of the nearest f64.
fn number(logprob: f32) -> Value {
    logprob.to_string().parse::<f64>().map_or(Value::Null, Value::from)
}

/// As OpenAI's completions spell a token.
fn spelling(bytes: &[u8]) -> String {
    let escaped = || bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}"));
    String::from_utf8(bytes.to_vec()).unwrap_or_else(|_| escaped())
}
