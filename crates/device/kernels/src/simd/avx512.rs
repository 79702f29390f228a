//! [`Simd`] for AVX-512 alone (Skylake), with VNNI (Cascade Lake on), and with BF16 (Sapphire Rapids, Zen 4 on).

use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::cast;
use flowrig_quant::mxfp4;
use half::{bf16, f16};

use super::{Simd, intrinsics};
use crate::format::{Bf16Pairs, Bf16Widened};
use crate::integer::Int8Bytes;
use crate::paired::Int8Paired;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512<const VNNI: bool, const BF16: bool>(());

impl<const VNNI: bool, const BF16: bool> Avx512<VNNI, BF16> {
    pub fn detect() -> Option<Self> {
        let base = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        let has_vnni = !VNNI || is_x86_feature_detected!("avx512vnni");
        (base && has_vnni && (!BF16 || is_x86_feature_detected!("avx512bf16"))).then_some(Self(()))
    }
}

macro_rules! common {
    ($features:literal) => {
        type Vector = __m512;

        const LANES: usize = 16;
        // 24 sums, 4 weights and a broadcast input fill 29 of the 32 registers.
        const TILE_VECTORS: usize = 4;
        const FLOAT_TILE_ROWS: usize = 6;

        fn for_floats(self) -> Self::ForFloats {
            Avx512(())
        }

        fn for_groups(self) -> Self::ForGroups {
            Avx512(())
        }

        #[inline(always)]
        fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
            #[target_feature(enable = $features)]
            #[inline(never)]
            fn call<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            // SAFETY: `self` can only come from `detect`, which found these features.
            unsafe { call(work) }
        }

        intrinsics! {
            fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
            fn first_lane(vector: __m512) -> f32 { _mm512_cvtss_f32(vector) }
            fn load(values: &[f32]) -> __m512 { _mm512_loadu_ps(values[..16].as_ptr()) }
            fn load_i8_quads(values: &[i8]) -> __m512 { _mm512_loadu_ps(values[..64].as_ptr().cast()) }
            fn load_u8(values: &[u8]) -> __m512 {
                _mm512_castsi512_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(values[..16].as_ptr().cast())))
            }
            fn load_f16(values: &[f16]) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(values[..16].as_ptr().cast())) }
            fn store(vector: __m512, values: &mut [f32]) { _mm512_storeu_ps(values[..16].as_mut_ptr(), vector) }
            fn store_i8(vector: __m512, values: &mut [i8]) {
                _mm_storeu_si128(values[..16].as_mut_ptr().cast(), _mm512_cvtepi32_epi8(_mm512_castps_si512(vector)))
            }

            fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
            fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
            fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
            fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
            fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
            fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
            fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
            fn any_greater(a: __m512, b: __m512) -> bool { _mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b) != 0 }
            fn zero_where_less(vector: __m512, a: __m512, b: __m512) -> __m512 {
                _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(a, b), vector)
            }
            fn zip(a: __m512, b: __m512) -> [__m512; 2] {
                let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
                let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
                [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
            }

            fn swap_lanes(vector: __m512, distance: usize) -> __m512 {
                match distance {
                    1 => _mm512_permute_ps::<0b10_11_00_01>(vector),
                    2 => _mm512_permute_ps::<0b01_00_11_10>(vector),
                    4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(vector, vector),
                    _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(vector, vector),
                }
            }

            fn max_magnitude(peak: __m512, vector: __m512) -> __m512 {
                let magnitude = _mm512_castps_si512(_mm512_abs_ps(vector));
                _mm512_castsi512_ps(_mm512_max_epi32(_mm512_castps_si512(peak), magnitude))
            }
            fn bits_to_exponent(vector: __m512) -> __m512 {
                _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(vector)))
            }
            fn widen_bf16(pairs: __m512, half: usize) -> __m512 {
                let pairs = _mm512_castps_si512(pairs);
                _mm512_castsi512_ps(if half == 0 { _mm512_slli_epi32::<16>(pairs) } else { _mm512_and_si512(pairs, _mm512_set1_epi32(-1 << 16)) })
            }
            fn widen_fp4(vector: __m512) -> __m512 {
                _mm512_permutexvar_ps(_mm512_castps_si512(vector), _mm512_loadu_ps(mxfp4::VALUES.as_ptr()))
            }
            fn drop_nibble(vector: __m512) -> __m512 {
                _mm512_castsi512_ps(_mm512_srli_epi32::<4>(_mm512_castps_si512(vector)))
            }
            fn round_to_int(vector: __m512) -> __m512 { _mm512_castsi512_ps(_mm512_cvtps_epi32(vector)) }
            fn int_to_float(vector: __m512) -> __m512 { _mm512_cvtepi32_ps(_mm512_castps_si512(vector)) }
            fn add_int(a: __m512, b: __m512) -> __m512 {
                _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b)))
            }
            fn byte_bits(vector: __m512, shift: usize, mask: u8) -> __m512 {
                let shifted = _mm512_srlv_epi32(_mm512_castps_si512(vector), _mm512_set1_epi32(shift as i32));
                _mm512_castsi512_ps(_mm512_and_si512(shifted, _mm512_set1_epi8(mask as i8)))
            }
            fn load_table(table: &[u8; 16]) -> __m512 { _mm512_broadcast_f32x4(_mm_loadu_ps(table.as_ptr().cast())) }
            fn look_up_bytes(table: __m512, indices: __m512) -> __m512 {
                _mm512_castsi512_ps(_mm512_shuffle_epi8(_mm512_castps_si512(table), _mm512_castps_si512(indices)))
            }
        }
    };
}

