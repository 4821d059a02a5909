//! What the prefix cache keeps of requests that have finished.

use nextok::internal::engine::{Engine, EngineOptions};
use serde_json::json;

use crate::support::fake::{BLOCK_BYTES, Fake, run_together};

fn cached_tokens(model: &Fake, engine: &mut Engine, prompt: &[u32]) -> usize {
    run_together(engine, &[model.plan(prompt, json!({"max_tokens": 1})).unwrap()])[0].1.cached_tokens
}

#[test]
fn two_conversations_that_take_turns_both_stay_cached() {
    let model = Fake::chaotic(24);
    let mut engine = model.engine(1, EngineOptions { retained_bytes: usize::MAX, ..EngineOptions::default() });
    let turns = [[1; 400], [2; 400], [1; 400], [2; 400]].map(|prompt| cached_tokens(&model, &mut engine, &prompt));
    assert_eq!(turns, [0, 0, 384, 384]);
}

#[test]
fn the_cache_grows_to_keep_prefixes_only_as_far_as_it_is_told_to() {
    // Each prompt takes four blocks.
    for (retained, budget, expected) in [(0, 99, 4), (20, 99, 20), (99, 10, 10)] {
        let model = Fake::chaotic(64);
        let [retained_bytes, cache_bytes] = [retained, budget].map(|blocks| blocks * BLOCK_BYTES);
        let mut engine = model.engine(1, EngineOptions { retained_bytes, cache_bytes, ..EngineOptions::default() });
        (1..64).for_each(|token| assert_eq!(cached_tokens(&model, &mut engine, &[token; 100]), 0));
        assert_eq!(model.blocks_allocated(), expected);
    }
}
