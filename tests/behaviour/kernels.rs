//! Each kernel agrees with a naive one in f64 on awkward sizes, and has the same bits on every instruction set.

use std::sync::atomic::{AtomicUsize, Ordering};

use nextok::internal::backend::cpu::TensorSource;
use nextok::internal::backend::{Activation, Layout};
use nextok::internal::checkpoint::tensors::Tensor;
use nextok::internal::kernels::attention::{self, PAGE_TOKENS, Query, page_len};
use nextok::internal::kernels::formats::Width;
use nextok::internal::kernels::matmul::{Finish, matmul};
use nextok::internal::kernels::matrix::Matrix;
use nextok::internal::kernels::memory::Arena;
use nextok::internal::kernels::norm::LayerNorm;
use nextok::internal::kernels::pool::Pool;
use nextok::internal::kernels::rowwise::{self, Heads};
use nextok::internal::kernels::simd::Isa;
use nextok::internal::kernels::{Cpu, scan};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{assert_close, bits, noise, seeded};

/// Runs `kernel` on every instruction set, each with another thread count, and gives the one result.
pub fn everywhere(kernel: impl Fn(&Cpu) -> Vec<f32>) -> Vec<f32> {
    let cpus = Isa::available().into_iter().zip(1..).map(|(isa, threads)| Cpu::new(isa, threads).unwrap());
    let mut results: Vec<_> = cpus.map(|cpu| kernel(&cpu)).collect();
    assert!(results.iter().all(|result| bits(result) == bits(&results[0])), "the instruction sets differ");
    results.remove(0)
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// `by_output` has each output's weights in a row.
pub fn pack(cpu: &Cpu, by_output: &[f32], inputs: usize, layout: Layout, width: Width) -> Matrix {
    let outputs = by_output.len() / inputs;
    let by_input = (0..by_output.len()).map(|at| by_output[at % outputs * inputs + at / outputs]);
    let tensor = match layout {
        Layout::OutputsFirst => Tensor::from_values(by_output.to_vec(), &[outputs, inputs]),
        Layout::InputsFirst => Tensor::from_values(by_input.collect(), &[inputs, outputs]),
    };
    Matrix::pack(cpu, &mut Arena::default(), &TensorSource::new(&tensor, layout), width).unwrap()
}

fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Identity => x,
        Activation::GeluTanh => {
            0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
        Activation::GeluErf => 0.5 * x * (1.0 + libm::erf(x / 2f64.sqrt())),
        Activation::Relu => x.max(0.0),
        Activation::Silu => x / (1.0 + (-x).exp()),
    }
}

