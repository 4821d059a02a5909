//! Attention with either kind of cache against a naive one, and the same bits however it is split up.

use half::f16;
use nextok::internal::backend::cpu::CpuBackend;
use nextok::internal::backend::{Attention, AttentionShape, Backend, KvFormat, Layout, Normed, Rotation};
use nextok::internal::checkpoint::tensors::Tensor;
use nextok::internal::kernels::Cpu;
use nextok::internal::kernels::attention::{self, Context, Entry, PAGE_TOKENS, Query, page_len};
use nextok::internal::kernels::formats::Format;
use nextok::internal::kernels::simd::Portable;
use nextok::internal::step::Step;
use proptest::prelude::*;

use crate::kernels::{dot, everywhere, identity};
use crate::support::{assert_close, best_isa, bits, noise, seeded};

/// Each query sees one more position than the one before, and the last sees all.
fn attend<T: Entry>(queries: &[f32], keys: &[f32], values: &[f32], size: usize, scale: f32, junk: T) -> Vec<f32> {
    let positions = keys.len() / size;
    // Slots that were never written may hold anything.
    let mut pages = vec![vec![[[junk; 16]; 16]; page_len(size)]; positions.div_ceil(PAGE_TOKENS)];
    for (at, (key, value)) in keys.chunks(size).zip(values.chunks(size)).enumerate() {
        attention::store(Portable, &mut pages[at / PAGE_TOKENS], at % PAGE_TOKENS, key, true);
        attention::store(Portable, &mut pages[at / PAGE_TOKENS], at % PAGE_TOKENS, value, false);
    }
    let pages: Vec<_> = pages.iter().map(Vec::as_slice).collect();
    let first = positions - queries.len() / size + 1;
    let queries: Vec<_> =
        queries.chunks(size).zip(first..).map(|(vector, visible)| Query { vector, visible }).collect();
    let in_runs_of = |cpu: &Cpu, count: usize| {
        let mut results = Vec::new();
        for queries in queries.chunks(count) {
            let context = Context { pages: &pages, upcoming: &pages, scale };
            attention::attend(cpu.isa, queries, context, &mut |_, result| results.extend(result));
        }
        results
    };
    let together = everywhere(|cpu| in_runs_of(cpu, queries.len()));
    assert_eq!(bits(&together), bits(&in_runs_of(&Cpu::new(best_isa(), 1).unwrap(), 1)));
    together
}

fn naive(query: &[f32], keys: &[f32], values: &[f32], scale: f32) -> Vec<f64> {
    let size = query.len();
    let weights: Vec<_> = keys.chunks(size).map(|key| (dot(query, key) * f64::from(scale)).exp()).collect();
    let mix = |at: usize| weights.iter().zip(values.chunks(size)).map(|(w, v)| w * f64::from(v[at])).sum::<f64>();
    (0..size).map(|at| mix(at) / weights.iter().sum::<f64>()).collect()
}

fn as_f16(values: &[f32]) -> Vec<f32> {
    values.iter().map(|&value| f16::from_f32(value).into()).collect()
}

