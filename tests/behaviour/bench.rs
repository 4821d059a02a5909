//! What `bench` and the timings count, on a clock that the fake model winds.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nextok::Settings;
use nextok::internal::bench::Case;
use nextok::internal::engine::EngineOptions;
use serde_json::json;

use crate::support::fake::{Fake, numbered, run_together};
use crate::support::program::{json_lines, run};
use crate::support::{assert_close, assert_mentions};

/// Reading a 64-token prompt takes 100 ms, and each later token 10 ms.
fn clocked() -> (Fake, EngineOptions) {
    let now = Arc::new(AtomicU64::new(0));
    let wound = Arc::clone(&now);
    let model = Fake::new(numbered(5), move |history| {
        wound.fetch_add(if history.len() == 64 { 100 } else { 10 }, Relaxed);
        vec![-9.0, 0.0, 1.0, 2.0, 3.0]
    });
    let clock = Arc::new(move || Duration::from_millis(now.load(Relaxed)));
    (model, EngineOptions { clock, ..EngineOptions::default() })
}

#[test]
fn the_first_token_belongs_to_prefill() {
    let (model, options) = clocked();
    let plan = model.plan(&[1; 64], json!({"max_tokens": 11, "temperature": 0})).unwrap();
    let timings = run_together(&mut model.engine(1, options), &[plan])[0].1;
    assert_eq!([timings.prefill_ms, timings.prefill_tokens_per_s, timings.decode_tokens_per_s], [100.0, 640.0, 100.0]);
}

#[test]
fn cached_and_computed_tokens_are_counted_apart() {
    let (model, options) = clocked();
    let (mut engine, plan) = (model.engine(1, options), model.plan(&[1; 64], json!({"max_tokens": 1})).unwrap());
    let [cold, warm] = [(); 2].map(|()| run_together(&mut engine, std::slice::from_ref(&plan))[0].1);
    assert_eq!([cold.cached_tokens, cold.prefill_tokens, warm.cached_tokens, warm.prefill_tokens], [0, 64, 32, 32]);
    assert_eq!(warm.prefill_tokens_per_s, 320.0);
}

#[test]
fn bench_sums_over_a_batch_and_counts_steps_for_beams() {
    for (batch, beams, first_token, decode) in [(1, 1, 100.0, 100.0), (3, 1, 300.0, 100.0), (1, 2, 100.0, 50.0)] {
        let (model, options) = clocked();
        let case = Case { prompt_tokens: 64, decode_steps: 10, batch, beams, kv_cache: true };
        let plans = case.plans(&model.language, &Settings::default()).unwrap();
        let got = case.measure(|options| model.engine(1, options), options, &plans, 3).unwrap();
        let figures = [got.ttft_ms.p50, got.prefill_tokens_per_s, got.decode_tokens_per_s, got.inter_token_ms.p99];
        assert_close(&figures, &[first_token, 640.0, decode, 10.0 * (batch * beams) as f64], 1e-6);
    }
}

#[test]
fn every_combination_runs_and_has_the_promised_fields() {
    let cases = json_lines(&run("bench -p 4,9 -n 0,2 -b 1,2 -t 1,2 -r 1 --format json").ok());
    let key = |case: &serde_json::Value| {
        ["prompt_tokens", "decode_steps", "batch", "threads"].map(|name| case[name].as_u64())
    };
    assert_eq!(cases.iter().map(key).collect::<std::collections::BTreeSet<_>>().len(), 16);
    for case in &cases {
        let numbers = ["/prefill_tokens_per_s", "/ttft_ms/p95", "/load_ms", "/peak_memory_mb", "/machine/cores"];
        assert!(numbers.iter().all(|name| case.pointer(name).unwrap().as_f64().unwrap() > 0.0), "{case}");
        for name in ["/decode_tokens_per_s", "/inter_token_ms/p99", "/sampling_ms"] {
            assert_eq!(case.pointer(name).unwrap().as_f64().unwrap() > 0.0, case["decode_steps"] != 0, "{name}");
        }
        assert_eq!([&case["weights"], &case["settings"]["temperature"]], [&json!("f32"), &json!(0.0)]);
    }
}

#[test]
fn the_table_names_the_model_and_a_case_beyond_the_context_is_refused() {
    assert_mentions(run("bench -p 4 -n 2 -r 1").ok(), &["tiny-gpt2", "prefill", "decode"]);
    run("bench -p 4,100 -n 29").fails(2, &["128", "--prompt-tokens"]);
}
