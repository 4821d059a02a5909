//! The code for GPUs, on candle's CPU device, against our own kernels.

use nextok::internal::api::runtime::Runtime;
use nextok::internal::backend::candle::{Accelerator, explain};
use nextok::internal::decode::Plan;
use nextok::internal::engine::{Engine, EngineOptions};
use nextok::internal::kv::BLOCK_TOKENS;
use nextok::internal::score::Damage;
use nextok::{Choice, Device, ErrorKind, LoadOptions, Weights};
use serde_json::{Value, json};

use crate::support::fake::run_together;
use crate::support::folder::Folder;
use crate::support::program::run;
use crate::support::{assert_close, assert_mentions, best_isa, fixture, last_logits, load, settings, tiny};

fn on_candle(folder: &std::path::Path, weights: Weights) -> Runtime {
    load(folder, LoadOptions::default().device(Device::CandleCpu).weights(weights), best_isa())
}

fn tokens(count: u32, salt: u32) -> Vec<u32> {
    (0..count).map(|index| (index * 13 + salt * 31) % 331).collect()
}

fn generate(runtime: &Runtime, options: EngineOptions, rows: &[(Vec<u32>, Value)]) -> Vec<Choice> {
    let plan = |(prompt, options): &(Vec<u32>, Value)| {
        Plan::new(&runtime.language, prompt.clone(), &[&settings(options.clone())]).unwrap()
    };
    let mut engine = Engine::new(&runtime.network, &runtime.cpu, options);
    run_together(&mut engine, &Vec::from_iter(rows.iter().map(plan))).into_iter().flat_map(|done| done.0).collect()
}

#[test]
fn uneven_rows_forks_and_evictions_give_the_cpus_answers() {
    ["tiny-gpt2", "tiny-qwen3"].into_iter().for_each(check_mixed_rows);
}

fn check_mixed_rows(name: &str) {
    let rows = [
        (tokens(70, 0), json!({"seed": 5, "max_tokens": 8, "logprobs": 0})),
        (tokens(2, 1), json!({"temperature": 0, "max_tokens": 35, "logprobs": 0})),
        (tokens(60, 0), json!({"beams": 3, "samples": 3, "max_tokens": 8, "logprobs": 0})),
        (tokens(30, 2), json!({"seed": 1, "samples": 3, "max_tokens": 6, "logprobs": 0})),
        (tokens(30, 3), json!({"temperature": 0, "max_tokens": 4, "logprobs": 0})),
    ];
    let expected = generate(&load(&fixture(name), LoadOptions::default(), best_isa()), Default::default(), &rows);
    let runtime = on_candle(&fixture(name), Weights::Auto);
    let block = BLOCK_TOKENS * runtime.network.shape().attention.cache_bytes_per_token();
    for (step_tokens, blocks) in [(512, 99), (17, 99), (40, 7)] {
        let got =
            generate(&runtime, EngineOptions { step_tokens, cache_bytes: blocks * block, ..Default::default() }, &rows);
        assert_eq!(got.len(), expected.len());
        for (got, expected) in got.iter().zip(&expected) {
            assert_eq!(got.token_ids, expected.token_ids);
            let logprobs =
                |choice: &Choice| Vec::from_iter(choice.logprobs.iter().flatten().map(|token| token.logprob));
            assert_close(&logprobs(got), &logprobs(expected), 1e-4);
        }
    }
}

#[test]
fn the_winner_picked_on_the_device_is_the_lowest_of_a_tie_and_never_hides_a_nan() {
    let rows = [1, 2].map(|salt| (tokens(5, salt), json!({"temperature": 0, "max_tokens": 5})));
    let (folder, expected) = (Folder::copy_of("tiny-gpt2"), generate(&tiny(), Default::default(), &rows));
    assert_eq!(generate(&on_candle(folder.path(), Weights::F32), Default::default(), &rows), expected);

    // The last norm gives a constant, and three tokens have the same vector along it.
    folder.edit_tensors(|tensors| {
        tensors.get_mut("transformer.ln_f.weight").unwrap().1.fill(0.0);
        tensors.get_mut("transformer.ln_f.bias").unwrap().1.fill(1.0);
        [200, 9, 330]
            .iter()
            .for_each(|id| tensors.get_mut("transformer.wte.weight").unwrap().1[id * 48..][..48].fill(1.0));
    });
    assert_eq!(generate(&on_candle(folder.path(), Weights::F32), Default::default(), &rows)[0].token_ids, [9; 5]);

    folder.edit_tensors(|tensors| tensors.get_mut("transformer.wte.weight").unwrap().1[300 * 48] = f32::NAN);
    folder.run("generate a -m . --greedy --device candle-cpu").fails(1, &["NaN"]);
}

