//! One stored tensor. It is read a slice at a time, as f32 or in its own encoding, and nothing is computed before that.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::mapping::{Mapped, SharedBytes};
use super::packed::PackedCopy;
use super::stored::Stored;
use crate::error::Result;

/// Which axis of a stored matrix comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    InputsFirst,
    OutputsFirst,
}

/// Row-major values of any alignment.
#[derive(Clone)]
pub struct Tensor {
    pub shape: Vec<usize>,
    /// How many values a row has: the product of all axes but the first.
    row_len: usize,
    stored: Stored,
    values: Values,
    /// The model's packed copy, and this tensor's name in it.
    copy: Option<(Arc<PackedCopy>, String)>,
}

#[derive(Clone)]
enum Values {
    Mapped(Mapped),
    Owned(Arc<Vec<f32>>),
    /// Each part with the index of its first row.
    Stacked(Vec<(usize, Tensor)>),
    /// A view with a stride for each axis, for values that are not in row-major order.
    Strided(Box<Tensor>, Vec<usize>),
    /// See [`Tensor::regrouped`].
    Regrouped(Box<Tensor>, [usize; 3]),
    /// Some consecutive rows, and the index of the first.
    Rows(Box<Tensor>, usize),
    Updated(Box<Tensor>, Arc<LowRank>),
}

/// The update `scale * left × right`.
struct LowRank {
    scale: f32,
    /// `[rows, rank]` and `[rank, columns]`.
    factors: [Tensor; 2],
    widened: OnceLock<[Vec<f32>; 2]>,
}

impl Tensor {
    fn new(shape: &[usize], stored: Stored, values: Values) -> Self {
        Self { shape: shape.to_vec(), row_len: shape.iter().skip(1).product(), stored, values, copy: None }
    }

    pub fn from_values(values: Vec<f32>, shape: &[usize]) -> Self {
        assert_eq!(values.len(), shape.iter().product::<usize>());
        Self::new(shape, Stored::F32, Values::Owned(Arc::new(values)))
    }

    /// `bytes` must hold all its values.
    pub fn mapped(bytes: Mapped, stored: Stored, shape: &[usize]) -> Self {
        Self::new(shape, stored, Values::Mapped(bytes))
    }

    /// Joins tensors along their first axis, without copying.
    pub fn stack(mut parts: Vec<Tensor>) -> Self {
        if parts.len() == 1 {
            return parts.remove(0);
        }
        let mut shape = parts[0].shape.clone();
        shape[0] = parts.iter().map(|part| part.shape[0]).sum();
        let stored = parts.iter().fold(parts[0].stored, |stored, part| stored.common(part.stored));
        let copy = parts[0].copy.clone();
        let mut count = 0;
        let place = |part: Tensor| {
            count += part.shape[0];
            (count - part.shape[0], part)
        };
        Self { copy, ..Self::new(&shape, stored, Values::Stacked(parts.into_iter().map(place).collect())) }
    }

    pub(super) fn strided(self, strides: Vec<usize>) -> Self {
        Self::new(&self.shape.clone(), self.stored, Values::Strided(Box::new(self), strides))
    }

    /// The tensor must be a matrix.
    pub(super) fn transposed(self) -> Self {
        let (rows, columns) = (self.shape[0], self.shape[1]);
        Self::new(&[columns, rows], self.stored, Values::Strided(Box::new(self), vec![1, columns]))
    }

    /// Reshapes the rows to `[-1, a, b, run]`, and swaps the axes `a` and `b`. With `[2, 3, 1]`, the rows `q k v q k v`
    /// become `q q k k v v`. The number of rows must be a multiple of `a * b * run`.
    pub fn regrouped(self, axes: [usize; 3]) -> Self {
        let copy = self.copy.clone();
        Self { copy, ..Self::new(&self.shape.clone(), self.stored, Values::Regrouped(Box::new(self), axes)) }
    }

    /// Some of its rows, without copying.
    pub fn rows(self, rows: Range<usize>) -> Self {
        let shape = [&[rows.len()], &self.shape[1..]].concat();
        let copy = self.copy.clone().map(|(copy, name)| (copy, format!("{name}[{rows:?}]")));
        Self { copy, ..Self::new(&shape, self.stored, Values::Rows(Box::new(self), rows.start)) }
    }

