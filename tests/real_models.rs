//! Real models against transformers. These download 3.5 GB, so they run only when asked:
//!
//! ```text
//! cargo test --release --test real_models -- --ignored
//! ```
//!
//! GPT-2 and DistilGPT-2 are required. A test of another model says that it did not run if the hub refuses that model.

#[path = "behaviour/support/answers.rs"]
mod answers;
#[path = "behaviour/support/transplant.rs"]
mod transplant;

use std::io::Write;

use answers::{Answers, recorded};
use nextok::internal::api::inside::{model_of, runtime_of};
use nextok::internal::backend::candle::Accelerator;
use nextok::internal::bench::{Case, Limits, Repeats};
use nextok::internal::checkpoint::HubAccess;
use nextok::internal::kernels::simd::Isa;
use nextok::internal::runtime::Runtime;
use nextok::internal::runtime::load::open_checkpoint;
use nextok::internal::runtime::processor::Processor;
use nextok::internal::score::Windows;
use nextok::{Device, ErrorKind, FinishReason, LoadOptions, Message, Model, Request, Settings, Weights};
use serde_json::{Value, json};

const SMOL: &str = "smollm2-135m-instruct";

fn settings(json: Value) -> Settings {
    serde_json::from_value(json).unwrap()
}

/// Downloads a model that the hub may not serve. Any failure but a refusal fails the test.
fn is_served(name: &str) -> bool {
    let Err(why) = open_checkpoint(name, &LoadOptions::default(), HubAccess::IfNotCached) else { return true };
    let is_refusal = ["(401)", "(403)", "(404)"].iter().any(|status| why.to_string().contains(status));
    assert!(why.kind() == ErrorKind::Hub && is_refusal, "{why}");
    // The harness hides what `eprintln` prints in a test that passes.
    writeln!(std::io::stderr(), "\n*** NOT RUN for {name}, which the hub refuses: {why}").ok();
    false
}

fn check_against_transformers(name: &str, devices: &[Device]) {
    // GPT-2's logits lie near -100, where f32 has steps of 8e-6, and transformers rounds as often as we do. Pythia's lie
    // near 840, where the steps are eight times as large, and the head's sum alone is off by 0.0012.
    let tolerance = if name.starts_with("pythia") { 4e-3 } else { 1e-3 };
    for &device in devices {
        let (answers, options) = (recorded::<Answers>(name), LoadOptions::default().device(device));
        answers.check_searches(&Model::load_with(name, &options).unwrap(), tolerance);
        answers.check_perplexities(&Model::load_with(name, &options).unwrap());
    }
}

#[test]
#[ignore = "downloads models"]
fn gpt2_matches_transformers() {
    check_against_transformers("gpt2", &[Device::Cpu, Device::CandleCpu]);
    check_against_transformers("distilgpt2", &[Device::Cpu]);
}

#[test]
#[ignore = "downloads models"]
fn smollm2_matches_transformers() {
    for (name, devices) in [(SMOL, &[Device::Cpu, Device::CandleCpu][..]), ("smollm2-360m-instruct", &[Device::Cpu])] {
        if is_served(name) {
            check_against_transformers(name, devices);
        }
    }
}

#[test]
#[ignore = "downloads models"]
fn pythia_gpt_neo_and_granite_match_transformers() {
    for name in ["pythia-160m", "gpt-neo-125m", "granite-4.0-350m"].into_iter().filter(|name| is_served(name)) {
        check_against_transformers(name, &[Device::Cpu]);
    }
}

/// OPT and StarCoder can express GPT-2, so its weights and its answers stand in for theirs.
#[test]
#[ignore = "downloads models"]
fn distilgpt2_gives_its_answers_when_saved_as_opt_and_as_starcoder() {
    let original = open_checkpoint("distilgpt2", &LoadOptions::default(), HubAccess::IfNotCached).unwrap();
    for save_as in [transplant::as_opt, transplant::as_starcoder] {
        let folder = tempfile::tempdir().unwrap();
        save_as(&original.place().folder, folder.path()).unwrap();
        let (answers, name) = (recorded::<Answers>("distilgpt2"), folder.path().to_str().unwrap());
        let options = LoadOptions::default().device(Device::Cpu).packed_copies(false);
        answers.check_searches(&Model::load_with(name, &options).unwrap(), 1e-3);
        answers.check_perplexities(&Model::load_with(name, &options).unwrap());
    }
}

