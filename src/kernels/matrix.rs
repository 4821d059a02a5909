//! A weight matrix in the packed layout of [`formats`](super::formats).

use std::ops::Range;

use super::Cpu;
use super::formats::{SLAB_INPUTS, SLAB_OUTPUTS, Slab, Staging, Width, with_format};
use super::memory::{Arena, Region};
use super::simd::{LANES, Lanes, dispatch};
use super::tile::TILE_VECTORS;
use crate::error::Result;

/// Outputs packed between two calls of [`Source::release`].
const OUTPUTS_PER_SLICE: usize = 64 * SLAB_OUTPUTS;

/// Weights to be packed.
pub trait Source: Sync {
    fn inputs(&self) -> usize;
    fn outputs(&self) -> usize;
    /// Fills the top left corner of `staging`.
    fn read(&self, inputs: Range<usize>, outputs: Range<usize>, staging: &mut Staging);
    /// These outputs will not be read again.
    fn release(&self, _outputs: Range<usize>) {}
}

/// Padded with zeros to whole slabs.
pub struct Matrix {
    pub inputs: usize,
    pub outputs: usize,
    pub width: Width,
    slabs: Region,
}

impl Matrix {
    pub fn pack(cpu: &Cpu, arena: &mut Arena, source: &dyn Source, width: Width) -> Result<Self> {
        let (inputs, outputs) = (source.inputs(), source.outputs());
        let count = inputs.div_ceil(SLAB_INPUTS) * outputs.div_ceil(SLAB_OUTPUTS);
        with_format!(width, |F| {
            let mut slabs = arena.take(count * size_of::<F>())?;
            pack::<F>(cpu, source, &mut slabs.get_mut()[..count]);
            Ok(Self { inputs, outputs, width, slabs })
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

fn pack<F: Slab>(cpu: &Cpu, source: &dyn Source, slabs: &mut [F]) {
    let (inputs, outputs) = (source.inputs(), source.outputs());
    let mut columns = slabs.chunks_mut(inputs.div_ceil(SLAB_INPUTS));
    for start in (0..outputs).step_by(OUTPUTS_PER_SLICE) {
        let slice = start..outputs.min(start + OUTPUTS_PER_SLICE);
        cpu.pool.for_each(slice.clone().step_by(SLAB_OUTPUTS).zip(&mut columns), |(output, column)| {
            let mut staging = [[0.0; SLAB_OUTPUTS]; SLAB_INPUTS];
            for (input, slab) in (0..).step_by(SLAB_INPUTS).zip(column) {
                if input + SLAB_INPUTS > inputs {
                    staging.as_flattened_mut().fill(0.0);
                }
                let ranges = (input..inputs.min(input + SLAB_INPUTS), output..outputs.min(output + SLAB_OUTPUTS));
                source.read(ranges.0, ranges.1, &mut staging);
                dispatch!(cpu.isa, |s| for panel in 0..TILE_VECTORS {
                    slab.encode(s, panel, |input: usize| -> &Lanes { &staging[input].as_chunks().0[panel] });
                });
            }
        });
        source.release(slice);
    }
}
