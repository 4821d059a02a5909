//! A weight matrix in the packed layout of [`formats`](super::formats).

use std::ops::Range;

use super::Cpu;
use super::formats::{SLAB_INPUTS, SLAB_OUTPUTS, Slab, Staging, Width, with_format};
use super::memory::{Arena, Region};
use super::simd::{Isa, LANES, Lanes, dispatch};
use super::tile::TILE_VECTORS;
use crate::error::Result;

/// Outputs packed between two calls of [`Source::release`].
const OUTPUTS_PER_SLICE: usize = 64 * SLAB_OUTPUTS;

/// Weights to be packed.
pub trait Source: Sync {
    fn inputs(&self) -> usize;
    fn outputs(&self) -> usize;
    /// Fills the top left corner of `staging`, and leaves the rows below it alone.
    fn read(&self, inputs: Range<usize>, outputs: Range<usize>, staging: &mut Staging);
    /// If set, each input's weights are packed divided by its scale, and products multiply the activations by it.
    fn input_scales(&self) -> Option<&[f32]> {
        None
    }
    /// These outputs will not be read again.
    fn release(&self, _outputs: Range<usize>) {}
}

/// The inputs of each slab.
pub fn slab_ranges(inputs: usize) -> impl Iterator<Item = Range<usize>> {
    (0..inputs).step_by(SLAB_INPUTS).map(move |start| start..inputs.min(start + SLAB_INPUTS))
}

/// Padded with zeros to whole slabs.
pub struct Matrix {
    pub inputs: usize,
    pub outputs: usize,
    pub width: Width,
    /// By slab.
    pub(super) input_scales: Option<Vec<[f32; SLAB_INPUTS]>>,
    isa: Isa,
    slabs: Region,
}

impl Matrix {
    pub fn pack(cpu: &Cpu, arena: &mut Arena, source: &dyn Source, width: Width) -> Result<Self> {
        let (inputs, outputs) = (source.inputs(), source.outputs());
        let count = inputs.div_ceil(SLAB_INPUTS) * outputs.div_ceil(SLAB_OUTPUTS);
        let padded = |scales: &[f32]| std::array::from_fn(|input| scales.get(input).copied().unwrap_or(1.0));
        let input_scales = source.input_scales().map(|scales| scales.chunks(SLAB_INPUTS).map(padded).collect());
        with_format!(width, |F| {
            let mut slabs = arena.take(count * size_of::<F>())?;
            pack::<F>(cpu, source, &mut slabs.get_mut()[..count]);
            Ok(Self { inputs, outputs, width, input_scales, isa: cpu.isa, slabs })
        })
    }

    /// Slabs for each 64 outputs.
    pub fn depth(&self) -> usize {
        self.inputs.div_ceil(SLAB_INPUTS)
    }

    pub fn bytes(&self) -> usize {
        self.slabs.get::<u8>().len()
    }

    /// The slabs of the 64 outputs that include `output`.
    pub(super) fn column<F: Slab>(&self, output: usize) -> &[F] {
        &self.slabs.get()[output / SLAB_OUTPUTS * self.depth()..][..self.depth()]
    }

    /// The weights of one output, which lets a tied head serve as the embedding table.
    pub fn unpack_output(&self, output: usize, into: &mut [f32]) {
        with_format!(self.width, |F| {
            for (slab, into) in self.column::<F>(output).iter().zip(into.chunks_mut(SLAB_INPUTS)) {
                for (input, value) in into.iter_mut().enumerate() {
                    *value = slab.decode(output / LANES % TILE_VECTORS, input, output % LANES);
                }
            }
        });
    }
}

/// `outputs` must start at a multiple of 64.
impl Source for Matrix {
    fn inputs(&self) -> usize {
        self.inputs
    }

    fn outputs(&self) -> usize {
        self.outputs
    }

    fn read(&self, inputs: Range<usize>, outputs: Range<usize>, staging: &mut Staging) {
        with_format!(self.width, |F| {
            let column = self.column::<F>(outputs.start);
            dispatch!(self.isa, |s| for (input, row) in inputs.zip(staging) {
                for (panel, lanes) in row.as_chunks_mut().0.iter_mut().enumerate() {
                    column[input / SLAB_INPUTS].decode_lanes(s, panel, input % SLAB_INPUTS, lanes);
                }
            });
        });
    }
}

fn pack<F: Slab>(cpu: &Cpu, source: &dyn Source, slabs: &mut [F]) {
    let (inputs, outputs) = (source.inputs(), source.outputs());
    let mut columns = slabs.chunks_mut(inputs.div_ceil(SLAB_INPUTS));
    for start in (0..outputs).step_by(OUTPUTS_PER_SLICE) {
        let slice = start..outputs.min(start + OUTPUTS_PER_SLICE);
        cpu.pool.for_each(slice.clone().step_by(SLAB_OUTPUTS).zip(&mut columns), |(output, column)| {
            let mut staging = [[0.0; SLAB_OUTPUTS]; SLAB_INPUTS];
            for (inputs, slab) in slab_ranges(inputs).zip(column) {
                staging[inputs.len()..].fill([0.0; SLAB_OUTPUTS]);
                source.read(inputs.clone(), output..outputs.min(output + SLAB_OUTPUTS), &mut staging);
                for (row, scale) in staging.iter_mut().zip(source.input_scales().map_or(&[][..], |all| &all[inputs])) {
                    let inverse = 1.0 / scale;
                    row.iter_mut().for_each(|weight| *weight *= inverse);
                }
                dispatch!(cpu.isa, |s| for panel in 0..TILE_VECTORS {
                    slab.encode(s, panel, |input: usize| -> &Lanes { &staging[input].as_chunks().0[panel] });
                });
            }
        });
        source.release(slice);
    }
}
