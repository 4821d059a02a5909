//! The recurrent layers against their formulas in f64, at sizes that the tiny checkpoints do not reach.

use std::sync::Arc;

use nextok::internal::backend::candle::{Accelerator, CandleBackend};
use nextok::internal::backend::cpu::CpuBackend;
use nextok::internal::backend::{Activation, Backend, CacheShape, KvFormat, KvShape, Recurring};
use nextok::internal::kernels::Cpu;
use nextok::internal::kernels::formats::Format;
use nextok::internal::kernels::norm::LayerNorm;
use nextok::internal::kernels::recurrence::{Convolution, DeltaHeads, DeltaRule, Recurrence};
use nextok::internal::kernels::simd::Isa;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::sequence::Sequence;
use crate::support::{assert_close, bits, noise, seeded};

const EPSILON: f32 = 1e-3;

/// A layer and the inputs of one sequence. Without `heads` it is a short convolution.
#[derive(Debug, Clone, Copy)]
struct Case {
    heads: Option<DeltaHeads>,
    channels: usize,
    taps: usize,
    tokens: usize,
}

impl Case {
    fn outputs(&self) -> usize {
        self.heads.map_or(self.channels, |heads| heads.values * heads.value_size)
    }

    fn inputs(&self) -> Vec<f32> {
        noise(1, self.tokens * self.heads.map_or(3 * self.channels, |_| self.channels + self.outputs()))
    }

    fn rates(&self) -> Option<Vec<f32>> {
        self.heads.map(|heads| noise(2, self.tokens * 2 * heads.values).iter().map(|rate| 4.0 * rate).collect())
    }

    fn by_channel(&self) -> Vec<f32> {
        noise(3, self.channels * self.taps)
    }

    fn layer(&self) -> Recurrence {
        let convolution = Convolution::new(&self.by_channel(), self.taps, Some(noise(4, self.channels)));
        let Some(heads) = self.heads else { return Recurrence::ShortConvolution(convolution) };
        Recurrence::DeltaRule(DeltaRule {
            heads,
            convolution,
            activation: Activation::Silu,
            // The first head forgets slowly, and the last all at once.
            decay_rates: (0..heads.values).map(|head| 0.01 * 20f32.powi(head as i32)).collect(),
            step_biases: noise(5, heads.values),
            norm: LayerNorm { gain: noise(6, heads.value_size), bias: None, epsilon: EPSILON },
        })
    }

    fn naive(&self) -> Vec<f64> {
        let (inputs, weights, bias) = (self.inputs(), self.by_channel(), noise(4, self.channels));
        let input = |token: usize, column: usize| f64::from(inputs[token * inputs.len() / self.tokens + column]);
        let convolved = |token: usize, channel: usize, x: &dyn Fn(usize) -> f64| {
            let terms = (0..self.taps.min(token + 1))
                .map(|back| f64::from(weights[(channel + 1) * self.taps - 1 - back]) * x(token - back));
            f64::from(bias[channel]) + terms.sum::<f64>()
        };
        let Recurrence::DeltaRule(rule) = self.layer() else {
            let output = |token, at| {
                input(token, self.channels + at)
                    * convolved(token, at, &|t| input(t, at) * input(t, 2 * self.channels + at))
            };
            return (0..self.tokens * self.channels).map(|at| output(at / self.channels, at % self.channels)).collect();
        };

        let DeltaHeads { keys, key_size, values, value_size, take_keys_in_turn } = rule.heads;
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let squares = |x: &[f64]| x.iter().map(|x| x * x).sum::<f64>();
        let (rates, mut outputs) = (self.rates().unwrap(), Vec::new());
        let mut matrices = vec![vec![vec![0.0; key_size]; value_size]; values];
        for token in 0..self.tokens {
            let vector = |first: usize, size: usize| {
                let sums = (first..first + size).map(|at| convolved(token, at, &|t| input(t, at)));
                Vec::from_iter(sums.map(|x| x * sigmoid(x)))
            };
            for (head, columns) in matrices.iter_mut().enumerate() {
                let key_head = if take_keys_in_turn { head % keys } else { head * keys / values };
                let [query, key] = [key_head, keys + key_head].map(|index| {
                    let x = vector(index * key_size, key_size);
                    Vec::from_iter(x.iter().map(|element| element / (squares(&x) + 1e-6).sqrt()))
                });
                let [b, a] = [head, values + head].map(|at| f64::from(rates[token * 2 * values + at]));
                let step = (a + f64::from(rule.step_biases[head])).exp().ln_1p();
                let decay = (-f64::from(rule.decay_rates[head]) * step).exp();
                let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
                let mut result = Vec::new();
                for (column, value) in
                    columns.iter_mut().zip(vector(2 * keys * key_size + head * value_size, value_size))
                {
                    column.iter_mut().for_each(|element| *element *= decay);
                    let delta = sigmoid(b) * (value - dot(column, &key));
                    column.iter_mut().zip(&key).for_each(|(element, key)| *element += key * delta);
                    result.push(dot(column, &query) / (key_size as f64).sqrt());
                }
                let size = (squares(&result) / value_size as f64 + f64::from(EPSILON)).sqrt();
                for (at, (x, gain)) in result.iter().zip(&rule.norm.gain).enumerate() {
                    let gate = input(token, self.channels + head * value_size + at);
                    outputs.push(x / size * f64::from(*gain) * gate * sigmoid(gate));
                }
            }
        }
        outputs
    }

