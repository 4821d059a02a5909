//! The integer format with a scale for each 32, and the split of the output head that keeps rounding's damage small.

use nextok::internal::backend::Layout;
use nextok::internal::kernels::Cpu;
use nextok::internal::kernels::formats::Format;
use nextok::internal::kernels::matmul::{Finish, Input, matmul};
use nextok::{LoadOptions, Model, Weights};
use proptest::prelude::*;
use serde_json::json;

use crate::kernels::{dot, everywhere, pack};
use crate::support::folder::Folder;
use crate::support::{assert_close, assert_mentions, best_isa, last_logits, load, noise, seeded};

const GROUP: usize = 32;
const FORMAT: Format = Format::BlockQ8;

/// The weights as the format holds them.
pub fn stored(weights: &[f32], inputs: usize, layout: Layout, format: Format) -> Vec<f32> {
    everywhere(|cpu| {
        let (matrix, mut stored) = (pack(cpu, weights, inputs, layout, format), weights.to_vec());
        stored.chunks_mut(inputs).enumerate().for_each(|(output, into)| matrix.unpack_output(output, into));
        stored
    })
}

pub fn product(cpu: &Cpu, x: &[f32], weights: &[f32], inputs: usize, format: Format) -> Vec<f32> {
    let mut y = vec![0.0; x.len() / inputs * (weights.len() / inputs)];
    matmul(cpu, Input::plain(x), &pack(cpu, weights, inputs, Layout::InputsFirst, format), Finish::PLAIN, &mut y)
        .unwrap();
    y
}