/// Runs rows of queries, keys and values through one layer of the CPU's backend, in steps of the given sizes. Gives
/// what attention was given, and its results. The norm in front is undone by its gain, `1 / sqrt(epsilon)`.
fn through_backend(
    cpu: &Cpu,
    shape: AttentionShape,
    rows: &[f32],
    steps: &[usize],
    angles: Option<&[f32]>,
) -> [Vec<f32>; 2] {
    let backend = CpuBackend::new(Cpu::new(cpu.isa, cpu.pool.threads()).unwrap().into(), Format::F32);
    let width = (shape.heads + 2 * shape.kv_heads) * shape.head_size;
    let half = shape.head_size / 2;
    let linear =
        backend.load_linear(Tensor::from_values(identity(width), &[width, width]), Layout::InputsFirst, None).unwrap();
    let norm =
        backend.load_norm(Tensor::from_values(vec![2f32.powi(40); width], &[width]), None, 2f32.powi(80)).unwrap();
    let blocks: Vec<_> = (0..rows.len() / width / 32 + 1).rev().collect();
    let mut cache = backend.new_cache(shape, blocks.len());
    let mut results = [Vec::new(), Vec::new()];
    let mut start = 0;
    for &count in steps {
        let mut step = Step::default();
        step.push(&vec![0; count], start, &blocks, count);
        backend.prepare_cache(&mut cache, &step).unwrap();
        let x = backend.rows_from(rows[start * width..][..count * width].to_vec(), width).unwrap();
        let turns = angles.map(|angles| {
            let of = |function: fn(f32) -> f32| {
                angles[start * half..][..count * half].iter().copied().map(function).collect()
            };
            [f32::cos, f32::sin].map(|function| backend.rows_from(of(function), half).unwrap())
        });
        let rotation = turns.as_ref().map(|angles| Rotation { angles, norms: None });
        let qkv = backend.project_qkv(&linear, Normed(&norm, &x), rotation, (&mut cache, 0)).unwrap();
        results[0].extend(qkv.as_ref());
        let attention = Attention { step: &step, layer: 0, scale: 1.0, rows: &step.logit_rows };
        results[1].extend(backend.attend(&mut cache, attention, qkv).unwrap().as_ref());
        start += count;
    }
    results
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn causal_attention(
        (cached, size) in prop_oneof![(0..70usize, 1..90usize), (235..260usize, 1..20usize), (500..800usize, 1..5usize)],
        count in 1..26usize,
        scale in 0.1f32..3.0,
        is_f16: bool,
    ) {
        let queries = noise(1, count * size);
        let [keys, values] = [2, 3].map(|seed| noise(seed, (cached + count) * size));
        let got = match is_f16 {
            true => attend(&queries, &keys, &values, size, scale, f16::NAN),
            false => attend(&queries, &keys, &values, size, scale, f32::NAN),
        };
        let [keys, values] = [keys, values].map(|all| if is_f16 { as_f16(&all) } else { all });
        let expected = queries.chunks(size).zip(cached + 1..).flat_map(|(query, visible)| naive(query, &keys[..visible * size], &values, scale));
        assert_close(&got, &expected.collect::<Vec<_>>(), 2e-5);
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn queries_and_keys_are_turned_and_values_are_not(rows in 1..20usize, half in 1..40usize) {
        let shape = AttentionShape { layers: 1, heads: 2, kv_heads: 1, head_size: 2 * half, kv: KvFormat::F32 };
        let width = 8 * half;
        let angles = noise(2, rows * half);
        let x = noise(1, rows * width);
        let turned = everywhere(|cpu| through_backend(cpu, shape, &x, &[rows], Some(&angles))[0].clone());
        let expected = (0..x.len()).map(|at| {
            let angle = angles[at / width * half + at % half];
            match (at % width / half, at / half % 2) {
                (6.., _) => x[at],
                (_, 0) => x[at].hypot(x[at + half]) * (x[at + half].atan2(x[at]) + angle).cos(),
                _ => x[at].hypot(x[at - half]) * (x[at].atan2(x[at - half]) + angle).sin(),
            }
        });
        assert_close(&turned, &Vec::from_iter(expected), 1e-5);
    }
}

/// A lone row's context is split among the threads by segment, and a prompt's is not.
#[test]
fn threads_that_share_a_context_give_the_bits_of_one_that_reads_it_all() {
    let shape = AttentionShape { layers: 1, heads: 4, kv_heads: 2, head_size: 2, kv: KvFormat::F16 };
    let rows = noise(1, 515 * 16);
    let [_, at_once] = through_backend(&Cpu::new(best_isa(), 1).unwrap(), shape, &rows, &[515], None);
    let in_steps =
        everywhere(|cpu| through_backend(cpu, shape, &rows, &[255, 1, 1, 1, 253, 1, 1, 1, 1], None)[1].clone());
    assert_eq!(bits(&in_steps), bits(&at_once));

    let last_query = &rows[514 * 16 + 6..][..2];
    let [keys, values] =
        [10, 14].map(|at| as_f16(&rows.chunks(16).flat_map(|row| row[at..at + 2].to_vec()).collect::<Vec<_>>()));
    assert_close(&at_once[at_once.len() - 2..], &naive(last_query, &keys, &values, 1.0), 2e-5);
}

/// With one position, the result is its value as the cache holds it.
#[test]
fn the_f16_cache_rounds_to_the_nearest_and_stays_finite() {
    let values = [0.1, 1.0 + 2f32.powi(-11), 1.0 + 3.0 * 2f32.powi(-11), 3e-8, 1e-9, 65_519.0, 1e6, -1e6];
    let expected = [0.099_975_586, 1.0, 1.0 + 2f32.powi(-9), 2f32.powi(-24), 0.0, 65_504.0, 65_504.0, -65_504.0];
    let shape = AttentionShape { layers: 1, heads: 1, kv_heads: 1, head_size: 8, kv: KvFormat::F16 };
    let row = [[0.5; 8], [1e6; 8], values].concat();
    assert_eq!(everywhere(|cpu| through_backend(cpu, shape, &row, &[1], None)[1].clone()), expected);
}
