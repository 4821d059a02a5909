//! The best few logits of a float head, exactly, from about a third of its bytes.
//!
//! An 8-bit [`Split`] of the head gives every logit roughly, and the Cauchy-Schwarz inequality bounds its error. Only
//! the *columns* of 64 tokens whose bound reaches the best ones are then computed exactly. That *rough head* is also
//! the head of the model's narrow copy.

use std::borrow::Cow;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::split::Split;
use super::{CpuBackend, Rows};
use crate::backend::Cost;
use crate::error::{Error, Result};
use crate::kernels::formats::{Format, SLAB_INPUTS, SLAB_OUTPUTS, rounding_error};
use crate::kernels::matmul::{Finish, Input, Product};
use crate::kernels::matrix::{Matrix, Source, slab_ranges};
use crate::kernels::scan;
use crate::kernels::simd::Isa;
use crate::step::{LazyMask, Shortlist};

/// Making the rough head takes about what this many steps would save, so a short output does without.
pub const STEPS_BEFORE_BUILDING: usize = 16;
/// For a longer shortlist, so many columns are in doubt that nothing is saved.
const LONGEST_SHORTLIST: usize = 64;

pub struct Shortcut {
    outlier_channels: Vec<usize>,
    steps: AtomicUsize,
    rough_head: OnceLock<Result<Split>>,
    bounds: OnceLock<Bounds>,
}

/// How far the rough head can be from the exact one.
struct Bounds {
    /// For each column, the norms of the split's rest and then those of its outlier part.
    norms: Vec<[MaxNorms; 2]>,
    centre_norm: f32,
}

/// The greatest L2 norm among a column's rounded vectors, and among their rounding errors.
#[derive(Clone, Copy, Default)]
struct MaxNorms {
    rounded: f32,
    error: f32,
}

impl Shortcut {
    pub fn new(outlier_channels: Vec<usize>) -> Self {
        Self { outlier_channels, steps: AtomicUsize::new(0), rough_head: OnceLock::new(), bounds: OnceLock::new() }
    }

    /// The 8-bit split of `head`. The first call builds it, which fails if there is no memory.
    pub fn rough_head(&self, backend: &CpuBackend, head: &Matrix) -> Result<&Split> {
        let make = || Split::new(backend, head, None, self.outlier_channels.clone(), Format::BlockQ8);
        self.rough_head.get_or_init(make).as_ref().map_err(Error::clone)
    }

    /// Each row's logits are as exact as its shortlist asks.
    pub fn logits(
        &self,
        backend: &CpuBackend,
        head: &Matrix,
        x: &Rows,
        shortlists: &[Shortlist],
        logits: &mut Rows,
    ) -> Result<()> {
        let is_worthwhile = shortlists.iter().all(|list| list.count <= LONGEST_SHORTLIST)
            && self.steps.fetch_add(1, Relaxed) >= STEPS_BEFORE_BUILDING;
        let Some(Ok(rough)) = is_worthwhile.then(|| self.rough_head(backend, head)) else {
            return backend.matmul(Input::plain(x.as_ref()), head, Finish::PLAIN, logits);
        };
        let bounds = self.bounds.get_or_init(|| Bounds::new(backend, head, rough));
        rough.logits(backend, x, logits)?;

        let (cpu, columns) = (&backend.cpu, bounds.norms.len());
        let mut wanted = vec![true; x.count() * columns];
        cpu.pool.for_each(wanted.chunks_mut(columns).enumerate(), |(row, wanted)| {
            let errors = bounds.errors(cpu.isa, rough, x.row(row));
            rule_out(cpu.isa, logits.row(row), &errors, &shortlists[row], wanted);
        });
        let read = (0..columns).filter(|&column| wanted[column..].iter().step_by(columns).any(|&is| is)).count();
        let products = wanted.iter().filter(|&&is| is).count() * SLAB_OUTPUTS * x.width;
        backend.meter.count(Cost::of_product(products, head.bytes() / columns * read, head.format));
        let mut exact = Product::new(cpu, Input::plain(x.as_ref()), head)?;
        exact.wanted = Some(&wanted);
        exact.for_each_window(logits.values.get_mut(), logits.width, SLAB_OUTPUTS, |mut window| {
            exact.compute(Finish::PLAIN, &mut window);
        });
        Ok(())
    }
}

