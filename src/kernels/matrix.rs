//! A weight matrix in one of the packed [`formats`](super::formats).

use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice_mut;

use super::Cpu;
use super::formats::quant::{self, Group};
use super::formats::rotated::{self, BLOCK_INPUTS, GROUP_BLOCKS, InputMultipliers, PanelLayout, Rotated};
use super::formats::{Format, SLAB_INPUTS, SLAB_OUTPUTS, Slab, Staging, with_format};
use super::memory::{Arena, with_thread_buffer};
use super::simd::{Codes, Isa, LANES, Lanes, Portable, dispatch};
use super::tile::TILE_VECTORS;
use crate::checkpoint::mapping::SharedBytes;
use crate::error::Result;
use crate::quant::Quant;

/// Outputs packed between two calls of [`Source::release`].
const OUTPUTS_PER_SLICE: usize = 64 * SLAB_OUTPUTS;

/// Weights to be packed.
pub trait Source: Sync {
    fn inputs(&self) -> usize;
    fn outputs(&self) -> usize;
    /// Fills the top left corner of `staging`, and leaves the rows below it alone.
    fn read(&self, inputs: Range<usize>, outputs: Range<usize>, staging: &mut Staging);
    /// If set, a rotated format packs each input's weights divided by its scale, and multiplies the activations by it.
    fn input_scales(&self) -> Option<&[f32]> {
        None
    }
    /// An output's weights as a GGUF file stores them. [`Format::Quant`] needs one type for each 16 outputs, and takes
    /// `None` for padding.
    fn quantized(&self, _output: usize) -> Option<(Quant, &[u8])> {
        None
    }
    /// These outputs will not be read again.
    fn release(&self, _outputs: Range<usize>) {}
}

/// The inputs of each slab.
pub fn slab_ranges(inputs: usize) -> impl Iterator<Item = Range<usize>> {
    (0..inputs).step_by(SLAB_INPUTS).map(move |start| start..inputs.min(start + SLAB_INPUTS))
}

/// The weights are padded to whole *columns* of 64 outputs, which lie one after another.
pub struct Matrix {
    pub inputs: usize,
    pub outputs: usize,
    pub format: Format,
    /// This and `input_multipliers` are empty unless the format is rotated.
    pub(super) panel_layout: PanelLayout,
    pub(super) input_multipliers: Vec<InputMultipliers>,
    /// Each panel's type and its lines. This and the list of the types that occur are empty unless the format is `Quant`.
    quant_panels: Vec<(Quant, Range<usize>)>,
    pub(super) quants: Vec<Quant>,
    isa: Isa,
    columns: SharedBytes,
}

impl Matrix {
    pub fn pack(cpu: &Cpu, arena: &mut Arena, source: &dyn Source, format: Format) -> Result<Self> {
        let matrix = Self::without_weights(cpu.isa, source, format);
        let columns = matrix.pack_columns(cpu, arena, source)?;
        Ok(matrix.with_columns(columns))
    }

    /// Only the layout. No weight is read.
    pub fn without_weights(isa: Isa, source: &dyn Source, format: Format) -> Self {
        let (inputs, outputs) = (source.inputs(), source.outputs());
        let panel_layout = with_format!(format, |F|
            slabs: PanelLayout::default(), rotated: PanelLayout::new::<F>(inputs), quant: PanelLayout::default());
        let input_multipliers = rotated::input_multipliers(panel_layout.blocks, source.input_scales());
        let quant_panels = if format == Format::Quant { quant_panels(source) } else { Vec::new() };
        let mut quants = Vec::from(Quant::ALL);
        quants.retain(|quant| quant_panels.iter().any(|(other, _)| other == quant));
        Self {
            inputs,
            outputs,
            format,
            panel_layout,
            input_multipliers,
            quant_panels,
            quants,
            isa,
            columns: Arc::new([]),
        }
    }

    /// `columns` come from [`pack_columns`](Self::pack_columns), now or in an earlier run.
    pub fn with_columns(self, columns: SharedBytes) -> Self {
        Self { columns, ..self }
    }

