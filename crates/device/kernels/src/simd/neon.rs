//! [`Simd`] for Arm's NEON with dot products (Graviton 2, Ampere Altra, Apple M1, Cortex-A76 and later).

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use flowrig_quant::mxfp4;
use half::f16;

use super::{Simd, intrinsics, stands_alone};
use crate::format::Bf16Widened;
use crate::integer::Int8Bytes;

type Vector = float32x4_t;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// Adds to each integer lane the products of its four signed bytes. The intrinsic is not stable yet.
#[target_feature(enable = "dotprod")]
#[inline]
fn signed_dot(mut sums: Vector, a: Vector, b: Vector) -> Vector {
    // SAFETY: The instruction touches only these registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

#[inline(always)]
fn bits(vector: Vector) -> uint32x4_t {
    // SAFETY: Both types are 128 bits, and every bit pattern is valid for both.
    unsafe { transmute(vector) }
}

#[inline(always)]
fn floats(vector: uint32x4_t) -> Vector {
    // SAFETY: Both types are 128 bits, and every bit pattern is valid for both.
    unsafe { transmute(vector) }
}

impl Simd for Neon {
    type Vector = Vector;
    type Bf16 = Bf16Widened;
    type Int8 = Int8Bytes<0>;

    const LANES: usize = 4;
    // 24 sums, 4 weights and a broadcast input fill 29 of the 32 registers.
    const TILE_VECTORS: usize = 4;
    const FLOAT_TILE_ROWS: usize = 6;
    const INT8_TILE_ROWS: usize = 6;
    const HAS_NARROW_DOT: bool = true;
    const HAS_INT8_DOT: bool = true;

    stands_alone!();

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn call<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` can only come from `detect`, which found this feature.
        unsafe { call(work) }
    }

    intrinsics! {
        fn splat(value: f32) -> Vector { vdupq_n_f32(value) }
        fn first_lane(vector: Vector) -> f32 { vgetq_lane_f32::<0>(vector) }
        fn load(values: &[f32]) -> Vector { vld1q_f32(values[..4].as_ptr()) }
        fn load_i8_quads(values: &[i8]) -> Vector { vreinterpretq_f32_s8(vld1q_s8(values[..16].as_ptr())) }
        fn load_u8(values: &[u8]) -> Vector {
            let bytes = vreinterpret_u8_u32(vdup_n_u32(values[..4].as_ptr().cast::<u32>().read_unaligned()));
            floats(vmovl_u16(vget_low_u16(vmovl_u8(bytes))))
        }
        fn load_f16(values: &[f16]) -> Vector {
            let halves = vld1_u16(values[..4].as_ptr().cast());
            let widened;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) widened, in(vreg) halves, options(pure, nomem, nostack));
            widened
        }
        fn store(vector: Vector, values: &mut [f32]) { vst1q_f32(values[..4].as_mut_ptr(), vector) }
        fn store_i8(vector: Vector, values: &mut [i8]) {
            let halves = vmovn_u32(bits(vector));
            let word = vget_lane_u32::<0>(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))));
            values[..4].as_mut_ptr().cast::<u32>().write_unaligned(word)
        }

        fn add(a: Vector, b: Vector) -> Vector { vaddq_f32(a, b) }
        fn sub(a: Vector, b: Vector) -> Vector { vsubq_f32(a, b) }
        fn mul(a: Vector, b: Vector) -> Vector { vmulq_f32(a, b) }
        fn div(a: Vector, b: Vector) -> Vector { vdivq_f32(a, b) }
        fn mul_add(a: Vector, b: Vector, c: Vector) -> Vector { vfmaq_f32(c, a, b) }
        fn max(a: Vector, b: Vector) -> Vector { vbslq_f32(vcgtq_f32(a, b), a, b) }
        fn min(a: Vector, b: Vector) -> Vector { vbslq_f32(vcltq_f32(a, b), a, b) }
        fn any_greater(a: Vector, b: Vector) -> bool { vmaxvq_u32(vcgtq_f32(a, b)) != 0 }
        fn zero_where_less(vector: Vector, a: Vector, b: Vector) -> Vector {
            floats(vbicq_u32(bits(vector), vcltq_f32(a, b)))
        }
        fn swap_lanes(vector: Vector, distance: usize) -> Vector {
            if distance == 1 { vrev64q_f32(vector) } else { vextq_f32::<2>(vector, vector) }
        }

        fn zip(a: Vector, b: Vector) -> [Vector; 2] { [vzip1q_f32(a, b), vzip2q_f32(a, b)] }
        fn max_magnitude(peak: Vector, vector: Vector) -> Vector { floats(vmaxq_u32(bits(peak), bits(vabsq_f32(vector)))) }
        fn bits_to_exponent(vector: Vector) -> Vector { floats(vshlq_n_u32::<23>(bits(vector))) }
        fn widen_bf16(pairs: Vector, half: usize) -> Vector {
            floats(if half == 0 { vshlq_n_u32::<16>(bits(pairs)) } else { vandq_u32(bits(pairs), vdupq_n_u32(0xFFFF_0000)) })
        }
        fn widen_fp4(vector: Vector) -> Vector {
            let codes = vandq_u32(bits(vector), vdupq_n_u32(15));
            let indices = vmlaq_n_u32(vdupq_n_u32(0x0302_0100), codes, 0x0404_0404);
            let table = vld1q_u8_x4(mxfp4::VALUES[..16].as_ptr().cast());
            vreinterpretq_f32_u8(vqtbl4q_u8(table, vreinterpretq_u8_u32(indices)))
        }
        fn drop_nibble(vector: Vector) -> Vector { floats(vshrq_n_u32::<4>(bits(vector))) }
        fn round_to_int(vector: Vector) -> Vector { vreinterpretq_f32_s32(vcvtnq_s32_f32(vector)) }
        fn int_to_float(vector: Vector) -> Vector { vcvtq_f32_s32(vreinterpretq_s32_f32(vector)) }
        fn add_int(a: Vector, b: Vector) -> Vector { floats(vaddq_u32(bits(a), bits(b))) }
        fn byte_bits(vector: Vector, shift: usize, mask: u8) -> Vector {
            let shifted = vshlq_u32(bits(vector), vdupq_n_s32(-(shift as i32)));
            floats(vandq_u32(shifted, vreinterpretq_u32_u8(vdupq_n_u8(mask))))
        }
        fn load_table(table: &[u8; 16]) -> Vector { vreinterpretq_f32_u8(vld1q_u8(table.as_ptr())) }
        fn look_up_bytes(table: Vector, indices: Vector) -> Vector {
            vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(table), vreinterpretq_u8_f32(indices)))
        }
        fn dot_u8<const NARROW: bool>(sums: Vector, weights: Vector, inputs: Vector) -> Vector {
            if NARROW {
                return signed_dot(sums, weights, inputs);
            }
            // Flipping the weights' top bits subtracts 128 and makes them signed. `taken` is what that adds to the sum.
            let tops = vdupq_n_u32(0x8080_8080);
            let taken = signed_dot(vdupq_n_f32(0.0), floats(tops), inputs);
            signed_dot(floats(vsubq_u32(bits(sums), bits(taken))), floats(veorq_u32(bits(weights), tops)), inputs)
        }
        fn dot_i8(sums: Vector, weights: Vector, input: &[f32]) -> Vector { signed_dot(sums, weights, vdupq_n_f32(input[0])) }
    }
}
