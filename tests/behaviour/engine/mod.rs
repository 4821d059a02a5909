//! Scheduling changes when things are computed, never what comes out, and no cache block leaks.

mod fairness;
mod prefix_cache;
mod states;
mod windows;

use std::collections::BTreeMap;

use crate::support::inside::PlainStrategy;
use nextok::internal::engine::{Engine, EngineOptions};
use nextok::internal::kv::{BLOCK_TOKENS, Window, blocks_for};
use proptest::prelude::*;
use serde_json::json;

use crate::support::fake::{BLOCK_BYTES, Fake, endings, run_together};
use crate::support::{assert_mentions, seeded};

fn text(tokens: u32, salt: u32) -> Vec<u32> {
    (0..tokens).map(|index| 1 + (index * index / 7 + salt) % 23).collect()
}

/// How many of the prompt's tokens came from the cache, and the reply, which must be that of a fresh engine.
fn ask(model: &Fake, engine: &mut Engine, prompt: &[u32], max_tokens: usize) -> (usize, Vec<u32>) {
    let plan = [model.plan(prompt, json!({"max_tokens": max_tokens, "logprobs": 0})).unwrap()];
    let (mut choices, timings) = run_together(engine, &plan).remove(0);
    assert_eq!(choices, run_together(&mut model.twin().engine(1, EngineOptions::default()), &plan)[0].0);
    (timings.cached_tokens, choices.remove(0).token_ids)
}

#[derive(Debug, Clone)]
struct Job {
    /// Prompts of one family share their start.
    family: u32,
    prompt: usize,
    max_tokens: usize,
    branches: usize,
    is_beam: bool,
    arrives: usize,
    cancelled_after: Option<usize>,
    suspended_after: usize,
    group: u64,
}

fn job() -> impl Strategy<Value = Job> {
    let parts = (
        1..3u32,
        1..170usize,
        1..45usize,
        1..4usize,
        any::<bool>(),
        0..30usize,
        prop::option::weighted(0.2, 0..9usize),
        0..40usize,
        0..3u64,
    );
    parts.prop_map(
        |(family, prompt, max_tokens, branches, is_beam, arrives, cancelled_after, suspended_after, group)| Job {
            family,
            prompt,
            max_tokens,
            branches,
            is_beam,
            arrives,
            cancelled_after,
            suspended_after,
            group,
        },
    )
}

/// Half of the models have neither a window nor LongRoPE.
fn layer_groups() -> impl Strategy<Value = (Vec<Window>, Option<usize>)> {
    let with_windows = (2..70usize, 0..2usize, 1..3usize)
        .prop_map(|(tokens, full, sliding)| [vec![None; full], vec![Some(tokens); sliding]].concat());
    let windows = prop_oneof![1 => Just(vec![None]), 3 => with_windows];
    prop_oneof![Just((vec![None], None)), (windows, prop::option::weighted(0.4, 1..150usize))]
}