    /// The cache's blocks are small, so a head's state lies across several.
    fn run<B: Backend>(&self, backend: &B, step_tokens: usize, read: impl Fn(B::Rows) -> Vec<f32>) -> Vec<f32> {
        let layer = self.layer();
        let size = layer.part_state() * self.outputs().div_ceil(layer.part_outputs());
        let keys = KvShape { kv_heads: 1, head_size: 6, window: None };
        let shape = CacheShape::new(&[keys; 2], KvFormat::F32, None).with_states([7, 9, size]);
        let (mut cache, mut sequence) = (backend.new_cache(&shape, usize::MAX), Sequence::new(&shape.groups));
        let (layer, mut outputs) = (backend.load_recurrence(layer).unwrap(), Vec::new());
        for first in (0..self.tokens).step_by(step_tokens) {
            let count = step_tokens.min(self.tokens - first);
            let step = sequence.step(&vec![0; count], 1);
            let rows = |all: Vec<f32>| {
                let width = all.len() / self.tokens;
                backend.rows_from(all[first * width..][..count * width].to_vec(), width).unwrap()
            };
            let (inputs, rates) = (rows(self.inputs()), self.rates().map(rows));
            backend.prepare_cache(&mut cache, &step).unwrap();
            let recurring = Recurring { step: &step, layer: &shape.state_layers[2], inputs, rates };
            outputs.extend(read(backend.recur(&mut cache, &layer, recurring).unwrap()));
        }
        outputs
    }
}

fn case() -> impl Strategy<Value = Case> {
    let heads = (1..3usize, select(&[3usize, 16, 40]), 1..3usize, select(&[5usize, 32, 50, 128]), any::<bool>());
    let heads = heads.prop_map(|(keys, key_size, share, value_size, take_keys_in_turn)| DeltaHeads {
        keys,
        key_size,
        values: keys * share,
        value_size,
        take_keys_in_turn,
    });
    (prop::option::weighted(0.7, heads), 1..300usize, 2..8usize, 1..80usize).prop_map(
        |(heads, channels, taps, tokens)| Case {
            heads,
            channels: heads.map_or(channels, |heads| heads.channels()),
            taps,
            tokens,
        },
    )
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn both_backends_follow_the_formulas_and_ours_has_the_same_bits_however_it_runs(case in case()) {
        let expected = case.naive();
        let on_cpu = |isa, threads, step_tokens| {
            let backend = CpuBackend::new(Arc::new(Cpu::new(isa, threads).unwrap()), Format::F32);
            case.run(&backend, step_tokens, |rows| rows.as_ref().to_vec())
        };
        let whole = on_cpu(Isa::available()[0], 1, case.tokens);
        assert_close(&whole, &expected, 1e-4);
        for (isa, (threads, step_tokens)) in Isa::available().into_iter().zip([(2, 1), (3, 7), (1, 65)].into_iter().cycle()) {
            prop_assert!(bits(&on_cpu(isa, threads, step_tokens)) == bits(&whole), "{}", isa.name());
        }
        let candle = CandleBackend::new(Accelerator::cpu(), Format::F32);
        assert_close(&case.run(&candle, 9, |rows| rows.flatten_all().unwrap().to_vec1().unwrap()), &expected, 1e-4);
    }
}
