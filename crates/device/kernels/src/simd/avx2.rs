//! [`Simd`] for AVX2 with FMA and F16C (Haswell, Zen and later), and with AVX-VNNI (Alder Lake and later).

use std::arch::x86_64::*;

use bytemuck::cast;
use flowrig_quant::mxfp4;
use half::f16;

use super::{Simd, intrinsics};
use crate::format::Bf16Widened;
use crate::integer::{Int8Bytes, Int8Crossed};
use crate::paired::Int8Paired;

// These are the ways to multiply int8, which all give the same sums. See `Int8Bytes`, `Int8Paired` and `Int8Crossed`.
pub(crate) const VNNI: u8 = 0;
pub(crate) const PAIRED: u8 = 1;
pub(crate) const CROSSED: u8 = 2;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2<const PRODUCT: u8>(());

impl<const PRODUCT: u8> Avx2<PRODUCT> {
    pub fn detect() -> Option<Self> {
        let base =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        (base && (PRODUCT != VNNI || is_x86_feature_detected!("avxvnni"))).then_some(Self(()))
    }
}

/// Whether the CPU has only one SIMD integer multiplier. Zen 3 and Skylake added a second, and are recognised by
/// features that came with them: VAES and XSAVEC.
pub(crate) fn has_one_multiplier() -> bool {
    let is_amd = is_x86_feature_detected!("sse4a");
    !if is_amd { is_x86_feature_detected!("vaes") } else { is_x86_feature_detected!("xsavec") }
}

macro_rules! common {
    ($features:literal) => {
        type Vector = __m256;
        type Bf16 = Bf16Widened;
        type ForFloats = Avx2<PAIRED>;

        const LANES: usize = 8;
        const TILE_VECTORS: usize = 2;
        const FLOAT_TILE_ROWS: usize = 6;

        fn for_floats(self) -> Self::ForFloats {
            Avx2(())
        }

        fn for_groups(self) -> Self::ForGroups {
            Avx2(())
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
            fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
            fn first_lane(vector: __m256) -> f32 { _mm256_cvtss_f32(vector) }
            fn load(values: &[f32]) -> __m256 { _mm256_loadu_ps(values[..8].as_ptr()) }
            fn load_i8_quads(values: &[i8]) -> __m256 { _mm256_loadu_ps(values[..32].as_ptr().cast()) }
            fn load_u8(values: &[u8]) -> __m256 {
                _mm256_castsi256_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(values[..8].as_ptr())))
            }
            fn load_f16(values: &[f16]) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(values[..8].as_ptr().cast())) }
            fn store(vector: __m256, values: &mut [f32]) { _mm256_storeu_ps(values[..8].as_mut_ptr(), vector) }
            fn store_i8(vector: __m256, values: &mut [i8]) {
                let lanes = _mm256_castps_si256(vector);
                let words = _mm_packs_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256::<1>(lanes));
                _mm_storeu_si64(values[..8].as_mut_ptr().cast(), _mm_packs_epi16(words, words))
            }

            fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
            fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
            fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
            fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
            fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
            fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
            fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
            fn any_greater(a: __m256, b: __m256) -> bool { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(a, b)) != 0 }
            fn zero_where_less(vector: __m256, a: __m256, b: __m256) -> __m256 {
                _mm256_and_ps(_mm256_cmp_ps::<_CMP_NLT_UQ>(a, b), vector)
            }
            fn swap_lanes(vector: __m256, distance: usize) -> __m256 {
                match distance {
                    1 => _mm256_permute_ps::<0b10_11_00_01>(vector),
                    2 => _mm256_permute_ps::<0b01_00_11_10>(vector),
                    _ => _mm256_permute2f128_ps::<1>(vector, vector),
                }
            }

            fn zip(a: __m256, b: __m256) -> [__m256; 2] {
                let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
            }

            fn max_magnitude(peak: __m256, vector: __m256) -> __m256 {
                let magnitude = _mm256_and_si256(_mm256_castps_si256(vector), _mm256_set1_epi32(i32::MAX));
                _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(peak), magnitude))
            }
            fn bits_to_exponent(vector: __m256) -> __m256 {
                _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(vector)))
            }
            fn widen_bf16(pairs: __m256, half: usize) -> __m256 {
                let pairs = _mm256_castps_si256(pairs);
                _mm256_castsi256_ps(if half == 0 { _mm256_slli_epi32::<16>(pairs) } else { _mm256_and_si256(pairs, _mm256_set1_epi32(-1 << 16)) })
            }
            fn widen_fp4(vector: __m256) -> __m256 {
                let codes = _mm256_castps_si256(vector);
                let sign = _mm256_and_ps(_mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes)), _mm256_set1_ps(-0.0));
                _mm256_or_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(mxfp4::VALUES.as_ptr()), codes), sign)
            }
            fn drop_nibble(vector: __m256) -> __m256 {
                _mm256_castsi256_ps(_mm256_srli_epi32::<4>(_mm256_castps_si256(vector)))
            }
            fn round_to_int(vector: __m256) -> __m256 { _mm256_castsi256_ps(_mm256_cvtps_epi32(vector)) }
            fn int_to_float(vector: __m256) -> __m256 { _mm256_cvtepi32_ps(_mm256_castps_si256(vector)) }
            fn add_int(a: __m256, b: __m256) -> __m256 {
                _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)))
            }
            fn byte_bits(vector: __m256, shift: usize, mask: u8) -> __m256 {
                let shifted = _mm256_srlv_epi32(_mm256_castps_si256(vector), _mm256_set1_epi32(shift as i32));
                _mm256_castsi256_ps(_mm256_and_si256(shifted, _mm256_set1_epi8(mask as i8)))
            }
            fn load_table(table: &[u8; 16]) -> __m256 {
                _mm256_castsi256_ps(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())))
            }
            fn look_up_bytes(table: __m256, indices: __m256) -> __m256 {
                _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_castps_si256(table), _mm256_castps_si256(indices)))
            }
        }
    };
}

