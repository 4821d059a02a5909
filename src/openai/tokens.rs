//! `/tokenize` and `/detokenize`. OpenAI has no such routes, so they take the fields of both vLLM and llama.cpp.

use serde_json::json;

use super::Endpoint;
use super::lazy_json::Fragments;
use super::refusal::Refusal;
use super::request::Served;
use crate::encoding::{MIB, PROMPT_LIMIT_MIB};
use crate::{Message, Think};

pub fn tokenize(body: &[u8], served: &Served) -> Result<Fragments, Refusal> {
    let (mut fields, model) = (served.fields(body)?, &served.model);
    let (with_texts, with_pieces) = (fields.take("return_token_strs")?, fields.take("with_pieces")?);
    if fields.take("parse_special")? == Some(false) {
        return Err(Refusal::of_field("parse_special", "must be true; a control token stays text only in messages"));
    }
    let tokens = match fields.take::<Vec<Message>>("messages")? {
        Some(messages) => {
            let think = if fields.turns_thinking_off() { Some(Think::Off) } else { served.think };
            // A template writes its own start token.
            fields.take::<bool>("add_special_tokens")?;
            fields.take::<bool>("stream")?;
            fields.translate(Endpoint::Chat)?;
            let mut settings = fields.into_settings()?;
            settings.think = settings.think.or(think);
            model.tokenize_chat_with(&messages, &settings)?
        }
        None => {
            let [text, switch] =
                if fields.has("content") { ["content", "add_special"] } else { ["prompt", "add_special_tokens"] };
            let tokens = model.tokenize(&fields.take_required::<String>(text)?)?;
            let adds_start = fields.take(switch)?.unwrap_or(text == "prompt");
            fields.refuse_the_rest()?;
            let start = if adds_start { Vec::new() } else { model.tokenize("")? };
            tokens.strip_prefix(&start[..]).unwrap_or(&tokens).to_vec()
        }
    };
    let facts = [("count", tokens.len()), ("max_model_len", model.context_length())];
    let texts = (with_texts == Some(true)).then(|| Vec::from_iter(tokens.iter().map(|&id| model.detokenize(&[id]))));
    let model = model.clone();
    let listed = tokens.into_iter().map(move |id| match (with_pieces, str::from_utf8(model.token_bytes(id))) {
        (Some(true), Ok(text)) => Fragments::value(json!({"id": id, "piece": text})),
        (Some(true), Err(_)) => Fragments::value(json!({"id": id, "piece": model.token_bytes(id)})),
        _ => Fragments::value(id),
    });
    let members = facts.map(|(name, count)| (name, Fragments::value(count))).into_iter();
    let texts = texts.map(|texts| ("token_strs", Fragments::value(texts)));
    Ok(Fragments::object(members.chain([("tokens", Fragments::array(listed))]).chain(texts)))
}

pub fn detokenize(body: &[u8], served: &Served) -> Result<Fragments, Refusal> {
    let (mut fields, model) = (served.fields(body)?, &served.model);
    let tokens: Vec<u32> = fields.take_required("tokens")?;
    fields.refuse_the_rest()?;
    if let Some(token) = tokens.iter().find(|&&token| model.token_bytes(token).is_empty()) {
        return Err(Refusal::of_field("tokens", format!("has an id that the model has no text for: {token}")));
    }
    if tokens.iter().map(|&token| model.token_bytes(token).len()).sum::<usize>() > PROMPT_LIMIT_MIB * MIB {
        return Err(Refusal::of_field("tokens", format!("spells more than the limit of {PROMPT_LIMIT_MIB} MiB")));
    }
    let text = model.detokenize(&tokens);
    Ok(Fragments::object(["prompt", "content"].map(|name| (name, Fragments::value(&text)))))
}
