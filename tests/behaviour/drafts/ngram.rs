//! Guesses that are copied from earlier text.

use nextok::Draft;
use nextok::internal::decode::ngram::{NgramGuesser, longest_match};
use nextok::internal::engine::EngineOptions;
use proptest::prelude::*;
use serde_json::json;

use crate::support::fake::{BLOCK_BYTES, Fake, chaotic, numbered, run_together};
use crate::support::program::run;
use crate::support::{assert_mentions, seeded};

/// Mostly counts round from 1 to 9, but any token of the history can tip a choice.
fn wavering() -> Fake {
    Fake::new(numbered(10), |history| {
        let mut logits = chaotic(history, 10);
        logits[*history.last().unwrap() as usize % 9 + 1] += 6.0;
        logits[0] -= 3.0;
        logits
    })
}

proptest! {
    #![proptest_config(seeded(80))]

    #[test]
    fn any_schedule_of_drafts_gives_the_plain_results(
        rows in prop::collection::vec((1..70u32, 1..90usize, 1..3usize, 0..3u64, any::<bool>()), 1..4),
        (step_tokens, step_logits, blocks) in (1..40usize, 1..20usize, 5..14usize),
        (draft, temperature, penalty) in (prop_oneof![Just("auto"), Just("ngram")], prop_oneof![Just(0.0), Just(0.9)], prop_oneof![Just(0.0), Just(0.05)]),
    ) {
        let model = wavering();
        let plans = |draft: &str| Vec::from_iter(rows.iter().map(|&(prompt, max_tokens, samples, seed, stops)| {
            let options = json!({
                "draft": draft, "temperature": temperature, "frequency_penalty": penalty, "max_tokens": max_tokens,
                "samples": samples, "seed": seed, "logprobs": 1, "stop": if stops { vec!["3><5"] } else { vec![] },
            });
            model.plan(&Vec::from_iter((0..prompt).map(|at| at % 9 + 1)), options).unwrap()
        }));
        let expected = run_together(&mut model.engine(1, EngineOptions::default()), &plans("off"));
        let mut engine = model.engine(1, EngineOptions { step_tokens, step_logits, cache_bytes: blocks * BLOCK_BYTES, ..EngineOptions::default() });
        for (got, expected) in run_together(&mut engine, &plans(draft)).iter().zip(&expected) {
            prop_assert_eq!(&got.0, &expected.0);
        }
        prop_assert_eq!(engine.cache_bytes_in_use(), 0);
    }

    #[test]
    fn the_match_is_the_latest_of_the_longest(tokens in prop::collection::vec(0..3u32, 2..16)) {
        let earlier = |length: usize| {
            let suffix = &tokens[tokens.len() - length..];
            tokens[..tokens.len() - 1].windows(length).rposition(|run| run == suffix).map(|at| (length, at + length))
        };
        let expected = (1..tokens.len()).rev().find_map(earlier);
        prop_assert_eq!(Some(longest_match(&tokens)).filter(|found| found.0 > 0), expected);
    }
}

#[test]
fn a_block_that_held_wrong_guesses_is_not_found_by_them() {
    // Counts round, but after 30 tokens says 9 once. The guesses from there fill the first block.
    let model = Fake::new(numbered(10), |history| {
        let mut logits = chaotic(history, 10);
        logits[if history.len() == 30 { 9 } else { history.len() % 4 + 1 }] += 20.0;
        logits
    });
    let counting = |count: u32| Vec::from_iter((0..count).map(|at| at % 4 + 1));
    let plan = |prompt, max_tokens| {
        [model.plan(&counting(prompt), json!({"temperature": 0, "max_tokens": max_tokens, "logprobs": 2})).unwrap()]
    };
    let mut engine = model.engine(1, EngineOptions::default());
    let timings = run_together(&mut engine, &plan(26, 20))[0].1;
    assert!(timings.drafted_tokens > timings.accepted_tokens);
    let fresh = run_together(&mut model.engine(1, EngineOptions::default()), &plan(40, 1));
    assert_eq!(run_together(&mut engine, &plan(40, 1))[0].0, fresh[0].0);
}

#[test]
fn auto_backs_off_after_misses_and_in_a_busy_batch() {
    let (tokens, mut guesser) = ([1, 2, 3, 4, 5, 6, 1, 2, 3], NgramGuesser::default());
    assert_eq!(guesser.guess(Draft::Auto, &tokens, 0, 9), [4, 5]);
    guesser.learn(0);
    assert_eq!([Draft::Auto, Draft::Ngram].map(|mode| guesser.guess(mode, &tokens, 0, 9).len()), [0, 4]);

    let model = Fake::constant(&[0.0, 9.0]);
    let timings = |rows: usize| {
        let plans = vec![model.plan(&[1; 20], json!({"temperature": 0, "max_tokens": 25})).unwrap(); rows];
        let got = run_together(&mut model.engine(1, EngineOptions::default()), &plans)[0].1;
        [got.decode_steps, got.decode_tokens, got.drafted_tokens, got.accepted_tokens]
    };
    assert_eq!([timings(1), timings(16)], [[2, 24, 22, 22], [24, 24, 0, 0]]);
}

#[test]
fn the_statistics_show_the_share_and_the_result_does_not() {
    let arguments = "generate a -n 30 -s 1 --logit-bias 70=99";
    assert_mentions(run(arguments).stderr, &["wrote 30 ", "100% of"]);
    let [off, ngram] = ["off", "ngram"].map(|draft| run(&format!("{arguments} --json --draft {draft}")).json());
    assert_eq!([&off["settings"], &off["choices"]], [&ngram["settings"], &ngram["choices"]]);
}
