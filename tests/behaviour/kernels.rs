//! Each kernel agrees with a naive one in f64 on awkward sizes, and has the same bits on every instruction set.

use std::sync::atomic::{AtomicUsize, Ordering};

use nextok::internal::backend::cpu::TensorSource;
use nextok::internal::backend::{Activation, Layout};
use nextok::internal::checkpoint::tensors::Tensor;
use nextok::internal::kernels::formats::Format;
use nextok::internal::kernels::matmul::{Finish, Input, gated_matmul, matmul};
use nextok::internal::kernels::matrix::Matrix;
use nextok::internal::kernels::memory::Arena;
use nextok::internal::kernels::norm::LayerNorm;
use nextok::internal::kernels::pool::{Pool, Tally};
use nextok::internal::kernels::simd::Isa;
use nextok::internal::kernels::{Cpu, scan};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{assert_close, bits, every_isa, noise, seeded};

/// Runs `kernel` on every instruction set, each with another thread count, and gives the one result.
pub fn everywhere(kernel: impl Fn(&Cpu) -> Vec<f32>) -> Vec<f32> {
    let cpus = every_isa().into_iter().zip(1..).map(|(isa, threads)| Cpu::new(isa, threads).unwrap());
    let mut results: Vec<_> = cpus.map(|cpu| kernel(&cpu)).collect();
    assert!(results.iter().all(|result| bits(result) == bits(&results[0])), "the instruction sets differ");
    results.remove(0)
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// `by_output` has each output's weights in a row.
pub fn pack(cpu: &Cpu, by_output: &[f32], inputs: usize, layout: Layout, format: Format) -> Matrix {
    let outputs = by_output.len() / inputs;
    let by_input = (0..by_output.len()).map(|at| by_output[at % outputs * inputs + at / outputs]);
    let tensor = match layout {
        Layout::OutputsFirst => Tensor::from_values(by_output.to_vec(), &[outputs, inputs]),
        Layout::InputsFirst => Tensor::from_values(by_input.collect(), &[inputs, outputs]),
    };
    Matrix::pack(cpu, &mut Arena::default(), &TensorSource::new(&tensor, layout), format).unwrap()
}

pub fn identity(size: usize) -> Vec<f32> {
    (0..size * size).map(|at| f32::from(at % (size + 1) == 0)).collect()
}

fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Identity => x,
        Activation::GeluTanh => {
            0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
        Activation::GeluErf | Activation::GeluErfLibm => 0.5 * x * (1.0 + libm::erf(x / 2f64.sqrt())),
        Activation::Relu => x.max(0.0),
        Activation::Silu => x / (1.0 + (-x).exp()),
    }
}

pub const ACTIVATIONS: [Activation; 6] = [
    Activation::Identity,
    Activation::GeluTanh,
    Activation::GeluErf,
    Activation::GeluErfLibm,
    Activation::Relu,
    Activation::Silu,
];

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn float_products(
        (rows, inputs, outputs) in prop_oneof![(1..15usize, 1..140usize, 1..140usize), (1..8usize, 760..1700usize, 1..20usize), (280..300usize, 1..9usize, 60..70usize), (120..124usize, 770..780usize, 1..5usize)],
        format in select(&[Format::F32, Format::F16, Format::Bf16]),
        layout in select(&[Layout::InputsFirst, Layout::OutputsFirst]),
        activation in select(&ACTIVATIONS),
        (has_bias, accumulate) in any::<(bool, bool)>(),
    ) {
        let (x, weights) = (noise(1, rows * inputs), noise(2, outputs * inputs));
        let (bias, before) = (noise(3, outputs), noise(4, rows * outputs));
        let got = everywhere(|cpu| {
            let (mut y, finish) = (before.clone(), Finish { bias: has_bias.then_some(&bias), accumulate, activation });
            matmul(cpu, Input::plain(&x), &pack(cpu, &weights, inputs, layout, format), finish, &mut y).unwrap();
            y
        });
        let rounded: Vec<f32> = weights.iter().map(|&weight| match format {
            Format::F16 => half::f16::from_f32(weight).into(),
            Format::Bf16 => half::bf16::from_f32(weight).into(),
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
    fn gated_products(rows in 1..40usize, inputs in 1..20usize, outputs in 1..100usize) {
        let x = noise(1, rows * inputs);
        let weights = noise(2, 2 * outputs * inputs);
        let bias = noise(3, 2 * outputs);
        let tensor = Tensor::from_values(weights.clone(), &[2 * outputs, inputs]);
        let source = TensorSource::gated(&tensor);
        let got = everywhere(|cpu| {
            let mut y = vec![f32::NAN; rows * outputs];
            let matrix = Matrix::pack(cpu, &mut Arena::default(), &source, Format::F32).unwrap();
            gated_matmul(cpu, Input::plain(&x), &matrix, Some(&source.in_packed_order(&bias)), Activation::Silu, &mut y).unwrap();
            y
        });
        let linear = |row: usize, output: usize| dot(&x[row * inputs..][..inputs], &weights[output * inputs..][..inputs]) + f64::from(bias[output]);
        let expected = (0..rows * outputs).map(|at| activate(Activation::Silu, linear(at / outputs, at % outputs)) * linear(at / outputs, outputs + at % outputs));
        assert_close(&got, &expected.collect::<Vec<_>>(), 1e-4);
    }

    #[test]
    fn layer_and_rms_norm(rows in 1..40usize, width in 1..100usize, offset in -100f32..100.0, is_rms: bool) {
        let x: Vec<_> = noise(1, rows * width).iter().map(|value| 20.0 * value + offset).collect();
        let norm = LayerNorm { gain: noise(2, width), bias: (!is_rms).then(|| noise(3, width)), epsilon: 0.5 };
        let got = everywhere(|cpu| {
            let mut y = vec![f32::NAN; x.len()];
            let unchanged = pack(cpu, &identity(width), width, Layout::InputsFirst, Format::F32);
            matmul(cpu, Input { values: &x, norm: Some(&norm) }, &unchanged, Finish::PLAIN, &mut y).unwrap();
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
            matmul(cpu, Input::plain(&x), &pack(cpu, &[1.0], 1, Layout::InputsFirst, Format::F32), finish, &mut y)
                .unwrap();
            y
        });
        for (&x, got) in x.iter().zip(got) {
            assert_close(&[got], &[activate(activation, x.into())], 1e-6 * f64::from(x).abs());
        }
    }
}

#[test]
fn the_pool_runs_each_task_once_and_survives_a_panic() {
    [4, 70].into_iter().for_each(check_pool);
}

fn check_pool(threads: usize) {
    let pool = Pool::new(threads).unwrap();
    let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| pool.run(64, &|task| assert_ne!(task, 63))));
    assert!(failed.is_err());
    for tasks in (0..8000 / threads).map(|round| round % (9 * threads + 1)) {
        let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        pool.run(tasks, &|task| pool.run(2, &|_| _ = counts[task].fetch_add(1, Ordering::Relaxed)));
        assert!(counts.iter().all(|count| count.load(Ordering::Relaxed) == 2));
    }
}

#[test]
fn the_pool_counts_what_its_busiest_thread_reads() {
    let pool = Pool::new(4).unwrap();
    let work = || {
        // The shares are the tasks 0 and 1, then 2, then 3 and 4, then 5.
        pool.run(6, &|task| pool.report_read([1, 2, 10, 7, 8, 3][task]));
        pool.run(1, &|_| pool.report_read(100));
        pool.run(2, &|_| ());
    };
    work();
    assert_eq!(pool.count(work).1, Tally { parallel_calls: 2, bytes: 131, busiest_bytes: 115 });
}