const ACTIVATIONS: [Activation; 5] =
    [Activation::Identity, Activation::GeluTanh, Activation::GeluErf, Activation::Relu, Activation::Silu];

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn float_products(
        (rows, inputs, outputs) in prop_oneof![(1..15usize, 1..140usize, 1..140usize), (1..8usize, 760..1700usize, 1..20usize), (280..300usize, 1..9usize, 60..70usize), (120..124usize, 770..780usize, 1..5usize)],
        width in select(&[Width::F32, Width::F16, Width::Bf16]),
        layout in select(&[Layout::InputsFirst, Layout::OutputsFirst]),
        activation in select(&ACTIVATIONS),
        (has_bias, accumulate) in any::<(bool, bool)>(),
    ) {
        let (x, weights) = (noise(1, rows * inputs), noise(2, outputs * inputs));
        let (bias, before) = (noise(3, outputs), noise(4, rows * outputs));
        let got = everywhere(|cpu| {
            let (mut y, finish) = (before.clone(), Finish { bias: has_bias.then_some(&bias), accumulate, activation });
            matmul(cpu, &x, &pack(cpu, &weights, inputs, layout, width), finish, &mut y).unwrap();
            y
        });
        let rounded: Vec<f32> = weights.iter().map(|&weight| match width {
            Width::F16 => half::f16::from_f32(weight).into(),
            Width::Bf16 => half::bf16::from_f32(weight).into(),
            _ => weight,
        }).collect();
        let expected: Vec<_> = (0..rows * outputs).map(|at| {
            let product = dot(&x[at / outputs * inputs..][..inputs], &rounded[at % outputs * inputs..][..inputs]);
            let added = f64::from(has_bias) * f64::from(bias[at % outputs]) + f64::from(accumulate) * f64::from(before[at]);
            activate(activation, product + added)
        }).collect();
        assert_close(&got, &expected, 1e-4);
    }

    #[test]
    fn rotation_and_gate(rows in 1..40usize, half in 1..40usize) {
        let (width, angles) = (8 * half, noise(2, rows * half));
        let (x, [cos, sin]) = (noise(1, rows * width), [f32::cos, f32::sin].map(|of| Vec::from_iter(angles.iter().copied().map(of))));
        let turned = everywhere(|cpu| {
            let mut y = x.clone();
            rowwise::rotate(cpu, &mut y, width, Heads { size: 2 * half, counts: [2, 1], norms: None }, [&cos, &sin]);
            y
        });
        let expected = (0..x.len()).map(|at| {
            let angle = angles[at / width * half + at % half];
            match (at % width / half, at / half % 2) {
                (6.., _) => x[at],
                (_, 0) => x[at].hypot(x[at + half]) * (x[at + half].atan2(x[at]) + angle).cos(),
                _ => x[at].hypot(x[at - half]) * (x[at].atan2(x[at - half]) + angle).sin(),
            }
        });
        assert_close(&turned, &Vec::from_iter(expected), 1e-5);

        let gated = everywhere(|cpu| {
            let mut y = vec![f32::NAN; x.len() / 2];
            rowwise::gate(cpu, &x, Activation::Silu, &mut y, width / 2);
            y
        });
        let pairs = x.chunks(width).flat_map(|row| row.iter().zip(&row[width / 2..]));
        assert_close(&gated, &Vec::from_iter(pairs.map(|(gate, value)| gate / (1.0 + (-gate).exp()) * value)), 1e-5);
    }

    #[test]
    fn layer_and_rms_norm(rows in 1..40usize, width in 1..100usize, offset in -100f32..100.0, is_rms: bool) {
        let x: Vec<_> = noise(1, rows * width).iter().map(|value| 20.0 * value + offset).collect();
        let norm = LayerNorm { gain: noise(2, width), bias: (!is_rms).then(|| noise(3, width)), epsilon: 0.5 };
        let got = everywhere(|cpu| {
            let mut y = vec![f32::NAN; x.len()];
            norm.apply(cpu, &x, &mut y);
            y
        });
        for (x, got) in x.chunks(width).zip(got.chunks(width)) {
            let mean = if is_rms { 0.0 } else { x.iter().map(|&x| f64::from(x)).sum::<f64>() / width as f64 };
            let variance = x.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum::<f64>() / width as f64;
            let expected = |at: usize| (f64::from(x[at]) - mean) / (variance + 0.5).sqrt() * f64::from(norm.gain[at]) + norm.bias.as_ref().map_or(0.0, |bias| f64::from(bias[at]));
            assert_close(got, &(0..width).map(expected).collect::<Vec<_>>(), 1e-4);
        }
    }

    #[test]
    fn causal_attention(cached in 0..70usize, count in 1..15usize, size in 1..90usize, scale in 0.1f32..3.0) {
        let positions = cached + count;
        let (queries, keys, values) = (noise(1, count * size), noise(2, positions * size), noise(3, positions * size));
        // Slots that were never written may hold anything.
        let mut pages = vec![vec![[f32::NAN; 16]; page_len(size)]; positions.div_ceil(PAGE_TOKENS)];
        for (at, (key, value)) in keys.chunks(size).zip(values.chunks(size)).enumerate() {
            attention::store(&mut pages[at / PAGE_TOKENS], at % PAGE_TOKENS, key, value);
        }
        let queries: Vec<_> = queries.chunks(size).zip(cached + 1..).map(|(vector, visible)| Query { vector, visible }).collect();
        let got = everywhere(|cpu| {
            let (mut results, pages) = (Vec::new(), pages.iter().map(Vec::as_slice).collect::<Vec<_>>());
            attention::attend(cpu.isa, &queries, &pages, scale, &mut |_, result| results.extend(result));
            results
        });
        prop_assert_eq!(got.len(), count * size);
        for (query, got) in queries.iter().zip(got.chunks(size)) {
            let weight = |key| (dot(query.vector, key) * f64::from(scale)).exp();
            let weights: Vec<_> = keys.chunks(size).take(query.visible).map(weight).collect();
            let mix = |at: usize| weights.iter().zip(values.chunks(size)).map(|(w, v)| w * f64::from(v[at])).sum::<f64>();
            let expected: Vec<_> = (0..size).map(|at| mix(at) / weights.iter().sum::<f64>()).collect();
            assert_close(got, &expected, 2e-5);
        }
    }

    #[test]
    fn scans(count in 1..1500usize, bar in -1f32..1.0) {
        let values = noise(count as u64, count);
        for isa in Isa::available() {
            prop_assert_eq!(scan::max(isa, &values), values.iter().copied().fold(f32::MIN, f32::max));
            let (expected, mut visited) = ((0..count).filter(|&at| values[at] >= bar).collect::<Vec<_>>(), Vec::new());
            scan::visit_between(isa, &values, bar, 2.0, |at| { visited.push(at); bar });
            prop_assert_eq!(&visited, &expected);
            let (found, mass) = scan::count_and_mass(isa, &values, &values, bar);
            prop_assert_eq!(found, expected.len());
            assert_close(&[mass], &[expected.iter().map(|&at| f64::from(values[at])).sum::<f64>()], 1e-3);
        }
    }
}

