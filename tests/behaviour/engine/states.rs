//! A running state cannot be cut, and prompts are still reused. The fake's answers change if a state is ever wrong.

use nextok::internal::decode::common_length;
use nextok::internal::engine::EngineOptions;
use nextok::internal::kv::Window;
use proptest::prelude::*;
use serde_json::json;

use super::{ask, text};
use crate::support::fake::{BLOCK_BYTES, Fake, Work, run_together};
use crate::support::inside::PlainStrategy;
use crate::support::{assert_mentions, seeded};

const STATE_BLOCKS: usize = 3;

fn with_windows(windows: &[Window]) -> Fake {
    Fake::chaotic(24).with_end_tokens(&[]).with_windows(windows, None).with_state(STATE_BLOCKS)
}

fn recurrent() -> Fake {
    with_windows(&[None])
}

fn retaining(hand_over: bool) -> EngineOptions {
    EngineOptions { hand_over, retained_bytes: usize::MAX, ..EngineOptions::default() }
}

fn rows_computed(work: &[Work]) -> usize {
    work.iter().map(|work| if let Work::Pass { rows } = work { *rows } else { 0 }).sum()
}

proptest! {
    #![proptest_config(seeded(12))]

    /// Each turn keeps the one before up to some point, which may lie in its reply, its question or an earlier turn.
    #[test]
    fn no_turn_prefills_more_than_64_tokens_beyond_its_common_prefix(
        turns in prop::collection::vec((prop_oneof![Just(0), 0..20usize, 0..300usize], 1..60u32, 1..130usize), 20),
        (hand_over, has_window) in any::<(bool, bool)>(),
    ) {
        let model = if has_window { with_windows(&[None, Some(40)]) } else { recurrent() };
        let (mut engine, mut before) = (model.engine(1, retaining(hand_over)), Vec::new());
        for (turn, (dropped, question, max_tokens)) in (0..).zip(turns) {
            let prompt = [&before[..before.len().saturating_sub(dropped)], &text(question, turn)].concat();
            let (cached, reply) = ask(&model, &mut engine, &prompt, max_tokens);
            prop_assert!(common_length(&before, &prompt) <= cached + 64, "turn {turn} found {cached}");
            before = [prompt, reply].concat();
        }
    }
}

#[test]
fn a_conversation_that_only_grows_goes_on_from_its_very_last_state() {
    let model = recurrent();
    let (mut engine, mut history) = (model.engine(1, retaining(true)), Vec::new());
    for turn in 0..5 {
        let before = history.len();
        history.extend(text(45, turn));
        let (cached, reply) = ask(&model, &mut engine, &history, 30);
        assert_eq!(cached, before.saturating_sub(1));
        history.extend(reply);
    }
}

/// There is room for a few snapshots, and each reply passes the places of many more.
#[test]
fn the_end_of_a_prompt_outlasts_a_long_reply_that_the_template_then_drops() {
    for windows in [&[None][..], &[None, Some(40)]] {
        let model = with_windows(windows).with_state(40);
        let mut engine = model.engine(1, EngineOptions { cache_bytes: 400 * BLOCK_BYTES, ..retaining(true) });
        let mut history = Vec::new();
        for turn in 0..6 {
            let common = history.len();
            history.extend(text(150, turn));
            let (cached, _) = ask(&model, &mut engine, &[&history[..], &[7; 9]].concat(), 700);
            assert!(common <= cached + 64, "turn {turn} found {cached} of {common} under {windows:?}");
        }
    }
}

/// Qwen3.5's template keeps the thinking between tool calls, and drops all of it at the next question.
#[test]
fn the_end_of_a_question_outlasts_several_tool_calls() {
    let model = recurrent().with_state(40);
    let mut engine = model.engine(1, EngineOptions { cache_bytes: 2000 * BLOCK_BYTES, ..retaining(true) });
    let question = text(300, 0);
    let mut history = question.clone();
    for call in 1..6 {
        let (_, reply) = ask(&model, &mut engine, &history, 120);
        history.extend([reply, text(50, call)].concat());
    }
    assert_eq!(ask(&model, &mut engine, &[question, vec![23; 90]].concat(), 1).0, 256);
}

#[test]
fn a_server_with_room_for_fifty_states_keeps_six_conversations_going() {
    let model = recurrent().with_state(40);
    let mut engine = model.engine(1, EngineOptions { cache_bytes: 2000 * BLOCK_BYTES, ..retaining(false) });
    let mut histories = vec![Vec::new(); 6];
    for turn in 0..5 {
        for (user, history) in (0..).zip(&mut histories) {
            let common = history.len();
            history.extend(text(100, user + turn));
            let (cached, _) = ask(&model, &mut engine, &[&history[..], &[7; 4]].concat(), 5);
            assert!(common <= cached + 64, "user {user} found {cached} of {common}");
        }
    }
}

