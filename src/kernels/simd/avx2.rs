//! AVX2 with FMA and F16C: the logical vector is two registers.
//!
//! Safety, for every block in this file: a value of either type exists only once `detect` has seen the features that its
//! intrinsics need, and each load or store goes through a reference to exactly the bytes that it touches.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::dot::{even_and_odd_bytes, shift_to_top};
use super::{Codes, Dot, LANES, Lanes, Multipliers, Quads, Simd, Sums, features, intrinsics};

features!(Avx2, 8, is_x86_feature_detected, "avx2", "fma", "f16c");
features!(Avx2Vnni, 8, is_x86_feature_detected, "avx2", "fma", "f16c", "avxvnni");

type Pair = [__m256; 2];
type IntPair = [__m256i; 2];

/// `halves!(|h| body)` is the pair of `body` for the low and the high half.
macro_rules! halves {
    (|$half:ident| $body:expr) => {
        [
            {
                let $half = 0;
                $body
            },
            {
                let $half = 1;
                $body
            },
        ]
    };
}

impl Simd for Avx2 {
    type Vector = Pair;

    intrinsics! {
        splat(value: f32) -> Pair = [_mm256_set1_ps(value); 2];
        load(values: &Lanes) -> Pair = halves!(|h| _mm256_loadu_ps(values.as_ptr().add(8 * h)));
        load_f16(values: &[f16; LANES]) -> Pair =
            halves!(|h| _mm256_cvtph_ps(_mm_loadu_si128(values.as_ptr().add(8 * h).cast())));
        load_bf16(values: &[bf16; LANES]) -> Pair = halves!(|h| {
            let widened = _mm256_cvtepu16_epi32(_mm_loadu_si128(values.as_ptr().add(8 * h).cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(widened))
        });
        load_i8(values: &[i8; LANES]) -> Pair =
            halves!(|h| _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(values.as_ptr().add(8 * h).cast()))));
        store(vector: Pair, into: &mut Lanes) = {
            _mm256_storeu_ps(into.as_mut_ptr(), vector[0]);
            _mm256_storeu_ps(into.as_mut_ptr().add(8), vector[1]);
        };
        store_f16(vector: Pair, into: &mut [f16; LANES]) =
            *into = bytemuck::cast(halves!(|h| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector[h])));
        add(a: Pair, b: Pair) -> Pair = halves!(|h| _mm256_add_ps(a[h], b[h]));
        sub(a: Pair, b: Pair) -> Pair = halves!(|h| _mm256_sub_ps(a[h], b[h]));
        mul(a: Pair, b: Pair) -> Pair = halves!(|h| _mm256_mul_ps(a[h], b[h]));
        div(a: Pair, b: Pair) -> Pair = halves!(|h| _mm256_div_ps(a[h], b[h]));
        mul_add(a: Pair, b: Pair, c: Pair) -> Pair = halves!(|h| _mm256_fmadd_ps(a[h], b[h], c[h]));
        max(a: Pair, b: Pair) -> Pair = halves!(|h| _mm256_max_ps(a[h], b[h]));
        min(a: Pair, b: Pair) -> Pair = halves!(|h| _mm256_min_ps(a[h], b[h]));
        if_less(a: Pair, b: Pair, then: Pair, otherwise: Pair) -> Pair =
            halves!(|h| _mm256_blendv_ps(otherwise[h], then[h], _mm256_cmp_ps::<_CMP_LT_OQ>(a[h], b[h])));
        at_least(a: Pair, b: Pair) -> u16 = {
            let [low, high] = halves!(|h| _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GE_OQ>(a[h], b[h])));
            (low | high << 8) as u16
        };
        low_bits_to_exponent(a: Pair) -> Pair =
            halves!(|h| _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a[h]))));
        swap_lanes(a: Pair, distance: usize) -> Pair = halves!(|h| match distance {
            8 => a[1 - h],
            4 => _mm256_permute2f128_ps::<1>(a[h], a[h]),
            2 => _mm256_permute_ps::<0b01_00_11_10>(a[h]),
            _ => _mm256_permute_ps::<0b10_11_00_01>(a[h]),
        });
        low_bytes(a: Pair) -> [u8; LANES] = {
            let [low, high] = halves!(|h| _mm256_and_si256(_mm256_castps_si256(a[h]), _mm256_set1_epi32(255)));
            let words = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(low, high));
            bytemuck::cast(_mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words)))
        };
        prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T1>(address.cast());
        prefetch_near(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
}

/// What both kinds of dot product share.
macro_rules! integers {
    () => {
        type Floats = Avx2;
        type Ints = IntPair;

        #[inline(always)]
        fn floats(self) -> Avx2 {
            Avx2(())
        }

        /// A run's sum fits in 16 bits, and `add_multiplied` reads it as such.
        #[inline(always)]
        fn run_start(offset: i16) -> i32 {
            offset.cast_unsigned().into()
        }

        intrinsics! {
            splat_int(value: i32) -> IntPair = [_mm256_set1_epi32(value); 2];
            load_ints(sums: &Sums) -> IntPair = halves!(|h| _mm256_loadu_si256(sums.as_ptr().add(8 * h).cast()));
            store_ints(ints: IntPair, into: &mut Sums) =
                _ = halves!(|h| _mm256_storeu_si256(into.as_mut_ptr().add(8 * h).cast(), ints[h]));
            add_ints(a: IntPair, b: IntPair) -> IntPair = halves!(|h| _mm256_add_epi32(a[h], b[h]));
            // One 16-bit product serves two bytes, since both results lie between 8 and 248.
            widen_nibbles(nibbles: IntPair, multipliers: IntPair, into: &mut Codes) = *into = bytemuck::cast(halves!(|h| {
                let centred = _mm256_sub_epi16(nibbles[h], _mm256_set1_epi8(8));
                _mm256_add_epi16(_mm256_mullo_epi16(centred, in_both_halves(multipliers[h])), _mm256_set1_epi8(i8::MIN))
            }));
            to_floats(sums: IntPair) -> Pair = halves!(|h| _mm256_cvtepi32_ps(sums[h]));
            load_bits(codes: &Codes, shift: u32, mask: u8) -> IntPair = halves!(|h| {
                let words = _mm256_loadu_si256(codes.as_ptr().add(8 * h).cast());
                let shifted = _mm256_srl_epi32(words, _mm_cvtsi32_si128(shift.cast_signed()));
                _mm256_and_si256(shifted, _mm256_set1_epi8(mask.cast_signed()))
            });
            look_up(nibbles: IntPair, table: &[u8; 16]) -> IntPair =
                halves!(|h| _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytemuck::cast(*table)), nibbles[h]));
        }
    };
}

