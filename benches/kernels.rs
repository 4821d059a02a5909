//! The kernels at GPT-2's shapes. One matrix fits in a CPU's caches, so these show arithmetic, not memory.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use nextok::internal::backend::Layout;
use nextok::internal::backend::cpu::TensorSource;
use nextok::internal::checkpoint::tensors::Tensor;
use nextok::internal::kernels::Cpu;
use nextok::internal::kernels::attention::{Context, Entry, PAGE_TOKENS, Query, SEGMENT_PAGES, attend, page_len};
use nextok::internal::kernels::formats::Format;
use nextok::internal::kernels::matmul::{Finish, Input, matmul};
use nextok::internal::kernels::matrix::Matrix;
use nextok::internal::kernels::memory::Arena;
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
    for format in [Format::F32, Format::F16, Format::Bf16, Format::Q8, Format::Q4, Format::BlockQ8] {
        let weights = Matrix::pack(&cpu, &mut Arena::default(), &source, format).unwrap();
        for rows in [1, 4, 8, 32, 512] {
            let (x, mut y) = (values(rows * WIDTH), vec![0.0; rows * outputs]);
            group.throughput(Throughput::Elements((2 * rows * WIDTH * outputs) as u64));
            group.bench_function(format!("{}/{rows}", format.name()), |bench| {
                bench.iter(|| matmul(&cpu, Input::plain(&x), &weights, Finish::PLAIN, &mut y).unwrap());
            });
        }
    }
}

fn attention(criterion: &mut Criterion) {
    attention_with(criterion, "attention/f32", 0.5f32);
    attention_with(criterion, "attention/f16", half::f16::from_f32(0.5));
}

fn attention_with<T: Entry>(criterion: &mut Criterion, name: &str, entry: T) {
    let isa = cpu().isa;
    let vector = values(HEAD_SIZE);
    let pages = vec![vec![[[entry; 16]; 16]; page_len(HEAD_SIZE)]; 512 / PAGE_TOKENS];
    let pages: Vec<_> = pages.iter().map(Vec::as_slice).collect();
    let context = Context { pages: &pages, first_page: 0, upcoming: &[], segment_pages: SEGMENT_PAGES, scale: 0.125 };
    let mut group = criterion.benchmark_group(name);
    for count in [1, 96] {
        let queries: Vec<_> = (513 - count..=512).map(|end| Query { vector: &vector, visible: 0..end }).collect();
        group.throughput(Throughput::Elements(
            queries.iter().map(|query| 4 * HEAD_SIZE * query.visible.len()).sum::<usize>() as u64,
        ));
        group.bench_function(count.to_string(), |bench| {
            bench.iter(|| attend(isa, &queries, context, &mut |_, result| _ = std::hint::black_box(result)));
        });
    }
}

criterion_group!(benches, products, attention);
criterion_main!(benches);
