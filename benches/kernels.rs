//! The kernels at GPT-2's shapes. One matrix fits in a CPU's caches, so these show arithmetic, not memory.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use nextok::internal::backend::Layout;
use nextok::internal::backend::cpu::TensorSource;
use nextok::internal::checkpoint::tensors::Tensor;
use nextok::internal::kernels::Cpu;
use nextok::internal::kernels::attention::{PAGE_TOKENS, Query, attend, page_len};
use nextok::internal::kernels::formats::Width;
use nextok::internal::kernels::matmul::{Finish, matmul};
use nextok::internal::kernels::matrix::Matrix;
use nextok::internal::kernels::memory::Arena;
use nextok::internal::kernels::norm::LayerNorm;
use nextok::internal::kernels::pool::available_threads;
use nextok::internal::kernels::simd::Isa;

const WIDTH: usize = 768;
const HEAD_SIZE: usize = 64;

fn cpu() -> Cpu {
    Cpu::new(Isa::from_environment().unwrap(), available_threads()).unwrap()
}

fn values(count: usize) -> Vec<f32> {
    (0..count).map(|index| (index as f32).sin()).collect()
}

/// An element is one multiplication or addition, so Gelem/s is GFLOP/s.
fn products(criterion: &mut Criterion) {
    let (cpu, mut group, outputs) = (cpu(), criterion.benchmark_group("matmul"), 4 * WIDTH);
    let tensor = Tensor::from_values(values(WIDTH * outputs), &[WIDTH, outputs]);
    let source = TensorSource::new(&tensor, Layout::InputsFirst);
    for width in [Width::F32, Width::F16, Width::Bf16, Width::Q8, Width::Q4] {
        let weights = Matrix::pack(&cpu, &mut Arena::default(), &source, width).unwrap();
        for rows in [1, 4, 8, 32, 512] {
            let (x, mut y) = (values(rows * WIDTH), vec![0.0; rows * outputs]);
            group.throughput(Throughput::Elements((2 * rows * WIDTH * outputs) as u64));
            group.bench_function(format!("{}/{rows}", width.name()), |bench| {
                bench.iter(|| matmul(&cpu, &x, &weights, Finish::PLAIN, &mut y).unwrap());
            });
        }
    }
}

fn attention(criterion: &mut Criterion) {
    let (isa, vector, mut group) = (cpu().isa, values(HEAD_SIZE), criterion.benchmark_group("attention"));
    let pages = vec![vec![std::array::from_fn(|lane| lane as f32 / 16.0); page_len(HEAD_SIZE)]; 512 / PAGE_TOKENS];
    let pages: Vec<_> = pages.iter().map(Vec::as_slice).collect();
    for count in [1, 96] {
        let queries: Vec<_> = (513 - count..=512).map(|visible| Query { vector: &vector, visible }).collect();
        group.throughput(Throughput::Elements(
            queries.iter().map(|query| 4 * HEAD_SIZE * query.visible).sum::<usize>() as u64,
        ));
        group.bench_function(count.to_string(), |bench| {
            bench.iter(|| attend(isa, &queries, &pages, 0.125, &mut |_, result| _ = std::hint::black_box(result)));
        });
    }
}

fn norm(criterion: &mut Criterion) {
    let (cpu, norm) = (cpu(), LayerNorm { gain: values(WIDTH), bias: Some(values(WIDTH)), epsilon: 1e-5 });
    let (x, mut y) = (values(512 * WIDTH), vec![0.0; 512 * WIDTH]);
    criterion.bench_function("layer_norm/512", |bench| bench.iter(|| norm.apply(&cpu, &x, &mut y)));
}

criterion_group!(benches, products, attention, norm);
criterion_main!(benches);
