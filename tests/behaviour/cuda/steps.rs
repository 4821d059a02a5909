//! What the host asks of the device in a decoding step.

use std::sync::Arc;

use crate::support::inside::PlainStrategy;
use nextok::internal::api::inside::model_of;
use nextok::internal::backend::cuda::{Calls, Emulator};
use nextok::internal::engine::EngineOptions;
use nextok::{Device, ErrorKind, LoadOptions, Model, Prompt, Request, Weights};
use serde_json::{Value, json};

use super::{emulated_by, on, plan};
use crate::bit_identity::{FAMILIES, tokens};
use crate::support::sequence::Sequence;
use crate::support::{WITHOUT_A_STATE, bits, fixture, last_logits, seeded_model, settings};

/// The candidates of one row.
const CANDIDATE_BYTES: usize = 2048;
const LOGIT_BYTES: usize = 331 * 4;

/// The model's layers, and the calls of each of `steps` decoding steps, after prompts of two tokens.
fn decode(name: &str, weights: Weights, batch: u32, mut options: Value, steps: usize) -> (usize, Vec<Calls>) {
    let emulator = Arc::new(Emulator::default());
    let runtime = emulated_by(&emulator, &fixture(name), weights);
    let mut engine = runtime.engine_with(EngineOptions { prefix_cache: false, ..Default::default() });
    options["max_tokens"] = (steps + 1).into();
    options["ignore_eos"] = true.into();
    options["draft"] = "off".into();
    for salt in 0..batch {
        engine.submit(0, plan(&runtime, tokens(2, salt), options.clone()).plain_strategy()).unwrap();
    }
    let calls = (0..=steps).map(|_| engine.step().map(|_| emulator.take_calls()).unwrap());
    (runtime.network.shape().layers, calls.skip(1).collect())
}

#[test]
fn a_decoding_step_is_one_upload_one_graph_and_one_download_of_candidates() {
    let choices =
        [json!({"temperature": 0}), json!({"seed": 1, "top_k": 40}), json!({"temperature": 0, "min_tokens": 4})];
    for (name, options) in FAMILIES.into_iter().chain(WITHOUT_A_STATE).zip(choices.iter().cycle()) {
        for (weights, batch) in [(Weights::F16, 1), (Weights::Q4, 1), (Weights::Q8, 10)] {
            let (layers, steps) = decode(name, weights, batch, options.clone(), 3);
            let Calls { allocations: 0, uploads, downloads, launches, captures: 0, replays, waits: 1 } = &steps[2]
            else {
                panic!("{name} at {weights:?}: {:?}", steps[2]);
            };
            assert!(launches.is_empty() && replays.len() == 1, "{name}: {launches:?}");
            assert!(uploads.len() == 1 && uploads[0] <= 2048 * batch as usize, "{name}: {uploads:?}");
            assert_eq!(downloads, &[CANDIDATE_BYTES * batch as usize], "{name}");

            // The launches from one attention to the next are those of a layer.
            let by_layer: Vec<_> = replays[0].split(|kernel| kernel.starts_with("attention")).collect();
            assert_eq!(by_layer.len(), layers + 1);
            // This Gemma 4 gives each layer an embedding of its own, which takes two more products.
            let most = if batch == 1 { 5 } else { 6 } + if name == "tiny-gemma4" { 2 } else { 0 };
            assert!(by_layer[1..layers].iter().all(|launches| launches.len() < most), "{name}: {by_layer:?}");
            assert!(replays[0].len() <= most * layers + 6, "{name}: {by_layer:?}");
        }
    }
}

#[test]
fn a_gpt2_token_takes_five_launches_a_layer_and_three_more() {
    let (_, steps) = decode("tiny-gpt2", Weights::F16, 1, json!({"temperature": 0}), 3);
    let layer = ["product_f16_1", "attention_f32", "product_f16_1", "product_f16_1", "product_f16_1"];
    assert_eq!(steps[2].replays, [[&["rowwise"][..], &layer, &layer, &["product_f16_1", "candidates"]].concat()]);
}

#[test]
fn after_large_tiles_only_the_norms_that_follow_a_product_take_more_launches() {
    for (name, most) in [("tiny-gpt2", 6), ("tiny-qwen3", 6), ("tiny-gemma3", 8)] {
        let (layers, steps) = decode(name, Weights::F16, 65, json!({"temperature": 0}), 3);
        let graph = &steps[2].replays[0];
        assert!(!graph.contains(&"product_f16_16") && graph.len() <= most * layers + 3, "{name}: {graph:?}");
    }
}