    /// This plus `scale * left × right`. `stored` is the encoding that the sum counts as having.
    pub(super) fn updated(self, scale: f32, factors: [Tensor; 2], stored: Stored) -> Self {
        let update = Arc::new(LowRank { scale, factors, widened: OnceLock::new() });
        Self::new(&self.shape.clone(), stored, Values::Updated(Box::new(self), update))
    }

    pub(super) fn kept_in(self, copy: &Arc<PackedCopy>, name: &str) -> Self {
        Self { copy: Some((Arc::clone(copy), name.to_owned())), ..self }
    }

    /// Something that takes long to compute from this tensor, such as its packed form. If the model's packed copy has
    /// it, `compute` is not called.
    pub fn derived(&self, what: &str, compute: impl FnOnce() -> Result<SharedBytes>) -> Result<SharedBytes> {
        match &self.copy {
            Some((copy, name)) => copy.get_or_add(format!("{name}: {what}"), compute),
            None => compute(),
        }
    }

    /// As [`derived`](Self::derived), for a few numbers.
    pub fn derived_values(&self, what: &str, compute: impl FnOnce() -> Vec<f32>) -> Result<Vec<f32>> {
        let bytes = self.derived(what, || Ok(Arc::new(bytemuck::cast_slice::<_, u8>(&compute()).to_vec())))?;
        Ok((*bytes).as_ref().as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect())
    }

    pub fn stored(&self) -> Stored {
        self.stored
    }

    /// The tensors that were stacked, or else itself.
    pub fn parts(&self) -> Vec<&Tensor> {
        match &self.values {
            Values::Stacked(parts) => parts.iter().map(|(_, part)| part).collect(),
            _ => vec![self],
        }
    }

    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// One row as the file has it. `None` if its values must be computed.
    #[inline(always)]
    pub fn stored_row(&self, mut row: usize) -> Option<(Stored, &[u8])> {
        let mut tensor = self;
        loop {
            let bytes = match &tensor.values {
                Values::Mapped(bytes) => bytes.as_ref(),
                Values::Owned(values) => bytemuck::cast_slice(values),
                Values::Stacked(parts) => {
                    let (first, part) = parts.iter().rfind(|(first, _)| *first <= row)?;
                    (tensor, row) = (part, row - first);
                    continue;
                }
                Values::Regrouped(inner, axes) => {
                    (tensor, row) = (inner, before_regrouping(row, *axes));
                    continue;
                }
                Values::Rows(inner, first) => {
                    (tensor, row) = (inner, first + row);
                    continue;
                }
                Values::Strided(..) | Values::Updated(..) => return None,
            };
            let len = tensor.stored.bytes(tensor.row_len);
            return Some((tensor.stored, &bytes[row * len..][..len]));
        }
    }

    /// Fills `into` with the values from index `start` on.
    #[inline]
    pub fn read(&self, start: usize, into: &mut [f32]) {
        match &self.values {
            Values::Mapped(bytes) => self.stored.widen(bytes.as_ref(), start, into),
            Values::Owned(values) => into.copy_from_slice(&values[start..][..into.len()]),
            _ => self.read_view(start, into),
        }
    }

    fn read_view(&self, start: usize, into: &mut [f32]) {
        match &self.values {
            Values::Mapped(_) | Values::Owned(_) => self.read(start, into),
            Values::Stacked(parts) => {
                for (first, part, values) in overlaps(parts, start..start + into.len()) {
                    part.read(values.start, &mut into[first + values.start - start..][..values.len()]);
                }
            }
            Values::Strided(inner, strides) => {
                for (index, value) in (start..).zip(into) {
                    let (mut rest, mut place) = (index, 0);
                    for (size, stride) in self.shape.iter().zip(strides).rev() {
                        place += rest % size * stride;
                        rest /= size;
                    }
                    inner.read(place, std::slice::from_mut(value));
                }
            }
            Values::Regrouped(inner, axes) => self.for_each_row(start, into, |row, column, into| {
                inner.read(before_regrouping(row, *axes) * self.row_len + column, into);
            }),
            Values::Rows(inner, first) => inner.read(first * self.row_len + start, into),
            Values::Updated(inner, update) => {
                inner.read(start, into);
                self.for_each_row(start, into, |row, column, into| update.add(row, column, into));
            }
        }
    }

