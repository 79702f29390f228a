//! What attention needs from a format of the cache, and the float formats.

use bytemuck::{Zeroable, cast_slice_mut};

use super::SLAB_TOKENS;
use crate::format::{FloatOperand, Operand};
use crate::simd::Simd;

/// The heads given to these functions are padded, and `spare` is as long.
pub(super) trait CacheOperand: Operand {
    /// The format of the queries and weights that it is multiplied with.
    type Input: FloatOperand;
    /// The channels of a key, or the positions of values, that one step of a product takes.
    const STEP: usize = Self::Input::GROUP * Self::INPUT_WORDS;
    /// Whether elements are codes, which stand for `minimum + code * scale`.
    const HAS_GRIDS: bool = false;

    /// Into the basis of the cache, or back.
    #[inline(always)]
    fn rotate<S: Simd>(_: S, _head: &mut [f32]) {}

    fn write_key<S: Simd>(simd: S, key: &[f32], spare: &mut [f32], slot: usize, keys: &mut [Self::Element]);
    fn write_value<S: Simd>(simd: S, value: &[f32], spare: &mut [f32], slot: usize, values: &mut [Self::Element]);

    /// The scales and minima of a slab's keys or values, for one vector of positions from `slot` on.
    #[inline(always)]
    fn grids<S: Simd>(simd: S, _half_slab: &[Self::Element], _slot: usize) -> [S::Vector; 2] {
        [simd.splat(1.0), simd.zero()]
    }
}

impl<F: FloatOperand> CacheOperand for F {
    type Input = <F as FloatOperand>::Input;

    #[inline(always)]
    fn write_key<S: Simd>(simd: S, key: &[f32], spare: &mut [f32], slot: usize, keys: &mut [F::Element]) {
        let narrowed = &mut cast_slice_mut(spare)[..key.len()];
        F::narrow(simd, key, narrowed);
        for (step, lane) in keys.chunks_exact_mut(SLAB_TOKENS * F::GROUP).zip(narrowed.chunks_exact(F::GROUP)) {
            step[slot * F::GROUP..][..F::GROUP].copy_from_slice(lane);
        }
    }

    #[inline(always)]
    fn write_value<S: Simd>(simd: S, value: &[f32], spare: &mut [f32], slot: usize, values: &mut [F::Element]) {
        let narrowed = &mut cast_slice_mut(spare)[..value.len()];
        F::narrow(simd, value, narrowed);
        let step_len = value.len() * F::GROUP;
        let lanes = values[slot / F::GROUP * step_len..][..step_len].chunks_exact_mut(F::GROUP);
        if slot.is_multiple_of(F::GROUP) {
            // The rest of the lane is multiplied too, with weight zero. An earlier owner's NaN there would spread.
            for (lane, &element) in lanes.zip(&*narrowed) {
                lane.fill(F::Element::zeroed());
                lane[0] = element;
            }
        } else {
            for (lane, &element) in lanes.zip(&*narrowed) {
                lane[slot % F::GROUP] = element;
            }
        }
    }
}
