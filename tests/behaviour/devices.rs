//! The code for GPUs, on candle's CPU device, against our own kernels.

use crate::support::inside::PlainStrategy;
use nextok::internal::backend::candle::{Accelerator, explain};
use nextok::internal::decode::Plan;
use nextok::internal::engine::{Engine, EngineOptions};
use nextok::internal::runtime::Runtime;
use nextok::internal::runtime::processor::Processor;
use nextok::internal::score::Damage;
use nextok::{Choice, Device, ErrorKind, Kv, LoadOptions, Weights};
use serde_json::{Value, json};

use crate::support::fake::endings;
use crate::support::fake::run_together;
use crate::support::folder::Folder;
use crate::support::inside::Inside;
use crate::support::program::run;
use crate::support::sequence::Sequence;
use crate::support::{
    WITH_A_STATE, assert_close, assert_mentions, best_isa, fixture, last_logits, load, settings, tiny,
};

const DEVICES: &[Device] = &[
    Device::Cpu,
    Device::CandleCpu,
    #[cfg(feature = "cuda-emulated")]
    Device::CudaEmulated,
];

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
    ["tiny-gpt2", "tiny-qwen3", "tiny-phi3", "tiny-gemma4", "multimodal-gemma4"]
        .into_iter()
        .chain(WITH_A_STATE)
        .for_each(check_mixed_rows);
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
    let cache = &runtime.network.shape().cache;
    // Under a window or with a state, each of the three beams needs room for the prompt.
    let fewest_blocks = if cache.groups.can_be_cut_anywhere() { 7 } else { 3 * cache.groups.blocks_for(67) };
    for (step_tokens, blocks) in [(512, 999), (17, 999), (40, fewest_blocks)] {
        let got = generate(
            &runtime,
            EngineOptions { step_tokens, cache_bytes: blocks * cache.bytes_per_block(), ..Default::default() },
            &rows,
        );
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

/// Runs prompts together on `engine`, and gives the tokens of each, or its error.
fn outcomes(runtime: &Runtime, engine: &mut Engine, prompts: &[Vec<u32>]) -> Vec<Result<Vec<u32>, String>> {
    let options = settings(json!({"temperature": 0, "max_tokens": 3, "ignore_eos": true, "draft": "off"}));
    for prompt in prompts {
        let plan = Plan::new(&runtime.language, prompt.clone(), &[&options]).unwrap();
        engine.submit(0, plan.plain_strategy()).unwrap();
    }
    let mut finished = std::collections::BTreeMap::new();
    while engine.requests() > 0 {
        for (id, outcome) in endings(engine) {
            finished.insert(id, outcome.map(|done| done.choices[0].token_ids.clone()).map_err(|why| why.to_string()));
        }
    }
    finished.into_values().collect()
}

#[test]
fn a_request_that_gives_nan_fails_alone() {
    // Only the token at position 64, the first of the third block, has an infinite embedding.
    let folder = Folder::copy_of("tiny-gpt2");
    folder.edit_tensors(|tensors| tensors.get_mut("transformer.wpe.weight").unwrap().1[64 * 48] = f32::INFINITY);
    // The first shares its tokens with the failing prompt, and the others are given the blocks that it leaves.
    let healthy = [tokens(40, 0), tokens(3, 1), tokens(35, 2), tokens(1, 3), tokens(2, 4)];
    for &device in DEVICES {
        for (weights, kv) in [(Weights::F32, Kv::F32), (Weights::Q8, Kv::F16), (Weights::Q4, Kv::Auto)] {
            let options = LoadOptions::default().device(device).weights(weights).kv(kv);
            let runtime = load(folder.path(), options, best_isa());
            let expected = outcomes(&runtime, &mut runtime.engine(), &healthy);
            assert!(expected.iter().all(Result::is_ok));
            for length in [65, 66, 70, 100] {
                let mut engine = runtime.engine();
                let first = outcomes(&runtime, &mut engine, &[tokens(length, 0), healthy[1].clone()]);
                assert_mentions(first[0].as_ref().unwrap_err(), &["NaN"]);
                assert_eq!(first[1], expected[1]);
                assert_eq!(outcomes(&runtime, &mut engine, &healthy), expected, "{device:?}, {weights:?}, {length}");
            }
        }
    }
}

/// The failing prompt's states are full of NaN, and the others then keep their keys and values in those blocks.
#[test]
fn a_state_that_has_become_nan_harms_no_later_request() {
    let folder = Folder::copy_of("tiny-qwen35");
    folder.edit_tensors(|tensors| tensors.get_mut("model.embed_tokens.weight").unwrap().1[330 * 24] = f32::INFINITY);
    let healthy = [tokens(20, 0), tokens(3, 1), tokens(1, 3), tokens(2, 4)];
    for device in [Device::Cpu, Device::CandleCpu] {
        let runtime = load(folder.path(), LoadOptions::default().device(device), best_isa());
        let expected = outcomes(&runtime, &mut runtime.engine(), &healthy);
        let mut engine = runtime.engine();
        assert!(outcomes(&runtime, &mut engine, &vec![vec![330; 5]; 6]).iter().all(Result::is_err));
        assert!(
            expected.iter().all(Result::is_ok) && outcomes(&runtime, &mut engine, &healthy) == expected,
            "{device:?}"
        );
    }
}

#[test]
fn candle_keeps_a_state_in_f32_and_says_so() {
    let options = LoadOptions::default().device(Device::CandleCpu).kv(Kv::F16);
    let runtime = load(&fixture("tiny-lfm2"), options, best_isa());
    assert_mentions(&runtime.checkpoint.warnings[0], &["running state", "f32"]);
    let exact = load(&fixture("tiny-lfm2"), LoadOptions::default(), best_isa());
    assert_close(&last_logits(&runtime, &tokens(9, 0)), &last_logits(&exact, &tokens(9, 0)), 1e-4);
}

#[test]
fn a_nan_never_reaches_the_tokens_before_it() {
    // If it did, they would carry it into blocks that the prefix cache gives to other requests.
    let folder = Folder::copy_of("tiny-gpt2");
    folder.edit_tensors(|tensors| tensors.get_mut("transformer.wpe.weight").unwrap().1[32 * 48] = f32::INFINITY);
    for &device in DEVICES {
        let runtime = load(folder.path(), LoadOptions::default().device(device), best_isa());
        let expected = last_logits(&runtime, &tokens(32, 0));
        for length in 33..40 {
            let mut sequence = Sequence::new(&runtime.network.shape().cache.groups);
            let step = sequence.step(&tokens(length, 0), length as usize - 31);
            let logits = runtime.network.clone().start(usize::MAX)(&step).unwrap();
            let (before, after) = (*logits).as_ref().split_at(expected.len());
            assert_close(before, &expected, 1e-4);
            assert!(after.iter().all(|logit| logit.is_nan()), "{device:?}, {length}");
        }
    }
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
    let narrow =
        Runtime::load_onto(folder.path().to_str().unwrap(), &options, best_isa(), Processor::Candle(gpu_like)).unwrap();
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
fn each_width_does_a_known_share_of_the_damage_that_it_does_on_the_cpu() {
    let damage = |device: &str, weights: &str| {
        let folder = Folder::empty();
        folder.write("text", "The lighthouse keeper found a letter under the lamp. It had no name on it. ".repeat(2));
        let arguments =
            format!("score text --json --device {device} --weights {weights} --against f32 --against-device cpu");
        folder.run(&arguments).json()["kl"].as_f64().unwrap()
    };
    // candle's path keeps the head in f16, which spares it most of the damage that the integer formats do on the CPU.
    for (weights, share) in [("f16", 1.0), ("bf16", 0.8), ("q8", 0.15), ("q4", 0.19)] {
        let (got, cpus) = (damage("candle-cpu", weights), damage("cpu", weights));
        assert!((share / 1.3..share * 1.3).contains(&(got / cpus)), "{weights}: {got}, where the CPU has {cpus}");
    }
}

#[test]
fn the_memory_check_counts_weights_as_the_device_holds_them() {
    let (folder, parameters) = (fixture("tiny-gpt2"), tiny().network.shape().parameters);
    let fits = |mut accelerator: Accelerator, weights: Weights, bytes: usize| {
        accelerator.memory = Some(bytes);
        let options = LoadOptions::default().weights(weights);
        let outcome =
            Runtime::load_onto(folder.to_str().unwrap(), &options, best_isa(), Processor::Candle(accelerator));
        outcome.inspect_err(|why| assert_eq!(why.kind(), ErrorKind::Memory)).is_ok()
    };
    // Like an NVIDIA GPU before Ampere, this device holds f16 as it is and widens bf16.
    let old_gpu = Accelerator::cpu_with_f16_arithmetic;
    assert!(fits(old_gpu(), Weights::F16, 2 * parameters));
    assert!(!fits(old_gpu(), Weights::Bf16, 3 * parameters) && fits(old_gpu(), Weights::Bf16, 4 * parameters));
    // Q4_1 takes five bits for a weight, and the table of tokens stays in f16.
    let table = 331 * 48;
    let at_q4 = 2 * table + (parameters - table) * 5 / 8;
    assert!(fits(old_gpu(), Weights::Q4, at_q4) && !fits(old_gpu(), Weights::Q4, at_q4 - 32));
}

#[test]
fn results_name_the_device() {
    assert_eq!(run("generate a -n 2 --json --device Candle-CPU").json()["device"], "candle-cpu");
    assert_mentions(run("generate a -n 2 --device candle-cpu").stderr, &["candle-cpu: read 1 token"]);
    assert_mentions(run("bench -p 4 -n 2 -r 1 --device candle-cpu").ok(), &["on candle's CPU device", "GFLOP/s"]);
}

#[test]
#[cfg(not(any(feature = "cuda", feature = "metal")))]
fn a_device_that_was_not_compiled_in_says_how_to_build_it() {
    for device in ["cuda:1", "cuda-native", "cuda-native:2", "candle-cuda", "Candle-CUDA:1"] {
        run(&format!("generate a --device {device}")).fails(1, &["--features cuda'"]);
    }
    #[cfg(not(feature = "cuda-emulated"))]
    run("generate a --device cuda-emulated").fails(1, &["--features cuda-emulated"]);
    run("generate a --device cuda-emulated:0").fails(2, &["cuda-native"]);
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
