//! The head's shortcut for greedy decoding and top-k changes what is read, and never a result.

use nextok::internal::api::Prompt;
use nextok::internal::backend::Backend;
use nextok::internal::backend::cpu::CpuBackend;
use nextok::internal::checkpoint::tensors::Tensor;
use nextok::internal::decode::cuts::best;
use nextok::internal::kernels::Cpu;
use nextok::internal::kernels::formats::Width;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;

use crate::support::fake::run_together;
use crate::support::{best_isa, noise, seeded, settings, tiny};

const SIZE: usize = 3000;

/// The logits in full and by the shortcut, and the share of the bytes that it read.
fn both_ways(vectors: Vec<f32>, rows: &[f32], width: Width, count: usize) -> (Vec<f32>, Vec<f32>, f64) {
    let backend = CpuBackend::new(Cpu::new(best_isa(), 2).unwrap().into(), width);
    let channels = vectors.len() / SIZE;
    let [gain, bias] = [1, 2].map(|seed| Tensor::from_values(noise(seed, channels), &[channels]));
    let norm = backend.load_norm(gain, Some(bias), 1e-5).unwrap();
    let head = backend.load_head(Tensor::from_values(vectors, &[SIZE, channels]), &norm, false).unwrap();
    let table =
        backend.load_exact_table(Tensor::from_values(rows.to_vec(), &[rows.len() / channels, channels])).unwrap();
    let x = backend.embed(&[(&table, &(0..(rows.len() / channels) as u32).collect::<Vec<_>>())]).unwrap();
    let run = |best| {
        let before = backend.effort();
        ((*backend.logits(&head, &x, best).unwrap()).as_ref().to_vec(), backend.effort().since(before).bytes as f64)
    };
    // The first steps do without.
    (0..16).for_each(|_| drop(run(Some(count))));
    let ((full, all_bytes), (short, bytes)) = (run(None), run(Some(count)));
    (full, short, bytes / all_bytes)
}

proptest! {
    #![proptest_config(seeded(12))]

    /// With a small `spread`, the vectors are so alike that their rough order is wrong.
    #[test]
    fn the_best_logits_are_exact(
        (seed, rows, channels, count) in (0..1000u64, 1..9usize, 1..70usize, 1..6usize),
        spread in select(&[1.0, 0.01, 0.003, 0.0]),
        width in select(&[Width::F32, Width::F16]),
    ) {
        let kinds = noise(seed, 7 * channels);
        let vectors = noise(seed + 1, SIZE * channels).into_iter().zip(kinds.iter().cycle()).map(|(own, kind)| spread * own + kind + 3.0);
        let (full, short, _) = both_ways(vectors.collect(), &noise(seed + 2, rows * channels), width, count);
        for (full, short) in full.chunks(SIZE).zip(short.chunks(SIZE)) {
            prop_assert_eq!(best(best_isa(), short, count), best(best_isa(), full, count));
        }
    }
}

#[test]
fn it_reads_less_than_half_and_never_hides_a_non_number() {
    let (mut vectors, x) = (noise(1, SIZE * 256), noise(2, 256));
    assert!(both_ways(vectors.clone(), &x, Width::F32, 1).2 < 0.5);
    vectors[2000 * 256 + 7] = f32::NAN;
    assert!(both_ways(vectors, &x, Width::F32, 1).1[2000].is_nan());
}

#[test]
fn only_requests_that_need_no_other_logit_take_it() {
    let runtime = tiny();
    let run = |options: serde_json::Value, logprobs| {
        let mut options = settings(options);
        (options.seed, options.max_tokens, options.logprobs) = (Some(1), Some(60), logprobs);
        let before = runtime.network.effort();
        let plan = runtime
            .plan(&Prompt::Text("The lamp".into()), &[&options, &settings(json!({"ignore_eos": true}))])
            .unwrap();
        let tokens = run_together(&mut runtime.engine(), &[plan]).remove(0).0.remove(0).token_ids;
        (tokens, runtime.network.effort().since(before).integer_operations > 0)
    };
    let cases = [
        (json!({"temperature": 0}), true),
        (json!({"top_k": 3, "temperature": 2}), true),
        (json!({}), false),
        (json!({"temperature": 0, "repetition_penalty": 1.5}), false),
        (json!({"top_k": 3, "logit_bias": {"300": 4}}), false),
        (json!({"beams": 2}), false),
    ];
    for (options, takes_it) in cases {
        let (with_every_logit, took_it) = run(options.clone(), Some(0));
        assert!(!took_it);
        assert_eq!(run(options, None), (with_every_logit, takes_it));
    }
}
