//! A stored tensor as something to pack.

use std::ops::Range;

use crate::backend::Layout;
use crate::backend::equalise::input_scales;
use crate::checkpoint::tensors::{Stored, Tensor};
use crate::error::Result;
use crate::kernels::formats::{Format, SLAB_INPUTS, SLAB_OUTPUTS, Staging};
use crate::kernels::matrix::Source;
use crate::kernels::prefetch;
use crate::kernels::rowwise::GATE_RUN;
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

    /// Puts one value for each of the tensor's outputs, such as a bias, in the order of the packed outputs.
    pub fn in_packed_order(&self, values: &[f32]) -> Vec<f32> {
        (0..self.outputs()).map(|output| self.stored_output(output).map_or(0.0, |stored| values[stored])).collect()
    }

    /// Reads a few values of one of the tensor's rows. The reads jump about too much for the hardware to foresee them,
    /// so this also asks for the values that lie `ahead` of these.
    #[inline(always)]
    fn read_row(&self, row: usize, first: usize, into: &mut [f32], ahead: usize) {
        let Some((stored, bytes)) = self.tensor.stored_row(row) else {
            return self.tensor.read(row * self.tensor.shape[1] + first, into);
        };
        prefetch::span(bytes.as_ptr().wrapping_add(stored.bytes(first + ahead)), stored.bytes(into.len()));
        stored.widen(bytes, first, into);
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
        if self.layout == Layout::InputsFirst {
            for (input, row) in inputs.zip(staging) {
                self.read_row(input, outputs.start, &mut row[..outputs.len()], SLAB_INPUTS * self.outputs());
            }
            return;
        }
        // A few outputs are transposed at a time, which lets the compiler store them as one vector.
        const TOGETHER: usize = 4;
        let mut by_output = [[0.0; SLAB_INPUTS]; TOGETHER];
        for first in (0..SLAB_OUTPUTS).step_by(TOGETHER) {
            for (output, row) in (outputs.start + first..).zip(&mut by_output) {
                match self.stored_output(output).filter(|_| output < outputs.end) {
                    Some(output) => self.read_row(output, inputs.start, &mut row[..inputs.len()], 2 * SLAB_INPUTS),
                    None => row.fill(0.0),
                }
            }
            for (input, row) in staging[..inputs.len()].iter_mut().enumerate() {
                row.as_chunks_mut().0[first / TOGETHER] = by_output.each_ref().map(|row| row[input]);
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