#[test]
fn f16_arithmetic_survives_huge_activations_and_logits_near_minus_100() {
    let folder = Folder::copy_of("tiny-gpt2");
    folder.edit_tensors(|tensors| {
        let mut values = |name: &str, edit: &dyn Fn(&mut [f32])| edit(&mut tensors.get_mut(name).unwrap().1);
        values("transformer.wpe.weight", &|wpe| wpe[3] = 3000.0);
        values("transformer.wte.weight", &|wte| wte.iter_mut().step_by(48).for_each(|x| *x = *x / 100.0 - 0.5));
        values("transformer.ln_f.bias", &|bias| bias[0] = 200.0);
    });
    let (options, gpu_like) = (LoadOptions::default().weights(Weights::F16), Accelerator::cpu_with_f16_arithmetic());
    let narrow = Runtime::load_onto(folder.path().to_str().unwrap(), &options, best_isa(), Some(gpu_like)).unwrap();
    for length in [1, 2, 40] {
        let [expected, got] =
            [&folder.load().unwrap(), &narrow].map(|runtime| last_logits(runtime, &tokens(length, 0)));
        assert!(expected.iter().all(|logit| (-120.0..-80.0).contains(logit)));
        // Without the centre, rounding these logits to f16 would alone give 0.00016.
        assert!(Damage::between(best_isa(), &expected, &got).kl < 0.00002);
        assert_ne!(got, last_logits(&on_candle(folder.path(), Weights::F16), &tokens(length, 0)));
    }
}

#[test]
fn each_width_does_about_the_damage_that_it_does_on_the_cpu() {
    let damage = |device: &str, weights: &str| {
        let folder = Folder::empty();
        folder.write("text", "The lighthouse keeper found a letter under the lamp. It had no name on it. ".repeat(2));
        let arguments =
            format!("score text --json --device {device} --weights {weights} --against f32 --against-device cpu");
        folder.run(&arguments).json()["kl"].as_f64().unwrap()
    };
    for weights in ["f16", "bf16", "q8", "q4"] {
        let (got, cpus) = (damage("candle-cpu", weights), damage("cpu", weights));
        assert!(got > cpus / 100.0 && got < 2.0 * cpus, "{weights}: {got}, where the CPU has {cpus}");
    }
}

#[test]
fn results_name_the_device() {
    assert_eq!(run("generate a -n 2 --json --device Candle-CPU").json()["device"], "candle-cpu");
    assert_mentions(run("generate a -n 2 --device candle-cpu").stderr, &["candle-cpu: prefill"]);
    assert_mentions(run("bench -p 4 -n 2 -r 1 --device candle-cpu").ok(), &["on candle's CPU device", "GFLOP/s"]);
}

#[test]
#[cfg(not(any(feature = "cuda", feature = "metal")))]
fn a_device_that_was_not_compiled_in_says_how_to_build_it() {
    run("generate a --device cuda:1").fails(1, &["--features cuda"]);
    run("generate a --device metal").fails(1, &["--features metal"]);
    run("generate a --device cuda:x").fails(2, &["cuda:N"]);
    assert!(run("generate a -n 1").stderr.starts_with("cpu: "));
}

#[test]
fn running_out_of_memory_says_what_to_try() {
    let said = |message: &str| explain(candle_core::Error::Msg(message.into()));
    for message in
        [r#"DriverError(CUDA_ERROR_OUT_OF_MEMORY, "out of memory")"#, "Failed to create metal resource: Buffer"]
    {
        assert_eq!(said(message).kind(), ErrorKind::Memory);
        assert_mentions(said(message), &["out of memory", "weights", "cache_size"]);
    }
    assert_eq!(said("DriverError(CUDA_ERROR_LAUNCH_FAILED)\nbacktrace").to_string().lines().count(), 1);
}
