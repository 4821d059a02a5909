//! Matrices and tables on a device. Activations are f32 between them, whatever type they are multiplied in.

use candle_core::quantized::{GgmlDType, QMatMul, QStorage, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor};

use super::CandleBackend;
use super::device::{float_type, own_type, quantized_type};
use crate::backend::equalise::input_scales;
use crate::backend::{Cost, Layout};
use crate::checkpoint::tensors::{self, Stored};
use crate::kernels::formats::Format;

fn upload(tensor: &tensors::Tensor, device: &Device) -> Result<Tensor> {
    Tensor::from_vec(tensor.to_vec(), tensor.shape.as_slice(), device)
}

pub struct Linear {
    /// Their outputs stand side by side. There are several only where the parts of a product keep types of their own.
    matrices: Vec<Matrix>,
    /// `[1, outputs]`.
    bias: Option<Tensor>,
}

struct Matrix {
    weights: QMatMul,
    /// `[1, inputs]`, by which the weights were divided.
    input_scales: Option<Tensor>,
    bytes: usize,
}

impl Linear {
    pub fn load(
        backend: &CandleBackend,
        format: Format,
        weights: &tensors::Tensor,
        layout: Layout,
        bias: Option<&tensors::Tensor>,
    ) -> Result<Self> {
        let parts = if format == Format::Quant { weights.parts() } else { vec![weights] };
        Ok(Self {
            matrices: parts
                .into_iter()
                .map(|part| Matrix::load(backend, format, part, layout))
                .collect::<Result<_>>()?,
            bias: bias.map(|bias| upload(bias, &backend.accelerator.device)?.unsqueeze(0)).transpose()?,
        })
    }

    pub fn apply(&self, backend: &CandleBackend, x: &Tensor) -> Result<Tensor> {
        self.add_bias(self.product(backend, x)?)
    }

    /// For rows that no norm has bounded. Gemma's pass the range of f16, in which a GPU takes the inputs of a product and
    /// gives its outputs. So each row is divided down to a safe size first, and its outputs are multiplied back.
    pub fn apply_to_any_size(&self, backend: &CandleBackend, x: &Tensor) -> Result<Tensor> {
        const LARGEST_INPUT: f64 = 16.0;
        if backend.accelerator.arithmetic(backend.format) == DType::F32 && !backend.format.is_integer() {
            return self.apply(backend, x);
        }
        let divisors = x.abs()?.max_keepdim(1)?.affine(1.0 / LARGEST_INPUT, 1e-20)?;
        self.add_bias(self.product(backend, &x.broadcast_div(&divisors)?)?.broadcast_mul(&divisors)?)
    }

    fn product(&self, backend: &CandleBackend, x: &Tensor) -> Result<Tensor> {
        let parts = self.matrices.iter().map(|matrix| matrix.apply(backend, x)).collect::<Result<Vec<_>>>()?;
        Tensor::cat(&parts, 1)
    }

    fn add_bias(&self, y: Tensor) -> Result<Tensor> {
        self.bias.as_ref().map_or_else(|| Ok(y.clone()), |bias| y.broadcast_add(bias))
    }
}

impl Matrix {
    fn load(backend: &CandleBackend, format: Format, weights: &tensors::Tensor, layout: Layout) -> Result<Self> {
        let device = &backend.accelerator.device;
        let format = match (format, weights.stored()) {
            (Format::Quant, Stored::Quant(quant)) => match own_type(quant) {
                Some(kind) => return Self::as_stored(weights, kind, device),
                None => Format::Q8,
            },
            (Format::Quant, floats) => Format::of_floats(floats),
            (format, _) => format,
        };
        let outputs_first = |device| match layout {
            Layout::OutputsFirst => upload(weights, device),
            Layout::InputsFirst => upload(weights, device)?.t()?.contiguous(),
        };
        let inputs = weights.shape[usize::from(layout == Layout::OutputsFirst)];
        if let Some(kind) = quantized_type(format).filter(|kind| inputs.is_multiple_of(kind.block_size())) {
            let scales = input_scales(weights, layout, format).map_err(candle_core::Error::msg)?;
            let scales = scales.map(|scales| Tensor::from_vec(scales, (1, inputs), &Device::Cpu)).transpose()?;
            let exact = outputs_first(&Device::Cpu)?;
            let even = scales.as_ref().map_or_else(|| Ok(exact.clone()), |scales| exact.broadcast_div(scales))?;
            // Not `quantize_onto`, which on CUDA leaves unset the padding that the kernels read.
            let matrix = Self::of_blocks(&QTensor::quantize(&even, kind)?.data()?, kind, even.dims(), device)?;
            return Ok(Self { input_scales: scales.map(|scales| scales.to_device(device)).transpose()?, ..matrix });
        }
        let weights = backend.round(&outputs_first(backend.workbench())?, format)?;
        Ok(Self { bytes: bytes(&weights), weights: QMatMul::Tensor(weights), input_scales: None })
    }

    /// The rows of a GGUF file are candle's own blocks.
    fn as_stored(weights: &tensors::Tensor, kind: GgmlDType, device: &Device) -> Result<Self> {
        let rows: Vec<_> = (0..weights.shape[0]).filter_map(|row| Some(weights.stored_row(row)?.1)).collect();
        let blocks = rows.concat();
        weights.release(0..weights.element_count());
        Self::of_blocks(&blocks, kind, &weights.shape, device)
    }

