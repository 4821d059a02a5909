//! Where an output ends, and what text is ever shown.

use nextok::{Choice, FinishReason};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::fake::Fake;
use crate::support::{assert_mentions, seeded};

/// The texts as they stream, and the result, which they must join to.
fn streamed(model: &Fake, prompt: &[u32], options: Value) -> (Vec<String>, Choice) {
    let mut stream = model.stream(prompt, options).unwrap();
    let pieces: Vec<_> = stream.by_ref().map(Result::unwrap).collect();
    let choice = stream.finish().unwrap().choices.remove(0);
    assert_eq!(pieces.iter().flat_map(|piece| piece.token_ids.clone()).collect::<Vec<_>>(), choice.token_ids);
    let texts: Vec<_> = pieces.into_iter().map(|piece| piece.text).filter(|text| !text.is_empty()).collect();
    assert_eq!(texts.concat(), choice.text);
    (texts, choice)
}

fn emitted<T: AsRef<[u8]>>(pieces: &[T], options: Value) -> (Vec<String>, Choice) {
    streamed(&Fake::emitting(pieces), &[0], options)
}

#[test]
fn no_part_of_a_stop_text_is_written() {
    let (texts, choice) = emitted(&["ok", " EN", "D", "!"], json!({"stop": "END"}));
    assert_eq!(texts, ["ok", " "]);
    assert_eq!((choice.finish_reason, choice.stop.as_deref()), (FinishReason::Stop, Some("END")));
}

#[test]
fn held_back_text_is_flushed_at_the_end() {
    let (_, at_end) = emitted(&["ok", " EN"], json!({"stop": "END"}));
    assert_eq!((&*at_end.text, at_end.finish_reason, at_end.token_ids), ("ok EN", FinishReason::Eos, vec![1, 2]));
    let (_, at_limit) = emitted(&["ok", " EN", "D"], json!({"stop": "END", "max_tokens": 2}));
    assert_eq!((&*at_limit.text, at_limit.finish_reason), ("ok EN", FinishReason::Length));
}

#[test]
fn the_earliest_stop_inside_a_token_wins() {
    assert_eq!(emitted(&["x.\ny"], json!({"stop": "\n"})).1.text, "x.");
    assert_eq!(emitted(&["x.\ny"], json!({"stop": ["y", "\n", "."]})).1.stop.unwrap(), ".");
}

#[test]
fn a_stop_text_in_the_prompt_does_not_fire() {
    let (_, choice) = streamed(&Fake::emitting(&["END EN", "D", " on"]), &[1], json!({"stop": "END"}));
    assert_eq!((&*choice.text, choice.finish_reason), ("D on", FinishReason::Eos));
}

#[test]
fn every_end_token_stops_unless_it_is_ignored_or_too_early() {
    let model = Fake::emitting(&["a", "b", "c", "d", "e", "f", "g", "h"]).with_end_tokens(&[2, 7]);
    let text = |prompt: u32, options: Value| streamed(&model, &[prompt], options).1.text;
    assert_eq!(text(4, json!({})), "ef");
    assert_eq!(text(0, json!({"ignore_eos": true, "max_tokens": 8})), "abcdefgh");
    assert_eq!(text(0, json!({"ignore_eos": true, "stop_token_ids": [4]})), "abc");
    assert_eq!(text(4, json!({"min_tokens": 2})), "ef");
    assert_eq!(text(4, json!({"min_tokens": 3, "temperature": 0})), "ef<end>a");
}

#[test]
fn a_split_character_streams_once_and_whole() {
    let emoji = "🦀".as_bytes();
    let (texts, choice) = emitted(&[&emoji[..1], &emoji[1..3], &emoji[3..]], json!({"logprobs": 0}));
    assert_eq!(texts, ["🦀"]);
    assert_eq!(choice.logprobs.unwrap().into_iter().flat_map(|token| token.bytes).collect::<Vec<_>>(), emoji);
}

#[test]
fn broken_bytes_become_one_replacement_character() {
    let choice = json!(emitted(&[&b"a"[..], b"\x80", b"b"], json!({"logprobs": 0})).1);
    assert_eq!([&choice["text"], &choice["logprobs"][1]["bytes"]], [&json!("a\u{fffd}b"), &json!([0x80])]);
    assert_eq!(emitted(&[&b"a\xf0"[..], b"\x9f", b"\xa6\x80"], json!({"max_tokens": 2})).1.text, "a\u{fffd}");
}

#[test]
fn the_completion_keeps_its_leading_space() {
    assert_eq!(streamed(&Fake::emitting(&["Good", " night"]), &[1], json!({})).0, [" night"]);
}

#[test]
fn the_context_bounds_prompt_and_output() {
    let model = Fake::constant(&[0.0, 1.0]);
    for (prompt, tokens, reason) in [(1020, 5, "context"), (1024, 1, "context"), (975, 50, "length")] {
        let choice = model.run(&vec![1; prompt], json!({"max_tokens": 50})).unwrap().choices.remove(0);
        assert_eq!((choice.token_ids.len(), json!(choice.finish_reason)), (tokens, json!(reason)));
    }
    assert_mentions(model.run(&[1; 1025], json!({})).unwrap_err(), &["1025", "1024", "truncate"]);

    let long: Vec<_> = (0..1100).map(|index| u32::from(index >= 126)).collect();
    let plan = model.plan(&long, json!({"max_tokens": 50, "truncate": true})).unwrap();
    assert_eq!((plan.truncated_tokens, &plan.prompt[..]), (126, &[1; 974][..]));
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn the_text_is_the_whole_output_cut_at_its_first_stop(
        pieces in prop::collection::vec(prop::collection::vec(prop::sample::select(&b"ab\xc3\xa9\xf0"[..]), 1..4), 1..9),
        stops in prop::collection::vec("[abé]{1,4}", 0..3),
    ) {
        let text_of = |count: usize| String::from_utf8_lossy(&pieces[..count].concat()).into_owned();
        let cut = |text: String| Some(text[..stops.iter().filter_map(|stop| text.find(stop)).min()?].to_owned());
        let expected = (1..=pieces.len()).find_map(|count| cut(text_of(count))).unwrap_or(text_of(pieces.len()));
        prop_assert_eq!(emitted(&pieces, json!({"stop": stops})).1.text, expected);
    }
}
