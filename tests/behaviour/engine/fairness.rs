//! Groups of requests share the steps and the cache. Waiting is counted in steps.

use crate::support::inside::PlainStrategy;
use nextok::Timings;
use nextok::internal::engine::{Engine, EngineOptions, GroupId, Slot};
use serde_json::{Value, json};

use crate::support::fake::endings;
use crate::support::fake::{BLOCK_BYTES, Fake};

fn model() -> Fake {
    Fake::constant(&[0.0; 64])
}

fn submit(model: &Fake, engine: &mut Engine, group: GroupId, prompt: &[u32], options: Value) -> Slot {
    engine.submit(group, model.plan(prompt, options).unwrap().plain_strategy()).unwrap()
}

fn finished(engine: &mut Engine) -> Vec<(Slot, Timings)> {
    endings(engine).into_iter().map(|(id, outcome)| (id, outcome.unwrap().timings)).collect()
}

fn steps_to_finish(engine: &mut Engine, id: Slot) -> usize {
    (1..2000).find(|_| finished(engine).iter().any(|ended| ended.0 == id)).unwrap()
}

#[test]
fn a_short_request_runs_at_once_when_others_fill_the_steps_and_the_cache() {
    let loads = [
        (1, 1, json!({"samples": 128, "max_tokens": 600})),
        (12, 1, json!({"beams": 16, "max_tokens": 30})),
        (12, 600, json!({"max_tokens": 30})),
    ];
    for (groups, prompt, options) in loads {
        let model = model();
        let mut engine = model.engine(1, EngineOptions { cache_bytes: 20 * BLOCK_BYTES, ..EngineOptions::default() });
        for group in 0..groups {
            submit(&model, &mut engine, group, &vec![group as u32; prompt], options.clone());
        }
        for group in 20..30 {
            engine.step().unwrap();
            let id = submit(&model, &mut engine, group, &[group as u32; 20], json!({"max_tokens": 1}));
            assert_eq!(steps_to_finish(&mut engine, id), 1, "{options}");
        }
    }
}

#[test]
fn a_long_prompt_takes_turns_with_an_older_group_of_many() {
    let model = model();
    let mut engine = model.engine(1, EngineOptions::default());
    for token in 0..30 {
        submit(&model, &mut engine, 0, &[token; 1000], json!({"max_tokens": 1}));
    }
    engine.step().unwrap();
    let id = submit(&model, &mut engine, 1, &[40; 1000], json!({"max_tokens": 1}));
    // It takes two steps of its own.
    assert!(steps_to_finish(&mut engine, id) <= 4);
}

#[test]
fn groups_with_a_common_prefix_compute_it_once() {
    let model = model();
    let mut engine = model.engine(1, EngineOptions { step_tokens: 100, ..EngineOptions::default() });
    for group in 0..8 {
        submit(&model, &mut engine, group, &[&[9; 960][..], &[group as u32]].concat(), json!({"max_tokens": 1}));
    }
    let timings: Vec<_> = (0..100).flat_map(|_| finished(&mut engine)).map(|(_, timings)| timings).collect();
    assert_eq!(timings.iter().map(|own| own.prefill_tokens + own.cached_tokens).collect::<Vec<_>>(), [961; 8]);
    // Each turn goes on from the last full block, so it may repeat part of one.
    assert!(timings.iter().map(|own| own.prefill_tokens).sum::<usize>() < 960 * 4 / 3);
}

#[test]
fn a_request_that_needs_the_whole_cache_is_not_starved_by_small_ones() {
    let model = model();
    let mut engine = model.engine(1, EngineOptions { cache_bytes: 20 * BLOCK_BYTES, ..EngineOptions::default() });
    let large = submit(&model, &mut engine, 0, &[1; 630], json!({"max_tokens": 5}));
    let ends = (1..400).any(|group| {
        if engine.requests() < 4 {
            submit(&model, &mut engine, group, &[2], json!({"max_tokens": 3}));
        }
        finished(&mut engine).iter().any(|ended| ended.0 == large)
    });
    assert!(ends);
}