    fn of_blocks(blocks: &[u8], kind: GgmlDType, shape: &[usize], device: &Device) -> Result<Self> {
        let weights = QTensor::new(QStorage::from_data(blocks.into(), device, kind)?, shape)?;
        Ok(Self { bytes: blocks.len(), weights: QMatMul::QTensor(weights.into()), input_scales: None })
    }

    fn apply(&self, backend: &CandleBackend, x: &Tensor) -> Result<Tensor> {
        let y = match &self.weights {
            QMatMul::Tensor(weights) => multiply(x, weights)?,
            quantized => quantized.forward(
                &self.input_scales.as_ref().map_or_else(|| x.contiguous(), |scales| x.broadcast_mul(scales))?,
            )?,
        };
        backend.meter.count(product_cost(self.bytes, x, &y)?);
        Ok(y)
    }
}

pub struct Table {
    /// `[ids, width]`, less the centre.
    vectors: Tensor,
    /// `[1, width]`, in f32.
    centre: Option<Tensor>,
    /// `[1, ids]`, counting down to 0.
    ranks: Tensor,
}

impl Table {
    fn new(vectors: Tensor, centre: Option<Tensor>) -> Result<Self> {
        let ranks = Tensor::from_iter((0..vectors.dim(0)?).rev().map(|rank| rank as f32), vectors.device())?;
        Ok(Self { vectors, centre, ranks: ranks.unsqueeze(0)? })
    }

    pub fn load(backend: &CandleBackend, vectors: &tensors::Tensor, format: Format) -> Result<Self> {
        Self::new(backend.round(&upload(vectors, backend.workbench())?, format)?, None)
    }

    /// GPT-2's logits lie near -100, where f16 moves in steps of 0.06 and bf16 of 0.5. So a head that is rounded at all
    /// is f16, and the mean vector's logit is added in f32.
    pub fn load_head(backend: &CandleBackend, vectors: &tensors::Tensor) -> Result<Self> {
        let is_exact = matches!(
            (backend.format, vectors.stored()),
            (Format::F32, _) | (Format::F16, Stored::F16) | (Format::Bf16, Stored::Bf16)
        );
        if is_exact && backend.accelerator.arithmetic(backend.format) == DType::F32 {
            return Self::load(backend, vectors, backend.format);
        }
        let vectors = upload(vectors, backend.workbench())?;
        let centre = vectors.mean_keepdim(0)?;
        let vectors = backend.round(&vectors.broadcast_sub(&centre)?, Format::F16)?;
        Self::new(vectors, Some(centre.to_device(&backend.accelerator.device)?))
    }

    pub fn look_up(&self, ids: &[u32]) -> Result<Tensor> {
        let vectors = self.vectors.index_select(&Tensor::new(ids, self.vectors.device())?, 0)?.to_dtype(DType::F32)?;
        self.centre.as_ref().map_or_else(|| Ok(vectors.clone()), |centre| vectors.broadcast_add(centre))
    }

    pub fn logits(&self, backend: &CandleBackend, x: &Tensor) -> Result<Tensor> {
        let logits = multiply(x, &self.vectors)?;
        backend.meter.count(product_cost(bytes(&self.vectors), x, &logits)?);
        self.centre.as_ref().map_or_else(|| Ok(logits.clone()), |centre| logits.broadcast_add(&multiply(x, centre)?))
    }

    /// Rows in which only the best logit is above minus infinity, for which three numbers each leave the device.
    pub fn winners(&self, logits: &Tensor) -> Result<Vec<f32>> {
        let (rows, vocabulary) = logits.dims2()?;
        // A GPU's argmax gives a tie to any id, and passes over NaN. So ids are ranked here, and a sum shows a NaN.
        let highest = logits.max_keepdim(1)?;
        let rank = logits.broadcast_eq(&highest)?.to_dtype(DType::F32)?.broadcast_mul(&self.ranks)?.max_keepdim(1)?;
        let facts = Tensor::cat(&[highest, rank, logits.sum_keepdim(1)?], 1)?.to_vec2::<f32>()?;
        let mut sparse = vec![f32::NEG_INFINITY; rows * vocabulary];
        for (row, facts) in sparse.chunks_mut(vocabulary).zip(facts) {
            row[vocabulary - 1 - facts[1] as usize] = if facts[2].is_nan() { f32::NAN } else { facts[0] };
        }
        Ok(sparse)
    }
}

impl CandleBackend {
    /// Where weights are converted. Metal would keep the memory of every f32 copy.
    fn workbench(&self) -> &Device {
        if self.accelerator.device.is_metal() { &Device::Cpu } else { &self.accelerator.device }
    }

    fn round(&self, values: &Tensor, format: Format) -> Result<Tensor> {
        let rounded = values.to_dtype(float_type(format))?.to_dtype(self.accelerator.arithmetic(format))?;
        rounded.to_device(&self.accelerator.device)
    }
}

/// A GPU's products take only whole matrices or their transposes, and both of one type.
fn multiply(x: &Tensor, weights: &Tensor) -> Result<Tensor> {
    x.to_dtype(weights.dtype())?.contiguous()?.matmul(&weights.t()?)?.to_dtype(DType::F32)
}

fn bytes(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

fn product_cost(bytes: usize, x: &Tensor, y: &Tensor) -> Result<Cost> {
    let float_operations = 2 * x.elem_count() as u64 * y.dim(1)? as u64;
    Ok(Cost { bytes: bytes as u64, float_operations, integer_operations: 0 })
}
