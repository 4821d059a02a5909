//! The number format in which a model's weights are held.

use super::Weights;
use crate::checkpoint::tensors::Tensors;
use crate::kernels::formats::Format;

/// How a model's weights are held.
pub struct WeightFormat {
    pub format: Format,
    /// What results call it.
    pub name: &'static str,
}

pub fn format_of(weights: Weights, tensors: &Tensors) -> WeightFormat {
    let format = match (weights, tensors.quantization) {
        (Weights::Auto, Some(name)) => return WeightFormat { format: Format::Quant, name },
        (Weights::Auto, None) => Format::of_floats(tensors.floats),
        (Weights::F32, _) => Format::F32,
        (Weights::F16, _) => Format::F16,
        (Weights::Bf16, _) => Format::Bf16,
        (Weights::Q8, _) => Format::Q8,
        (Weights::Q4, _) => Format::Q4,
    };
    WeightFormat { format, name: format.name() }
}

pub fn rounding_warning(model: &str, tensors: &Tensors, weights: &WeightFormat) -> Option<String> {
    let stored = tensors.quantization.filter(|_| !matches!(weights.format, Format::Quant | Format::F32))?;
    Some(format!(
        "{model} is {stored} already, and `weights` {} rounds it a second time; auto keeps its own numbers",
        weights.name
    ))
}