impl Dot for Avx2 {
    integers!();
    type Parts = [Quads; 2];

    #[inline(always)]
    fn parts(quads: Quads) -> [Quads; 2] {
        even_and_odd_bytes(quads)
    }

    intrinsics! {
        load_bytes(codes: &Codes, part: usize) -> IntPair = halves!(|h| {
            let bytes = _mm256_loadu_si256(codes.as_ptr().add(8 * h).cast());
            if part == 0 { _mm256_and_si256(bytes, _mm256_set1_epi16(255)) } else { _mm256_srli_epi16::<8>(bytes) }
        });
        add_byte_products(sums: IntPair, bytes: IntPair, word: i32) -> IntPair =
            halves!(|h| pinned(_mm256_add_epi32(sums[h], _mm256_madd_epi16(bytes[h], _mm256_set1_epi32(word)))));
        add_small_products(sums: IntPair, nibbles: IntPair, quad: i32) -> IntPair =
            halves!(|h| pinned(_mm256_add_epi16(sums[h], _mm256_maddubs_epi16(nibbles[h], _mm256_set1_epi32(quad)))));
        end_small_sums(sums: IntPair) -> IntPair = halves!(|h| _mm256_madd_epi16(sums[h], _mm256_set1_epi16(1)));
        load_multipliers(words: &Multipliers, field: usize) -> IntPair =
            halves!(|h| signed_field(spread_twice(words, h), field));
        add_multiplied(totals: IntPair, run: IntPair, multipliers: IntPair) -> IntPair =
            halves!(|h| pinned(_mm256_add_epi32(totals[h], _mm256_madd_epi16(run[h], multipliers[h]))));
    }
}

impl Dot for Avx2Vnni {
    integers!();
    type Parts = [Quads; 1];

    #[inline(always)]
    fn parts(quads: Quads) -> [Quads; 1] {
        [quads]
    }

    intrinsics! {
        load_bytes(codes: &Codes, _part: usize) -> IntPair =
            halves!(|h| _mm256_loadu_si256(codes.as_ptr().add(8 * h).cast()));
        add_byte_products(sums: IntPair, bytes: IntPair, quad: i32) -> IntPair =
            halves!(|h| _mm256_dpbusd_avx_epi32(sums[h], bytes[h], _mm256_set1_epi32(quad)));
        add_small_products(sums: IntPair, nibbles: IntPair, quad: i32) -> IntPair =
            halves!(|h| pinned(_mm256_dpbusd_avx_epi32(sums[h], nibbles[h], _mm256_set1_epi32(quad))));
        load_multipliers(words: &Multipliers, field: usize) -> IntPair = halves!(|h| signed_field(spread(words, h), field));
        add_multiplied(totals: IntPair, run: IntPair, multipliers: IntPair) -> IntPair =
            halves!(|h| _mm256_dpwssd_avx_epi32(totals[h], run[h], multipliers[h]));
    }
}

/// Puts each of the first (0) or the last (1) eight words in the low half of its lane, and zero in the high half.
#[inline]
#[target_feature(enable = "avx2")]
fn spread(words: &Multipliers, half: usize) -> __m256i {
    _mm256_cvtepu16_epi32(bytemuck::cast(words.as_chunks::<8>().0[half]))
}

/// The same, with the word in both halves.
#[inline]
#[target_feature(enable = "avx2")]
fn spread_twice(words: &Multipliers, half: usize) -> __m256i {
    const BYTES: [[u8; 4]; 8] = [
        [0, 1, 0, 1],
        [2, 3, 2, 3],
        [4, 5, 4, 5],
        [6, 7, 6, 7],
        [8, 9, 8, 9],
        [10, 11, 10, 11],
        [12, 13, 12, 13],
        [14, 15, 14, 15],
    ];
    _mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(bytemuck::cast(words.as_chunks::<8>().0[half])),
        bytemuck::cast(BYTES),
    )
}

/// Copies each lane's low half to its high half, which must be zero or a copy already.
#[inline]
#[target_feature(enable = "avx2")]
fn in_both_halves(lanes: __m256i) -> __m256i {
    _mm256_or_si256(lanes, _mm256_slli_epi32::<16>(lanes))
}

/// What the first shift carries from a lane's low half into its high half, the second shifts out again.
#[inline]
#[target_feature(enable = "avx2")]
fn signed_field(words: __m256i, field: usize) -> __m256i {
    _mm256_srai_epi16::<{ shift_to_top(0) }>(_mm256_sllv_epi32(words, _mm256_set1_epi32(shift_to_top(field))))
}

/// Keeps the compiler from regrouping or reordering integer sums, which takes more registers than there are.
#[inline]
#[target_feature(enable = "avx2")]
fn pinned(mut sums: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}
