//! The rotated formats against a naive rotation, on every route and instruction set.

use nextok::internal::backend::Layout;
use nextok::internal::kernels::formats::Format;
use proptest::prelude::*;
use proptest::sample::select;

use crate::integer_weights::{largest, product, squared_error, stored};
use crate::kernels::{dot, everywhere};
use crate::support::{assert_close, bits, noise, seeded};

const FORMATS: [Format; 2] = [Format::Q8, Format::Q4];
const SIGNS: u64 = 0x9e37_79b9_7f4a_7c15;

/// The entry of the 64 by 64 rotation that takes input `from` to element `to`.
fn entry(to: usize, from: usize) -> f32 {
    if ((to & from).count_ones() + (SIGNS >> from & 1) as u32).is_multiple_of(2) { 1.0 } else { -1.0 }
}

/// The result is padded to whole blocks.
fn rotate(row: &[f32]) -> Vec<f32> {
    let element = |block: &[f32], to| block.iter().enumerate().map(|(from, value)| entry(to, from) * value).sum();
    row.chunks(64).flat_map(|block| (0..64).map(move |to| element(block, to))).collect()
}

fn rotate_back(row: &[f32]) -> Vec<f32> {
    let element =
        |block: &[f32], from| block.iter().enumerate().map(|(to, value)| entry(to, from) * value).sum::<f32>();
    row.chunks(64).flat_map(|block| (0..64).map(move |from| element(block, from) / 64.0)).collect()
}

/// As few groups of at most four blocks as will do, as even as they can be.
fn groups(row: &[f32]) -> impl Iterator<Item = &[f32]> {
    let blocks = row.len() / 64;
    let count = blocks.div_ceil(4);
    (0..count).map(move |group| &row[blocks * group / count * 64..blocks * (group + 1) / count * 64])
}

/// The activations as the product sees them.
fn rounded(row: &[f32]) -> Vec<f32> {
    let round =
        |value: f32, top: f32| (f64::from(value) * f64::from(127.0 / top)).round_ties_even() as f32 * top / 127.0;
    let rotated = rotate(row);
    let levels = groups(&rotated).flat_map(|group| {
        let top = largest(group);
        group.iter().map(move |&value| round(value, top))
    });
    rotate_back(&levels.collect::<Vec<_>>())
}

/// Sums of these are exact in any order, so the naive rotation rounds to the same bytes as the kernel's.
fn coarse_noise(seed: u64, count: usize) -> Vec<f32> {
    noise(seed, count).iter().map(|value| ((value * 64.0).floor() + 0.5) / 64.0).collect()
}

proptest! {
    #![proptest_config(seeded(24))]

    /// The sizes reach one tile and several, both halves of a matrix unit's step, several bands, and uneven groups.
    #[test]
    fn products_are_those_of_the_rounded_weights_and_activations(
        (rows, blocks, outputs) in prop_oneof![(1..7usize, 1..12usize, 1..140usize), (7..50usize, 1..8usize, 1..80usize), (290..300usize, 1..2usize, 1..20usize)],
        format in select(&FORMATS),
    ) {
        let inputs = 64 * blocks;
        let x = coarse_noise(1, rows * inputs);
        let weights = noise(2, outputs * inputs);
        let stored = stored(&weights, inputs, Layout::OutputsFirst, format);
        let expected: Vec<_> =
            x.chunks(inputs).map(rounded).flat_map(|x| stored.chunks(inputs).map(move |weights| dot(&x, weights))).collect();
        assert_close(&everywhere(|cpu| product(cpu, &x, &weights, inputs, format)), &expected, 1e-4);
    }

    #[test]
    fn any_number_of_inputs_gives_the_bits_of_zero_padding(rows in 1..24usize, inputs in 1..330usize, format in select(&FORMATS)) {
        let x = noise(1, rows * inputs);
        let weights = noise(2, 3 * inputs);
        let whole = inputs.next_multiple_of(64);
        let pad = |values: &[f32]| -> Vec<f32> { values.chunks(inputs).flat_map(|row| row.iter().copied().chain([0.0; 64]).take(whole)).collect() };
        let got = everywhere(|cpu| product(cpu, &x, &weights, inputs, format));
        prop_assert_eq!(bits(&got), bits(&everywhere(|cpu| product(cpu, &pad(&x), &pad(&weights), whole, format))));
    }

    #[test]
    fn q8_is_within_half_a_step(blocks in 1..7usize, power in -60..60i32) {
        let weights: Vec<_> = noise(1, 64 * blocks).iter().map(|weight| weight * 1.7f32.powi(power)).collect();
        let stored = rotate(&stored(&weights, weights.len(), Layout::InputsFirst, Format::Q8));
        for (given, stored) in groups(&rotate(&weights)).zip(groups(&stored)) {
            assert_close(stored, given, f64::from(largest(given)) / 254.0 * 1.001);
        }
    }

    /// A few large weights are what a scale for many inputs would suffer from without the rotation.
    #[test]
    fn outliers_cost_less_than_with_a_scale_for_each_32(seed in 0..1000u64) {
        let weights: Vec<_> = noise(seed, 16 * 256).iter().enumerate().map(|(at, weight)| if at % 41 == 0 { 30.0 * weight } else { *weight }).collect();
        let error = |format| squared_error(&weights, &stored(&weights, 256, Layout::InputsFirst, format));
        prop_assert!(error(Format::Q8) < error(Format::BlockQ8));
        let sixteen_levels = weights.chunks(32).flat_map(|block| {
            let [low, high] = [f32::min, f32::max].map(|pick| block.iter().copied().reduce(pick).unwrap());
            block.iter().map(move |weight| low + ((weight - low) / (high - low) * 15.0).round() * (high - low) / 15.0)
        });
        prop_assert!(error(Format::Q4) < squared_error(&weights, &sixteen_levels.collect::<Vec<_>>()));
    }
}

/// Every rotated weight and activation has the greatest size that its format can hold, and all have one sign.
#[test]
fn the_largest_codes_do_not_overflow() {
    let flat = rotate_back(&[1.0; 256]);
    for (format, rows) in FORMATS.into_iter().flat_map(|format| [(format, 1), (format, 20)]) {
        for (x_sign, weight_sign) in [(1.0, 1.0), (1.0, -1.0), (-1.0, 1.0), (-1.0, -1.0)] {
            let [x, weights] =
                [x_sign, weight_sign].map(|sign| flat.iter().map(|value| sign * value).collect::<Vec<_>>());
            let got = everywhere(|cpu| product(cpu, &x.repeat(rows), &weights, 256, format));
            assert_close(&got, &vec![4.0 * x_sign * weight_sign; rows], 0.02);
        }
    }
}
