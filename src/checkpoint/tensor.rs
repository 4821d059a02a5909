//! One stored tensor, read a slice at a time as f32.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use memmap2::Mmap;

/// The number format of a stored tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stored {
    F32,
    F16,
    Bf16,
}

impl Stored {
    fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

pub(super) enum Bytes {
    Mapped(Arc<Mmap>, Range<usize>),
    Widened(Vec<f32>),
    /// Each part with the index of its first value.
    Stacked(Vec<(usize, Tensor)>),
}

/// Row-major values of any alignment.
pub struct Tensor {
    pub shape: Vec<usize>,
    pub(super) stored: Stored,
    pub(super) bytes: Bytes,
}

impl Tensor {
    pub fn from_values(values: Vec<f32>, shape: &[usize]) -> Self {
        assert_eq!(values.len(), shape.iter().product::<usize>());
        Self { shape: shape.to_vec(), stored: Stored::F32, bytes: Bytes::Widened(values) }
    }

    /// Joins tensors along their first axis, without copying.
    pub fn stack(parts: Vec<Tensor>) -> Self {
        let (mut shape, stored, mut count) = (parts[0].shape.clone(), parts[0].stored, 0);
        shape[0] = parts.iter().map(|part| part.shape[0]).sum();
        let place = |part: Tensor| {
            count += part.element_count();
            (count - part.element_count(), part)
        };
        Self { shape, stored, bytes: Bytes::Stacked(parts.into_iter().map(place).collect()) }
    }

    /// A copy in row-major order of a tensor that is stored in another, such as a transposed one.
    pub(super) fn gathered(self, strides: &[usize]) -> Self {
        let mut values = vec![0.0; self.element_count()];
        for (index, value) in values.iter_mut().enumerate() {
            let (mut rest, mut place) = (index, 0);
            for (size, stride) in self.shape.iter().zip(strides).rev() {
                place += rest % size * stride;
                rest /= size;
            }
            self.read(place, std::slice::from_mut(value));
        }
        self.release(0..values.len());
        Self { bytes: Bytes::Widened(values), ..self }
    }

    pub fn stored(&self) -> Stored {
        self.stored
    }

    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Fills `into` with the values from index `start` on.
    #[inline]
    pub fn read(&self, start: usize, into: &mut [f32]) {
        let bytes = match &self.bytes {
            Bytes::Mapped(map, range) => &map[range.clone()],
            Bytes::Widened(values) => return into.copy_from_slice(&values[start..][..into.len()]),
            Bytes::Stacked(parts) => {
                return for (first, part, values) in overlaps(parts, start..start + into.len()) {
                    part.read(values.start, &mut into[first + values.start - start..][..values.len()]);
                };
            }
        };
        let bytes = &bytes[start * self.stored.size()..][..into.len() * self.stored.size()];
        match self.stored {
            Stored::F32 => bytemuck::cast_slice_mut(into).copy_from_slice(bytes),
            Stored::F16 => widen::<f16>(bytes, into),
            Stored::Bf16 => widen::<bf16>(bytes, into),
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
        // Reading a page maps its neighbours too.
        const NEIGHBOURS: usize = 2 << 20;
        if let Bytes::Stacked(parts) = &self.bytes {
            overlaps(parts, values).for_each(|(_, part, values)| part.release(values));
        } else if let Bytes::Mapped(map, range) = &self.bytes {
            let start = (range.start + values.start * self.stored.size()).saturating_sub(NEIGHBOURS);
            let end = (range.start + values.end * self.stored.size() + NEIGHBOURS).min(map.len());
            release_pages(map, start..end);
        }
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

/// The parts that hold some of `values`: the index of each one's first, and which of its own those are.
fn overlaps(parts: &[(usize, Tensor)], values: Range<usize>) -> impl Iterator<Item = (usize, &Tensor, Range<usize>)> {
    parts.iter().filter_map(move |(first, part)| {
        let own = values.start.saturating_sub(*first)..values.end.saturating_sub(*first).min(part.element_count());
        (!own.is_empty()).then_some((*first, part, own))
    })
}

#[cfg(unix)]
fn release_pages(map: &Mmap, bytes: Range<usize>) {
    // SAFETY: the map is a read-only view of a file, so a later read brings the same bytes back.
    unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, bytes.start, bytes.len()) }.ok();
}

#[cfg(not(unix))]
fn release_pages(_: &Mmap, _: Range<usize>) {}

fn widen<T: bytemuck::Pod>(bytes: &[u8], into: &mut [f32])
where
    [T]: HalfFloatSliceExt,
{
    let mut aligned = [T::zeroed(); 64];
    for (bytes, into) in bytes.chunks(size_of_val(&aligned)).zip(into.chunks_mut(aligned.len())) {
        let aligned = &mut aligned[..into.len()];
        bytemuck::cast_slice_mut(aligned).copy_from_slice(bytes);
        aligned.convert_to_f32_slice(into);
    }
}
