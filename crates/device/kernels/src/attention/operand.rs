//! What attention needs from a number format of the KV cache, and how the float formats provide it.

use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::{cast_slice, cast_slice_mut};

use super::SLAB_TOKENS;
use crate::format::{FloatOperand, Operand};
use crate::simd::Simd;

/// A number format of the cache. The heads that its functions take are padded, and `spare` is scratch space at least as
/// long. A *slab* holds one KV head at 16 positions, and a `token` is the index of a position within its slab.
pub(super) trait CacheOperand: Operand {
    /// The format of the queries and of the softmax weights, which the keys and values are multiplied with.
    type Input: FloatOperand;
    /// One step of a product takes this many channels of a key, or this many positions of the values.
    const STEP: usize = Self::Input::GROUP * Self::INPUT_WORDS;
    /// Whether elements are integer codes, which stand for `minimum + code * scale`. Those two numbers are a head's
    /// grid.
    const HAS_GRIDS: bool = false;

    /// Applies a Hadamard transform to a head in an integer format, to spread its outliers. The transform is its own
    /// inverse and changes no dot product. For float formats this does nothing.
    #[inline(always)]
    fn hadamard<S: Simd>(_: S, _head: &mut [f32]) {}

    fn write_key<S: Simd>(simd: S, key: &[f32], spare: &mut [f32], token: usize, keys: &mut [Self::Element]);
    fn write_value<S: Simd>(simd: S, value: &[f32], spare: &mut [f32], token: usize, values: &mut [Self::Element]);

    /// Returns the scales and the minima of a slab's keys or of its values, for one vector of positions from `token`
    /// on.
    #[inline(always)]
    fn grids<S: Simd>(simd: S, _slab_part: &[Self::Element], _token: usize) -> [S::Vector; 2] {
        [simd.splat(1.0), simd.zero()]
    }
}

impl<F: FloatOperand> CacheOperand for F {
    type Input = <F as FloatOperand>::Input;

    #[inline(always)]
    fn write_key<S: Simd>(simd: S, key: &[f32], spare: &mut [f32], token: usize, keys: &mut [F::Element]) {
        let narrowed = &mut cast_slice_mut(spare)[..key.len()];
        F::narrow(simd, key, narrowed);
        for (step, lane) in keys.chunks_exact_mut(SLAB_TOKENS * F::GROUP).zip(narrowed.chunks_exact(F::GROUP)) {
            step[token * F::GROUP..][..F::GROUP].copy_from_slice(lane);
            // Otherwise the compiler makes scatter instructions of this loop, which are slower.
            compiler_fence(Ordering::SeqCst);
        }
    }

    #[inline(always)]
    fn write_value<S: Simd>(simd: S, value: &[f32], spare: &mut [f32], token: usize, values: &mut [F::Element]) {
        let narrowed = &mut cast_slice_mut(spare)[..value.len()];
        F::narrow(simd, value, narrowed);
        let step_len = value.len() * F::GROUP;
        let step = &mut values[token / F::GROUP * step_len..][..step_len];
        if F::GROUP == 1 {
            return step.copy_from_slice(narrowed);
        }
        // A lane holds two positions, and products multiply a second that is not written yet by zero. It is cleared,
        // since a NaN from the block's earlier owner would survive that.
        let lanes = cast_slice_mut::<_, u32>(step).iter_mut().zip(cast_slice::<_, u16>(narrowed));
        if token.is_multiple_of(2) {
            lanes.for_each(|(lane, &first)| *lane = first.into());
        } else {
            lanes.for_each(|(lane, &second)| *lane = *lane & 0xFFFF | u32::from(second) << 16);
        }
    }
}
