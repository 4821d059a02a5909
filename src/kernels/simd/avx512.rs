//! AVX-512: the logical vector is one register.
//!
//! Safety, for every block in this file: a value of either type exists only once `detect` has seen the features that its
//! intrinsics need, and each load or store goes through a reference to exactly the bytes that it touches.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::dot::{even_and_odd_bytes, shift_to_top};
use super::{Codes, Dot, LANES, Lanes, Multipliers, Quads, Simd, Sums, features, intrinsics};

features!(Avx512, 32, is_x86_feature_detected, "avx512f", "avx512bw");
features!(Avx512Vnni, 32, is_x86_feature_detected, "avx512f", "avx512bw", "avx512vnni");

impl Simd for Avx512 {
    type Vector = __m512;

    intrinsics! {
        splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        load(values: &Lanes) -> __m512 = _mm512_loadu_ps(values.as_ptr());
        load_f16(values: &[f16; LANES]) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(values.as_ptr().cast()));
        load_bf16(values: &[bf16; LANES]) -> __m512 = {
            let widened = _mm512_cvtepu16_epi32(_mm256_loadu_si256(values.as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(widened))
        };
        load_i8(values: &[i8; LANES]) -> __m512 = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytemuck::cast(*values)));
        store(vector: __m512, into: &mut Lanes) = _mm512_storeu_ps(into.as_mut_ptr(), vector);
        store_f16(vector: __m512, into: &mut [f16; LANES]) =
            _mm256_storeu_si256(into.as_mut_ptr().cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector));
        add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        if_less(a: __m512, b: __m512, then: __m512, otherwise: __m512) -> __m512 =
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then);
        at_least(a: __m512, b: __m512) -> u16 = _mm512_cmp_ps_mask::<_CMP_GE_OQ>(a, b);
        low_bits_to_exponent(a: __m512) -> __m512 =
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)));
        swap_lanes(a: __m512, distance: usize) -> __m512 = match distance {
            8 => _mm512_shuffle_f32x4::<0b01_00_11_10>(a, a),
            4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(a, a),
            2 => _mm512_permute_ps::<0b01_00_11_10>(a),
            _ => _mm512_permute_ps::<0b10_11_00_01>(a),
        };
        low_bytes(a: __m512) -> [u8; LANES] = bytemuck::cast(_mm512_cvtepi32_epi8(_mm512_castps_si512(a)));
        prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T1>(address.cast());
        prefetch_near(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
}

/// What both kinds of dot product share.
macro_rules! integers {
    () => {
        type Floats = Avx512;
        type Ints = __m512i;

        #[inline(always)]
        fn floats(self) -> Avx512 {
            Avx512(())
        }

        /// A run's sum fits in 16 bits, and `add_multiplied` reads it as such.
        #[inline(always)]
        fn run_start(offset: i16) -> i32 {
            offset.cast_unsigned().into()
        }

        intrinsics! {
            splat_int(value: i32) -> __m512i = _mm512_set1_epi32(value);
            load_ints(sums: &Sums) -> __m512i = _mm512_loadu_si512(sums.as_ptr().cast());
            store_ints(ints: __m512i, into: &mut Sums) = _mm512_storeu_si512(into.as_mut_ptr().cast(), ints);
            add_ints(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
            // One 16-bit product serves two bytes, since both results lie between 8 and 248.
            widen_nibbles(nibbles: __m512i, multipliers: __m512i, into: &mut Codes) = {
                let multipliers = in_both_halves(multipliers);
                let centred = _mm512_sub_epi16(nibbles, _mm512_set1_epi8(8));
                let bytes = _mm512_add_epi16(_mm512_mullo_epi16(centred, multipliers), _mm512_set1_epi8(i8::MIN));
                _mm512_storeu_si512(into.as_mut_ptr().cast(), bytes);
            };
            to_floats(sums: __m512i) -> __m512 = _mm512_cvtepi32_ps(sums);
            load_bits(codes: &Codes, shift: u32, mask: u8) -> __m512i = {
                let words = _mm512_loadu_si512(codes.as_ptr().cast());
                let shifted = _mm512_srl_epi32(words, _mm_cvtsi32_si128(shift.cast_signed()));
                _mm512_and_si512(shifted, _mm512_set1_epi8(mask.cast_signed()))
            };
            look_up(nibbles: __m512i, table: &[u8; 16]) -> __m512i =
                _mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(*table)), nibbles);
        }
    };
}

