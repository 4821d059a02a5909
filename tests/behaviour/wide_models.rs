//! Stored bits for models in which a sum crosses several stretches of slabs, and attention reads several blocks.
//!
//! A stretch holds up to 768 inputs. These models sum 768, 800 and 1,568, so any other length of stretch splits at
//! least one of those sums differently.

use nextok::internal::runtime::Runtime;
use nextok::{LoadOptions, Weights};
use serde_json::Value;

use crate::support::baseline::load_baseline;
use crate::support::folder::Folder;
use crate::support::sequence::Sequence;
use crate::support::{assert_close, best_isa, every_isa, last_logits, load, seeded_model};

pub fn tokens(count: u32) -> Vec<u32> {
    (0..count).map(|index| (index * index * 7 + index) % 331).collect()
}

/// A digest of the logits of a prompt's last seven tokens, and then of one more token that is decoded alone.
pub fn digest(runtime: &Runtime, tokens: &[u32]) -> String {
    let (mut forward, mut hasher) = (runtime.network.clone().start(usize::MAX), blake3::Hasher::new());
    let mut sequence = Sequence::new(&runtime.network.shape().cache.groups);
    let (prompt, last) = tokens.split_at(tokens.len() - 1);
    for (tokens, logits) in [(prompt, 7), (last, 1)] {
        let step = sequence.step(tokens, logits);
        hasher.update(bytemuck::cast_slice((*forward(&step).unwrap()).as_ref()));
    }
    hasher.finalize().to_hex()[..16].to_owned()
}

/// Each with its tokens.
pub fn models() -> [(Folder, Vec<u32>); 2] {
    [(seeded_model::gpt2(800, 64, 10, 1), tokens(9)), (seeded_model::qwen3(64, 1568, 12), tokens(300))]
}

/// A change to these changes users' results. Those of the floats must stay, and new ones for `q8` or `q4` need a new
/// `arithmetic`.
pub const STORED: [(Weights, [&str; 2]); 5] = [
    (Weights::F32, ["963e99f686584d2f", "4613c00722de69cf"]),
    (Weights::F16, ["42e2b1f5f12c7612", "2a9c4f244d0c45e1"]),
    (Weights::Bf16, ["ffb9e0bea7755247", "df17d1f74d4741c1"]),
    (Weights::Q8, ["b58c9d2b24534465", "28b729831cef2358"]),
    (Weights::Q4, ["eb9e994f278692ac", "ce9de77827b99d7c"]),
];

#[test]
fn every_instruction_set_gives_the_stored_bits() {
    let models = models();
    for (isa, threads) in every_isa().into_iter().zip(2..) {
        let got = STORED.map(|(weights, _)| {
            let options = LoadOptions::default().weights(weights).threads(threads);
            (
                weights,
                models.each_ref().map(|(folder, tokens)| digest(&load(folder.path(), options.clone(), isa), tokens)),
            )
        });
        assert_eq!(got, STORED.map(|(weights, digests)| (weights, digests.map(String::from))), "{}", isa.name());
    }
}

/// A context of 300 crosses its segments of attention, and its window starts within one.
pub fn windowed_model() -> Folder {
    let folder = Folder::copy_of("multimodal-gemma4");
    let mut config: Value = serde_json::from_slice(&folder.read("config.json")).unwrap();
    config["text_config"]["max_position_embeddings"] = 512.into();
    config["text_config"]["sliding_window"] = 100.into();
    folder.write("config.json", config.to_string());
    folder
}

pub const STORED_UNDER_A_WINDOW: [(Weights, &str); 2] =
    [(Weights::F32, "dcc68fca79365c7d"), (Weights::Q8, "525e8900f7827fd3")];

#[test]
fn a_long_text_under_a_window_gives_the_stored_bits() {
    let folder = windowed_model();
    for (isa, threads) in every_isa().into_iter().zip(1..) {
        for (weights, stored) in STORED_UNDER_A_WINDOW {
            let runtime = load(folder.path(), LoadOptions::default().weights(weights).threads(threads), isa);
            assert_eq!(digest(&runtime, &tokens(300)), stored, "{weights:?} on {}", isa.name());
        }
    }
}

#[test]
fn the_long_sums_match_candle_transformers() {
    let (folder, tokens) = (seeded_model::qwen3(64, 1568, 12), tokens(100));
    let runtime = load(folder.path(), LoadOptions::default(), best_isa());
    let mut theirs = load_baseline(&runtime.checkpoint.place().files);
    assert_close(&last_logits(&runtime, &tokens), &theirs(&tokens, 0), 1e-4);
}