proptest! {
    #![proptest_config(seeded(900))]

    #[test]
    fn any_schedule_gives_the_solo_results_and_frees_every_block(
        jobs in prop::collection::vec(job(), 1..8),
        (step_tokens, step_logits) in (1..150usize, 1..12usize),
        (groups, retained_bytes) in (1..4u64, prop_oneof![Just(0), Just(usize::MAX)]),
        (spare_blocks, prefix_cache, threads) in (prop_oneof![Just(0usize), 0..12usize], any::<bool>(), 1..3usize),
        ((windows, longrope_switch), state_blocks) in (layer_groups(), prop_oneof![2 => Just(0), 1 => 1..4usize]),
    ) {
        let model = Fake::chaotic(24).with_windows(&windows, longrope_switch).with_state(state_blocks);
        let plans: Vec<_> = jobs.iter().map(|job| {
            let branches = if job.is_beam { "beams" } else { "samples" };
            let options = json!({"seed": 1, "max_tokens": job.max_tokens, branches: job.branches, "logprobs": 0});
            model.plan(&vec![job.family; job.prompt], options).unwrap()
        }).collect();
        let need = |job: &Job| {
            let shared = if windows == [None] && state_blocks == 0 { job.prompt / BLOCK_TOKENS } else { 0 };
            let whole = blocks_for(job.prompt + job.max_tokens - 1);
            let each: usize = windows.iter().map(|window| window.map_or(whole, |tokens| whole.min(blocks_for(tokens - 1) + 2))).sum();
            shared + (each + 2 * state_blocks - shared) * if job.is_beam { job.branches } else { 1 }
        };
        let cache_bytes = (jobs.iter().map(need).max().unwrap() + spare_blocks) * BLOCK_BYTES;
        let options = EngineOptions { cache_bytes, step_tokens, step_logits, prefix_cache, retained_bytes, ..EngineOptions::default() };

        let (mut engine, mut running) = (model.engine(threads, options), BTreeMap::new());
        for step in 0.. {
            prop_assert!(step < 50_000, "no progress");
            for (index, job) in jobs.iter().enumerate() {
                if job.arrives == step {
                    let strategy = plans[index].plain_strategy();
                    running.insert(engine.submit(job.group % groups, strategy).unwrap(), index);
                }
                if job.arrives + job.suspended_after == step
                    && let Some((&id, _)) = running.iter().find(|&(_, &other)| other == index)
                {
                    let suspended = engine.suspend(id).unwrap();
                    running.remove(&id);
                    running.insert(engine.resume(suspended), index);
                }
                if job.cancelled_after.is_some_and(|delay| job.arrives + delay == step) {
                    running.retain(|&id, &mut other| other != index || engine.suspend(id).is_none());
                }
            }
            for (id, outcome) in endings(&mut engine) {
                    let plan = &plans[running.remove(&id).unwrap()];
                    let solo = run_together(&mut model.engine(1, EngineOptions::default()), std::slice::from_ref(plan));
                    prop_assert_eq!(&outcome.unwrap().choices, &solo[0].0);
            }
            prop_assert!(engine.cache_bytes_in_use() <= cache_bytes);
            if step >= 30 && running.is_empty() {
                break;
            }
        }
        prop_assert_eq!((engine.requests(), engine.cache_bytes_in_use()), (0, 0));
    }
}

#[test]
fn a_shared_prefix_is_computed_once_even_when_rows_start_together() {
    let model = Fake::chaotic(24);
    let plans = [1, 2, 3].map(|last| model.plan(&[&[5; 64][..], &[last]].concat(), json!({"max_tokens": 1})).unwrap());
    let results = run_together(&mut model.engine(1, EngineOptions::default()), &plans);
    let counts: Vec<_> = results.iter().map(|(_, timings)| (timings.prefill_tokens, timings.cached_tokens)).collect();
    assert_eq!(counts, [(65, 0), (1, 64), (1, 64)]);
}

#[test]
fn a_long_prompt_is_read_in_chunks_beside_a_decoding_row() {
    let model = Fake::constant(&[0.0, 1.0]);
    let mut engine = model.engine(1, EngineOptions { step_tokens: 101, ..EngineOptions::default() });
    for prompt in [&[1][..], &[0; 500]] {
        engine.submit(0, model.plan(prompt, json!({"draft": "off"})).unwrap().plain_strategy()).unwrap();
    }
    let tokens_per_step: Vec<_> = (0..6).map(|_| engine.step().unwrap().len()).collect();
    assert_eq!(tokens_per_step, [1, 1, 1, 1, 2, 2]);
}

#[test]
fn a_budget_below_one_rows_need_is_refused_with_both_sizes() {
    let model = Fake::chaotic(24);
    let mut engine = model.engine(1, EngineOptions { cache_bytes: 2 * BLOCK_BYTES, ..EngineOptions::default() });
    let strategy = model.plan(&[1; 60], json!({"max_tokens": 30})).unwrap().plain_strategy();
    assert_mentions(engine.submit(0, strategy).unwrap_err(), &["3.0 KiB", "2.0 KiB", "cache_size"]);
}

#[test]
fn a_failing_row_frees_its_blocks_and_spares_its_neighbour() {
    let model = Fake::constant(&[0.0, 1.0, 2.0]);
    let mut engine = model.engine(1, EngineOptions::default());
    for options in [json!({"no_repeat_ngram": 1}), json!({"max_tokens": 9})] {
        engine.submit(0, model.plan(&[0], options).unwrap().plain_strategy()).unwrap();
    }
    let ended: Vec<_> = (0..9).flat_map(|_| endings(&mut engine)).map(|(id, outcome)| (id, outcome.is_ok())).collect();
    assert_eq!((ended, engine.cache_bytes_in_use()), (vec![(0, false), (1, true)], 0));
}