macro_rules! vnni {
    () => {
        type Int8 = Int8Bytes<128>;
        type ForGroups = Avx512<true, false>;

        const INT8_TILE_ROWS: usize = 6;
        const HAS_INT8_DOT: bool = true;

        intrinsics! {
            fn dot_u8<const NARROW: bool>(sums: __m512, weights: __m512, inputs: __m512) -> __m512 {
                let (weights, inputs) = (_mm512_castps_si512(weights), _mm512_castps_si512(inputs));
                _mm512_castsi512_ps(_mm512_dpbusd_epi32(_mm512_castps_si512(sums), weights, inputs))
            }
            fn dot_i8(sums: __m512, weights: __m512, input: &[f32]) -> __m512 {
                let (weights, inputs) = (_mm512_castps_si512(weights), _mm512_castps_si512(_mm512_set1_ps(input[0])));
                _mm512_castsi512_ps(_mm512_dpbusd_epi32(_mm512_castps_si512(sums), weights, inputs))
            }
        }
    };
}

impl Simd for Avx512<false, false> {
    type Bf16 = Bf16Widened;
    type Int8 = Int8Paired;
    type ForFloats = Self;
    type ForGroups = Self;

    // The integer products are those of AVX2, and need registers for their own steps.
    const INT8_TILE_ROWS: usize = 4;
    const HAS_NARROW_DOT: bool = true;

    common!("avx512f,avx512bw,avx512dq,avx512vl");

    intrinsics! {
        fn dot_u8<const NARROW: bool>(sums: __m512, weights: __m512, inputs: __m512) -> __m512 {
            let (weights, inputs) = (_mm512_castps_si512(weights), _mm512_castps_si512(inputs));
            let products = if NARROW {
                _mm512_madd_epi16(_mm512_maddubs_epi16(weights, inputs), _mm512_set1_epi16(1))
            } else {
                let even_inputs = _mm512_srai_epi16::<8>(_mm512_slli_epi16::<8>(inputs));
                let even = _mm512_madd_epi16(_mm512_and_si512(weights, _mm512_set1_epi16(0xFF)), even_inputs);
                _mm512_add_epi32(even, _mm512_madd_epi16(_mm512_srli_epi16::<8>(weights), _mm512_srai_epi16::<8>(inputs)))
            };
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sums), products))
        }
        fn dot_i8(sums: __m512, weights: __m512, input: &[f32]) -> __m512 {
            let products = _mm512_maddubs_epi16(_mm512_castps_si512(weights), _mm512_set1_epi32(cast(input[0])));
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sums), _mm512_madd_epi16(products, _mm512_set1_epi16(1))))
        }
        fn dot_i8_twice(sums: __m512, weights: [__m512; 2], input: &[f32]) -> __m512 {
            let first = _mm512_maddubs_epi16(_mm512_castps_si512(weights[0]), _mm512_set1_epi32(cast(input[0])));
            let second = _mm512_maddubs_epi16(_mm512_castps_si512(weights[1]), _mm512_set1_epi32(cast(input[1])));
            let products = _mm512_madd_epi16(_mm512_add_epi16(first, second), _mm512_set1_epi16(1));
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sums), products))
        }
    }
}

impl Simd for Avx512<true, false> {
    type Bf16 = Bf16Widened;
    type ForFloats = Avx512<false, false>;

    common!("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni");
    vnni!();
}

impl Simd for Avx512<true, true> {
    type Bf16 = Bf16Pairs;
    type ForFloats = Self;

    common!("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16");
    vnni!();

    intrinsics! {
        fn dot_bf16(sums: __m512, a: __m512, b: __m512) -> __m512 {
            _mm512_dpbf16_ps(sums, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
        }
        fn exp2_to_bf16(vectors: [__m512; 2]) -> __m512 {
            // This is a minimax fit of `2^x` between 0 and 1. The scaling takes the integer below `x` by itself.
            const FIT: [f32; 4] = [0.999_925_2, 0.695_833_5, 0.226_067_2, 0.078_024_52];
            let mut powers = vectors;
            for x in &mut powers {
                let fraction = _mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(*x);
                let mut series = _mm512_set1_ps(FIT[3]);
                for power in (0..3).rev() {
                    series = _mm512_fmadd_ps(series, fraction, _mm512_set1_ps(FIT[power]));
                }
                *x = _mm512_scalef_ps(series, *x);
            }
            transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(powers[1], powers[0]))
        }
        fn store_bf16(vector: __m512, values: &mut [bf16]) {
            let halves = transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(vector));
            _mm256_storeu_si256(values[..16].as_mut_ptr().cast(), halves)
        }
    }
}
