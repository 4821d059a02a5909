//! The tiny checkpoints give the answers of transformers.

use nextok::internal::api::inside::model_of;
use nextok::{Device, LoadOptions, Model};
use serde_json::Value;

use crate::support::answers::{Answers, recorded};
use crate::support::{LATER_FAMILIES, assert_close, best_isa, fixture, last_logits, load};

const CHECKPOINTS: [&str; 6] = ["tiny-gpt2", "odd-gpt2", "tiny-llama", "odd-llama", "tiny-qwen2", "tiny-qwen3"];
const TOLERANCE: f64 = 1e-4;

fn everywhere() -> impl Iterator<Item = (&'static str, LoadOptions)> {
    let names = CHECKPOINTS.into_iter().chain(LATER_FAMILIES);
    names.flat_map(|name| [Device::Cpu, Device::CandleCpu].map(|device| (name, LoadOptions::default().device(device))))
}

#[test]
fn logits_match() {
    for (name, options) in everywhere() {
        println!("{name} with {options:?}");
        let runtime = load(&fixture(name), options, best_isa());
        for case in recorded::<Value>(name)["cases"].as_array().unwrap() {
            let tokens: Vec<u32> = serde_json::from_value(case["tokens"].clone()).unwrap();
            let expected: Vec<f64> = serde_json::from_value(case["logits"].clone()).unwrap();
            assert_close(&last_logits(&runtime, &tokens), &expected, TOLERANCE);
        }
    }
}

#[test]
fn greedy_decoding_penalties_and_beams_match() {
    for (name, options) in everywhere() {
        recorded::<Answers>(name)
            .check_searches(&Model::load_with(fixture(name).to_str().unwrap(), &options).unwrap(), TOLERANCE);
    }
}

#[test]
fn sliding_window_perplexities_match() {
    for (name, options) in everywhere() {
        recorded::<Answers>(name).check_perplexities(&model_of(load(&fixture(name), options, best_isa())));
    }
}

#[test]
fn chat_templates_give_the_same_tokens() {
    for name in &CHECKPOINTS[2..] {
        recorded::<Answers>(name).check_chats(&load(&fixture(name), LoadOptions::default(), best_isa()));
    }
}
