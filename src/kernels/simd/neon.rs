//! NEON: the logical vector is four registers.
//!
//! Safety, for every block in this file: a value of either type exists only once `detect` has seen the features that
//! its intrinsics need, and each load or store goes through a reference to exactly the bytes that it touches.
#![allow(unsafe_code)]

use std::arch::aarch64::*;
use std::arch::asm;

use half::{bf16, f16};

use super::dot::shift_to_top;
use super::{Codes, Dot, LANES, Lanes, Multipliers, Quads, Simd, Sums, features, intrinsics};

features!(Neon, 8, is_aarch64_feature_detected, "neon");
features!(NeonDot, 8, is_aarch64_feature_detected, "neon", "dotprod");
features!(NeonI8mm, 8, is_aarch64_feature_detected, "neon", "i8mm");

type Four = [float32x4_t; 4];
type IntFour = [int32x4_t; 4];

/// `quarters!(|q| body)` is the array of `body` for each register.
macro_rules! quarters {
    (|$quarter:ident| $body:expr) => {
        quarters!(@ $quarter, $body, 0, 1, 2, 3)
    };
    (@ $quarter:ident, $body:expr, $($index:literal),+) => {
        [$({
            let $quarter = $index;
            $body
        }),+]
    };
}

impl Simd for Neon {
    type Vector = Four;

    intrinsics! {
        splat(value: f32) -> Four = [vdupq_n_f32(value); 4];
        load(values: &Lanes) -> Four = quarters!(|q| vld1q_f32(values.as_ptr().add(4 * q)));
        load_f16(values: &[f16; LANES]) -> Four = quarters!(|q| {
            let (narrow, wide): (_, float32x4_t);
            narrow = vld1_u16(values.as_ptr().add(4 * q).cast());
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) narrow, options(pure, nomem, nostack));
            wide
        });
        load_bf16(values: &[bf16; LANES]) -> Four =
            quarters!(|q| vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(values.as_ptr().add(4 * q).cast()))));
        load_i8(values: &[i8; LANES]) -> Four = quarters!(|q| {
            let words = vmovl_s8(vld1_s8(values.as_ptr().add(q / 2 * 8)));
            vcvtq_f32_s32(if q % 2 == 0 { vmovl_s16(vget_low_s16(words)) } else { vmovl_high_s16(words) })
        });
        store(vector: Four, into: &mut Lanes) = _ = quarters!(|q| vst1q_f32(into.as_mut_ptr().add(4 * q), vector[q]));
        store_f16(vector: Four, into: &mut [f16; LANES]) = _ = quarters!(|q| {
            let narrow: uint16x4_t;
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) narrow, in(vreg) vector[q], options(pure, nomem, nostack));
            vst1_u16(into.as_mut_ptr().add(4 * q).cast(), narrow)
        });
        add(a: Four, b: Four) -> Four = quarters!(|q| vaddq_f32(a[q], b[q]));
        sub(a: Four, b: Four) -> Four = quarters!(|q| vsubq_f32(a[q], b[q]));
        mul(a: Four, b: Four) -> Four = quarters!(|q| vmulq_f32(a[q], b[q]));
        div(a: Four, b: Four) -> Four = quarters!(|q| vdivq_f32(a[q], b[q]));
        mul_add(a: Four, b: Four, c: Four) -> Four = quarters!(|q| vfmaq_f32(c[q], a[q], b[q]));
        // The instructions named max and min treat NaN and signed zeros otherwise.
        max(a: Four, b: Four) -> Four = quarters!(|q| vbslq_f32(vcgtq_f32(a[q], b[q]), a[q], b[q]));
        min(a: Four, b: Four) -> Four = quarters!(|q| vbslq_f32(vcltq_f32(a[q], b[q]), a[q], b[q]));
        if_less(a: Four, b: Four, then: Four, otherwise: Four) -> Four =
            quarters!(|q| vbslq_f32(vcltq_f32(a[q], b[q]), then[q], otherwise[q]));
        at_least(a: Four, b: Four) -> u16 = {
            let [w, x, y, z] = quarters!(|q| {
                let bits = [1u32 << (4 * q), 2 << (4 * q), 4 << (4 * q), 8 << (4 * q)];
                vandq_u32(vcgeq_f32(a[q], b[q]), vld1q_u32(bits.as_ptr()))
            });
            vaddvq_u32(vorrq_u32(vorrq_u32(w, x), vorrq_u32(y, z))) as u16
        };
        low_bits_to_exponent(a: Four) -> Four =
            quarters!(|q| vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a[q]))));
        swap_lanes(a: Four, distance: usize) -> Four = quarters!(|q| match distance {
            8 => a[q ^ 2],
            4 => a[q ^ 1],
            2 => vextq_f32::<2>(a[q], a[q]),
            _ => vrev64q_f32(a[q]),
        });
        low_bytes(a: Four) -> [u8; LANES] = {
            let [w, x, y, z] = quarters!(|q| vreinterpretq_u8_f32(a[q]));
            bytemuck::cast(vuzp1q_u8(vuzp1q_u8(w, x), vuzp1q_u8(y, z)))
        };
        prefetch(address: *const u8) =
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        prefetch_near(address: *const u8) =
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}

