//! AVX-512: the logical vector is one register.
//!
//! Safety, for every block in this file: a value of either type exists only once `detect` has seen the features that its
//! intrinsics need, and each load or store goes through a reference to exactly the bytes that it touches.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::dot::even_and_odd_bytes;
use super::{Codes, Dot, LANES, Lanes, Quads, Simd, features, intrinsics};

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
        store(vector: __m512, into: &mut Lanes) = _mm512_storeu_ps(into.as_mut_ptr(), vector);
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
        move_down(a: __m512, count: usize) -> __m512 = match count {
            8 => _mm512_shuffle_f32x4::<0b11_10_11_10>(a, a),
            4 => _mm512_shuffle_f32x4::<0b01_01_01_01>(a, a),
            2 => _mm512_permute_ps::<0b11_10_11_10>(a),
            _ => _mm512_movehdup_ps(a),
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

        intrinsics! {
            splat_int(value: i32) -> __m512i = _mm512_set1_epi32(value);
            to_floats(sums: __m512i) -> __m512 = _mm512_cvtepi32_ps(sums);
            load_nibbles(codes: &Codes, half: usize) -> __m512i = {
                let bytes = _mm512_loadu_si512(codes.as_ptr().cast());
                _mm512_and_si512(if half == 0 { bytes } else { _mm512_srli_epi32::<4>(bytes) }, _mm512_set1_epi8(15))
            };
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
        add_nibble_products(sums: __m512i, nibbles: __m512i, quad: i32) -> __m512i =
            pinned(_mm512_add_epi16(sums, _mm512_maddubs_epi16(nibbles, _mm512_set1_epi32(quad))));
        end_nibble_sums(sums: __m512i) -> __m512i = _mm512_madd_epi16(sums, _mm512_set1_epi16(1));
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
    }
}

/// Keeps the compiler from regrouping integer sums, which takes more registers than there are.
#[inline]
#[target_feature(enable = "avx512f")]
fn pinned(mut sums: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}
