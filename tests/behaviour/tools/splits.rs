//! A call is read from its bytes, so no way to split it into tokens may change the result.

use std::sync::Arc;

use nextok::internal::api::inside::runtime_of;
use nextok::internal::decode::Plan;
use nextok::internal::kv::Budget;
use nextok::{Choice, FinishReason};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::{FORMATS, RECORDED, calls_of, model};
use crate::support::fake::Fake;
use crate::support::settings;

/// A plan whose vocabulary is the end token, and then `pieces`.
fn plan(format: &str, pieces: &[Vec<u8>]) -> Arc<Plan> {
    let markup = runtime_of(model(format)).template().unwrap().markup();
    let settings = settings(json!({"tools": RECORDED.tools, "temperature": 0}));
    Plan::reply(&Fake::emitting(pieces).language, vec![0], &[&settings], Budget::UNLIMITED, markup, "").unwrap()
}

fn split(text: &str, longest: usize, random: &mut ChaCha8Rng) -> Vec<Vec<u8>> {
    let (mut rest, mut pieces) = (text.as_bytes(), Vec::new());
    while !rest.is_empty() {
        pieces.push(rest.split_off(..random.random_range(1..=longest.min(rest.len()))).unwrap().to_vec());
    }
    pieces
}

fn read(plan: &Arc<Plan>, tokens: impl Iterator<Item = u32>) -> Choice {
    let mut branch = plan.branch().unwrap();
    let ending = tokens.chain([0]).find_map(|token| branch.push(token, None)).unwrap();
    branch.into_choice(ending, None)
}

#[test]
fn a_call_that_the_template_wrote_is_read_back_however_it_is_split() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for format in FORMATS {
        let (thinking, thought) = match format {
            "hermes" | "xml" => {
                ("<think>\nIs <tool_call> </thin due?\n</think>\n\n", Some("Is <tool_call> </thin due?"))
            }
            "gemma" => ("<|channel>thought\nA <channel\n<channel|>", Some("A <channel")),
            _ => ("", None),
        };
        let text = if format == "llama" { "" } else { "1 <<tool_ <|tool_call 2" };
        let mut cases = Vec::new();
        for reply in &RECORDED.formats[format].replies {
            let whole = format!("{thinking}{text}\n{}", reply.text);
            cases.extend([1, 2, 3, 5, 9, 40, 250].map(|longest| (reply, split(&whole, longest, &mut random))));
        }
        let mut pieces = Vec::from_iter(cases.iter().flat_map(|(_, pieces)| pieces.clone()));
        pieces.sort();
        pieces.dedup();
        let plan = plan(format, &pieces);
        for (reply, own) in cases {
            let choice = read(&plan, own.iter().map(|piece| 1 + pieces.binary_search(piece).unwrap() as u32));
            assert_eq!(calls_of(&choice), reply.calls, "{}", reply.text);
            assert_eq!((&*choice.text, choice.reasoning.as_deref()), (text, thought), "{}", reply.text);
            assert_eq!(choice.finish_reason, FinishReason::ToolCalls);
        }
    }
}

/// The mask has shortcuts for strings and a cache. Reading a token has neither.
#[test]
fn the_mask_allows_just_the_tokens_after_which_the_call_can_go_on() {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    for format in FORMATS {
        let replies = &RECORDED.formats[format].replies;
        let text = &replies.iter().find(|reply| reply.text.contains("it's")).unwrap().text;
        let mut pieces = Vec::from_iter((0..0xFF).map(|byte| vec![byte]));
        pieces.extend((0..6).flat_map(|_| split(text, 6, &mut random)).filter(|piece| piece.len() > 1));
        let plan = plan(format, &pieces);
        let filtered = |branch: &mut nextok::internal::decode::Branch| {
            branch.with_copy(&vec![0.0; pieces.len() + 1], |chain, logits, context| {
                chain.filter(logits, context).is_ok_and(|has_any| has_any).then(|| logits.to_vec())
            })
        };
        let mut branch = plan.branch().unwrap();
        for (at, byte) in text.bytes().enumerate() {
            let logits = filtered(&mut branch).unwrap();
            for token in
                (1..logits.len() as u32).filter(|&token| token > 0xFF || (token as usize + at).is_multiple_of(8))
            {
                let mut after = branch.clone();
                let can_go_on = after.push(token, None).is_some() || filtered(&mut after).is_some();
                let piece = pieces[token as usize - 1].escape_ascii();
                // What follows a call's end in the same token is not looked into, and so is not allowed.
                let ends_call = !after.into_choice((FinishReason::Eos, None), None).tool_calls.is_empty();
                let is_allowed = logits[token as usize].is_finite();
                assert!(is_allowed == can_go_on || ends_call, "{piece} after {:?}: {is_allowed}", &text[..at]);
            }
            assert!(logits[1 + byte as usize].is_finite(), "{format} at {at}");
            branch.push(1 + u32::from(byte), None);
        }
    }
}
