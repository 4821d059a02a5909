//! A stored tensor as something to pack.

use std::ops::Range;

use crate::backend::Layout;
use crate::backend::equalise::input_scales;
use crate::checkpoint::tensors::{Stored, Tensor};
use crate::error::Result;
use crate::kernels::formats::{Format, SLAB_INPUTS, SLAB_OUTPUTS, Staging};
use crate::kernels::matmul::GATE_RUN;
use crate::kernels::matrix::Source;
use crate::kernels::simd::LANES;
use crate::quant::Quant;

pub struct TensorSource<'a> {
    pub(super) tensor: &'a Tensor,
    layout: Layout,
    /// The tensor's outputs are a gate's and then as many values, and they are packed in alternate runs.
    is_gated: bool,
    input_scales: Option<Vec<f32>>,
}

impl<'a> TensorSource<'a> {
    pub fn new(tensor: &'a Tensor, layout: Layout) -> Self {
        Self { tensor, layout, is_gated: false, input_scales: None }
    }

    /// For [`gated_matmul`](crate::kernels::matmul::gated_matmul).
    pub fn gated(tensor: &'a Tensor) -> Self {
        Self { is_gated: true, ..Self::new(tensor, Layout::OutputsFirst) }
    }

    pub(super) fn equalised(self, format: Format) -> Result<Self> {
        Ok(Self { input_scales: input_scales(self.tensor, self.layout, format)?, ..self })
    }

    /// How this matrix is held in a model of that format. One that cannot keep a GGUF file's codes, such as one that an
    /// adapter changed, is held as floats.
    pub fn format_within(&self, model: Format) -> Format {
        let parts = self.tensor.parts();
        let is_quantized = |part: &&Tensor| matches!(part.stored_row(0), Some((Stored::Quant(_), _)));
        let has_one_type = parts.iter().all(|part| part.stored() == parts[0].stored());
        // A panel has one type, and a gate's runs are whole panels.
        let fills_panels = self.is_gated || parts.iter().all(|part| part.shape[0].is_multiple_of(LANES));
        let keeps_codes = parts.iter().all(is_quantized) && (has_one_type || fills_panels);
        if model != Format::Quant || keeps_codes { model } else { Format::of_floats(self.tensor.stored()) }
    }

    /// Rearranges one value for each of the tensor's outputs.
    pub fn in_packed_order(&self, values: &[f32]) -> Vec<f32> {
        (0..self.outputs()).map(|output| self.stored_output(output).map_or(0.0, |stored| values[stored])).collect()
    }

    /// Which of the tensor's outputs a packed output is. `None` for the padding of a gate's last runs.
    fn stored_output(&self, output: usize) -> Option<usize> {
        if !self.is_gated {
            return Some(output);
        }
        let half = self.tensor.shape[0] / 2;
        let run = output / GATE_RUN;
        let within_half = run / 2 * GATE_RUN + output % GATE_RUN;
        (within_half < half).then_some(run % 2 * half + within_half)
    }
}

impl Source for TensorSource<'_> {
    fn inputs(&self) -> usize {
        self.tensor.shape[usize::from(self.layout == Layout::OutputsFirst)]
    }

    fn outputs(&self) -> usize {
        let stored = self.tensor.shape[usize::from(self.layout == Layout::InputsFirst)];
        if self.is_gated { stored.next_multiple_of(2 * GATE_RUN) } else { stored }
    }

    fn read(&self, inputs: Range<usize>, outputs: Range<usize>, staging: &mut Staging) {
        let stride = self.tensor.shape[1];
        if self.layout == Layout::InputsFirst {
            for (input, row) in inputs.zip(staging) {
                self.tensor.read(input * stride + outputs.start, &mut row[..outputs.len()]);
            }
            return;
        }
        staging[..inputs.len()].iter_mut().for_each(|row| row[outputs.len()..].fill(0.0));
        let mut others = [0.0; SLAB_INPUTS];
        for (lane, output) in outputs.enumerate().take(SLAB_OUTPUTS) {
            let column = staging[..inputs.len()].iter_mut().map(|row| &mut row[lane]);
            let Some(output) = self.stored_output(output) else {
                column.for_each(|weight| *weight = 0.0);
                continue;
            };
            // f32 and bf16 need no arithmetic, so each weight goes straight to its place.
            match self.tensor.stored_row(output) {
                Some((Stored::F32, row)) => {
                    let stored = &row.as_chunks().0[inputs.clone()];
                    column.zip(stored).for_each(|(weight, &bytes)| *weight = f32::from_le_bytes(bytes));
                }
                Some((Stored::Bf16, row)) => {
                    let widen = |bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
                    column.zip(&row.as_chunks().0[inputs.clone()]).for_each(|(weight, &bytes)| *weight = widen(bytes));
                }
                _ => {
                    self.tensor.read(output * stride + inputs.start, &mut others[..inputs.len()]);
                    column.zip(others).for_each(|(weight, value)| *weight = value);
                }
            }
        }
    }

    fn input_scales(&self) -> Option<&[f32]> {
        self.input_scales.as_deref()
    }

    fn quantized(&self, output: usize) -> Option<(Quant, &[u8])> {
        match self.tensor.stored_row(self.stored_output(output)?)? {
            (Stored::Quant(quant), row) => Some((quant, row)),
            _ => None,
        }
    }

    fn release(&self, outputs: Range<usize>) {
        let release =
            |outputs: Range<usize>| self.tensor.release(outputs.start * self.inputs()..outputs.end * self.inputs());
        match self.layout {
            Layout::OutputsFirst if self.is_gated => {
                let half = self.tensor.shape[0] / 2;
                let gates = outputs.start / 2..half.min(outputs.end / 2);
                release(half + gates.start..half + gates.end);
                release(gates);
            }
            Layout::OutputsFirst => release(outputs),
            Layout::InputsFirst => self.tensor.release(0..self.tensor.element_count()),
        }
    }
}