pub fn largest(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

/// Each group to 255 levels.
pub fn rounded(row: &[f32]) -> Vec<f32> {
    let round =
        |value: f32, top: f32| (f64::from(value) * f64::from(127.0 / top)).round_ties_even() as f32 * top / 127.0;
    row.chunks(GROUP).flat_map(|group| group.iter().map(|&value| round(value, largest(group)))).collect()
}

pub fn squared_error(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum()
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn products_are_those_of_the_rounded_weights_and_activations(
        (rows, inputs, outputs) in prop_oneof![(1..15usize, 1..140usize, 1..140usize), (1..8usize, 760..1700usize, 1..20usize)],
    ) {
        let (x, weights) = (noise(1, rows * inputs), noise(2, outputs * inputs));
        let stored = stored(&weights, inputs, Layout::OutputsFirst, FORMAT);
        let expected: Vec<_> =
            x.chunks(inputs).map(rounded).flat_map(|x| stored.chunks(inputs).map(move |weights| dot(&x, weights))).collect();
        assert_close(&everywhere(|cpu| product(cpu, &x, &weights, inputs, FORMAT)), &expected, 1e-4);
    }

    #[test]
    fn q8_is_within_half_a_step(inputs in 1..100usize, power in -60..60i32) {
        let weights: Vec<_> = noise(1, 5 * inputs).iter().map(|weight| weight * 1.7f32.powi(power)).collect();
        let stored = stored(&weights, inputs, Layout::InputsFirst, Format::BlockQ8);
        let groups = |values: &[f32]| -> Vec<Vec<f32>> { values.chunks(inputs).flat_map(|row| row.chunks(GROUP)).map(Vec::from).collect() };
        for (given, stored) in groups(&weights).iter().zip(groups(&stored)) {
            // The step is rounded up to 8 significant bits.
            assert_close(&stored, given, f64::from(largest(given)) / 254.0 * (1.0 + 1.0 / 128.0));
        }
    }
}

#[test]
fn the_largest_codes_do_not_overflow() {
    for sign in [1.0, -1.0] {
        let weights: Vec<f32> = (0..GROUP).map(|input| if input == 0 { -1.0 } else { 1.0 }).collect();
        assert_close(&everywhere(|cpu| product(cpu, &[sign; GROUP], &weights, GROUP, FORMAT)), &[30.0 * sign], 0.3);
    }
}

#[test]
fn zeros_and_constants_survive_and_a_non_number_is_never_rounded_away() {
    let cpu = Cpu::new(best_isa(), 1).unwrap();
    for format in [FORMAT, Format::Q8, Format::Q4] {
        let run = |x: [f32; 2], weights: [f32; 2]| product(&cpu, &x.repeat(16), &weights.repeat(16), GROUP, format)[0];
        assert_eq!([run([0.0; 2], [1.0, 2.0]), run([1.0, 2.0], [0.0; 2])], [0.0; 2]);
        assert_close(&[run([1.0; 2], [0.5; 2]), run([1e-40; 2], [1e-40; 2])], &[16.0, 0.0], 0.07);
        for bad in [f32::NAN, f32::INFINITY] {
            assert!(!run([bad, 1.0], [1.0, 2.0]).is_finite() && !run([1.0; 2], [bad, 2.0]).is_finite());
        }
    }
}

/// As in GPT-2, every token's vector shares a large offset, and a few channels of the final norm are outliers. The layers
/// are silenced, so all damage is the head's and the embeddings'.
fn with_an_awkward_head(tied: bool) -> Folder {
    let folder = Folder::copy_of("tiny-gpt2");
    folder.amend("config.json", json!({"tie_word_embeddings": tied}));
    folder.edit_tensors(|tensors| {
        let offsets: Vec<_> = noise(5, 48).iter().map(|offset| 4.0 * offset).collect();
        let vectors =
            noise(6, 331 * 48).into_iter().zip(offsets.iter().cycle()).map(|(own, offset)| own / 5.0 + offset);
        let table = (vec![331, 48], vectors.collect::<Vec<_>>());
        tensors.extend(["transformer.wte.weight", "lm_head.weight"].map(|name| (name.into(), table.clone())));
        tensors.get_mut("transformer.ln_f.weight").unwrap().1.iter_mut().step_by(9).for_each(|gain| *gain = 15.0);
        tensors.iter_mut().filter(|(name, _)| name.contains("c_proj")).for_each(|(_, (_, values))| values.fill(0.0));
    });
    folder
}

#[test]
fn a_split_head_keeps_logits_close_and_their_sign() {
    let folder = with_an_awkward_head(true);
    let logits =
        |weights| last_logits(&load(folder.path(), LoadOptions::default().weights(weights), best_isa()), &[7, 300]);
    let exact = logits(Weights::F32);
    assert!(exact.iter().all(|logit| logit.abs() > 50.0));
    // Unsplit, a weight would be off by up to 0.008, 0.016 and 0.27, times activations of 15 and more.
    for (weights, tolerance) in [(Weights::Bf16, 0.02), (Weights::Q8, 0.05), (Weights::Q4, 0.3)] {
        assert_close(&logits(weights), &exact, tolerance);
    }
}

#[test]
fn an_untied_head_loads_at_every_width() {
    let folder = with_an_awkward_head(false);
    let logits = |weights| last_logits(&load(folder.path(), LoadOptions::default().weights(weights), best_isa()), &[7]);
    for weights in [Weights::Bf16, Weights::Q8, Weights::Q4] {
        assert_close(&logits(weights), &logits(Weights::F32), 2.0);
    }
}

#[test]
fn a_weight_that_is_not_a_number_is_an_error_at_every_width() {
    let folder = Folder::copy_of("tiny-gpt2");
    folder.edit_tensors(|tensors| tensors.get_mut("transformer.h.0.mlp.c_fc.weight").unwrap().1[77] = f32::NAN);
    for weights in [Weights::F32, Weights::F16, Weights::Bf16, Weights::Q8, Weights::Q4] {
        let model =
            Model::load_with(folder.path().to_str().unwrap(), &LoadOptions::default().weights(weights)).unwrap();
        assert_mentions(model.generate("The").unwrap_err(), &["NaN"]);
    }
}
