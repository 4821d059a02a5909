//! Evens out a matrix's inputs before it is rounded to four bits.
//!
//! Thirty-two neighbouring weights share a scale, so one input whose weights are large for every output coarsens the
//! rest. Dividing that input's weights by their typical size, and multiplying its activations by it, changes no product.

use super::Layout;
use crate::checkpoint::tensors::Tensor;
use crate::error::Result;
use crate::kernels::formats::Format;
use crate::kernels::simd::LANES;

/// Each input's typical weight, with every output counted alike. It takes one pass where an output's weights are stored
/// together, and is left out elsewhere.
pub fn input_scales(weights: &Tensor, layout: Layout, format: Format) -> Result<Option<Vec<f32>>> {
    let (&[outputs, inputs], Layout::OutputsFirst, Format::Q4) = (&weights.shape[..], layout, format) else {
        return Ok(None);
    };
    weights.derived_values("input scales", || typical_weights(weights, outputs, inputs)).map(Some)
}

fn typical_weights(weights: &Tensor, outputs: usize, inputs: usize) -> Vec<f32> {
    let (mut row, mut shares) = (vec![0.0; inputs.next_multiple_of(LANES)], vec![0.0f32; inputs]);
    for output in 0..outputs {
        weights.read(output * inputs, &mut row[..inputs]);
        row.iter_mut().for_each(|weight| *weight *= *weight);
        let add = |sums: [f32; LANES], squares: &[f32; LANES]| std::array::from_fn(|lane| sums[lane] + squares[lane]);
        let inverse = 1.0 / row.as_chunks().0.iter().fold([0.0; LANES], add).iter().sum::<f32>();
        if inverse.is_finite() {
            shares.iter_mut().zip(&row).for_each(|(share, square)| *share += square * inverse);
        }
    }
    shares.into_iter().map(|share| (share * inputs as f32 / outputs as f32).sqrt().max(0.01)).collect()
}
