//! A table of vectors, for embeddings and the output head.
//!
//! Rounding a head as it stands does great damage: its vectors share a large mean, and the final norm multiplies a
//! few channels by ten times the usual gain. So a narrow head is *split* into that centre, a thin f16 matrix of those
//! channels, and the rest, which rounds well.

use std::ops::Range;

use super::{CpuBackend, Rows, TensorSource};
use crate::backend::Layout;
use crate::checkpoint::tensors::Tensor;
use crate::error::Result;
use crate::kernels::formats::{SLAB_INPUTS, Staging, Width};
use crate::kernels::matmul::Finish;
use crate::kernels::matrix::{Matrix, Source};
use crate::kernels::norm::LayerNorm;

/// With the centre's logit, these fill one slab.
const WIDE_CHANNELS: usize = SLAB_INPUTS - 1;

pub struct Table {
    /// The vectors, or what a split leaves of them.
    pub(super) matrix: Matrix,
    split: Option<Split>,
}

struct Split {
    centre: Vec<f32>,
    channels: Vec<usize>,
    /// Its inputs are those channels, and then one whose weights are all 1.
    wide: Matrix,
    /// The rest again at 8 bits, where 4 would be too few for embeddings.
    finer: Option<Matrix>,
}

impl Table {
    pub(super) fn plain(backend: &CpuBackend, vectors: &Tensor, width: Width) -> Result<Self> {
        let matrix = backend.pack(&TensorSource { tensor: vectors, layout: Layout::OutputsFirst }, width)?;
        Ok(Self { matrix, split: None })
    }

    pub(super) fn split(backend: &CpuBackend, vectors: &Tensor, norm: &LayerNorm, embeds: bool) -> Result<Self> {
        let (centre, channels) = (centre_of(vectors), loudest_channels(norm));
        let source = TensorSource { tensor: vectors, layout: Layout::OutputsFirst };
        let part = |is_wide| Part { source: &source, centre: &centre, channels: &channels, is_wide };
        let (matrix, wide) = (backend.pack(&part(false), backend.width)?, backend.pack(&part(true), Width::F16)?);
        let finer =
            (embeds && backend.width == Width::Q4).then(|| backend.pack(&part(false), Width::Q8)).transpose()?;
        Ok(Self { matrix, split: Some(Split { centre, channels, wide, finer }) })
    }

    pub(super) fn vector(&self, id: usize, into: &mut [f32]) {
        let Some(Split { centre, channels, wide, finer }) = &self.split else {
            return self.matrix.unpack_output(id, into);
        };
        finer.as_ref().unwrap_or(&self.matrix).unpack_output(id, into);
        let mut kept = [0.0; WIDE_CHANNELS];
        wide.unpack_output(id, &mut kept);
        channels.iter().zip(kept).for_each(|(&channel, value)| into[channel] = value);
        into.iter_mut().zip(centre).for_each(|(value, centre)| *value += centre);
    }

    /// Each row's product with every vector.
    pub(super) fn logits(&self, backend: &CpuBackend, x: &Rows) -> Result<Rows> {
        let mut logits = backend.rows(x.count(), self.matrix.outputs)?;
        let Some(Split { centre, channels, wide, .. }) = &self.split else {
            backend.multiply(x.as_ref(), &self.matrix, Finish::PLAIN, &mut logits)?;
            return Ok(logits);
        };
        // The loud channels also leave the activations, whose rounding they would coarsen.
        let (mut rest, mut kept) = (x.as_ref().to_vec(), Vec::new());
        for row in rest.chunks_mut(x.width) {
            let shared: f64 = row.iter().zip(centre).map(|(&x, &centre)| f64::from(x) * f64::from(centre)).sum();
            kept.extend(channels.iter().map(|&channel| std::mem::take(&mut row[channel])).chain([shared as f32]));
        }
        backend.multiply(&rest, &self.matrix, Finish::PLAIN, &mut logits)?;
        backend.multiply(&kept, wide, Finish { accumulate: true, ..Finish::PLAIN }, &mut logits)?;
        Ok(logits)
    }
}

/// The mean of a few runs of vectors. Any centre is added back exactly, so it need only be near the true mean.
fn centre_of(vectors: &Tensor) -> Vec<f32> {
    const RUNS: usize = 16;
    const RUN: usize = 64;
    let (count, width) = (vectors.shape[0], vectors.shape[1]);
    let (mut sums, mut vector, mut taken) = (vec![0.0; width], vec![0.0; width], 0);
    for start in (0..count).step_by(count.div_ceil(RUNS).max(RUN)) {
        let end = count.min(start + RUN);
        for id in start..end {
            vectors.read(id * width, &mut vector);
            sums.iter_mut().zip(&vector).for_each(|(sum, value)| *sum += value);
        }
        vectors.release(start * width..end * width);
        taken += end - start;
    }
    sums.iter().map(|sum| sum / taken as f32).collect()
}

fn loudest_channels(norm: &LayerNorm) -> Vec<usize> {
    let power = |channel: usize| norm.gain[channel] * norm.gain[channel] + norm.bias[channel] * norm.bias[channel];
    let mut channels: Vec<_> = (0..norm.gain.len()).collect();
    channels.sort_by(|&a, &b| power(b).total_cmp(&power(a)));
    channels.truncate(WIDE_CHANNELS.min(norm.gain.len() / 4));
    channels
}

/// One of the two matrices of a split.
struct Part<'a> {
    source: &'a TensorSource<'a>,
    centre: &'a [f32],
    channels: &'a [usize],
    is_wide: bool,
}

impl Source for Part<'_> {
    fn inputs(&self) -> usize {
        if self.is_wide { self.channels.len() + 1 } else { self.source.inputs() }
    }

    fn outputs(&self) -> usize {
        self.source.outputs()
    }

    fn read(&self, inputs: Range<usize>, outputs: Range<usize>, staging: &mut Staging) {
        if self.is_wide {
            for (column, id) in outputs.enumerate() {
                for (row, &channel) in staging.iter_mut().zip(self.channels) {
                    self.source.tensor.read(id * self.centre.len() + channel, &mut row[column..=column]);
                    row[column] -= self.centre[channel];
                }
            }
            return staging[self.channels.len()].fill(1.0);
        }
        self.source.read(inputs.clone(), outputs, staging);
        for (row, centre) in staging.iter_mut().zip(&self.centre[inputs.clone()]) {
            row.iter_mut().for_each(|weight| *weight -= centre);
        }
        for channel in self.channels.iter().filter(|channel| inputs.contains(channel)) {
            staging[channel - inputs.start].fill(0.0);
        }
    }

    fn release(&self, outputs: Range<usize>) {
        self.source.release(outputs);
    }
}