#[test]
fn rows_that_start_together_compute_their_prefix_once() {
    let model = recurrent();
    let plans =
        [1, 2, 3].map(|salt| model.plan(&[text(100, 0), text(20, salt)].concat(), json!({"max_tokens": 2})).unwrap());
    let together = run_together(&mut model.engine(1, EngineOptions::default()), &plans);
    assert_eq!(Vec::from_iter(together.iter().map(|(_, timings)| timings.cached_tokens)), [0, 96, 96]);
    assert_eq!(model.work()()[0], Work::Pass { rows: 120 + 2 * 24 });
}

/// With room for few snapshots they thin out, until two prompts have shown where they part.
#[test]
fn rows_that_come_one_by_one_restart_near_their_prefix_and_then_at_it() {
    let model = recurrent().with_state(40);
    let options = EngineOptions { cache_bytes: 700 * BLOCK_BYTES, retained_bytes: usize::MAX, ..Default::default() };
    let mut engine = model.engine(1, options);
    let rows = [1, 2, 3].map(|salt| ask(&model, &mut engine, &[text(750, 0), text(200, salt)].concat(), 2).0);
    assert_eq!(rows, [0, 512, 736]);
}

#[test]
fn a_prompt_parts_from_one_that_is_not_the_latest() {
    let model = recurrent();
    let mut engine = model.engine(1, retaining(false));
    let mut row = |system, salt| ask(&model, &mut engine, &[text(100, system), text(50, salt)].concat(), 1).0;
    assert_eq!([(0, 1), (5, 1), (0, 2), (5, 2), (0, 3)].map(|(system, salt)| row(system, salt)), [0, 0, 64, 64, 96]);
}

#[test]
fn samples_and_beams_compute_their_prompt_once_and_then_one_row_a_token() {
    for branches in ["samples", "beams"] {
        let model = recurrent();
        let plan = model.plan(&text(50, 0), json!({branches: 4, "max_tokens": 21, "draft": "off"})).unwrap();
        run_together(&mut model.engine(1, EngineOptions::default()), &[plan]);
        assert_eq!(rows_computed(&model.work()()), 50 + 4 * 20, "{branches}");
    }
}

/// With few tokens in the vocabulary, earlier text often matches, and most guesses are wrong.
#[test]
fn a_wrong_guess_rolls_back_and_recomputes_at_most_the_guesses_that_held() {
    for (spare_states, may_replay) in [(20, false), (0, true)] {
        let model = Fake::chaotic(3).with_end_tokens(&[]).with_windows(&[None], None).with_state(STATE_BLOCKS);
        let plan = |draft| [model.plan(&[1, 2], json!({"max_tokens": 300, "draft": draft})).unwrap()];
        let expected = run_together(&mut model.twin().engine(1, EngineOptions::default()), &plan("off")).remove(0).0;
        let cache_bytes = (10 + (2 + spare_states) * STATE_BLOCKS) * BLOCK_BYTES;
        let mut engine = model.engine(1, EngineOptions { cache_bytes, ..EngineOptions::default() });
        let (choices, timings) = run_together(&mut engine, &plan("ngram")).remove(0);
        assert_eq!(choices, expected);
        assert!(timings.accepted_tokens > 20 && timings.drafted_tokens > 2 * timings.accepted_tokens, "{timings:?}");
        let replayed = rows_computed(&model.work()()) - (2 + timings.decode_steps + timings.drafted_tokens);
        assert!((replayed > 0) == may_replay && replayed <= timings.accepted_tokens, "{replayed} in {timings:?}");
    }
}

#[test]
fn two_states_for_a_sequence_count_in_the_budget() {
    let (model, prompt) = (recurrent(), text(320, 0));
    let within =
        |blocks: usize| model.engine(1, EngineOptions { cache_bytes: blocks * BLOCK_BYTES, ..Default::default() });
    ask(&model, &mut within(10 + 2 * STATE_BLOCKS), &prompt, 1);
    let strategy = model.plan(&prompt, json!({"max_tokens": 1})).unwrap().plain_strategy();
    assert_mentions(within(10 + 2 * STATE_BLOCKS - 1).submit(0, strategy).unwrap_err(), &["cache_size"]);
}

#[test]
fn the_snapshots_of_a_batch_job_do_not_pile_up() {
    // 64 MiB hold four of these states.
    let size = (16 << 20) / BLOCK_BYTES;
    let model = recurrent().with_state(size);
    let mut engine = model.engine(1, EngineOptions::default());
    for salt in 0..12 {
        let plan = model.plan(&text(130, salt), json!({"max_tokens": 1})).unwrap();
        run_together(&mut engine, &[plan]);
    }
    assert!(model.blocks_allocated() < 8 * size, "{}", model.blocks_allocated() / size);
}
