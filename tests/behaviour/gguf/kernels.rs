//! The products with GGUF's types agree with naive ones on the widened weights, on every instruction set.

use half::f16;
use nextok::internal::backend::Layout;
use nextok::internal::backend::cpu::TensorSource;
use nextok::internal::checkpoint::mapping::Mapped;
use nextok::internal::checkpoint::tensors::{Stored, Tensor};
use nextok::internal::kernels::Cpu;
use nextok::internal::kernels::formats::Format;
use nextok::internal::kernels::matmul::{Finish, Input, matmul};
use nextok::internal::kernels::matrix::Matrix;
use nextok::internal::kernels::memory::Arena;
use nextok::internal::quant::Quant;
use proptest::prelude::*;
use proptest::sample::select;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::integer_weights::{largest, rounded};
use crate::kernels::{dot, everywhere};
use crate::support::folder::Folder;
use crate::support::{assert_close, best_isa, bits, noise, seeded};

/// Where a unit has its f16 numbers, which unlike its other bytes cannot be arbitrary.
fn places_of_f16(quant: Quant) -> &'static [usize] {
    match quant {
        Quant::Q8_0 | Quant::Q4_0 | Quant::Q5_0 | Quant::Iq4Nl | Quant::Iq4Xs => &[0],
        Quant::Q4_1 | Quant::Q5_1 | Quant::Q4K | Quant::Q5K => &[0, 2],
        Quant::Q2K => &[80, 82],
        Quant::Q3K => &[108],
        Quant::Q6K => &[208],
    }
}

/// Its codes and multipliers are random, or else all made of the byte `fill`.
fn tensor(quant: Quant, outputs: usize, inputs: usize, fill: Option<u8>) -> Tensor {
    let mut random = ChaCha8Rng::seed_from_u64(outputs as u64);
    let mut bytes = vec![0; Stored::Quant(quant).bytes(outputs * inputs)];
    bytes.fill_with(|| fill.unwrap_or_else(|| random.random()));
    for unit in bytes.chunks_mut(quant.unit_bytes()) {
        for &at in places_of_f16(quant) {
            unit[at..at + 2].copy_from_slice(&f16::from_f32(random.random_range(-0.01..0.01)).to_le_bytes());
        }
    }
    let mapped = Mapped::open(&Folder::empty().write("weights", bytes)).unwrap();
    Tensor::mapped(mapped, Stored::Quant(quant), &[outputs, inputs])
}

fn pack(cpu: &Cpu, tensor: &Tensor) -> Matrix {
    Matrix::pack(cpu, &mut Arena::default(), &TensorSource::new(tensor, Layout::OutputsFirst), Format::Quant).unwrap()
}

fn product(cpu: &Cpu, x: &[f32], weights: &Matrix) -> Vec<f32> {
    let mut y = vec![0.0; x.len() / weights.inputs * weights.outputs];
    matmul(cpu, Input::plain(x), weights, Finish::PLAIN, &mut y).unwrap();
    y
}

fn check_product(x: &[f32], tensor: &Tensor) {
    let (inputs, weights) = (tensor.shape[1], tensor.to_vec());
    let expected: Vec<_> =
        x.chunks(inputs).map(rounded).flat_map(|x| weights.chunks(inputs).map(move |row| dot(&x, row))).collect();
    let got = everywhere(|cpu| product(cpu, x, &pack(cpu, tensor)));
    // Only the rounding of f32 sums is allowed for. One wrong code would move an output by hundreds of times this.
    assert_close(&got, &expected, 2e-7 * f64::from(largest(&weights)) * inputs as f64);

    let cpu = Cpu::new(best_isa(), 1).unwrap();
    let matrix = pack(&cpu, tensor);
    let one_by_one: Vec<_> = x.chunks(inputs).flat_map(|row| product(&cpu, row, &matrix)).collect();
    assert!(bits(&one_by_one) == bits(&got), "a row's result depends on its neighbours");
    for (output, expected) in weights.chunks(inputs).enumerate() {
        let mut row = vec![0.0; inputs];
        matrix.unpack_output(output, &mut row);
        assert_eq!(row, expected);
    }
}

#[test]
fn every_type_gives_the_product_of_its_weights_and_the_rounded_activations() {
    for quant in Quant::ALL {
        let inputs = if quant.has_super_blocks() { 512 } else { 352 };
        for (rows, outputs) in [(1, 70), (2, 1), (7, 17), (13, 18)] {
            check_product(&noise(1, rows * inputs), &tensor(quant, outputs, inputs, None));
        }
    }
}

#[test]
fn the_largest_codes_and_activations_do_not_overflow() {
    for (quant, fill) in Quant::ALL.into_iter().flat_map(|quant| [0, 0x7f, 0x80, 0xff].map(|fill| (quant, fill))) {
        let patterns = [[1.0; 4], [-1.0; 4], [1.0, 1.0, -1.0, -1.0]];
        let x: Vec<_> = patterns.iter().flat_map(|quad| quad.repeat(64)).collect();
        check_product(&x, &tensor(quant, 2, 256, Some(fill)));
    }
}

#[test]
fn an_activation_that_is_no_number_spoils_its_own_row_only() {
    let cpu = Cpu::new(best_isa(), 1).unwrap();
    for (quant, bad) in Quant::ALL.into_iter().flat_map(|quant| [(quant, f32::NAN), (quant, f32::INFINITY)]) {
        let mut x = noise(1, 2 * 256);
        x[300] = bad;
        let y = product(&cpu, &x, &pack(&cpu, &tensor(quant, 1, 256, None)));
        assert_eq!([y[0].is_finite(), y[1].is_finite()], [true, false]);
    }
}

#[test]
fn the_packed_form_is_hardly_larger_than_the_file() {
    let cpu = Cpu::new(best_isa(), 1).unwrap();
    for quant in Quant::ALL.into_iter().filter(|quant| ![Quant::Q2K, Quant::Q3K].contains(quant)) {
        let inputs = if quant.has_super_blocks() { 768 } else { 576 };
        let [packed, stored] =
            [pack(&cpu, &tensor(quant, 64, inputs, None)).bytes(), Stored::Quant(quant).bytes(64 * inputs)];
        assert!(packed * 100 <= stored * 103, "{quant:?}: {packed} bytes for {stored}");
    }
}

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    fn the_parts_of_one_product_may_differ_in_type(
        parts in prop::collection::vec((select(&Quant::ALL), 1..4usize), 2..4),
        rows in prop_oneof![1..30usize, 129..140usize],
    ) {
        let parts = parts.into_iter().map(|(quant, panels)| tensor(quant, 16 * panels, 256, None));
        check_product(&noise(2, rows * 256), &Tensor::stack(parts.collect()));
    }
}

#[test]
fn types_that_would_share_a_panel_are_held_as_floats() {
    let format = |kinds: [Quant; 2], outputs| {
        let stack = Tensor::stack(kinds.map(|quant| tensor(quant, outputs, 32, None)).into());
        TensorSource::new(&stack, Layout::OutputsFirst).format_within(Format::Quant)
    };
    assert_eq!(format([Quant::Q4_0, Quant::Q8_0], 24), Format::F16);
    assert_eq!([format([Quant::Q4_0, Quant::Q8_0], 32), format([Quant::Q4_0; 2], 24)], [Format::Quant; 2]);
}
