//! The CPU's packed weights, uploaded as they are.

use std::sync::Arc;

use super::driver::{Buffer, Driver};
use super::launch::{self, Address};
use crate::backend::cpu;
use crate::error::Result;
use crate::kernels::formats::{Format, SLAB_OUTPUTS};
use crate::kernels::matrix::Matrix;
use crate::kernels::norm::LayerNorm;

/// `None` if there are no values. Zeros fill them to whole tiles, so that a kernel may read past the last.
fn upload_floats(driver: &Arc<dyn Driver>, values: &[f32]) -> Result<Option<Buffer>> {
    let mut padded = values.to_vec();
    padded.resize(values.len().next_multiple_of(SLAB_OUTPUTS), 0.0);
    (!values.is_empty()).then(|| Buffer::with(driver, &padded)).transpose()
}

pub fn address_or_null(buffer: &Option<Buffer>) -> Address {
    buffer.as_ref().map_or(0, Buffer::address)
}

pub struct Norm {
    /// The head's outlier channels are chosen from it.
    pub(super) on_host: LayerNorm,
    gain: Option<Buffer>,
    bias: Option<Buffer>,
}

impl Norm {
    pub(super) fn upload(driver: &Arc<dyn Driver>, norm: LayerNorm) -> Result<Self> {
        let gain = upload_floats(driver, &norm.gain)?;
        let bias = upload_floats(driver, norm.bias.as_deref().unwrap_or_default())?;
        Ok(Self { on_host: norm, gain, bias })
    }

    pub(super) fn arguments(&self) -> launch::Norm {
        launch::Norm {
            gain: address_or_null(&self.gain),
            bias: address_or_null(&self.bias),
            epsilon: self.on_host.epsilon,
            size: self.on_host.gain.len() as u32,
        }
    }
}

pub struct Linear {
    pub(super) format: Format,
    pub(super) weights: Buffer,
    pub(super) multipliers: Option<Buffer>,
    pub(super) bias: Option<Buffer>,
    /// The outputs of the packed matrix. A gated one has twice as many as it gives, and some padding.
    pub(super) columns: usize,
    pub(super) outputs: usize,
    pub(super) is_gated: bool,
}

impl Linear {
    fn of_matrix(driver: &Arc<dyn Driver>, matrix: &Matrix) -> Result<Self> {
        Ok(Self {
            format: matrix.format,
            weights: Buffer::with(driver, matrix.packed::<u8>())?,
            multipliers: upload_floats(driver, matrix.input_multipliers())?,
            bias: None,
            columns: matrix.outputs,
            outputs: matrix.outputs,
            is_gated: false,
        })
    }

    pub(super) fn upload(driver: &Arc<dyn Driver>, linear: &cpu::Linear, is_gated: bool) -> Result<Self> {
        let bias = upload_floats(driver, linear.bias.as_deref().unwrap_or_default())?;
        Ok(Self { bias, outputs: linear.outputs, is_gated, ..Self::of_matrix(driver, &linear.weights)? })
    }
}

/// A token reads only its own vector, so the host looks it up, and it goes to the device with the step's other inputs.
pub struct Table {
    /// `None` for a head that is not also the embeddings.
    pub(super) embeddings: Option<cpu::Table>,
    pub(super) head: Option<Head>,
}

pub(super) struct Head {
    /// The whole head, or the rest of a split one.
    pub matrix: Linear,
    pub split: Option<Split>,
}

/// The parts of a split head that `cpu/split.rs` explains.
pub(super) struct Split {
    pub outliers: Linear,
    pub centre: Buffer,
    pub channels: Buffer,
    pub channel_count: usize,
}

impl Head {
    pub fn upload(driver: &Arc<dyn Driver>, head: &cpu::Table) -> Result<Self> {
        let split = match head {
            cpu::Table::Whole(matrix, _) => {
                return Ok(Self { matrix: Linear::of_matrix(driver, matrix)?, split: None });
            }
            cpu::Table::Split(split, _) => split,
        };
        // A buffer cannot be empty, and a model of fewer than four channels has no outliers.
        let channels: Vec<_> = split.centring.channels.iter().map(|&channel| channel as u32).chain([0]).collect();
        Ok(Self {
            matrix: Linear::of_matrix(driver, &split.rest)?,
            split: Some(Split {
                outliers: Linear::of_matrix(driver, &split.outliers)?,
                centre: Buffer::with(driver, &split.centring.centre)?,
                channels: Buffer::with(driver, &channels)?,
                channel_count: split.centring.channels.len(),
            }),
        })
    }
}