#[test]
fn exp_is_within_two_units_in_the_last_place() {
    let x: Vec<_> = (-80_000..88_000).step_by(7).map(|x| x as f32 / 1000.0).chain([-81.0, f32::NEG_INFINITY]).collect();
    let got = everywhere(|cpu| {
        let mut y = vec![0.0; x.len()];
        scan::exponentiate(cpu.isa, &x, 0.0, &mut y);
        y
    });
    for (&x, got) in x.iter().zip(got) {
        let expected = if x < -80.0 { 0.0 } else { f64::from(x).exp() as f32 };
        assert!(got.to_bits().abs_diff(expected.to_bits()) <= 2, "exp({x}) is {expected}, not {got}");
    }
}

#[test]
fn activations_hold_at_extremes() {
    let x = [-1e30, -3000.0, -20.0, -1e-30, 0.0, 1e-30, 20.0, 3000.0];
    for activation in ACTIVATIONS {
        let got = everywhere(|cpu| {
            let (mut y, finish) = (vec![0.0; x.len()], Finish { bias: None, accumulate: false, activation });
            matmul(cpu, &x, &pack(cpu, &[1.0], 1, Layout::InputsFirst, Width::F32), finish, &mut y).unwrap();
            y
        });
        for (&x, got) in x.iter().zip(got) {
            assert_close(&[got], &[activate(activation, x.into())], 1e-6 * f64::from(x).abs());
        }
    }
}

#[test]
fn the_pool_runs_each_task_once_and_survives_a_panic() {
    let pool = Pool::new(4).unwrap();
    let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| pool.run(64, &|task| assert_ne!(task, 63))));
    assert!(failed.is_err());
    for tasks in (0..2000).map(|round| round % 37) {
        let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        pool.run(tasks, &|task| pool.run(2, &|_| _ = counts[task].fetch_add(1, Ordering::Relaxed)));
        assert!(counts.iter().all(|count| count.load(Ordering::Relaxed) == 2));
    }
}