/// `$add` adds the products of each lane's four signed bytes to that lane.
macro_rules! dot {
    ($type:ty, $add:ident) => {
        impl Dot for $type {
            type Floats = Neon;
            type Ints = IntFour;
            type Parts = [Quads; 1];

            #[inline(always)]
            fn floats(self) -> Neon {
                Neon(())
            }

            #[inline(always)]
            fn parts(quads: Quads) -> [Quads; 1] {
                [quads]
            }

            intrinsics! {
                splat_int(value: i32) -> IntFour = [vdupq_n_s32(value); 4];
                load_ints(sums: &Sums) -> IntFour = quarters!(|q| vld1q_s32(sums.as_ptr().add(4 * q)));
                store_ints(ints: IntFour, into: &mut Sums) =
                    _ = quarters!(|q| vst1q_s32(into.as_mut_ptr().add(4 * q), ints[q]));
                add_ints(a: IntFour, b: IntFour) -> IntFour = quarters!(|q| vaddq_s32(a[q], b[q]));
                load_multipliers(words: &Multipliers, field: usize) -> IntFour = quarters!(|q| {
                    let words = vreinterpret_s16_u16(vld1_u16(words.as_ptr().add(4 * q)));
                    vmovl_s16(vshr_n_s16::<{ shift_to_top(0) }>(vshl_s16(words, vdup_n_s16(shift_to_top(field) as i16))))
                });
                add_multiplied(totals: IntFour, run: IntFour, multipliers: IntFour) -> IntFour =
                    quarters!(|q| vmlaq_s32(totals[q], run[q], multipliers[q]));
                // One 32-bit product serves four bytes, since all four results lie between 8 and 248.
                widen_nibbles(nibbles: IntFour, multipliers: IntFour, into: &mut Codes) = _ = quarters!(|q| {
                    let centred = vsubq_s32(nibbles[q], vdupq_n_s32(0x0808_0808));
                    let bytes = vmlaq_s32(vdupq_n_s32(0x8080_8080u32.cast_signed()), centred, multipliers[q]);
                    vst1q_s32(into.as_mut_ptr().add(4 * q).cast(), bytes)
                });
                to_floats(sums: IntFour) -> Four = quarters!(|q| vcvtq_f32_s32(sums[q]));
                // Bytes are made signed as they load, so there is nothing to correct.
                start_byte_sums(_offset: i32) -> IntFour = [vdupq_n_s32(0); 4];
                load_bytes(codes: &Codes, _part: usize) -> IntFour = quarters!(|q| {
                    vreinterpretq_s32_u8(veorq_u8(vld1q_u8(codes.as_ptr().add(4 * q).cast()), vdupq_n_u8(128)))
                });
                add_byte_products(sums: IntFour, bytes: IntFour, quad: i32) -> IntFour = quarters!(|q| {
                    $add(sums[q], vreinterpretq_s8_s32(bytes[q]), vreinterpretq_s8_s32(vdupq_n_s32(quad)))
                });
                load_bits(codes: &Codes, shift: u32, mask: u8) -> IntFour = quarters!(|q| {
                    let shifted = vshlq_u32(vld1q_u32(codes.as_ptr().add(4 * q)), vdupq_n_s32(-shift.cast_signed()));
                    vreinterpretq_s32_u8(vandq_u8(vreinterpretq_u8_u32(shifted), vdupq_n_u8(mask)))
                });
                look_up(nibbles: IntFour, table: &[u8; 16]) -> IntFour = quarters!(|q| {
                    vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(nibbles[q])))
                });
            }
        }
    };
}

dot!(Neon, add_widened);
dot!(NeonDot, add_dotted);
// Only the matrix unit uses this one, and it has its own products.
dot!(NeonI8mm, add_widened);

/// Two products fit in 16 bits, since an activation is never -128.
#[inline]
#[target_feature(enable = "neon")]
fn add_widened(sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)))
}

/// The intrinsic for this is not yet stable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn add_dotted(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}
