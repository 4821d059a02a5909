//! The encodings in which files store weights.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::quant::Quant;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stored {
    F32,
    F16,
    Bf16,
    Quant(Quant),
}

impl Stored {
    /// The bytes of this many values, counting only whole units of a quantized type.
    #[inline(always)]
    pub fn bytes(self, values: usize) -> usize {
        match self {
            Self::F32 => 4 * values,
            Self::F16 | Self::Bf16 => 2 * values,
            Self::Quant(quant) => values / quant.unit_weights() * quant.unit_bytes(),
        }
    }

    /// The floats that hold such values well. f16 rounds a quantized weight far less than its quantizing did.
    pub fn as_floats(self) -> Self {
        if matches!(self, Self::Quant(_)) { Self::F16 } else { self }
    }

    /// The floats that hold values of both encodings well.
    pub(super) fn common(self, other: Self) -> Self {
        if self.as_floats() == other.as_floats() { self.as_floats() } else { Self::F32 }
    }

    /// Fills `into` with the values of `bytes`, which may have any alignment, from index `start` on.
    #[inline(always)]
    pub fn widen(self, bytes: &[u8], start: usize, into: &mut [f32]) {
        match self {
            Self::F32 => {
                for (value, &bytes) in into.iter_mut().zip(&bytes.as_chunks().0[start..]) {
                    *value = f32::from_le_bytes(bytes);
                }
            }
            Self::Bf16 => {
                for (value, &bytes) in into.iter_mut().zip(&bytes.as_chunks().0[start..]) {
                    *value = f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
                }
            }
            Self::F16 => widen_f16(&bytes[2 * start..][..2 * into.len()], into),
            Self::Quant(quant) => quant.widen(bytes, start, into),
        }
    }
}

fn widen_f16(bytes: &[u8], into: &mut [f32]) {
    let mut aligned = [f16::ZERO; 64];
    for (bytes, into) in bytes.chunks(size_of_val(&aligned)).zip(into.chunks_mut(aligned.len())) {
        let aligned = &mut aligned[..into.len()];
        bytemuck::cast_slice_mut(aligned).copy_from_slice(bytes);
        aligned.convert_to_f32_slice(into);
    }
}
