//! The head's shortcut for greedy decoding and top-k changes what is read, and never a result.

use std::sync::Arc;

use nextok::internal::backend::cpu::CpuBackend;
use nextok::internal::backend::{Backend, Normed};
use nextok::internal::checkpoint::tensors::Tensor;
use nextok::internal::decode::ranking::best;
use nextok::internal::kernels::Cpu;
use nextok::internal::kernels::formats::Format;
use nextok::internal::kernels::norm::LayerNorm;
use nextok::internal::step::{LazyMask, Shortlist};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;

use crate::support::fake::run_together;
use crate::support::inside::Inside;
use crate::support::{best_isa, noise, seeded, settings, tiny};

const SIZE: usize = 3000;

/// The logits in full and by the shortcut, and the share of the bytes that it read.
fn both_ways(vectors: Vec<f32>, rows: &[f32], format: Format, shortlist: &Shortlist) -> (Vec<f32>, Vec<f32>, f64) {
    let backend = CpuBackend::new(Cpu::new(best_isa(), 2).unwrap().into(), format);
    let channels = vectors.len() / SIZE;
    let [gain, bias] = [1, 2].map(|seed| noise(seed, channels));
    let norm = backend.load_norm(LayerNorm { gain, bias: Some(bias), epsilon: 1e-5 }).unwrap();
    let head = backend.load_head(Tensor::from_values(vectors, &[SIZE, channels]), Some(&norm), false).unwrap();
    let table =
        backend.load_exact_table(Tensor::from_values(rows.to_vec(), &[rows.len() / channels, channels])).unwrap();
    let x = backend.look_up(&table, &(0..(rows.len() / channels) as u32).collect::<Vec<_>>()).unwrap();
    let shortlists = vec![shortlist.clone(); rows.len() / channels];
    let run = |shortlists| {
        let before = backend.meter().total();
        let logits = backend.logits(&head, Normed(Some(&norm), &x), None, shortlists).unwrap();
        ((*logits).as_ref().to_vec(), (backend.meter().total() - before).bytes as f64)
    };
    // The first steps do without.
    (0..16).for_each(|_| drop(run(Some(&shortlists))));
    let ((full, all_bytes), (short, bytes)) = (run(None), run(Some(&shortlists)));
    (full, short, bytes / all_bytes)
}

fn highest(count: usize) -> Shortlist {
    Shortlist::new(count, Vec::new())
}

proptest! {
    #![proptest_config(seeded(12))]

    /// With a small `spread`, the vectors are so alike that their rough order is wrong.
    #[test]
    fn the_best_logits_are_exact(
        (seed, rows, channels, count) in (0..1000u64, 1..9usize, 1..70usize, 1..6usize),
        spread in select(&[1.0, 0.01, 0.003, 0.0]),
        format in select(&[Format::F32, Format::F16]),
    ) {
        let kinds = noise(seed, 7 * channels);
        let vectors = noise(seed + 1, SIZE * channels).into_iter().zip(kinds.iter().cycle()).map(|(own, kind)| spread * own + kind + 3.0);
        let (full, short, _) = both_ways(vectors.collect(), &noise(seed + 2, rows * channels), format, &highest(count));
        for (full, short) in full.chunks(SIZE).zip(short.chunks(SIZE)) {
            prop_assert_eq!(best(best_isa(), short, count), best(best_isa(), full, count));
        }
    }

    /// The best tokens are demoted, each by its own amount, so that some still win and others give way.
    #[test]
    fn the_best_logits_are_exact_after_any_demotion(seed in 0..1000u64, count in 1..4usize, demoted in 1..300usize, most in 0f32..20.0) {
        let vectors = noise(seed, SIZE * 40);
        let x = noise(seed + 1, 40);
        let (exact, ..) = both_ways(vectors.clone(), &x, Format::F32, &highest(1));
        let mut tokens: Vec<u32> = (0..SIZE as u32).collect();
        tokens.sort_by(|&a, &b| exact[b as usize].total_cmp(&exact[a as usize]));
        let shortlist = Shortlist::new(count, tokens[..demoted].to_vec());
        let (mut full, mut short, _) = both_ways(vectors, &x, Format::F32, &shortlist);
        for (&token, amount) in shortlist.demoted.iter().zip(noise(seed + 2, demoted)) {
            full[token as usize] -= most * amount.abs();
            short[token as usize] -= most * amount.abs();
        }
        prop_assert_eq!(best(best_isa(), &short, count), best(best_isa(), &full, count));
    }
}

