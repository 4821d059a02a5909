//! Rotated weights as bytes: about 8.1 bits a weight. A group is made of lines of 64 bytes:
//!
//! ```text
//! │ 16 scales in f32 │ quad 0 of each of 16 outputs │ quad 1 │ … │
//! ```
//!
//! A weight is its scale times its byte less 128. The 16 lines of a block are the tile that AMX multiplies.

use super::{BLOCK_QUADS, GroupInputs, Prefetch, Rotated, Vector, WIDE_LINES, largest_magnitudes};
use crate::kernels::formats::rounding::{ROUNDER, insert, inverse};
use crate::kernels::simd::{Codes, Dot, LANES, Lanes, QUADS, Simd};
use crate::kernels::tile::unrolled;

pub struct Q8;

impl Q8 {
    /// A group's scales, and its lines of quads.
    #[inline(always)]
    pub fn split(group: &[Codes]) -> (&Lanes, &[Codes]) {
        (bytemuck::cast_ref(&group[0]), &group[1..])
    }
}

impl Rotated for Q8 {
    const HAS_NIBBLES: bool = false;

    fn group_words(blocks: usize) -> usize {
        (1 + blocks * BLOCK_QUADS) * LANES
    }

    #[inline(always)]
    fn encode<S: Simd>(s: S, weights: &[Lanes], group: &mut [u32]) {
        let lines: &mut [Codes] = group.as_chunks_mut().0;
        let scales = s.mul(largest_magnitudes(s, weights), s.splat(1.0 / 127.0));
        let inverse = inverse(s, scales);
        lines[0] = bytemuck::cast(s.lanes(scales));
        for (quad, line) in weights.as_chunks::<4>().0.iter().zip(&mut lines[1..]) {
            let mut codes = [0; LANES];
            for byte in 0..4 {
                let rounded = s.mul_add(s.load(&quad[byte]), inverse, s.splat(ROUNDER + 128.0));
                insert(&mut codes, s.lanes(rounded), 255, 8 * byte);
            }
            *line = codes;
        }
    }

    fn decode(group: &[u32], lane: usize, into: &mut [f32]) {
        let (scales, lines) = Self::split(group.as_chunks().0);
        for (line, quad) in lines.iter().zip(into.as_chunks_mut().0) {
            *quad = line[lane].to_le_bytes().map(|byte| scales[lane] * (f32::from(byte) - 128.0));
        }
    }

    #[inline(always)]
    fn multiply<D: Dot, const R: usize, const P: usize>(
        d: D,
        group: &[u32],
        inputs: &[GroupInputs; R],
        prefetch: &mut Prefetch,
    ) -> ([D::Ints; R], Vector<D>) {
        let s = d.floats();
        let (scales, lines) = Self::split(group.as_chunks().0);
        prefetch.advance(s, size_of_val(scales));
        // Each row has several sums that take turns, so that an addition need not wait for the one before.
        let mut chains = [[d.splat_int(0); P]; R];
        for row in 0..R {
            chains[row][0] = d.start_byte_sums(inputs[row].scale.offset);
        }
        for (index, lines) in lines.as_chunks::<QUADS>().0.iter().enumerate() {
            let mut words = [&[][..]; R];
            for row in 0..R {
                words[row] = &inputs[row].quads[index * D::PARTS * QUADS..][..D::PARTS * QUADS];
            }
            prefetch.advance(s, size_of_val(lines));
            unrolled!(for quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                for part in 0..D::PARTS {
                    let bytes = d.load_bytes(&lines[quad], part);
                    for row in 0..R {
                        let chain = &mut chains[row][quad % P];
                        *chain = d.add_byte_products(*chain, bytes, words[row][part * QUADS + quad]);
                    }
                }
            });
        }
        let mut sums = [d.splat_int(0); R];
        for row in 0..R {
            for chain in chains[row] {
                sums[row] = d.add_ints(sums[row], chain);
            }
        }
        (sums, s.load(scales))
    }

    #[inline(always)]
    fn widen<'a, D: Dot>(_: D, group: &'a [u32], _: &'a mut [Codes; WIDE_LINES]) -> &'a [Codes] {
        group.as_chunks().0
    }

    #[inline(always)]
    fn multiply_wide<D: Dot, const R: usize, const P: usize>(
        d: D,
        groups: [&[Codes]; P],
        inputs: &[GroupInputs; R],
    ) -> [[D::Ints; P]; R] {
        let steps = groups[0].len() / QUADS;
        let mut lines = [&[][..]; P];
        for p in 0..P {
            lines[p] = &Self::split(groups[p]).1.as_chunks::<QUADS>().0[..steps];
        }
        let mut parts: [&[D::Parts]; R] = [&[]; R];
        let mut sums = [[d.splat_int(0); P]; R];
        for row in 0..R {
            parts[row] = &bytemuck::cast_slice(inputs[row].quads)[..steps];
            sums[row] = [d.start_byte_sums(inputs[row].scale.offset); P];
        }
        // Taking both parts of a line at once would need one register more than AVX2 has.
        unrolled!(for part in [0, 1] {
            for step in 0..if part < D::PARTS { steps } else { 0 } {
                for quad in 0..QUADS {
                    let mut bytes = [d.splat_int(0); P];
                    for p in 0..P {
                        bytes[p] = d.load_bytes(&lines[p][step][quad], part);
                    }
                    for row in 0..R {
                        let words: &[i32] = bytemuck::cast_slice(std::slice::from_ref(&parts[row][step]));
                        for p in 0..P {
                            sums[row][p] = d.add_byte_products(sums[row][p], bytes[p], words[part * QUADS + quad]);
                        }
                    }
                }
            }
        });
        sums
    }
}
