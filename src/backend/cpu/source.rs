//! A stored tensor as something to pack.

use std::ops::Range;

use crate::backend::Layout;
use crate::backend::equalise::input_scales;
use crate::checkpoint::tensors::Tensor;
use crate::kernels::formats::{Format, SLAB_INPUTS, SLAB_OUTPUTS, Staging};
use crate::kernels::matmul::GATE_RUN;
use crate::kernels::matrix::Source;

pub struct TensorSource<'a> {
    tensor: &'a Tensor,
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

    pub(super) fn equalised(self, format: Format) -> Self {
        Self { input_scales: input_scales(self.tensor, self.layout, format), ..self }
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
        let mut by_output = [[0.0; SLAB_INPUTS]; SLAB_OUTPUTS];
        for (output, row) in outputs.zip(&mut by_output) {
            if let Some(output) = self.stored_output(output) {
                self.tensor.read(output * stride + inputs.start, &mut row[..inputs.len()]);
            }
        }
        for (input, row) in staging[..inputs.len()].iter_mut().enumerate() {
            *row = std::array::from_fn(|output| by_output[output][input]);
        }
    }

    fn input_scales(&self) -> Option<&[f32]> {
        self.input_scales.as_deref()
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
