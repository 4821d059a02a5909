//! AVX2 with FMA and F16C: the logical vector is two registers.
//!
//! Safety, for every block in this file: an [`Avx2`] exists only once `detect` has seen the features that the
//! intrinsics need, and each load or store goes through a reference to exactly the bytes that it touches.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{LANES, Lanes, Simd, intrinsics};

#[derive(Debug, Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Self(()))
    }
}

type Pair = [__m256; 2];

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
    const REGISTERS: usize = 8;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves these features.
        unsafe { enabled(kernel) }
    }

    intrinsics! {
        splat(value: f32) -> Pair = [_mm256_set1_ps(value); 2];
        load(values: &Lanes) -> Pair = halves!(|h| _mm256_loadu_ps(values.as_ptr().add(8 * h)));
        load_f16(values: &[f16; LANES]) -> Pair =
            halves!(|h| _mm256_cvtph_ps(_mm_loadu_si128(values.as_ptr().add(8 * h).cast())));
        load_bf16(values: &[bf16; LANES]) -> Pair = halves!(|h| {
            let widened = _mm256_cvtepu16_epi32(_mm_loadu_si128(values.as_ptr().add(8 * h).cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(widened))
        });
        store(vector: Pair, into: &mut Lanes) = {
            _mm256_storeu_ps(into.as_mut_ptr(), vector[0]);
            _mm256_storeu_ps(into.as_mut_ptr().add(8), vector[1]);
        };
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
        prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
}
