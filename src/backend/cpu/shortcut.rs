//! The best few logits of a float head, exactly, from about a third of its bytes.
//!
//! An 8-bit [`Split`] of the head gives every logit roughly, and Cauchy's inequality bounds its error. Only the
//! *columns* of 64 tokens whose bound reaches the best ones are then computed exactly.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::split::Split;
use super::{CpuBackend, Rows};
use crate::error::Result;
use crate::kernels::formats::{SLAB_INPUTS, SLAB_OUTPUTS, Width, rounding_error};
use crate::kernels::matmul::{Finish, matmul_where};
use crate::kernels::matrix::{Matrix, Source, slab_ranges};
use crate::kernels::scan;
use crate::kernels::simd::Isa;

/// Making the rough head takes about what this many steps would save, so a short output does without.
pub const STEPS_BEFORE_BUILDING: usize = 16;
/// Beyond this, so many columns are in doubt that nothing is saved.
const MOST_BEST: usize = 64;

pub struct Shortcut {
    loud_channels: Vec<usize>,
    steps: AtomicUsize,
    /// `None` if there was no memory for it.
    rough: OnceLock<Option<Rough>>,
}

struct Rough {
    split: Split,
    /// For each column, of the split's rest and of its loud part.
    lengths: Vec<[Lengths; 2]>,
    centre_length: f32,
}

/// The greatest among a column's vectors.
#[derive(Clone, Copy, Default)]
struct Lengths {
    rounded: f32,
    error: f32,
}

impl Shortcut {
    pub fn new(loud_channels: Vec<usize>) -> Self {
        Self { loud_channels, steps: AtomicUsize::new(0), rough: OnceLock::new() }
    }

    /// In each row the `best` highest logits are exact, and the others are below them.
    pub fn logits(&self, backend: &CpuBackend, head: &Matrix, x: &Rows, best: usize, logits: &mut Rows) -> Result<()> {
        let pays = best <= MOST_BEST && self.steps.fetch_add(1, Relaxed) >= STEPS_BEFORE_BUILDING;
        let build = || Rough::new(backend, head, self.loud_channels.clone()).ok();
        let Some(rough) = pays.then(|| self.rough.get_or_init(build).as_ref()).flatten() else {
            return backend.multiply(x.as_ref(), head, Finish::PLAIN, logits);
        };
        rough.split.logits(backend, x, logits)?;

        let (cpu, columns) = (&backend.cpu, rough.lengths.len());
        let mut wanted = vec![true; x.count() * columns];
        cpu.pool.for_each(wanted.chunks_mut(columns).enumerate(), |(row, wanted)| {
            rough.rule_out(cpu.isa, x.row(row), logits.row(row), best, wanted);
        });
        let read = (0..columns).filter(|&column| wanted[column..].iter().step_by(columns).any(|&is| is)).count();
        let products = wanted.iter().filter(|&&is| is).count() * SLAB_OUTPUTS * x.width;
        backend.count(head.bytes() / columns * read, 2 * products as u64, head.width);
        matmul_where(cpu, x.as_ref(), head, Finish::PLAIN, Some(&wanted), logits.values.get_mut())
    }
}

impl Rough {
    fn new(backend: &CpuBackend, head: &Matrix, loud_channels: Vec<usize>) -> Result<Self> {
        let split = Split::new(backend, head, loud_channels, Width::Q8)?;
        let mut lengths = vec![[Lengths::default(); 2]; head.outputs.div_ceil(SLAB_OUTPUTS)];
        backend.cpu.pool.for_each(lengths.iter_mut().enumerate(), |(column, lengths)| {
            let Split { centring, rest, loud } = &split;
            // The loud part's last input, with its weights of 1, carries the centre and has no error.
            *lengths = [
                Lengths::of(&centring.rest_of(head), rest, rest.inputs, column),
                Lengths::of(&centring.loud_of(head), loud, loud.inputs - 1, column),
            ];
        });
        Ok(Self { centre_length: length(&split.centring.centre), split, lengths })
    }

    /// Clears `wanted` for the columns that cannot hold one of the `best` logits.
    fn rule_out(&self, isa: Isa, x: &[f32], rough_logits: &[f32], best: usize, wanted: &mut [bool]) {
        let (rest, loud) = self.split.centring.divide(x);
        let (x_rest, x_loud, x_error) = (length(&rest), length(&loud[..loud.len() - 1]), rounding_error(isa, &rest));
        // Each of the two ways sums in f32, and may lose half a unit in the last place for each term.
        let summing = (x.len() + 2 * SLAB_INPUTS) as f32 * f32::EPSILON * length(x);
        let range = |(logits, [rest, loud]): (&[f32], &[Lengths; 2])| {
            let rounding = rest.error * x_rest + rest.rounded * x_error + loud.error * x_loud;
            let margin = rounding + summing * (rest.rounded + loud.rounded + self.centre_length);
            let highest = scan::max(isa, logits);
            (highest - margin, highest + margin)
        };
        let (mut lows, highs): (Vec<_>, Vec<_>) =
            rough_logits.chunks(SLAB_OUTPUTS).zip(&self.lengths).map(range).unzip();
        if best <= lows.len() && highs.iter().all(|high| high.is_finite()) {
            let bar = *lows.select_nth_unstable_by(best - 1, |a, b| b.total_cmp(a)).1;
            wanted.iter_mut().zip(highs).for_each(|(wanted, high)| *wanted = high >= bar);
        }
    }
}

impl Lengths {
    fn of(exact: &dyn Source, rounded: &Matrix, inputs: usize, column: usize) -> Self {
        let outputs = column * SLAB_OUTPUTS..rounded.outputs.min((column + 1) * SLAB_OUTPUTS);
        let ([mut before, mut after], [mut squares, mut errors]) =
            ([[[0.0; SLAB_OUTPUTS]; SLAB_INPUTS]; 2], [[0.0; SLAB_OUTPUTS]; 2]);
        for inputs in slab_ranges(inputs) {
            exact.read(inputs.clone(), outputs.clone(), &mut before);
            rounded.read(inputs.clone(), outputs.clone(), &mut after);
            for (before, after) in before.iter().zip(&after).take(inputs.len()) {
                for output in 0..SLAB_OUTPUTS {
                    squares[output] += after[output] * after[output];
                    errors[output] += (after[output] - before[output]) * (after[output] - before[output]);
                }
            }
        }
        let greatest = |squares: &[f32]| squares[..outputs.len()].iter().copied().fold(0.0, f32::max).sqrt();
        Self { rounded: greatest(&squares), error: greatest(&errors) }
    }
}

fn length(vector: &[f32]) -> f32 {
    vector.iter().map(|value| value * value).sum::<f32>().sqrt()
}
