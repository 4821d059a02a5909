//! However a sequence is scheduled, and on whatever CPU, its logits have the same bits.

use clap::ValueEnum;
use nextok::internal::decode::{Plan, Scoring, ScoringOptions};
use nextok::internal::engine::{Engine, EngineOptions};
use nextok::internal::kernels::simd::Isa;
use nextok::internal::runtime::Runtime;
use nextok::{LoadOptions, Weights};
use serde_json::{Value, json};

use crate::support::fake::run_together;
use crate::support::inside::Inside;
use crate::support::{LATER_FAMILIES, WITH_A_STATE, best_isa, bits, every_isa, fixture, last_logits, load, settings};

pub fn tokens(count: u32, salt: u32) -> Vec<u32> {
    (0..count).map(|index| (index * index * 7 + salt * 31 + index) % 331).collect()
}

pub fn widths() -> impl Iterator<Item = Weights> {
    Weights::value_variants().iter().copied().filter(|&weights| weights != Weights::Auto)
}

pub const FAMILIES: [&str; 2] = ["tiny-gpt2", "tiny-qwen3"];

fn at_width(name: &str, weights: Weights, threads: usize, isa: Isa) -> Runtime {
    load(&fixture(name), LoadOptions::default().weights(weights).threads(threads), isa)
}

/// For each sequence, the logits of all its positions but the last.
pub fn all_logits(runtime: &Runtime, options: EngineOptions, sequences: &[Vec<u32>]) -> Vec<Vec<u32>> {
    let mut engine = Engine::new(&runtime.network, &runtime.cpu, options);
    for tokens in sequences {
        let with_logits = ScoringOptions { keeps_logits: true, ..Default::default() };
        engine.submit(0, Box::new(Scoring::new(runtime.cpu.isa, tokens.clone(), 1, with_logits))).unwrap();
    }
    let mut logits = vec![Vec::new(); sequences.len()];
    while engine.requests() > 0 {
        for (id, event) in engine.step().unwrap() {
            if let nextok::Event::TokenScore(scored) = event {
                logits[id as usize].extend(bits(&scored.logits));
            }
        }
    }
    assert_eq!(logits[0].len(), (sequences[0].len() - 1) * 331);
    logits
}

pub fn digest(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex()[..16].to_owned()
}

/// A change to these changes users' results. Those of the floats must stay, and new ones for `q8` or `q4` need a new
/// `arithmetic`. Each width has a digest for each of the [`FAMILIES`].
pub const STORED: [(&str, [&str; 2]); 5] = [
    ("f32", ["d1235cab615baa55", "ecdb59f88fbe2c6f"]),
    ("f16", ["199b3000f13b4a3b", "244ec1e410c09706"]),
    ("bf16", ["efcb3c77533342ab", "ecdb59f88fbe2c6f"]),
    ("q8", ["cbb34fcc510ad9a0", "7643969e19ddf88d"]),
    ("q4", ["8fd2942239618dd6", "aa44a472981924f7"]),
];

/// One digest covers all widths of a family.
pub const STORED_FOR_LATER_FAMILIES: [&str; 21] = [
    "5ea0f524dd70de9b",
    "1959d7d7f9cc84a7",
    "a9feb2b3d42f60ec",
    "4aa5662a9a151904",
    "0ef7984a32b9640e",
    "38bf3a9b48bb5d9c",
    "1f71fb2050000430",
    "ce41a2f7bb198ce5",
    "f6cfcb6756ad6904",
    "64ba202c5b2c3fb5",
    "e8577fea09a67564",
    "ff052fe204f67259",
    "7017ecfba3e3ccfa",
    "186e1aa460806e32",
    "a40a4ec10b7c29d9",
    "7665d6f3dc0f3805",
    "d3190a9cb68908a4",
    "09e4707caeea106d",
    "3af23bc1b07a624d",
    "430330bf3d3a0992",
    "a22485afc064b8b8",
];

#[test]
fn every_instruction_set_and_thread_count_gives_the_stored_bits() {
    for isa in every_isa() {
        for threads in [1, 2, 5] {
            let got = widths().map(|weights| {
                let runtimes = FAMILIES.map(|name| at_width(name, weights, threads, isa));
                let logits = |runtime| all_logits(&runtime, EngineOptions::default(), &[tokens(70, 0)]).remove(0);
                (runtimes[0].weights.name, runtimes.map(|runtime| digest(bytemuck::cast_slice(&logits(runtime)))))
            });
            let stored = STORED.map(|(width, digests)| (width, digests.map(String::from)));
            assert_eq!(got.collect::<Vec<_>>(), stored, "{} on {threads} threads", isa.name());
        }
    }
}

/// The instruction sets take turns with the schedules, and each must give the stored bits.
#[test]
fn every_later_family_gives_its_stored_bits_however_it_is_run() {
    let schedules = [(1, 512), (2, 1), (5, 7), (3, 33)];
    let sets = every_isa();
    for (&isa, &(threads, step_tokens)) in sets.iter().cycle().zip(schedules.iter().cycle()).take(sets.len().max(4)) {
        let got = LATER_FAMILIES.map(|name| {
            let logits = widths().flat_map(|weights| {
                let options = EngineOptions { step_tokens, step_logits: 512, ..EngineOptions::default() };
                all_logits(&at_width(name, weights, threads, isa), options, &[tokens(70, 0), tokens(3, 1)]).remove(0)
            });
            digest(bytemuck::cast_slice(&logits.collect::<Vec<_>>()))
        });
        assert_eq!(got, STORED_FOR_LATER_FAMILIES, "{} on {threads} threads, in chunks of {step_tokens}", isa.name());
    }
}

