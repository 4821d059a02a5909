//! Register tiles: the sums of `R` rows by `P` vectors, held in registers while their terms stream past.
//! A tile's shape decides only which sums advance together, never the order of one sum's terms.

use std::ops::Range;

use super::simd::Simd;

pub const TILE_ROWS: usize = 6;
pub const TILE_VECTORS: usize = 4;

/// Part `index` of `0..len` cut into `parts` whose sizes differ by at most one.
#[inline]
pub fn even_part(len: usize, parts: usize, index: usize) -> Range<usize> {
    len * index / parts..len * (index + 1) / parts
}

/// `sums[r][p] += scalars[r] * vectors[p]`.
#[inline(always)]
pub fn add_products<S: Simd, const R: usize, const P: usize>(
    s: S,
    sums: &mut [[S::Vector; P]; R],
    scalars: impl Fn(usize) -> f32,
    vectors: &[S::Vector; P],
) {
    for (row, sums) in sums.iter_mut().enumerate() {
        let scalar = s.splat(scalars(row));
        for (sum, &vector) in sums.iter_mut().zip(vectors) {
            *sum = s.mul_add(scalar, vector, *sum);
        }
    }
}

/// `with_tile!(s, registers, rows, |R, P| body)` runs `body` with the features of `s` and the constants `R = rows` and
/// `P`, the most vectors that fit beside that many rows in that many registers.
macro_rules! with_tile {
    ($s:ident, $registers:expr, $rows:expr, |$r:ident, $p:ident| $body:expr) => {
        with_tile!(@ $s, $registers, $rows, $r, $p, $body, 1 => 4 4, 2 => 4 2, 3 => 4 2, 4 => 2 1, 5 => 2 1, 6 => 2 1)
    };
    (@ $s:ident, $registers:expr, $rows:expr, $r:ident, $p:ident, $body:expr, $($count:literal => $in_16:literal $in_8:literal),+) => {
        match $rows {
            $($count => {
                const $r: usize = $count;
                if const { $registers >= 32 } {
                    const $p: usize = $crate::kernels::tile::TILE_VECTORS;
                    $crate::kernels::simd::enabled!($s, $body)
                } else if const { $registers >= 16 } {
                    const $p: usize = $in_16;
                    $crate::kernels::simd::enabled!($s, $body)
                } else {
                    const $p: usize = $in_8;
                    $crate::kernels::simd::enabled!($s, $body)
                }
            })+
            rows => unreachable!("a tile of {rows} rows"),
        }
    };
}

/// Writes a loop's body out once for each value. The compiler will not do that for a long body, and then cannot fold
/// the branches on its value.
macro_rules! unrolled {
    (for $name:ident in [$($value:literal),+] $body:block) => {$({
        let $name: usize = $value;
        $body
    })+};
}

pub(super) use {unrolled, with_tile};