#[test]
#[ignore = "downloads models"]
fn one_seed_gives_one_result_on_every_instruction_set_and_thread_count() {
    let options = settings(json!({"seed": 7, "max_tokens": 6, "logprobs": 3}));
    for weights in [Weights::F32, Weights::F16, Weights::Q8, Weights::Q4] {
        let run = |(isa, threads)| {
            let runtime =
                Runtime::load_on("distilgpt2", &LoadOptions::default().threads(threads).weights(weights), isa).unwrap();
            let request = Request::new("The lighthouse keeper found a letter").settings(options.clone());
            model_of(runtime).generate(request).unwrap().choices
        };
        let results: Vec<_> = Isa::available().into_iter().zip(1..).map(run).collect();
        assert!(results.iter().all(|choices| choices == &results[0]), "{weights:?}");
    }
}

#[test]
#[ignore = "downloads models"]
#[cfg(feature = "cuda-emulated")]
fn our_cuda_kernels_give_distilgpt2_the_cpus_tokens_and_log_probabilities() {
    // The first comes back as whole rows of logits, and the second as candidates.
    let requests =
        [json!({"seed": 7, "max_tokens": 3, "logprobs": 20}), json!({"seed": 7, "max_tokens": 3, "top_k": 40})];
    for weights in [Weights::F32, Weights::F16, Weights::Bf16, Weights::Q8, Weights::Q4] {
        let [expected, got] = [Device::Cpu, Device::CudaEmulated].map(|device| {
            let model =
                Model::load_with("distilgpt2", &LoadOptions::default().device(device).weights(weights)).unwrap();
            let prompt = || Request::new("The lighthouse keeper found a letter under the lamp");
            requests.clone().map(|options| model.generate(prompt().settings(settings(options))).unwrap().choices)
        });
        assert_eq!(got, expected, "{weights:?}");
        assert_eq!(got[0][0].token_ids.len(), 3);
    }
}

#[test]
#[ignore = "downloads models"]
fn narrow_weights_stay_within_their_limits() {
    let exact = Model::load_with("gpt2", &LoadOptions::default().device(Device::Cpu)).unwrap();
    let windows = Windows::new(&exact, &recorded::<Answers>("gpt2").text, Default::default()).unwrap();
    let check = |weights, processor, limit| {
        let options = LoadOptions::default().weights(weights);
        let model = model_of(Runtime::load_onto("gpt2", &options, runtime_of(&exact).cpu.isa, processor).unwrap());
        let damage = windows.score(&model, Some(&exact), &mut |_| ()).unwrap().damage.unwrap();
        assert!(damage.kl <= limit, "{weights:?} on {}: {damage:?}", model.device_name());
    };
    for (weights, limit) in
        [(Weights::F16, 0.000125), (Weights::Bf16, 0.006), (Weights::Q8, 0.0025), (Weights::Q4, 0.1)]
    {
        check(weights, Processor::Cpu, limit);
        check(weights, Processor::Candle(Accelerator::cpu()), limit);
    }
    check(Weights::F16, Processor::Candle(Accelerator::cpu_with_f16_arithmetic()), 0.001);
}

/// These are counts, so they hold on a machine with fewer cores than threads.
#[test]
#[ignore = "downloads models"]
fn a_decoding_step_takes_few_parallel_calls_and_keeps_many_threads_busy() {
    let case = Case { depth: 512, prompt_tokens: 1, decode_steps: 2, batch: 1, beams: 1, kv_cache: true };
    let repeats = Repeats { count: 1, is_profiled: true, give_up: || false };
    let limits = Limits { gb_per_s: 1.0, gflop_per_s: 1.0, gop_per_s: 1.0 };
    for (name, layers) in [("gpt2", 12), (SMOL, 30)].into_iter().filter(|&(name, _)| name != SMOL || is_served(name)) {
        for (threads, least_balance) in [(8, 0.8), (16, 0.7)] {
            let options = LoadOptions::default().device(Device::Cpu).weights(Weights::Q8).threads(threads);
            let outcome = case.run(&Model::load_with(name, &options).unwrap(), &Settings::default(), repeats, limits);
            let counts = outcome.unwrap().measurement.profiled.unwrap();
            let (calls, balance) = (counts.parallel_calls.unwrap(), counts.decode_balance.unwrap());
            // The head takes one call more.
            assert!(calls <= 5 * layers + 1, "{name} makes {calls} calls on {threads} threads");
            assert!(balance >= least_balance, "{name} has a balance of {balance} on {threads} threads");
        }
    }
}

