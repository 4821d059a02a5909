//! An output head that survives rounding.
//!
//! A head's vectors share a large mean, and the final norm multiplies a few channels by ten times the usual gain. So
//! it is *split* into that centre, a thin f16 matrix of those outlier channels, and the rest, which rounds well.

use std::ops::Range;

use super::{CpuBackend, Origin, Rows};
use crate::error::Result;
use crate::kernels::formats::{Format, SLAB_INPUTS, SLAB_OUTPUTS, Staging};
use crate::kernels::matmul::{Finish, Input, Product};
use crate::kernels::matrix::{Matrix, Source, slab_ranges};
use crate::kernels::norm::LayerNorm;

/// The outlier channels and the centre's logit together fill one slab.
const OUTLIER_CHANNELS: usize = SLAB_INPUTS - 1;

pub struct Split {
    pub centring: Centring,
    /// Zero in the outlier channels, unless it is the whole head in the types of a GGUF file.
    pub rest: Matrix,
    /// Its inputs are the outlier channels, and then one whose weights are all 1.
    pub outliers: Matrix,
}

pub struct Centring {
    pub centre: Vec<f32>,
    pub channels: Vec<usize>,
}

pub fn outlier_channels(norm: &LayerNorm) -> Vec<usize> {
    let bias = |channel: usize| norm.bias.as_ref().map_or(0.0, |bias| bias[channel]);
    let power = |channel: usize| norm.gain[channel] * norm.gain[channel] + bias(channel) * bias(channel);
    let mut channels: Vec<_> = (0..norm.gain.len()).collect();
    channels.sort_by(|&a, &b| power(b).total_cmp(&power(a)));
    channels.truncate(OUTLIER_CHANNELS.min(norm.gain.len() / 4));
    channels
}

impl Split {
    pub fn new(
        backend: &CpuBackend,
        source: &dyn Source,
        origin: Origin,
        channels: Vec<usize>,
        format: Format,
    ) -> Result<Self> {
        let centre = origin
            .map_or_else(|| Ok(centre_of(source)), |tensor| tensor.derived_values("centre", || centre_of(source)))?;
        let mut centring = Centring { centre, channels };
        let rest = if format == Format::Quant {
            // The file's codes stay as they are. What is gained is that the outliers do not coarsen the activations.
            let others = (0..source.inputs()).filter(|channel| !centring.channels.contains(channel));
            others.for_each(|channel| centring.centre[channel] = 0.0);
            backend.pack(source, format, origin, "rest")?
        } else {
            backend.pack(&centring.rest_of(source), format, origin, "rest")?
        };
        let outliers = backend.pack(&centring.outliers_of(source), Format::F16, origin, "outliers")?;
        Ok(Self { centring, rest, outliers })
    }

    /// Turns the rest of vector `id` into the whole.
    pub fn restore(&self, id: usize, vector: &mut [f32]) {
        if self.rest.format == Format::Quant {
            return;
        }
        let mut outliers = [0.0; OUTLIER_CHANNELS];
        self.outliers.unpack_output(id, &mut outliers);
        self.centring.channels.iter().zip(outliers).for_each(|(&channel, value)| vector[channel] = value);
        vector.iter_mut().zip(&self.centring.centre).for_each(|(value, centre)| *value += centre);
    }

    pub fn logits(&self, backend: &CpuBackend, x: &Rows, logits: &mut Rows) -> Result<()> {
        let (rest, outliers) = self.centring.divide(x.as_ref());
        backend.count_product(x.count(), &self.rest);
        backend.count_product(x.count(), &self.outliers);
        let rest = Product::new(&backend.cpu, Input::plain(&rest), &self.rest)?;
        let outliers = Product::new(&backend.cpu, Input::plain(&outliers), &self.outliers)?;
        // The outliers' matrix is made of slabs, so the bands that it cuts suit any format of the rest.
        outliers.for_each_window(logits.values.get_mut(), logits.width, SLAB_OUTPUTS, |mut window| {
            rest.compute(Finish::PLAIN, &mut window);
            outliers.compute(Finish { accumulate: true, ..Finish::PLAIN }, &mut window);
        });
        Ok(())
    }
}

/// The mean of a few runs of vectors. Any centre is added back exactly, so it need only be near the true mean.
fn centre_of(source: &dyn Source) -> Vec<f32> {
    const RUNS: usize = 16;
    let mut sums = vec![0.0; source.inputs()];
    let mut taken = 0;
    let mut staging = [[0.0; SLAB_OUTPUTS]; SLAB_INPUTS];
    for start in (0..source.outputs()).step_by(source.outputs().div_ceil(RUNS).next_multiple_of(SLAB_OUTPUTS)) {
        let run = start..source.outputs().min(start + SLAB_OUTPUTS);
        for inputs in slab_ranges(source.inputs()) {
            source.read(inputs.clone(), run.clone(), &mut staging);
            sums[inputs].iter_mut().zip(&staging).for_each(|(sum, row)| *sum += row[..run.len()].iter().sum::<f32>());
        }
        taken += run.len();
        source.release(run);
    }
    sums.iter().map(|sum| sum / taken as f32).collect()
}

impl Centring {
    /// Divides rows of activations into the inputs of `rest` and those of `outliers`. The outlier channels are zeroed
    /// in the former, whose rounding they would coarsen.
    pub fn divide(&self, x: &[f32]) -> (Vec<f32>, Vec<f32>) {
        let (mut rest, mut outliers) = (x.to_vec(), Vec::new());
        for row in rest.chunks_mut(self.centre.len()) {
            let centre_logit: f64 =
                row.iter().zip(&self.centre).map(|(&x, &centre)| f64::from(x) * f64::from(centre)).sum();
            outliers.extend(
                self.channels.iter().map(|&channel| std::mem::take(&mut row[channel])).chain([centre_logit as f32]),
            );
        }
        (rest, outliers)
    }

    pub fn rest_of<'a>(&'a self, source: &'a dyn Source) -> impl Source {
        Part { source, centring: self, is_outliers: false }
    }

    pub fn outliers_of<'a>(&'a self, source: &'a dyn Source) -> impl Source {
        Part { source, centring: self, is_outliers: true }
    }
}

struct Part<'a> {
    source: &'a dyn Source,
    centring: &'a Centring,
    is_outliers: bool,
}

impl Source for Part<'_> {
    fn inputs(&self) -> usize {
        if self.is_outliers { self.centring.channels.len() + 1 } else { self.source.inputs() }
    }

    fn outputs(&self) -> usize {
        self.source.outputs()
    }

    fn read(&self, inputs: Range<usize>, outputs: Range<usize>, staging: &mut Staging) {
        let Centring { centre, channels } = self.centring;
        if self.is_outliers {
            // `read` fills the first row, so the channels go in reverse, and the first row's own channel comes last.
            for (row, &channel) in channels.iter().enumerate().rev() {
                self.source.read(channel..channel + 1, outputs.clone(), staging);
                staging[row] = staging[0].map(|weight| weight - centre[channel]);
            }
            return staging[channels.len()].fill(1.0);
        }
        self.source.read(inputs.clone(), outputs, staging);
        for (row, centre) in staging.iter_mut().zip(&centre[inputs.clone()]) {
            row.iter_mut().for_each(|weight| *weight -= centre);
        }
        for channel in channels.iter().filter(|channel| inputs.contains(channel)) {
            staging[channel - inputs.start].fill(0.0);
        }
    }

    fn release(&self, outputs: Range<usize>) {
        self.source.release(outputs);
    }
}
