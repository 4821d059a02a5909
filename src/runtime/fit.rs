//! How much memory a model's weights take, and whether they fit.

use super::format::WeightFormat;
use super::processor::Processor;
use crate::backend::KvFormat;
use crate::checkpoint::tensors::{HEAD, Tensor, Tensors};
use crate::error::{Result, byte_size, fail};
use crate::kernels::formats::Format;
use crate::model::Architecture;

/// About how many bytes this model's weights take on `processor` in `format`. Tables that stay mapped are left out.
pub fn bytes_needed(model: &Architecture, tensors: &Tensors, processor: &Processor, format: Format) -> u64 {
    let shape = model.shape(KvFormat::F32);
    let mapped = model.mapped_tables(tensors);
    let in_mapped: usize = tensors.matching(|name| mapped.contains(name)).map(Tensor::element_count).sum();
    let parameters = shape.parameters.saturating_sub(in_mapped);
    let stored_bytes = || {
        let loaded = tensors.matching(|name| !mapped.contains(name));
        loaded.map(|tensor| tensor.stored().bytes(tensor.element_count()) as u64).sum::<u64>()
    };
    let tables = if tensors.contains(HEAD) && model.rounds_embeddings() { 2 } else { 1 };
    let in_tables = tables * shape.vocabulary * shape.hidden_size;
    match (processor, format) {
        (Processor::Candle(gpu), Format::Quant) => stored_bytes() + gpu.weight_bytes(in_tables, in_tables, format),
        (Processor::Candle(gpu), _) => gpu.weight_bytes(parameters, in_tables, format),
        (_, Format::Quant) => stored_bytes(),
        _ => weight_bytes(parameters, format),
    }
}

/// About how many bytes so many weights take on our kernels. The narrow copy and the rough head are optional, and are
/// left out.
pub fn weight_bytes(parameters: usize, format: Format) -> u64 {
    let bits = match format {
        Format::F32 => 32,
        Format::F16 | Format::Bf16 => 16,
        Format::Q8 | Format::BlockQ8 | Format::Quant => 9,
        Format::Q4 => 6,
    };
    (parameters as u64 / 8).saturating_mul(bits)
}

/// `need` gives the bytes that the weights would take at each format.
pub fn refuse_unless_it_fits(
    model: &str,
    need: impl Fn(Format) -> u64,
    &WeightFormat { format, name }: &WeightFormat,
    memory: usize,
) -> Result<()> {
    if need(format) <= memory as u64 {
        return Ok(());
    }
    // A format that is suggested also leaves the KV cache its quarter.
    let fits = |&format: &Format| need(format) <= memory as u64 / 4 * 3;
    let fix = match [Format::F16, Format::Q8, Format::Q4].into_iter().find(fits) {
        Some(narrower) => format!("`weights` {} would fit, in {}", narrower.name(), byte_size(need(narrower))),
        None => format!("even q4 needs {}, so use a smaller model", byte_size(need(Format::Q4))),
    };
    let [need, memory] = [need(format), memory as u64].map(byte_size);
    fail!(Memory, "{model} needs {need} at {name}, but the device has {memory}; {fix}")
}