/// The mask keeps every token, or a few, or fewer than the shortlist asks for.
#[test]
fn the_best_logits_inside_a_mask_are_exact() {
    for (seed, one_in) in (0..).zip([1, 2, 50, 700, SIZE]) {
        let apply = move |logits: &mut [f32]| {
            let outside = logits.iter_mut().enumerate().filter(|(token, _)| token % one_in != one_in / 2);
            outside.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
        };
        let shortlist = Shortlist { mask: Some(LazyMask(Arc::new(apply))), ..highest(3) };
        let (mut full, mut short, share) = both_ways(noise(seed, SIZE * 256), &noise(9, 256), Format::F32, &shortlist);
        apply(&mut full);
        apply(&mut short);
        assert_eq!(best(best_isa(), &short, 3), best(best_isa(), &full, 3));
        assert!(share < 0.6, "{share}");
    }
}

/// Qwen has 270 ids without text at the end of its table, which are banned in every step.
#[test]
fn many_banned_ids_do_not_stop_it() {
    let shortlist = Shortlist::new(1, (SIZE as u32 - 270..SIZE as u32).collect());
    assert!(both_ways(noise(1, SIZE * 256), &noise(2, 256), Format::F32, &shortlist).2 < 0.5);
}

#[test]
fn it_reads_less_than_half_and_never_hides_a_non_number() {
    let (mut vectors, x) = (noise(1, SIZE * 256), noise(2, 256));
    assert!(both_ways(vectors.clone(), &x, Format::F32, &highest(1)).2 < 0.5);
    vectors[2000 * 256 + 7] = f32::NAN;
    assert!(both_ways(vectors, &x, Format::F32, &highest(1)).1[2000].is_nan());
}

#[test]
fn only_requests_that_need_no_other_logit_take_it() {
    let runtime = tiny();
    let run = |options: serde_json::Value, logprobs| {
        let mut options = settings(options);
        (options.seed, options.max_tokens, options.logprobs) = (Some(1), Some(60), logprobs);
        let before = runtime.network.meter().total();
        let plan = runtime.plan("The lamp", &[&options, &settings(json!({"ignore_eos": true}))]).unwrap();
        let tokens = run_together(&mut runtime.engine(), &[plan]).remove(0).0.remove(0).token_ids;
        (tokens, (runtime.network.meter().total() - before).integer_operations > 0)
    };
    let cases = [
        (json!({"temperature": 0}), true),
        (json!({"top_k": 3, "temperature": 2}), true),
        (json!({}), false),
        (json!({"temperature": 0, "repetition_penalty": 1.5}), true),
        (json!({"top_k": 2, "presence_penalty": 1, "frequency_penalty": 0.5, "min_tokens": 9}), true),
        (json!({"temperature": 0, "no_repeat_ngram": 2, "logit_bias": {"300": -4}}), true),
        (json!({"temperature": 0, "repetition_penalty": 0.8}), false),
        (json!({"temperature": 0, "presence_penalty": 1, "frequency_penalty": -0.5}), false),
        (json!({"top_k": 3, "logit_bias": {"300": 4}}), false),
        (json!({"temperature": 0, "dry_multiplier": 9, "dry_allowed_length": 0}), true),
        (json!({"top_k": 9, "typical_p": 0.5, "xtc_probability": 0.5}), true),
        (json!({"top_k": 9, "top_n_sigma": 0.5}), false),
        (json!({"temperature": 0, "ban": "e"}), false),
        (json!({"beams": 2}), false),
    ];
    for (options, takes_it) in cases {
        let (with_every_logit, took_it) = run(options.clone(), Some(0));
        assert!(!took_it);
        assert_eq!(run(options, None), (with_every_logit, takes_it));
    }
}
