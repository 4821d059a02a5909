//! SmolLM2-135M on our kernels and in candle-transformers, both at f32. It downloads the model.

#[path = "../tests/behaviour/support/baseline.rs"]
mod baseline;
#[path = "../tests/behaviour/support/sequence.rs"]
mod sequence;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use nextok::internal::runtime::Runtime;
use nextok::{Device, LoadOptions, Weights};
use sequence::Sequence;

const PROMPT: usize = 128;
const STEPS: usize = 16;

fn llama(criterion: &mut Criterion) {
    let options = LoadOptions::default().device(Device::Cpu).weights(Weights::F32);
    let runtime = Runtime::load("smollm2-135m-instruct", &options).unwrap();
    let (groups, files) = (runtime.network.shape().cache.groups.clone(), &runtime.checkpoint.place().files);
    let (mut forward, mut sequence) = (runtime.network.clone().start(usize::MAX), Sequence::new(&groups));
    let ours: baseline::Baseline = Box::new(move |tokens, position| {
        if position == 0 {
            sequence = Sequence::new(&groups);
        }
        (*forward(&sequence.step(tokens, 1)).unwrap()).as_ref().to_vec()
    });
    for (name, mut model) in [("nextok", ours), ("candle-transformers", baseline::load_baseline(files))] {
        let mut group = criterion.benchmark_group(name);
        group.sample_size(10).throughput(Throughput::Elements(PROMPT as u64));
        group.bench_function("prefill", |bencher| bencher.iter(|| model(&[100; PROMPT], 0)));
        group.throughput(Throughput::Elements(STEPS as u64));
        group.bench_function("decode", |bencher| {
            bencher.iter(|| (0..STEPS).for_each(|position| drop(model(&[100], position))))
        });
    }
}

criterion_group!(benches, llama);
criterion_main!(benches);