    /// Cuts the values from `start` on at the ends of rows. `task` gets each piece with its row and its first column.
    fn for_each_row(&self, mut start: usize, mut values: &mut [f32], task: impl Fn(usize, usize, &mut [f32])) {
        let len = self.row_len;
        while !values.is_empty() {
            let (piece, rest) = values.split_at_mut(values.len().min(len - start % len));
            task(start / len, start % len, piece);
            start += piece.len();
            values = rest;
        }
    }

    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.element_count()];
        self.read(0, &mut values);
        self.release(0..values.len());
        values
    }

    /// Lets the system take back the pages of these values, which count as the program's memory while mapped.
    pub fn release(&self, values: Range<usize>) {
        match &self.values {
            Values::Mapped(bytes) => bytes.release(self.stored.bytes(values.start)..self.stored.bytes(values.end)),
            Values::Owned(_) => {}
            Values::Stacked(parts) => overlaps(parts, values).for_each(|(_, part, values)| part.release(values)),
            Values::Strided(inner, _) => inner.release(0..inner.element_count()),
            Values::Rows(inner, first) => {
                inner.release(first * self.row_len + values.start..first * self.row_len + values.end);
            }
            Values::Regrouped(inner, _) | Values::Updated(inner, _) => inner.release(values),
        }
    }

    /// The mapping that its first values come from.
    fn mapping(&self) -> Option<&Mapped> {
        match &self.values {
            Values::Mapped(bytes) => Some(bytes),
            Values::Owned(_) => None,
            Values::Stacked(parts) => parts[0].1.mapping(),
            Values::Strided(inner, _)
            | Values::Regrouped(inner, _)
            | Values::Rows(inner, _)
            | Values::Updated(inner, _) => inner.mapping(),
        }
    }

    /// Lets the system take back all pages of its file.
    pub fn release_file(&self) {
        self.mapping().into_iter().for_each(Mapped::release_file);
    }

    /// Fails if its file has changed. It is for a tensor that is still read after the model has loaded.
    pub fn refuse_if_rewritten(&self) -> Result<()> {
        self.mapping().map_or(Ok(()), Mapped::refuse_if_rewritten)
    }

    pub fn equals(&self, other: &Tensor) -> bool {
        const SLICE: usize = 1 << 20;
        let slice = |tensor: &Tensor, start: usize| {
            let mut values = vec![0.0; SLICE.min(tensor.element_count() - start)];
            tensor.read(start, &mut values);
            tensor.release(start..start + values.len());
            values
        };
        self.shape == other.shape
            && (0..self.element_count()).step_by(SLICE).all(|at| slice(self, at) == slice(other, at))
    }
}

impl LowRank {
    /// Adds the update to part of a row. Each sum goes through the rank in order, so any CPU gives the same bits.
    fn add(&self, row: usize, first_column: usize, into: &mut [f32]) {
        const STEP: usize = 32;
        let [left, right] = self.widened.get_or_init(|| self.factors.each_ref().map(Tensor::to_vec));
        let rank = self.factors[0].shape[1];
        for (column, into) in (first_column..).step_by(STEP).zip(into.chunks_mut(STEP)) {
            let mut sums = [0.0; STEP];
            for (left, right) in left[row * rank..][..rank].iter().zip(right.chunks(right.len() / rank)) {
                let mut add = |right: &[f32]| sums.iter_mut().zip(right).for_each(|(sum, right)| *sum += left * right);
                // With a length that it knows, the compiler keeps the sums in registers.
                match right[column..].first_chunk::<STEP>() {
                    Some(whole) => add(whole),
                    None => add(&right[column..]),
                }
            }
            into.iter_mut().zip(sums).for_each(|(value, sum)| *value += sum * self.scale);
        }
    }
}

/// Where a row of a [regrouped](Tensor::regrouped) tensor is stored.
fn before_regrouping(row: usize, [a, b, run]: [usize; 3]) -> usize {
    let within = row % (a * b * run);
    let (in_b, in_a) = (within / run / a, within / run % a);
    row - within + (in_a * b + in_b) * run + within % run
}

/// Each part that holds some of `values`, with the index at which the part starts, and those values' range within it.
fn overlaps(parts: &[(usize, Tensor)], values: Range<usize>) -> impl Iterator<Item = (usize, &Tensor, Range<usize>)> {
    parts.iter().filter_map(move |(first_row, part)| {
        let first = first_row * part.row_len;
        let own = values.start.saturating_sub(first)..values.end.saturating_sub(first).min(part.element_count());
        (!own.is_empty()).then_some((first, part, own))
    })
}
