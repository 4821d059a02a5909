//! A plain model of AMX's registers, from the pseudocode in Intel's manual, so that the tile kernel runs on any CPU.

use nextok::internal::kernels::matrix_unit::tiles::{Registers, TileUnit, Tiles};
use nextok::internal::kernels::simd::{Isa, Portable, Vectors};

#[derive(Debug, Clone, Copy)]
struct Model;

/// Eight tiles of 16 lines of 64 bytes.
struct Bytes([[[u8; 64]; 16]; 8]);

pub fn modelled_amx() -> Isa {
    Isa { vectors: Vectors::Portable(Portable), matrix_unit: Some(&TileUnit { tiles: Model, vectors: Portable }) }
}

impl Tiles for Model {
    type Registers = Bytes;

    /// The real tiles start as zeros. These do not, so that a kernel cannot come to rely on that.
    fn with_registers(self, work: impl FnOnce(&mut Bytes)) {
        work(&mut Bytes([[[0xa5; 64]; 16]; 8]));
    }
}

impl Registers for Bytes {
    fn zero<const T: u8>(&mut self) {
        self.0[usize::from(T)] = [[0; 64]; 16];
    }

    fn load<const T: u8>(&mut self, words: &[i32], stride: usize) {
        for (index, line) in self.0[usize::from(T)].iter_mut().enumerate() {
            line.copy_from_slice(bytemuck::cast_slice(&words[index * stride..][..16]));
        }
    }

    fn store<const T: u8>(&mut self, into: &mut [[i32; 16]; 16]) {
        *into = bytemuck::cast(self.0[usize::from(T)]);
    }

    fn multiply<const SUMS: u8, const ROWS: u8, const WEIGHTS: u8>(&mut self) {
        let tiles = self.0.get_disjoint_mut([SUMS, ROWS, WEIGHTS].map(usize::from));
        let [sums, rows, weights] = tiles.expect("the instruction faults unless its three tiles differ");
        for (sums, row) in sums.iter_mut().zip(rows) {
            for (n, word) in sums.as_chunks_mut().0.iter_mut().enumerate() {
                let mut sum = i32::from_le_bytes(*word);
                for k in 0..64 {
                    sum += i32::from(row[k].cast_signed()) * i32::from(weights[k / 4][4 * n + k % 4]);
                }
                *word = sum.to_le_bytes();
            }
        }
    }
}
