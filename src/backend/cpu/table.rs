//! A table of vectors, for embeddings and the output head.

use super::shortcut::Shortcut;
use super::split::{Split, outlier_channels};
use super::{CpuBackend, Rows, TensorSource};
use crate::backend::Layout;
use crate::checkpoint::tensors::{Stored, Tensor};
use crate::error::Result;
use crate::kernels::formats::Format;
use crate::kernels::matmul::{Finish, Input};
use crate::kernels::matrix::Matrix;
use crate::kernels::norm::LayerNorm;
use crate::step::Shortlist;

pub enum Table {
    Whole(Matrix, Option<Shortcut>),
    /// A tied q4 head also keeps the split's rest at 8 bits, since 4 are too few for embeddings.
    Split(Split, Option<Matrix>),
}

impl Table {
    pub(super) fn whole(backend: &CpuBackend, tensor: &Tensor, format: Format) -> Result<Self> {
        Ok(Self::Whole(backend.pack_whole(&TensorSource::new(tensor, Layout::OutputsFirst), format)?, None))
    }

    pub(super) fn head(backend: &CpuBackend, tensor: &Tensor, norm: Option<&LayerNorm>, embeds: bool) -> Result<Self> {
        let source = TensorSource::new(tensor, Layout::OutputsFirst);
        let channels = norm.map(outlier_channels).unwrap_or_default();
        let format = source.format_within(backend.format);
        if let (Format::F32 | Format::F16, _) | (Format::Bf16, Stored::Bf16) = (format, tensor.stored()) {
            return Ok(Self::Whole(backend.pack_whole(&source, format)?, Some(Shortcut::new(channels))));
        }
        let split = Split::new(backend, &source, Some(tensor), channels, format)?;
        let finer = (embeds && format == Format::Q4)
            .then(|| backend.pack(&split.centring.rest_of(&source), Format::BlockQ8, Some(tensor), "finer rest"));
        Ok(Self::Split(split, finer.transpose()?))
    }

    /// The vectors' length, and how many there are.
    pub(super) fn shape(&self) -> (usize, usize) {
        let (Self::Whole(matrix, _) | Self::Split(Split { rest: matrix, .. }, _)) = self;
        (matrix.inputs, matrix.outputs)
    }

    pub(super) fn vector(&self, id: usize, into: &mut [f32]) {
        match self {
            Self::Whole(matrix, _) => matrix.unpack_output(id, into),
            Self::Split(split, finer) => {
                finer.as_ref().unwrap_or(&split.rest).unpack_output(id, into);
                split.restore(id, into);
            }
        }
    }

    /// A head's narrow copy is the rough head of its shortcut. One without a shortcut is read as it is.
    pub(super) fn narrow(&self, backend: &CpuBackend) -> Result<()> {
        match self {
            Self::Whole(matrix, Some(shortcut)) => shortcut.rough_head(backend, matrix).map(drop),
            _ => Ok(()),
        }
    }

    pub(super) fn logits(&self, backend: &CpuBackend, x: &Rows, shortlists: Option<&[Shortlist]>) -> Result<Rows> {
        let mut logits = backend.rows(x.count(), self.shape().1)?;
        match (self, shortlists) {
            (Self::Whole(matrix, Some(shortcut)), _) if backend.reads_narrow_copy => {
                shortcut.rough_head(backend, matrix)?.logits(backend, x, &mut logits)
            }
            (Self::Whole(matrix, Some(shortcut)), Some(lists)) => {
                shortcut.logits(backend, matrix, x, lists, &mut logits)
            }
            (Self::Whole(matrix, _), _) => backend.matmul(Input::plain(x.as_ref()), matrix, Finish::PLAIN, &mut logits),
            (Self::Split(split, _), _) => split.logits(backend, x, &mut logits),
        }?;
        Ok(logits)
    }
}