/// Clears `wanted` for the columns that cannot hold a logit of the shortlist.
fn rule_out(isa: Isa, rough_logits: &[f32], errors: &[f32], shortlist: &Shortlist, wanted: &mut [bool]) {
    let highest_of = |logits: &[f32]| Vec::from_iter(logits.chunks(SLAB_OUTPUTS).map(|column| scan::max(isa, column)));
    let mut highest = highest_of(rough_logits);
    // If any is not finite, every logit is computed, so that a fault of the model is not hidden.
    if highest.iter().zip(errors).any(|(highest, error)| !(highest + error).is_finite()) {
        return;
    }
    let mut rough_logits = Cow::Borrowed(rough_logits);
    if let Some(LazyMask(apply)) = &shortlist.mask {
        apply(rough_logits.to_mut());
        highest = highest_of(&rough_logits);
    }
    let upper_bounds: Vec<_> = highest.iter().zip(errors).map(|(highest, error)| highest + error).collect();

    // A demoted token may yet be chosen, but it cannot be relied on to beat the others, so it sets no threshold.
    let mut demoted = shortlist.demoted.clone();
    demoted.sort_unstable();
    for tokens in demoted.chunk_by(|&a, &b| a as usize / SLAB_OUTPUTS == b as usize / SLAB_OUTPUTS) {
        let column = tokens[0] as usize / SLAB_OUTPUTS;
        let mut others = rough_logits.chunks(SLAB_OUTPUTS).nth(column).unwrap_or_default().to_vec();
        tokens.iter().for_each(|&token| others[token as usize % SLAB_OUTPUTS] = f32::NEG_INFINITY);
        highest[column] = scan::max(isa, &others);
    }
    let mut lower_bounds: Vec<_> = highest.iter().zip(errors).map(|(highest, error)| highest - error).collect();
    if shortlist.count <= lower_bounds.len() {
        let threshold = *lower_bounds.select_nth_unstable_by(shortlist.count - 1, |a, b| b.total_cmp(a)).1;
        for (wanted, upper) in wanted.iter_mut().zip(upper_bounds) {
            *wanted = upper >= threshold && upper.is_finite();
        }
    }
}

impl Bounds {
    fn new(backend: &CpuBackend, head: &Matrix, rough: &Split) -> Self {
        let mut norms = vec![[MaxNorms::default(); 2]; head.outputs.div_ceil(SLAB_OUTPUTS)];
        backend.cpu.pool.for_each(norms.iter_mut().enumerate(), |(column, norms)| {
            let Split { centring, rest, outliers } = rough;
            // The outlier part's last input, with its weights of 1, carries the centre and has no error.
            *norms = [
                MaxNorms::of(&centring.rest_of(head), rest, rest.inputs, column),
                MaxNorms::of(&centring.outliers_of(head), outliers, outliers.inputs - 1, column),
            ];
        });
        Self { centre_norm: l2_norm(&rough.centring.centre), norms }
    }

    /// For each column, the most by which a rough logit of the row `x` can differ from the exact one.
    fn errors(&self, isa: Isa, rough: &Split, x: &[f32]) -> Vec<f32> {
        let (rest, outliers) = rough.centring.divide(x);
        let x_rest = l2_norm(&rest);
        let x_outliers = l2_norm(&outliers[..outliers.len() - 1]);
        let x_error = rounding_error(isa, &rest);
        // The rough and the exact product each sum in f32, and may lose half an ulp for each term.
        let summing = (x.len() + 2 * SLAB_INPUTS) as f32 * f32::EPSILON * l2_norm(x);
        let error = |[rest, outliers]: &[MaxNorms; 2]| {
            let rounding = rest.error * x_rest + rest.rounded * x_error + outliers.error * x_outliers;
            rounding + summing * (rest.rounded + outliers.rounded + self.centre_norm)
        };
        self.norms.iter().map(error).collect()
    }
}

impl MaxNorms {
    fn of(exact: &dyn Source, rounded: &Matrix, inputs: usize, column: usize) -> Self {
        let outputs = column * SLAB_OUTPUTS..rounded.outputs.min((column + 1) * SLAB_OUTPUTS);
        let mut before = [[0.0; SLAB_OUTPUTS]; SLAB_INPUTS];
        let mut after = before;
        let mut squares = [0.0; SLAB_OUTPUTS];
        let mut errors = squares;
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

fn l2_norm(vector: &[f32]) -> f32 {
    vector.iter().map(|value| value * value).sum::<f32>().sqrt()
}
