//! Attention with either kind of cache against a naive one, and the same bits however it is split up.

use half::f16;
use nextok::internal::backend::cpu::CpuBackend;
use nextok::internal::backend::{Attention, Backend, CacheShape, Heads, KvFormat, KvShape, Layout, Normed, Qkv};
use nextok::internal::checkpoint::tensors::Tensor;
use nextok::internal::kernels::Cpu;
use nextok::internal::kernels::attention::{self, Context, Entry, PAGE_TOKENS, Query, page_len};
use nextok::internal::kernels::formats::Format;
use nextok::internal::kernels::simd::Portable;
use nextok::internal::kv::{Window, first_visible};
use proptest::prelude::*;

use crate::kernels::{dot, everywhere, identity};
use crate::support::sequence::Sequence;
use crate::support::{assert_close, best_isa, bits, noise, seeded};

/// Each query is at the position after that of the one before, and the last is at the last position.
fn attend<T: Entry>(
    [queries, keys, values]: [&[f32]; 3],
    size: usize,
    scale: f32,
    (window, segment_pages): (Window, usize),
    junk: T,
) -> Vec<f32> {
    let positions = keys.len() / size;
    // Slots that were never written may hold anything.
    let mut pages = vec![vec![[[junk; 16]; 16]; page_len(size)]; positions.div_ceil(PAGE_TOKENS)];
    for (at, (key, value)) in keys.chunks(size).zip(values.chunks(size)).enumerate() {
        attention::store(Portable, &mut pages[at / PAGE_TOKENS], at % PAGE_TOKENS, key, true);
        attention::store(Portable, &mut pages[at / PAGE_TOKENS], at % PAGE_TOKENS, value, false);
    }
    let pages: Vec<_> = pages.iter().map(Vec::as_slice).collect();
    let query = |(vector, position)| Query { vector, visible: first_visible(window, position)..position + 1 };
    let queries: Vec<_> = queries.chunks(size).zip(positions - queries.len() / size..).map(query).collect();
    let in_runs_of = |cpu: &Cpu, count: usize| {
        let mut results = Vec::new();
        for queries in queries.chunks(count) {
            let first_page = queries[0].visible.start / PAGE_TOKENS;
            let context = Context { pages: &pages[first_page..], first_page, upcoming: &pages, segment_pages, scale };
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
/// what attention was given, and its results.
fn through_backend(
    cpu: &Cpu,
    (heads, kv, window): (Heads, KvFormat, Window),
    rows: &[f32],
    steps: &[usize],
    angles: Option<&[f32]>,
) -> [Vec<f32>; 2] {
    let backend = CpuBackend::new(Cpu::new(cpu.isa, cpu.pool.threads()).unwrap().into(), Format::F32);
    let width = (heads.queries + 2 * heads.kv) * heads.size;
    let half = heads.size / 2;
    let linear =
        backend.load_linear(Tensor::from_values(identity(width), &[width, width]), Layout::InputsFirst, None).unwrap();
    let shape = CacheShape::new(&[KvShape { kv_heads: heads.kv, head_size: heads.size, window }], kv, None);
    let layer = shape.layers[0];
    let (mut cache, mut sequence) = (backend.new_cache(&shape, usize::MAX), Sequence::new(&shape.groups));
    let mut results = [Vec::new(), Vec::new()];
    let mut start = 0;
    for &count in steps {
        let step = sequence.step(&vec![0; count], count);
        backend.prepare_cache(&mut cache, &step).unwrap();
        let x = backend.rows_from(rows[start * width..][..count * width].to_vec(), width).unwrap();
        let turns = angles.map(|angles| {
            let of = |function: fn(f32) -> f32| {
                angles[start * half..][..count * half].iter().copied().map(function).collect()
            };
            [f32::cos, f32::sin].map(|function| backend.rows_from(of(function), half).unwrap())
        });
        let finish = Qkv { heads, norms: &[None, None, None], angles: turns.as_ref() };
        let qkv = backend.project_qkv(&linear, Normed(None, &x), finish, (&mut cache, layer)).unwrap();
        results[0].extend(qkv.as_ref());
        let attention = Attention {
            step: &step,
            layer,
            query_heads: heads.queries,
            scale: 1.0,
            sums_f32_at_once: false,
            rows: &step.logit_rows,
        };
        results[1].extend(backend.attend(&mut cache, attention, qkv).unwrap().as_ref());
        start += count;
    }
    results
}

proptest! {
    #![proptest_config(seeded(120))]

    #[test]
    fn causal_attention(
        (cached, size) in prop_oneof![(0..70usize, 1..90usize), (235..260usize, 1..20usize), (500..800usize, 1..5usize)],
        count in 1..26usize,
        window in prop_oneof![Just(None), (1..70usize).prop_map(Some), (230..530usize).prop_map(Some)],
        scale in 0.1f32..3.0,
        is_f16: bool,
        segment_pages in prop_oneof![Just(attention::SEGMENT_PAGES), Just(usize::MAX)],
    ) {
        let queries = noise(1, count * size);
        let [keys, values] = [2, 3].map(|seed| noise(seed, (cached + count) * size));
        let got = match is_f16 {
            true => attend([&queries, &keys, &values], size, scale, (window, segment_pages), f16::NAN),
            false => attend([&queries, &keys, &values], size, scale, (window, segment_pages), f32::NAN),
        };
        let [keys, values] = [keys, values].map(|all| if is_f16 { as_f16(&all) } else { all });
        let expected = queries.chunks(size).zip(cached + 1..).flat_map(|(query, end)| {
            let start = window.map_or(0, |window| end.saturating_sub(window));
            naive(query, &keys[start * size..end * size], &values[start * size..], scale)
        });
        assert_close(&got, &expected.collect::<Vec<_>>(), 2e-5);
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn queries_and_keys_are_turned_and_values_are_not(rows in 1..20usize, half in 1..40usize) {
        let shape = (Heads { queries: 2, kv: 1, size: 2 * half }, KvFormat::F32, None);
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
    let rows = as_f16(&noise(1, 515 * 16));
    for (kv, window) in [(KvFormat::F16, None), (KvFormat::F32, Some(257)), (KvFormat::F16, Some(100))] {
        let shape = (Heads { queries: 4, kv: 2, size: 2 }, kv, window);
        let [_, at_once] = through_backend(&Cpu::new(best_isa(), 1).unwrap(), shape, &rows, &[515], None);
        let in_steps =
            everywhere(|cpu| through_backend(cpu, shape, &rows, &[255, 1, 1, 1, 253, 1, 1, 1, 1], None)[1].clone());
        assert_eq!(bits(&in_steps), bits(&at_once));

        let last_query = &rows[514 * 16 + 6..][..2];
        let seen = rows.chunks(16).skip(515 - window.unwrap_or(515));
        let [keys, values] =
            [10, 14].map(|at| seen.clone().flat_map(|row| row[at..at + 2].to_vec()).collect::<Vec<_>>());
        assert_close(&at_once[at_once.len() - 2..], &naive(last_query, &keys, &values, 1.0), 2e-5);
    }
}

/// With one position, the result is its value as the cache holds it.
#[test]
fn the_f16_cache_rounds_to_the_nearest_and_stays_finite() {
    let values = [0.1, 1.0 + 2f32.powi(-11), 1.0 + 3.0 * 2f32.powi(-11), 3e-8, 1e-9, 65_519.0, 1e6, -1e6];
    let expected = [0.099_975_586, 1.0, 1.0 + 2f32.powi(-9), 2f32.powi(-24), 0.0, 65_504.0, 65_504.0, -65_504.0];
    let shape = (Heads { queries: 1, kv: 1, size: 8 }, KvFormat::F16, None);
    let row = [[0.5; 8], [1e6; 8], values].concat();
    assert_eq!(everywhere(|cpu| through_backend(cpu, shape, &row, &[1], None)[1].clone()), expected);
}