impl Dot for Avx512 {
    integers!();
    type Parts = [Quads; 2];

    #[inline(always)]
    fn parts(quads: Quads) -> [Quads; 2] {
        even_and_odd_bytes(quads)
    }

    intrinsics! {
        load_bytes(codes: &Codes, part: usize) -> __m512i = {
            let bytes = _mm512_loadu_si512(codes.as_ptr().cast());
            if part == 0 { _mm512_and_si512(bytes, _mm512_set1_epi16(255)) } else { _mm512_srli_epi16::<8>(bytes) }
        };
        add_byte_products(sums: __m512i, bytes: __m512i, word: i32) -> __m512i =
            pinned(_mm512_add_epi32(sums, _mm512_madd_epi16(bytes, _mm512_set1_epi32(word))));
        add_small_products(sums: __m512i, nibbles: __m512i, quad: i32) -> __m512i =
            pinned(_mm512_add_epi16(sums, _mm512_maddubs_epi16(nibbles, _mm512_set1_epi32(quad))));
        end_small_sums(sums: __m512i) -> __m512i = _mm512_madd_epi16(sums, _mm512_set1_epi16(1));
        load_multipliers(words: &Multipliers, field: usize) -> __m512i = signed_field(in_both_halves(spread(words)), field);
        add_multiplied(totals: __m512i, run: __m512i, multipliers: __m512i) -> __m512i =
            pinned(_mm512_add_epi32(totals, _mm512_madd_epi16(run, multipliers)));
    }
}

impl Dot for Avx512Vnni {
    integers!();
    type Parts = [Quads; 1];

    #[inline(always)]
    fn parts(quads: Quads) -> [Quads; 1] {
        [quads]
    }

    intrinsics! {
        load_bytes(codes: &Codes, _part: usize) -> __m512i = _mm512_loadu_si512(codes.as_ptr().cast());
        add_byte_products(sums: __m512i, bytes: __m512i, quad: i32) -> __m512i =
            _mm512_dpbusd_epi32(sums, bytes, _mm512_set1_epi32(quad));
        load_multipliers(words: &Multipliers, field: usize) -> __m512i = signed_field(spread(words), field);
        add_multiplied(totals: __m512i, run: __m512i, multipliers: __m512i) -> __m512i =
            _mm512_dpwssd_epi32(totals, run, multipliers);
    }
}

/// Puts each word in the low half of its lane, and zero in the high half.
#[inline]
#[target_feature(enable = "avx512f")]
fn spread(words: &Multipliers) -> __m512i {
    _mm512_cvtepu16_epi32(bytemuck::cast(*words))
}

/// Copies each lane's low half to its high half, which must be zero or a copy already.
#[inline]
#[target_feature(enable = "avx512f")]
fn in_both_halves(lanes: __m512i) -> __m512i {
    _mm512_or_si512(lanes, _mm512_slli_epi32::<16>(lanes))
}

/// What the first shift carries from a lane's low half into its high half, the second shifts out again.
#[inline]
#[target_feature(enable = "avx512bw")]
fn signed_field(words: __m512i, field: usize) -> __m512i {
    _mm512_srai_epi16::<{ shift_to_top(0) as u32 }>(_mm512_sllv_epi32(words, _mm512_set1_epi32(shift_to_top(field))))
}

/// Keeps the compiler from regrouping integer sums, which takes more registers than there are.
#[inline]
#[target_feature(enable = "avx512f")]
fn pinned(mut sums: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}
