//! Single operations at shapes that no tiny model has, against the CPU's backend or against sorting.

use std::sync::Arc;

use nextok::internal::backend::cpu::CpuBackend;
use nextok::internal::backend::cuda::{CudaBackend, Gpu};
use nextok::internal::backend::{
    Activation, Attention, Backend, CacheShape, Heads, KvFormat, KvShape, Layout, Normed, Qkv,
};
use nextok::internal::checkpoint::tensors::Tensor;
use nextok::internal::kernels::Cpu;
use nextok::internal::kernels::formats::Format;
use nextok::internal::kernels::norm::LayerNorm;
use nextok::internal::step::Shortlist;
use proptest::prelude::*;
use proptest::sample::select;

use crate::kernels::ACTIVATIONS;
use crate::support::sequence::Sequence;
use crate::support::{best_isa, bits, noise, seeded};

fn cpu(format: Format) -> CpuBackend {
    CpuBackend::new(Arc::new(Cpu::new(best_isa(), 1).unwrap()), format)
}

fn cuda(format: Format) -> CudaBackend {
    CudaBackend::new(&Gpu::emulated().unwrap(), cpu(format)).unwrap()
}

fn random(seed: u64, shape: &[usize]) -> Tensor {
    Tensor::from_values(noise(seed, shape.iter().product()), shape)
}

fn identity(size: usize) -> Tensor {
    Tensor::from_values((0..size * size).map(|at| f32::from(at % (size + 1) == 0)).collect(), &[size, size])
}

/// Rows reach the host only as logits, so they go through a head that is the identity. At f32 it changes no number.
fn read<B: Backend>(b: &B, x: &B::Rows, width: usize) -> Vec<f32> {
    let head = b.load_head(identity(width), None, false).unwrap();
    (*b.logits(&head, Normed(None, x), None, None).unwrap()).as_ref().to_vec()
}

#[derive(Debug)]
struct Product {
    rows: usize,
    inputs: usize,
    outputs: usize,
    /// 0 for none, 1 for RMS norm and 2 for layer norm.
    norm: u8,
    has_bias: bool,
    activation: Activation,
    is_gated: bool,
}

