//! Activations on the device.

use std::ops::Range;
use std::sync::Arc;

use super::driver::Buffer;
use super::launch::{Address, Columns, Gather, Operands};
use super::queue::{PIECE_BYTES, Queue};
use crate::error::Result;

/// A matrix of f32 in the device's memory, which is valid until its step ends.
pub struct Rows {
    pub count: usize,
    pub width: usize,
    /// The floats from one row to the next.
    pub stride: usize,
    pub first: Address,
    /// Keeps the buffer from being lent again. Rows that came from the host lie in the upload, and have none.
    pub buffer: Option<Arc<Buffer>>,
}

/// So many floats, and as many more as fill whole pieces.
pub fn padded(floats: usize) -> usize {
    floats.next_multiple_of(PIECE_BYTES / size_of::<f32>())
}

impl Rows {
    /// The values are not initialised.
    pub fn new(queue: &mut Queue, count: usize, width: usize) -> Result<Self> {
        Self::with_stride(queue, count, width, padded(width))
    }

    /// Only rows that are [`padded`] can be the input of a product.
    pub fn with_stride(queue: &mut Queue, count: usize, width: usize, stride: usize) -> Result<Self> {
        let buffer = queue.lend(count, stride * size_of::<f32>())?;
        Ok(Self { count, width, stride, first: buffer.address(), buffer: Some(buffer) })
    }

    pub fn from_host(queue: &mut Queue, values: &[f32], width: usize) -> Result<Self> {
        let (count, stride) = (values.len() / width, padded(width));
        let row_bytes = stride * size_of::<f32>();
        let (first, bytes) = queue.reserve(count * row_bytes)?;
        for (into, row) in bytes.chunks_mut(row_bytes).zip(values.chunks(width)) {
            into[..size_of_val(row)].copy_from_slice(bytemuck::cast_slice(row));
        }
        Ok(Self { count, width, stride, first, buffer: None })
    }

    /// Fills these rows with those of `from` that have these indices, or else with all of them.
    pub fn gather(&self, queue: &mut Queue, from: &Self, indices: Option<&[usize]>) -> Result<()> {
        let stage = |indices: &[usize]| queue.stage(&Vec::from_iter(indices.iter().map(|&index| index as u32)));
        let indices = indices.map_or(Ok(0), stage)?;
        queue.for_each_row(self.count, Gather { from: from.all(), indices }.on(self.all()));
        Ok(())
    }

    pub fn all(&self) -> Columns {
        self.columns(0..self.width)
    }

    pub fn columns(&self, columns: Range<usize>) -> Columns {
        let first = self.first + (columns.start * size_of::<f32>()) as Address;
        Columns { first, stride: self.stride as u32, count: columns.len() as u32 }
    }
}