    pub fn pack_columns(&self, cpu: &Cpu, arena: &mut Arena, source: &dyn Source) -> Result<SharedBytes> {
        let quant_panels = |first: usize| &self.quant_panels[first / LANES..][..TILE_VECTORS];
        let column_bytes = |first: usize| {
            with_format!(self.format, |F|
                slabs: self.depth() * size_of::<F>(),
                rotated: TILE_VECTORS * self.panel_layout.words * size_of::<u32>(),
                quant: quant_panels(first).iter().map(|(_, lines)| lines.len() * size_of::<Codes>()).sum(),
            )
        };
        let mut columns = arena.take((0..self.outputs).step_by(SLAB_OUTPUTS).map(column_bytes).sum())?;

        let mut rest = columns.get_mut::<u8>();
        for start in (0..self.outputs).step_by(OUTPUTS_PER_SLICE) {
            let slice = start..self.outputs.min(start + OUTPUTS_PER_SLICE);
            let with_bytes = |first| (first, rest.split_off_mut(..column_bytes(first)).expect("each column has room"));
            cpu.pool.for_each(slice.clone().step_by(SLAB_OUTPUTS).map(with_bytes), |(first, bytes)| {
                let column = Column { isa: cpu.isa, source, outputs: first..self.outputs.min(first + SLAB_OUTPUTS) };
                with_format!(self.format, |F|
                    slabs: column.pack_slabs::<F>(cast_slice_mut(bytes)),
                    rotated: column.pack_panels::<F>(&self.panel_layout, &self.input_multipliers, cast_slice_mut(bytes)),
                    quant: column.pack_quants(quant_panels(first), cast_slice_mut(bytes)),
                );
            });
            source.release(slice);
        }
        Ok(Arc::new(columns))
    }

    /// How many slabs a column has.
    pub fn depth(&self) -> usize {
        self.inputs.div_ceil(SLAB_INPUTS)
    }

    pub fn bytes(&self) -> usize {
        self.packed::<u8>().len()
    }

    /// What each input is multiplied by before it is rotated. Empty unless the format is rotated.
    pub fn input_multipliers(&self) -> &[f32] {
        bytemuck::cast_slice(&self.input_multipliers)
    }

    pub fn packed<T: bytemuck::Pod>(&self) -> &[T] {
        bytemuck::cast_slice((*self.columns).as_ref())
    }

    /// The type and the lines of the panel that includes `output`.
    pub(super) fn quant_panel(&self, output: usize) -> (Quant, &[Codes]) {
        let (quant, lines) = &self.quant_panels[output / LANES];
        (*quant, &self.packed()[lines.clone()])
    }

    /// The slabs of the 64 outputs that include `output`.
    pub(super) fn column<F: Slab>(&self, output: usize) -> &[F] {
        &self.packed()[output / SLAB_OUTPUTS * self.depth()..][..self.depth()]
    }

    /// `count` panels of a rotated matrix, from the one that includes `output`.
    pub(super) fn panels(&self, output: usize, count: usize) -> &[u32] {
        &self.packed()[output / LANES * self.panel_layout.words..][..count * self.panel_layout.words]
    }

    /// The weights of one output, which lets a tied head serve as the embedding table.
    pub fn unpack_output(&self, output: usize, into: &mut [f32]) {
        with_format!(self.format, |F|
            slabs: for (slab, into) in self.column::<F>(output).iter().zip(into.chunks_mut(SLAB_INPUTS)) {
                for (input, value) in into.iter_mut().enumerate() {
                    *value = slab.decode(output / LANES % TILE_VECTORS, input, output % LANES);
                }
            },
            rotated: self.unrotate_output::<F>(output, into),
            quant: {
                let (quant, panel) = self.quant_panel(output);
                Group::all(quant, self.depth()).for_each(|group| group.decode(Portable, panel, output % LANES, into));
            },
        );
    }

    fn unrotate_output<F: Rotated>(&self, output: usize, into: &mut [f32]) {
        let mut weights = vec![0.0; self.panel_layout.blocks * BLOCK_INPUTS];
        for group in &self.panel_layout.groups {
            F::decode(&self.panels(output, 1)[group.words.clone()], output % LANES, &mut weights[group.inputs()]);
        }
        for (block, multipliers) in weights.as_chunks_mut().0.iter_mut().zip(&self.input_multipliers) {
            rotated::unrotate(block, multipliers);
        }
        into.copy_from_slice(&weights[..into.len()]);
    }
}

