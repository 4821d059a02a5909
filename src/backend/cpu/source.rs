//! A stored tensor as something to pack.

use std::ops::Range;

use crate::backend::Layout;
use crate::checkpoint::tensors::Tensor;
use crate::kernels::formats::{SLAB_INPUTS, SLAB_OUTPUTS, Staging};
use crate::kernels::matrix::Source;

pub struct TensorSource<'a> {
    pub tensor: &'a Tensor,
    pub layout: Layout,
    pub(super) input_scales: Option<Vec<f32>>,
}

impl<'a> TensorSource<'a> {
    pub fn new(tensor: &'a Tensor, layout: Layout) -> Self {
        Self { tensor, layout, input_scales: None }
    }
}

impl Source for TensorSource<'_> {
    fn inputs(&self) -> usize {
        self.tensor.shape[usize::from(self.layout == Layout::OutputsFirst)]
    }

    fn outputs(&self) -> usize {
        self.tensor.shape[usize::from(self.layout == Layout::InputsFirst)]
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
            self.tensor.read(output * stride + inputs.start, &mut row[..inputs.len()]);
        }
        for (input, row) in staging[..inputs.len()].iter_mut().enumerate() {
            *row = std::array::from_fn(|output| by_output[output][input]);
        }
    }

    fn input_scales(&self) -> Option<&[f32]> {
        self.input_scales.as_deref()
    }

    fn release(&self, outputs: Range<usize>) {
        match self.layout {
            Layout::OutputsFirst => self.tensor.release(outputs.start * self.inputs()..outputs.end * self.inputs()),
            Layout::InputsFirst => self.tensor.release(0..self.tensor.element_count()),
        }
    }
}