macro_rules! without_vnni {
    () => {
        type ForGroups = Avx2<PAIRED>;

        // The integer product needs more of the 16 registers for its own steps.
        const INT8_TILE_ROWS: usize = 4;
        const HAS_NARROW_DOT: bool = true;

        common!("avx2,fma,f16c");

        intrinsics! {
            fn dot_u8<const NARROW: bool>(sums: __m256, weights: __m256, inputs: __m256) -> __m256 {
                let (weights, inputs) = (_mm256_castps_si256(weights), _mm256_castps_si256(inputs));
                let products = if NARROW {
                    _mm256_madd_epi16(_mm256_maddubs_epi16(weights, inputs), _mm256_set1_epi16(1))
                } else {
                    // `maddubs` would saturate.
                    let even_inputs = _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(inputs));
                    let even = _mm256_madd_epi16(_mm256_and_si256(weights, _mm256_set1_epi16(0xFF)), even_inputs);
                    _mm256_add_epi32(even, _mm256_madd_epi16(_mm256_srli_epi16::<8>(weights), _mm256_srai_epi16::<8>(inputs)))
                };
                _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sums), products))
            }
        }
    };
}

impl Simd for Avx2<VNNI> {
    type Int8 = Int8Bytes<128>;
    type ForGroups = Self;

    const INT8_TILE_ROWS: usize = 6;
    const HAS_INT8_DOT: bool = true;

    common!("avx2,fma,f16c,avxvnni");

    intrinsics! {
        fn dot_u8<const NARROW: bool>(sums: __m256, weights: __m256, inputs: __m256) -> __m256 {
            let (weights, inputs) = (_mm256_castps_si256(weights), _mm256_castps_si256(inputs));
            _mm256_castsi256_ps(_mm256_dpbusd_avx_epi32(_mm256_castps_si256(sums), weights, inputs))
        }
        fn dot_i8(sums: __m256, weights: __m256, input: &[f32]) -> __m256 {
            let (weights, inputs) = (_mm256_castps_si256(weights), _mm256_set1_epi32(cast(input[0])));
            _mm256_castsi256_ps(_mm256_dpbusd_avx_epi32(_mm256_castps_si256(sums), weights, inputs))
        }
    }
}

impl Simd for Avx2<PAIRED> {
    type Int8 = Int8Paired;

    without_vnni!();

    intrinsics! {
        fn dot_i8(sums: __m256, weights: __m256, input: &[f32]) -> __m256 {
            let products = _mm256_maddubs_epi16(_mm256_castps_si256(weights), _mm256_set1_epi32(cast(input[0])));
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sums), _mm256_madd_epi16(products, _mm256_set1_epi16(1))))
        }
        fn dot_i8_twice(sums: __m256, weights: [__m256; 2], input: &[f32]) -> __m256 {
            let first = _mm256_maddubs_epi16(_mm256_castps_si256(weights[0]), _mm256_set1_epi32(cast(input[0])));
            let second = _mm256_maddubs_epi16(_mm256_castps_si256(weights[1]), _mm256_set1_epi32(cast(input[1])));
            let products = _mm256_madd_epi16(_mm256_add_epi16(first, second), _mm256_set1_epi16(1));
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sums), products))
        }
    }
}

impl Simd for Avx2<CROSSED> {
    type Int8 = Int8Crossed;

    without_vnni!();

    intrinsics! {
        fn dot_i8(sums: __m256, weights: __m256, input: &[f32]) -> __m256 {
            let (weights, low_bytes) = (_mm256_castps_si256(weights), _mm256_set1_epi16(0xFF));
            let even = _mm256_add_epi16(_mm256_and_si256(weights, low_bytes), _mm256_set1_epi32(cast(input[0])));
            let odd = _mm256_add_epi16(_mm256_srli_epi16::<8>(weights), _mm256_set1_epi32(cast(input[1])));
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sums), _mm256_madd_epi16(even, odd)))
        }
    }
}