#[test]
fn quantized_gguf_files_give_the_stored_bits_however_they_are_run() {
    for (name, stored) in
        [("gguf/quantized-gpt2.gguf", "6e57d5beab077a7a"), ("gguf/quantized-llama.gguf", "8be6f9d71500ed83")]
    {
        let schedules = [(1, 512), (2, 1), (5, 7), (3, 14)].into_iter();
        let on_the_best = schedules.clone().map(|schedule| (best_isa(), schedule));
        for (isa, (threads, step_tokens)) in every_isa().into_iter().zip(schedules.cycle()).chain(on_the_best) {
            let options = EngineOptions { step_tokens, step_logits: 512, ..EngineOptions::default() };
            let logits =
                all_logits(&at_width(name, Weights::Auto, threads, isa), options, &[tokens(30, 0), tokens(5, 1)]);
            assert_eq!(digest(bytemuck::cast_slice(&logits[0])), stored, "{name} on {}", isa.name());
        }
    }
}

#[test]
fn every_instruction_set_draws_the_stored_tokens() {
    let options = settings(json!({"seed": 7, "max_tokens": 40, "samples": 2, "min_p": 0.001, "logprobs": 2}));
    for isa in Isa::available() {
        let runtime = at_width("tiny-gpt2", Weights::F32, 2, isa);
        let results = run_together(&mut runtime.engine(), &[runtime.plan("The lamp", &[&options]).unwrap()]);
        assert_eq!(digest(&serde_json::to_vec(&results[0].0).unwrap()), "a7976d3b83795579", "{}", isa.name());
    }
}

#[test]
fn chunk_sizes_and_neighbours_change_nothing() {
    let at_each_width = FAMILIES.into_iter().flat_map(|name| widths().map(move |weights| (name, weights)));
    for (name, weights) in at_each_width.chain(WITH_A_STATE.into_iter().zip(widths())) {
        let (runtime, ours) = (at_width(name, weights, 2, best_isa()), tokens(100, 0));
        let alone = all_logits(&runtime, EngineOptions::default(), std::slice::from_ref(&ours)).remove(0);
        for step_tokens in [1, 2, 3, 4, 5, 7, 31, 33, 512] {
            let options = EngineOptions { step_tokens, step_logits: 512, ..EngineOptions::default() };
            let together = all_logits(&runtime, options, &[tokens(3, 1), ours.clone(), tokens(40, 2)]);
            assert!(together[1] == alone, "{name} at {weights:?} in chunks of {step_tokens}");
        }
    }
}

#[test]
fn cached_decoding_equals_recomputing_from_scratch() {
    for name in FAMILIES.into_iter().chain(["tiny-mistral", "tiny-phi3", "tiny-gemma4"]).chain(WITH_A_STATE) {
        let (runtime, tokens) = (at_width(name, Weights::Auto, 2, best_isa()), tokens(70, 3));
        let one_at_a_time = EngineOptions { step_tokens: 1, ..EngineOptions::default() };
        let cached = all_logits(&runtime, one_at_a_time, std::slice::from_ref(&tokens)).remove(0);
        for (position, cached) in cached.chunks(331).enumerate() {
            assert!(bits(&last_logits(&runtime, &tokens[..=position])) == cached, "{name} at {position}");
        }
    }
}

#[test]
fn a_seeded_row_is_the_same_alone_among_others_and_from_the_prefix_cache() {
    FAMILIES
        .into_iter()
        .chain(LATER_FAMILIES)
        .for_each(|name| check_seeded_rows(&at_width(name, Weights::Auto, 2, best_isa())));
}

fn check_seeded_rows(runtime: &Runtime) {
    let plan = |prompt: Vec<u32>, options: Value| Plan::new(&runtime.language, prompt, &[&settings(options)]).unwrap();
    let plans = [
        plan(tokens(70, 0), json!({"seed": 5, "max_tokens": 30, "logprobs": 2, "ignore_eos": true})),
        plan(tokens(2, 1), json!({"temperature": 0, "max_tokens": 45, "logprobs": 0})),
        plan(tokens(66, 0), json!({"beams": 3, "max_tokens": 30, "logprobs": 0})),
        plan(tokens(33, 2), json!({"seed": 1, "samples": 3, "max_tokens": 9, "logprobs": 1})),
    ];
    let alone =
        plans.each_ref().map(|plan| run_together(&mut runtime.engine(), std::slice::from_ref(plan)).remove(0).0);
    let mut engine = runtime.engine();
    for order in [[0, 1, 2, 3], [3, 2, 1, 0], [1, 0, 0, 2]] {
        let results = run_together(&mut engine, &order.map(|index| plans[index].clone()));
        for (index, (choices, _)) in order.into_iter().zip(&results) {
            assert_eq!(choices, &alone[index]);
        }
        assert!(results.iter().any(|(_, timings)| timings.cached_tokens > 0));
    }
}