/// A panel of padding has the type of the one before it.
fn quant_panels(source: &dyn Source) -> Vec<(Quant, Range<usize>)> {
    let (mut quant, mut end) = (Quant::Q8_0, 0);
    let panel = |first: usize| {
        let stored = (first < source.outputs()).then(|| source.quantized(first)).flatten();
        quant = stored.map_or(quant, |(quant, _)| quant);
        let start = end;
        end += quant::panel_lines(quant, source.inputs() / SLAB_INPUTS);
        (quant, start..end)
    };
    (0..source.outputs().next_multiple_of(SLAB_OUTPUTS)).step_by(LANES).map(panel).collect()
}

/// The matrix must be made of slabs, and `outputs` must start at a multiple of 64.
impl Source for Matrix {
    fn inputs(&self) -> usize {
        self.inputs
    }

    fn outputs(&self) -> usize {
        self.outputs
    }

    fn read(&self, inputs: Range<usize>, outputs: Range<usize>, staging: &mut Staging) {
        with_format!(self.format, |F|
            slabs: {
                let column = self.column::<F>(outputs.start);
                dispatch!(self.isa, |s| for (input, row) in inputs.zip(staging) {
                    for (panel, lanes) in row.as_chunks_mut().0.iter_mut().enumerate() {
                        column[input / SLAB_INPUTS].decode_lanes(s, panel, input % SLAB_INPUTS, lanes);
                    }
                });
            },
            rotated: unreachable!("a rotated matrix is read one output at a time"),
            quant: unreachable!("a matrix of GGUF's types is read one output at a time"),
        );
    }
}

/// Up to 64 outputs of a source, on their way to being packed.
struct Column<'a> {
    isa: Isa,
    source: &'a dyn Source,
    outputs: Range<usize>,
}

impl Column<'_> {
    /// Reads 32 inputs from `first` on, with zeros for those past the end.
    fn stage(&self, first: usize, staging: &mut Staging) {
        let inputs = first..self.source.inputs().min(first + SLAB_INPUTS);
        staging[inputs.len()..].fill([0.0; SLAB_OUTPUTS]);
        if !inputs.is_empty() {
            self.source.read(inputs, self.outputs.clone(), staging);
        }
    }

    fn pack_slabs<F: Slab>(&self, slabs: &mut [F]) {
        let mut staging = [[0.0; SLAB_OUTPUTS]; SLAB_INPUTS];
        for (index, slab) in slabs.iter_mut().enumerate() {
            self.stage(index * SLAB_INPUTS, &mut staging);
            dispatch!(self.isa, |s| for panel in 0..TILE_VECTORS {
                slab.encode(s, panel, |input: usize| -> &Lanes { &staging[input].as_chunks().0[panel] });
            });
        }
    }

    /// `panels` are the column's four, and `lines` their bytes, which start as zero.
    fn pack_quants(&self, panels: &[(Quant, Range<usize>)], lines: &mut [Codes]) {
        let blocks = self.source.inputs() / SLAB_INPUTS;
        dispatch!(self.isa, |_s| for (index, output) in self.outputs.clone().enumerate() {
            let Some((quant, row)) = self.source.quantized(output) else { continue };
            let place = &panels[index / LANES].1;
            let panel = &mut lines[place.start - panels[0].1.start..][..place.len()];
            for group in Group::all(quant, blocks) {
                group.encode(row, index % LANES, panel);
            }
        });
    }

    fn pack_panels<F: Rotated>(&self, layout: &PanelLayout, multipliers: &[InputMultipliers], panels: &mut [u32]) {
        let mut staging = [[0.0; SLAB_OUTPUTS]; SLAB_INPUTS];
        with_thread_buffer(TILE_VECTORS, |by_panel: &mut [[Lanes; GROUP_BLOCKS * BLOCK_INPUTS]]| {
            dispatch!(self.isa, |s| for group in &layout.groups {
                for first in (0..group.inputs().len()).step_by(SLAB_INPUTS) {
                    self.stage(group.inputs().start + first, &mut staging);
                    for (input, row) in (first..).zip(&staging) {
                        for (panel, &lanes) in by_panel.iter_mut().zip(row.as_chunks().0) {
                            panel[input] = lanes;
                        }
                    }
                }
                for (weights, panel) in by_panel.iter_mut().zip(panels.chunks_mut(layout.words)) {
                    for (block, multipliers) in
                        weights.as_chunks_mut().0.iter_mut().zip(&multipliers[group.blocks.clone()])
                    {
                        rotated::rotate_weights(s, block, multipliers);
                    }
                    F::encode(s, &weights[..group.inputs().len()], &mut panel[group.words.clone()]);
                }
            });
        });
    }
}
