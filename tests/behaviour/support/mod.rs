//! What the tests share.

pub mod answers;
pub mod baseline;
pub mod fake;
pub mod folder;
pub mod hub;
pub mod inside;
pub mod program;
pub mod seeded_model;
pub mod sequence;
pub mod tile_model;
pub mod variant;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nextok::internal::api::inside::model_of;
use nextok::internal::kernels::simd::Isa;
use nextok::internal::runtime::Runtime;
use nextok::{LoadOptions, Model, Settings};
use proptest::test_runner::{Config, RngSeed};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// The tiny checkpoints of the families after GPT-2, Llama and Qwen.
pub const LATER_FAMILIES: [&str; 21] = [
    "tiny-gpt-neox",
    "tiny-opt",
    "odd-opt",
    "tiny-gpt-neo",
    "tiny-starcoder",
    "odd-starcoder",
    "tiny-mistral",
    "tiny-phi3",
    "tiny-smollm3",
    "tiny-granite",
    "tiny-granite4",
    "tiny-olmo2",
    "tiny-gemma3",
    "multimodal-gemma3",
    "tiny-gemma4",
    "multimodal-gemma4",
    "tiny-lfm2",
    "tiny-lfm3",
    "odd-lfm3",
    "tiny-qwen35",
    "multimodal-qwen35",
];

/// Those of them that have recurrent layers.
pub const WITH_A_STATE: [&str; 5] = *LATER_FAMILIES.last_chunk().unwrap();
#[cfg(feature = "cuda-emulated")]
pub const WITHOUT_A_STATE: [&str; 16] = *LATER_FAMILIES.first_chunk().unwrap();

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn load(folder: &Path, options: LoadOptions, isa: Isa) -> Runtime {
    Runtime::load_on(folder.to_str().unwrap(), &options, isa).unwrap()
}

pub fn best_isa() -> Isa {
    Isa::available()[0]
}

/// Those of this CPU, and then the tile kernel on a model of AMX.
pub fn every_isa() -> Vec<Isa> {
    [Isa::available(), vec![tile_model::modelled_amx()]].concat()
}

pub fn tiny() -> Runtime {
    load(&fixture("tiny-gpt2"), LoadOptions::default(), best_isa())
}

/// The same through the public API, loaded once.
pub fn tiny_model() -> &'static Model {
    static MODEL: LazyLock<Model> = LazyLock::new(|| model_of(tiny()));
    &MODEL
}

pub fn settings(json: serde_json::Value) -> Settings {
    serde_json::from_value(json).unwrap()
}

/// The same cases on every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// From -1 to 1.
pub fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..count).map(|_| random.random_range(-1.0..1.0)).collect()
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[track_caller]
pub fn assert_close<A: Copy + Into<f64>, B: Copy + Into<f64>>(got: &[A], expected: &[B], tolerance: f64) {
    assert_eq!(got.len(), expected.len());
    for (index, (&got, &expected)) in got.iter().zip(expected).enumerate() {
        let (got, expected) = (got.into(), expected.into());
        assert!((got - expected).abs() <= tolerance, "at {index}: {got} is not within {tolerance} of {expected}");
    }
}

#[track_caller]
pub fn assert_mentions(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    parts.iter().for_each(|part| assert!(message.contains(part), "{part:?} is not in {message:?}"));
}

/// The logits after `tokens`, from one forward pass with an empty cache.
pub fn last_logits(runtime: &Runtime, tokens: &[u32]) -> Vec<f32> {
    let step = sequence::Sequence::new(&runtime.network.shape().cache.groups).step(tokens, 1);
    (*runtime.network.clone().start(usize::MAX)(&step).unwrap()).as_ref().to_vec()
}