impl Product {
    /// The product, with a second one added onto it.
    fn on<B: Backend>(&self, b: &B) -> Vec<u32> {
        let Self { rows, inputs, outputs, activation, .. } = *self;
        let bias = |outputs| self.has_bias.then(|| random(1, &[outputs]));
        let [gain, offsets] = [2, 3].map(|seed| random(seed, &[inputs]).to_vec());
        let norm = b.load_norm(LayerNorm { gain, bias: (self.norm == 2).then_some(offsets), epsilon: 1e-5 }).unwrap();
        let plain = b.load_linear(random(4, &[outputs, inputs]), Layout::OutputsFirst, bias(outputs)).unwrap();
        let gated = b.load_gated(random(5, &[2 * outputs, inputs]), bias(2 * outputs)).unwrap();
        let x = b.rows_from(noise(6, rows * inputs), inputs).unwrap();
        let input = Normed((self.norm > 0).then_some(&norm), &x);
        let y = if self.is_gated {
            b.project_gated(&gated, input, activation)
        } else {
            b.project(&plain, input, activation)
        };
        let mut y = y.unwrap();
        b.project_onto(&plain, x, &mut y).unwrap();
        bits(&read(b, &y, outputs))
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    /// The inputs go up to nine stretches, or 26 groups.
    #[test]
    fn a_product_of_any_shape_has_the_cpus_bits(
        format in select(&[Format::F32, Format::F16, Format::Bf16, Format::Q8, Format::Q4]),
        rows in prop_oneof![1..3usize, 9..18usize, 64..67usize],
        inputs in prop_oneof![1..300usize, 700..2400usize, 3000..6500usize],
        outputs in 1..70usize,
        (norm, has_bias, is_gated) in (0..3u8, any::<bool>(), any::<bool>()),
        activation in select(&ACTIVATIONS),
    ) {
        let product = Product { rows, inputs, outputs, norm, has_bias, activation, is_gated };
        prop_assert!(product.on(&cuda(format)) == product.on(&cpu(format)));
    }

    /// Rounding the logits makes ties, and many of them overflow the list of candidates.
    #[test]
    fn every_logit_that_a_shortlist_needs_comes_back(
        vocabulary in 1..900usize,
        steps in select(&[1.0f32, 30.0, 1e6]),
        lists in prop::collection::vec((1..140usize, prop::collection::vec(0..900u32, 0..400)), 1..3),
    ) {
        let lists: Vec<_> = lists.into_iter().map(|(count, demoted)| Shortlist::new(count, demoted)).collect();
        let exact: Vec<_> = noise(vocabulary as u64, vocabulary).into_iter().map(|x| (x * steps).round()).collect();
        let b = cuda(Format::F32);
        let head = b.load_head(Tensor::from_values(exact.clone(), &[vocabulary, 1]), None, false).unwrap();
        let ones = b.rows_from(vec![1.0; lists.len()], 1).unwrap();
        let got = b.logits(&head, Normed(None, &ones), None, Some(&lists)).unwrap();

        for (list, got) in lists.iter().zip((*got).as_ref().chunks(vocabulary)) {
            let eligible = (0..).zip(&exact).filter(|(token, _)| !list.demoted.contains(token));
            let mut eligible: Vec<f32> = eligible.map(|(_, &logit)| logit).collect();
            eligible.sort_by(|a, b| b.total_cmp(a));
            let bar = eligible.get(list.count - 1).copied().unwrap_or(f32::NEG_INFINITY);
            for (&got, &exact) in got.iter().zip(&exact) {
                prop_assert!(got == exact || exact < bar && got == f32::NEG_INFINITY);
            }
        }
    }
}

#[test]
fn a_logit_that_is_no_number_comes_back_wherever_it_is() {
    let b = cuda(Format::F32);
    for (token, flaw) in [(5, f32::NAN), (700, f32::NAN), (300, f32::INFINITY)] {
        let mut logits = noise(1, 800);
        logits[token] = flaw;
        let head = b.load_head(Tensor::from_values(logits, &[800, 1]), None, false).unwrap();
        let (one, greedy) = (b.rows_from(vec![1.0], 1).unwrap(), [Shortlist::new(1, vec![5])]);
        let got = b.logits(&head, Normed(None, &one), None, Some(&greedy)).unwrap();
        let got = (*got).as_ref();
        assert!(if flaw.is_nan() { got[token].is_nan() } else { got[token] == flaw });
        assert!(got.iter().filter(|logit| logit.is_finite()).count() <= 2);
    }
}

#[test]
fn each_activation_has_the_cpus_bits_over_its_whole_range() {
    fn activated<B: Backend>(b: &B, values: &[f32], activation: Activation) -> Vec<u32> {
        let linear = b.load_linear(identity(32), Layout::OutputsFirst, None).unwrap();
        let x = b.rows_from(values.to_vec(), 32).unwrap();
        bits(&read(b, &b.project(&linear, Normed(None, &x), activation).unwrap(), 32))
    }
    let scales = [1e-40, 1e-9, 0.01, 1.0, 2.0, 2.0, 4.0, 4.0, 5.0, 9.0, 9.0, 100.0, 1e6];
    let values = (0..).zip(scales).flat_map(|(seed, scale)| noise(seed, 4096).into_iter().map(move |x| x * scale));
    let values: Vec<_> = values.collect();
    for activation in ACTIVATIONS {
        let got = activated(&cuda(Format::F32), &values, activation);
        assert!(got == activated(&cpu(Format::F32), &values, activation), "{activation:?}");
    }
}

/// The last two rows' attention, after `tokens` tokens.
fn attended<B: Backend>(b: &B, shape: KvShape, kv: KvFormat, tokens: usize) -> Vec<u32> {
    let heads = Heads { queries: 2 * shape.kv_heads, kv: shape.kv_heads, size: shape.head_size };
    let cache_shape = CacheShape::new(&[shape], kv, None);
    let step = Sequence::new(&cache_shape.groups).step(&vec![0; tokens], 2);
    let (mut cache, layer) = (b.new_cache(&cache_shape, usize::MAX), cache_shape.layers[0]);
    b.prepare_cache(&mut cache, &step).unwrap();

    let linear = b.load_linear(random(1, &[4 * heads.kv * heads.size, 4]), Layout::OutputsFirst, None).unwrap();
    let x = b.rows_from(noise(2, tokens * 4), 4).unwrap();
    let plain = Qkv { heads, norms: &[None, None, None], angles: None };
    let mut qkv = b.project_qkv(&linear, Normed(None, &x), plain, (&mut cache, layer)).unwrap();
    b.keep_rows(&mut qkv, &step.logit_rows).unwrap();
    let rows = &step.logit_rows;
    let attention =
        Attention { step: &step, layer, query_heads: heads.queries, scale: 0.3, sums_f32_at_once: true, rows };
    bits(&read(b, &b.attend(&mut cache, attention, qkv).unwrap(), heads.queries * heads.size))
}

#[test]
fn attention_has_the_cpus_bits_with_the_largest_heads_and_past_the_scores_that_it_keeps() {
    let cases = [
        (1, 512, None, 70),
        (1, 300, Some(33), 270),
        (2, 5, None, 2400),
        (1, 24, Some(2100), 2305),
        (1, 8, Some(1), 257),
    ];
    for (kv_heads, head_size, window, tokens) in cases {
        for kv in [KvFormat::F32, KvFormat::F16] {
            let shape = KvShape { kv_heads, head_size, window };
            let got = attended(&cuda(Format::F32), shape, kv, tokens);
            assert!(got == attended(&cpu(Format::F32), shape, kv, tokens), "{shape:?} in {kv:?}");
        }
    }
}
