//! Whole models give the bits that are stored for the CPU, or those that it computes beside them.

use nextok::internal::engine::EngineOptions;
use nextok::internal::runtime::Runtime;
use nextok::{Choice, Device, Kv, LoadOptions, Weights};
use serde_json::json;

use super::{emulated, on, plan};
use crate::bit_identity::{FAMILIES, STORED, STORED_FOR_LATER_FAMILIES, all_logits, digest, tokens, widths};
use crate::support::fake::run_together;
use crate::support::folder::Folder;
use crate::support::inside::Inside;
use crate::support::{WITHOUT_A_STATE, best_isa, bits, fixture, last_logits, load};
use crate::wide_models;

/// Steps of these sizes take the kernels for lone rows, for small tiles and for large ones.
const STEP_TOKENS: [usize; 3] = [5, 19, 512];

/// The logits that the digests are made of, from steps that also have another sequence.
fn scored(name: &str, weights: Weights, step_tokens: usize) -> Vec<u32> {
    let options = EngineOptions { step_tokens, step_logits: 512, ..EngineOptions::default() };
    all_logits(&emulated(&fixture(name), weights), options, &[tokens(70, 0), tokens(3, 1)]).remove(0)
}

#[test]
fn gpt2_and_qwen_give_the_stored_bits_in_steps_of_any_size() {
    for (weights, (_, stored)) in widths().zip(STORED) {
        for step_tokens in [1].into_iter().chain(STEP_TOKENS) {
            let got = FAMILIES.map(|name| digest(bytemuck::cast_slice(&scored(name, weights, step_tokens))));
            assert_eq!(got, stored, "{weights:?} in steps of {step_tokens}");
        }
    }
}

/// The sizes of steps take turns, so each family meets each of them, and so does each width.
#[test]
fn every_later_family_gives_its_stored_bits() {
    let mut sizes = STEP_TOKENS.into_iter().cycle();
    for (name, stored) in WITHOUT_A_STATE.into_iter().zip(STORED_FOR_LATER_FAMILIES) {
        let logits = widths().zip(&mut sizes).flat_map(|(weights, step_tokens)| scored(name, weights, step_tokens));
        assert_eq!(digest(bytemuck::cast_slice(&logits.collect::<Vec<_>>())), stored, "{name}");
    }
}

#[test]
fn long_sums_and_long_contexts_give_the_stored_bits() {
    let models = wide_models::models();
    for (weights, stored) in wide_models::STORED {
        let got =
            models.each_ref().map(|(folder, tokens)| wide_models::digest(&emulated(folder.path(), weights), tokens));
        assert_eq!(got, stored, "{weights:?}");
    }
    let folder = wide_models::windowed_model();
    for (weights, stored) in wide_models::STORED_UNDER_A_WINDOW {
        assert_eq!(wide_models::digest(&emulated(folder.path(), weights), &wide_models::tokens(300)), stored);
    }
}

/// The prompts end just before a block does, so that forks copy a block and then start new ones.
fn mixed_batch(runtime: &Runtime) -> Vec<Vec<Choice>> {
    let plans = [
        plan(runtime, tokens(30, 0), json!({"beams": 3, "samples": 3, "max_tokens": 5, "logprobs": 0})),
        plan(runtime, tokens(2, 1), json!({"seed": 1, "samples": 6, "max_tokens": 2, "logprobs": 1})),
        plan(runtime, tokens(3, 2), json!({"seed": 2, "top_k": 9, "repetition_penalty": 1.3, "max_tokens": 8})),
    ];
    run_together(&mut runtime.engine(), &plans).into_iter().map(|(choices, _)| choices).collect()
}

#[test]
fn batches_and_beams_give_the_cpus_results_in_every_family_at_every_width() {
    let without_stored_bits = ["odd-gpt2", "tiny-llama", "odd-llama", "tiny-qwen2"];
    for name in FAMILIES.into_iter().chain(without_stored_bits).chain(WITHOUT_A_STATE) {
        for weights in widths() {
            let expected = mixed_batch(&on(Device::Cpu, &fixture(name), weights));
            assert_eq!(mixed_batch(&emulated(&fixture(name), weights)), expected, "{name} at {weights:?}");
        }
    }
}

#[test]
fn either_cache_goes_with_either_kind_of_weights() {
    // These keys and values lie beyond the range of f16.
    let folder = Folder::copy_of("tiny-gpt2");
    folder.edit_tensors(|tensors| {
        let bias = &mut tensors.get_mut("transformer.h.1.attn.c_attn.bias").unwrap().1;
        [50, 100].into_iter().zip([1e5, -1e5]).for_each(|(output, value)| bias[output] = value);
    });
    for (weights, kv) in [(Weights::F32, Kv::F16), (Weights::Q8, Kv::F32)] {
        let [expected, got] = [Device::Cpu, Device::CudaEmulated].map(|device| {
            let options = LoadOptions::default().device(device).weights(weights).kv(kv);
            last_logits(&load(folder.path(), options, best_isa()), &tokens(40, 0))
        });
        assert!(got.iter().all(|logit| logit.is_finite()) && bits(&got) == bits(&expected), "{weights:?}");
    }
}
