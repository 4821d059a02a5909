//! A linear layer's weights, and their narrow copy.

use std::sync::OnceLock;

use super::CpuBackend;
use crate::error::Result;
use crate::kernels::matrix::Matrix;

pub struct Linear {
    pub(in crate::backend) weights: Matrix,
    narrow: OnceLock<Matrix>,
    pub(in crate::backend) bias: Option<Vec<f32>>,
    /// How many outputs it has once any gate has been applied.
    pub(in crate::backend) outputs: usize,
}

impl Linear {
    pub(super) fn new(weights: Matrix, bias: Option<Vec<f32>>, outputs: usize) -> Self {
        Self { weights, narrow: OnceLock::new(), bias, outputs }
    }

    /// The copy is packed from the weights in memory, so it needs no file.
    pub(super) fn narrow(&self, backend: &CpuBackend) -> Result<()> {
        self.narrow.set(backend.pack(&self.weights, backend.format, None, "narrow")?).ok();
        Ok(())
    }

    /// The matrix that this backend multiplies by.
    pub(super) fn matrix(&self, backend: &CpuBackend) -> &Matrix {
        self.narrow.get().filter(|_| backend.reads_narrow_copy).unwrap_or(&self.weights)
    }
}
