//! The int8 and int4 formats of the KV cache, in vector instructions. [`flowrig_quant::cache`] defines them.
//!
//! Products take the bare codes, widened in registers. Each position has a *grid*, its scale and minimum, which is
//! applied afterwards to its score, or beforehand to its softmax weight. A *slab* holds one KV head at 16 positions.
//! Its keys consist of their codes, then 16 scales, then 16 minima, and so do its values. With four bits, a byte holds
//! two channels of a key, or one channel of two values.

use bytemuck::{cast_slice, cast_slice_mut};
use flowrig_quant::cache::{Grid, Means, Steps, rotation_block};
use half::f16;

use super::SLAB_TOKENS;
use super::operand::CacheOperand;
use crate::format::{F32, Operand};
use crate::simd::{MAX_LANES, Simd, math};

const GRIDS_BYTES: usize = SLAB_TOKENS * size_of::<Grid>();

pub(super) struct Codes<const BITS: usize>;

impl<const BITS: usize> Codes<BITS> {
    const MAX_CODE: u8 = u8::MAX >> (8 - BITS);

    /// Returns the codes of `head`, which it keeps in `spare`, and their grid.
    #[inline(always)]
    pub fn quantize<'a, S: Simd>(simd: S, head: &[f32], spare: &'a mut [f32]) -> (&'a [u32], Grid) {
        let [mut least, mut greatest] = [simd.load(head); 2];
        for values in head.chunks_exact(S::LANES) {
            least = simd.min(least, simd.load(values));
            greatest = simd.max(greatest, simd.load(values));
        }
        let steps = Steps::new(math::min_lanes(simd, least), math::max_lanes(simd, greatest), BITS);
        // A place is a code before it is rounded. The grid is then fitted to the codes from these sums.
        let [mut places, mut codes, mut squares, mut products] = [simd.zero(); 4];
        for (values, integers) in head.chunks_exact(S::LANES).zip(spare.chunks_exact_mut(S::LANES)) {
            let place = simd.mul(simd.sub(simd.load(values), simd.splat(steps.least)), simd.splat(steps.per_unit));
            let rounded = simd.round_to_int(place);
            simd.store(rounded, integers);
            let code = simd.int_to_float(rounded);
            places = simd.add(places, place);
            codes = simd.add(codes, code);
            squares = simd.mul_add(place, place, squares);
            products = simd.mul_add(place, code, products);
        }
        let len = head.len() as f32;
        let grid = steps.fit(Means {
            place: math::sum_lanes(simd, places) / len,
            code: math::sum_lanes(simd, codes) / len,
            place_squared: math::sum_lanes(simd, squares) / len,
            place_times_code: math::sum_lanes(simd, products) / len,
        });
        (cast_slice(&spare[..head.len()]), grid)
    }

    /// Quantizes `head`, stores its scale and minimum in the slab's keys or values, and returns its codes.
    #[inline(always)]
    fn encode<'a, S: Simd>(
        simd: S,
        head: &[f32],
        spare: &'a mut [f32],
        token: usize,
        slab_part: &mut [u8],
    ) -> &'a [u32] {
        let (codes, grid) = Self::quantize(simd, head, spare);
        let grids_start = slab_part.len() - GRIDS_BYTES;
        let grids: &mut [f16] = cast_slice_mut(&mut slab_part[grids_start..]);
        grids[token] = grid.scale;
        grids[SLAB_TOKENS + token] = grid.minimum;
        codes
    }

    /// Puts `code` into a byte that already has `index` codes, and clears the bits above it.
    #[inline(always)]
    fn append(byte: &mut u8, index: usize, code: u32) {
        *byte = *byte & !(u8::MAX << (index * BITS)) | (code as u8 & Self::MAX_CODE) << (index * BITS);
    }
}

impl<const BITS: usize> Operand for Codes<BITS> {
    type Element = u8;
    const GROUP: usize = 1;
    const INPUT_WORDS: usize = 8 / BITS;
    const PARTS: usize = 8 / BITS;

    #[inline(always)]
    fn load<S: Simd>(simd: S, elements: &[u8], part: usize) -> S::Vector {
        simd.int_to_float(simd.byte_bits(simd.load_u8(elements), part * BITS, Self::MAX_CODE))
    }
}

impl<const BITS: usize> CacheOperand for Codes<BITS> {
    type Input = F32;
    const HAS_GRIDS: bool = true;

    #[inline(always)]
    fn hadamard<S: Simd>(simd: S, head: &mut [f32]) {
        let block = rotation_block(head.len());
        // The first butterflies stay within a vector, and the later ones pair whole vectors.
        for values in head.chunks_exact_mut(S::LANES) {
            let mut vector = simd.load(values);
            for stage in 0..S::LANES.ilog2() {
                let signs: [f32; MAX_LANES] = std::array::from_fn(|lane| [1.0, -1.0][lane >> stage & 1]);
                vector = simd.mul_add(vector, simd.load(&signs), simd.swap_lanes(vector, 1 << stage));
            }
            simd.store(vector, values);
        }
        for stage in S::LANES.ilog2()..block.ilog2() {
            for pair in head.chunks_exact_mut(2 << stage) {
                let (low, high) = pair.split_at_mut(1 << stage);
                for (low, high) in low.chunks_exact_mut(S::LANES).zip(high.chunks_exact_mut(S::LANES)) {
                    let a = simd.load(low);
                    let b = simd.load(high);
                    simd.store(simd.add(a, b), low);
                    simd.store(simd.sub(a, b), high);
                }
            }
        }
        let gain = simd.splat((block as f32).sqrt().recip());
        for values in head.chunks_exact_mut(S::LANES) {
            simd.store(simd.mul(simd.load(values), gain), values);
        }
    }

    #[inline(always)]
    fn write_key<S: Simd>(simd: S, key: &[f32], spare: &mut [f32], token: usize, keys: &mut [u8]) {
        let codes = Self::encode(simd, key, spare, token, keys);
        for (step, codes) in keys.chunks_exact_mut(SLAB_TOKENS).zip(codes.chunks_exact(Self::STEP)) {
            for index in 0..Self::STEP {
                Self::append(&mut step[token], index, codes[index]);
            }
        }
    }

    #[inline(always)]
    fn write_value<S: Simd>(simd: S, value: &[f32], spare: &mut [f32], token: usize, values: &mut [u8]) {
        let codes = Self::encode(simd, value, spare, token, values);
        for (byte, &code) in values[token / Self::STEP * value.len()..].iter_mut().zip(codes) {
            Self::append(byte, token % Self::STEP, code);
        }
    }

    #[inline(always)]
    fn grids<S: Simd>(simd: S, slab_part: &[u8], token: usize) -> [S::Vector; 2] {
        let grids: &[f16] = cast_slice(&slab_part[slab_part.len() - GRIDS_BYTES..]);
        [simd.load_f16(&grids[token..]), simd.load_f16(&grids[SLAB_TOKENS + token..])]
    }
}