#[test]
fn a_step_without_logits_has_finished_when_it_returns_and_a_profile_waits_for_each_part() {
    let emulator = Arc::new(Emulator::default());
    let runtime = emulated_by(&emulator, &fixture("tiny-gpt2"), Weights::F32);
    let (mut forward, mut sequence) =
        (runtime.network.clone().start(usize::MAX), Sequence::new(&runtime.network.shape().cache.groups));
    emulator.take_calls();
    forward(&sequence.step(&[1, 2], 0)).unwrap();
    assert_eq!(emulator.take_calls().waits, 1);

    runtime.network.meter().set_profiling(true);
    for _ in 0..3 {
        forward(&sequence.step(&[3], 1)).unwrap();
        // Each launch is a part of its own, and the cache's tables are uploaded before the first.
        let calls = emulator.take_calls();
        assert_eq!((calls.launches.len(), calls.waits, calls.captures), (12, 13, 0));
    }
}

#[test]
fn a_few_failed_captures_change_nothing_and_many_are_an_error() {
    let generate = |failures: usize| {
        let emulator = Arc::new(Emulator::default());
        emulator.fail_captures(failures);
        let runtime = emulated_by(&emulator, &fixture("tiny-gpt2"), Weights::F32);
        let options = json!({"seed": 1, "max_tokens": 14, "ignore_eos": true, "logprobs": 1, "draft": "off"});
        let request = Request::from(Prompt::Tokens(tokens(2, 0))).settings(settings(options));
        model_of(runtime).generate(request).map(|completion| completion.choices)
    };
    assert_eq!(generate(8).unwrap(), generate(0).unwrap());
    assert_eq!(generate(9).unwrap_err().kind(), ErrorKind::Device);
}

#[test]
fn one_graph_serves_a_whole_text_and_only_the_cache_grows() {
    for name in ["tiny-gpt2", "tiny-gemma3"] {
        let (_, steps) = decode(name, Weights::F32, 1, json!({"seed": 1, "logprobs": 1}), 100);
        assert!(steps[1..].iter().all(|calls| calls.launches.is_empty() && calls.downloads == [LOGIT_BYTES]), "{name}");
        assert_eq!(steps.iter().map(|calls| calls.captures).sum::<usize>(), 1, "{name}");
        // It doubles twice, at most.
        assert!(steps[1..].iter().map(|calls| calls.allocations).sum::<usize>() <= 2, "{name}");
    }
}

#[test]
fn beams_replay_a_graph_although_their_copies_change() {
    let (_, steps) = decode("tiny-gpt2", Weights::F32, 1, json!({"beams": 4}), 40);
    let replayed = steps.iter().filter(|calls| calls.launches.is_empty());
    assert!(replayed.clone().count() >= steps.len() - 2, "{steps:?}");
    assert!(replayed.flat_map(|calls| &calls.replays).any(|graph| graph[0] == "block_copies"));
}

#[test]
fn a_step_that_outgrows_the_upload_buffer_is_right_and_the_next_fits() {
    let (folder, emulator) = (seeded_model::qwen3(1024, 16, 2), Arc::new(Emulator::default()));
    let expected = last_logits(&on(Device::Cpu, folder.path(), Weights::Q8), &tokens(300, 0));
    let runtime = emulated_by(&emulator, folder.path(), Weights::Q8);
    emulator.take_calls();
    for uploads in [2, 1] {
        assert!(bits(&last_logits(&runtime, &tokens(300, 0))) == bits(&expected));
        assert_eq!(emulator.take_calls().uploads.len(), uploads);
    }
}

#[test]
fn threads_that_share_a_model_get_the_results_that_each_would_alone() {
    let load =
        |device| Model::load_with(fixture("tiny-qwen3").to_str().unwrap(), &LoadOptions::default().device(device));
    let generate = |model: &Model, seed: u64| {
        let options = settings(json!({"seed": seed, "max_tokens": 12, "logprobs": 1}));
        model.generate(Request::new("The lamp").settings(options)).unwrap().choices
    };
    let (cpu, shared) = (load(Device::Cpu).unwrap(), load(Device::CudaEmulated).unwrap());
    std::thread::scope(|scope| {
        for seed in 0..3 {
            let (cpu, shared) = (&cpu, &shared);
            scope.spawn(move || assert_eq!(generate(shared, seed), generate(cpu, seed)));
        }
    });
}