#[test]
#[ignore = "downloads models"]
fn the_context_ends_at_1024_tokens() {
    let model = Model::load("gpt2").unwrap();
    let request =
        |tokens| Request::new(" the".repeat(tokens)).settings(settings(json!({"max_tokens": 50, "ignore_eos": true})));
    let choice = model.generate(request(1020)).unwrap().choices.remove(0);
    assert_eq!((choice.token_ids.len(), choice.finish_reason), (5, FinishReason::Context));
    let refusal = model.generate(request(1025)).unwrap_err().to_string();
    assert!(refusal.contains("1025") && refusal.contains("1024"), "{refusal}");
}

#[test]
#[ignore = "downloads models"]
fn gpt2_accepts_most_guesses_of_its_copy_and_some_of_distilgpt2() {
    let model = Model::load_with("gpt2", &LoadOptions::default().draft_model("distilgpt2")).unwrap();
    let [off, by_copy, by_draft_model] = ["off", "self", "auto"].map(|draft| {
        let options = json!({"seed": 1, "max_tokens": 128, "ignore_eos": true, "logprobs": 2, "draft": draft});
        model.generate(Request::new("The lighthouse keeper found").settings(settings(options))).unwrap()
    });
    assert_eq!([&by_copy.choices, &by_draft_model.choices], [&off.choices; 2]);
    assert!(10 * by_copy.timings.accepted_tokens > 6 * by_copy.timings.drafted_tokens, "{:?}", by_copy.timings);
    assert!(by_draft_model.timings.accepted_tokens > 0, "{:?}", by_draft_model.timings);
}

#[test]
#[ignore = "downloads models"]
fn a_chat_model_copies_a_passage_with_the_same_bits_in_fewer_steps() {
    if !is_served(SMOL) {
        return;
    }
    let answers: Answers = recorded(SMOL);
    answers.check_chats(&Runtime::load(SMOL, &LoadOptions::default()).unwrap());
    let model = Model::load(SMOL).unwrap();
    let [off, auto] = ["off", "auto"].map(|draft| {
        let request = Request::chat([Message::user(format!("Repeat this exactly:\n{}", answers.text))]);
        model
            .generate(
                request.settings(settings(json!({"temperature": 0, "max_tokens": 60, "logprobs": 1, "draft": draft}))),
            )
            .unwrap()
    });
    assert_eq!(off.choices, auto.choices);
    assert!(2 * auto.timings.decode_steps < off.timings.decode_steps, "{:?}", auto.timings);
}

#[test]
#[ignore = "downloads models"]
fn dry_gets_greedy_gpt2_out_of_its_loop() {
    let model = Model::load_with("gpt2", &LoadOptions::default().device(Device::Cpu)).unwrap();
    let generate = |mut options: serde_json::Value| {
        options["temperature"] = json!(0);
        options["max_tokens"] = json!(120);
        model
            .generate(Request::new("The lighthouse keeper found").settings(settings(options)))
            .unwrap()
            .choices
            .remove(0)
    };
    let repeated_runs = |options| {
        let tokens = generate(options).token_ids;
        assert_eq!(tokens.len(), 120);
        tokens.windows(12).len() - std::collections::BTreeSet::from_iter(tokens.windows(12)).len()
    };
    assert!(repeated_runs(json!({})) > 60);
    assert_eq!(repeated_runs(json!({"dry_multiplier": 0.8, "dry_sequence_breakers": []})), 0);

    // What llama.cpp's DRY sampler makes of transformers' logits. Line ends are breakers, so a paragraph's opening may recur.
    let expected = " the lighthouse in the woods, and he was able to find the lighthouse keeper. He then went to the lighthouse \
        and found the lighthouse keeper, and he found the lighthouse keeper.\n\n\
        The lighthouse keeper was able to locate the lighthouse keeper by using the lighthouse's lights. The lighthouse keeper \
        then went to the lighthouse, and found the lighthouse keeper.\n\n\
        The lighthouse keeper then went to the lights, and found the lighthouse keeper and the lighthouse keeper.\n\n\
        The lighthouse keeper then went back to the lighthouse, and discovered the lighthouse keeper.\n\n\
        The lighthouse keeper then went back, and found the";
    assert_eq!(generate(json!({"dry_multiplier": 0.8})).text, expected);
}
