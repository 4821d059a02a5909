//! A layer with a sliding window gives back its old blocks, and prompts are still reused.

use crate::support::inside::PlainStrategy;
use nextok::internal::engine::EngineOptions;
use serde_json::json;

use super::{ask, text};
use crate::support::assert_mentions;
use crate::support::fake::endings;
use crate::support::fake::{BLOCK_BYTES, Fake, run_together};

/// One group of layers without a window, and two with one.
fn mixed() -> Fake {
    Fake::chaotic(24).with_end_tokens(&[]).with_windows(&[None, Some(64), Some(64)], None)
}

fn only_windows() -> Fake {
    Fake::chaotic(24).with_end_tokens(&[]).with_windows(&[Some(64)], None)
}

#[test]
fn a_long_output_holds_only_its_window() {
    // A window of 64 takes up to three blocks, and 900 tokens take 29.
    for (model, expected) in [(only_windows(), 3), (mixed(), 29 + 2 * 3)] {
        let mut engine = model.engine(1, EngineOptions::default());
        let plan = model.plan(&[1], json!({"max_tokens": 900, "draft": "off"})).unwrap();
        engine.submit(0, plan.plain_strategy()).unwrap();
        let mut most = 0;
        while endings(&mut engine).is_empty() {
            most = most.max(engine.cache_bytes_in_use());
        }
        assert!((expected - 1..=expected).contains(&(most / BLOCK_BYTES)), "{most}");
        assert!(model.blocks_allocated() <= expected + 2, "{}", model.blocks_allocated());
    }
}

#[test]
fn a_budget_for_the_windows_is_enough_for_any_prompt() {
    let (model, prompt) = (mixed(), text(960, 0));
    let within =
        |blocks: usize| model.engine(1, EngineOptions { cache_bytes: blocks * BLOCK_BYTES, ..Default::default() });
    ask(&model, &mut within(30 + 2 * 4), &prompt, 1);
    let strategy = model.plan(&prompt, json!({"max_tokens": 1})).unwrap().plain_strategy();
    assert_mentions(within(30 + 2 * 4 - 1).submit(0, strategy).unwrap_err(), &["cache_size"]);
}

#[test]
fn a_conversation_goes_on_from_its_cache_and_its_memory_levels_off() {
    let model = only_windows();
    let options = EngineOptions { hand_over: true, retained_bytes: usize::MAX, ..EngineOptions::default() };
    let (mut engine, mut history) = (model.engine(1, options), Vec::new());
    let mut allocated = Vec::new();
    for turn in 0..30 {
        let before = history.len();
        history.extend(text(100, turn));
        let (cached, reply) = ask(&model, &mut engine, &history, 30);
        assert_eq!(cached, before.saturating_sub(1));
        history.extend(reply);
        allocated.push(model.blocks_allocated());
    }
    // The window, one question, and the ends of the last two prompts. All 3,900 tokens would take 122 blocks.
    assert!(allocated[29] <= allocated[10] + 1 && allocated[29] <= 4 + 4 + 18 + 2, "{allocated:?}");
}

#[test]
fn a_question_is_asked_again_without_reading_the_conversation_again() {
    for model in [mixed(), only_windows()] {
        let mut engine =
            model.engine(1, EngineOptions { hand_over: true, retained_bytes: usize::MAX, ..Default::default() });
        let prompt = text(1000, 0);
        // The reply is so long that the prompt has left every window.
        assert_eq!([0, 1].map(|_| ask(&model, &mut engine, &prompt, 900).0), [0, 992]);
    }
}

#[test]
fn rows_reuse_a_prefix_that_is_longer_than_the_window() {
    let model = mixed();
    let mut engine = model.engine(1, EngineOptions::default());
    let rows = [1, 2, 3].map(|salt| ask(&model, &mut engine, &[text(640, 0), text(200, salt)].concat(), 2).0);
    assert_eq!(rows, [0, 640, 640]);
}

#[test]
fn rows_with_long_endings_of_their_own_reuse_the_prefix_once_two_have_parted_there() {
    for model in [mixed(), only_windows()] {
        let prompts = [1, 2, 3, 4].map(|salt| [text(640, 0), text(1500, salt)].concat());
        let mut engine = model.engine(1, EngineOptions::default());
        assert_eq!(prompts.each_ref().map(|prompt| ask(&model, &mut engine, prompt, 2).0), [0, 0, 640, 640]);

        let plans = prompts.map(|prompt| model.plan(&prompt, json!({"max_tokens": 2})).unwrap());
        let together = run_together(&mut model.engine(1, EngineOptions::default()), &plans);
        assert_eq!(Vec::from_iter(together.iter().map(|(_, timings)| timings.cached_tokens)), [0, 640, 640, 640]);
    }
}

#[test]
fn a_short_sequence_never_lends_its_keys_to_a_long_one() {
    let model = Fake::chaotic(24).with_end_tokens(&[]).with_windows(&[None], Some(100));
    let mut engine = model.engine(1, EngineOptions { retained_bytes: usize::MAX, ..Default::default() });
    let cached = [100, 101, 90, 200].map(|tokens| ask(&model, &mut engine, &text(tokens, 0), 1).0);
    assert_eq!(cached, [0, 0, 64, 96]);
}
