//! Turns one query's scores for a tile into softmax weights.
//!
//! Scores are rarely so large or small that their powers leave the range of floats. So the weights are first computed
//! without subtracting a maximum, and their sum then shows whether that was good enough. The choice depends only on the
//! query's scores in this tile, so it is the same in any batch.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::operand::CacheOperand;
use super::partial::{DENOMINATOR, EXPONENT, LEAST_EXPONENT};
use super::{SLAB_TOKENS, TILE_SLABS, TILE_TOKENS};
use crate::format::Operand;
use crate::simd::{Simd, math, vectorized};

/// Scores are turned into weights in *chunks* of this many vectors.
pub(super) const CHUNK_VECTORS: usize = 4;
/// The largest lane of the weights' sum has to lie within this factor of one. Whatever [`math::exp2`] then flushes to
/// zero, here or when results are added, is lost in the rounding anyway.
const SAFE_RANGE: f32 = (1_u64 << 48) as f32;
/// Scores are limited to this, which is beyond the safe range and within that of [`math::exp2`].
const MAX_SCORE: f32 = 100.0;
const TWO_BF16_ONES: f32 = f32::from_bits(0x3F80_3F80);
/// A tile's length of this, from the right place on, is what hides the start or the end of a tile when it is added.
static MASKS: [f32; 3 * TILE_TOKENS] = {
    let mut masks = [f32::NEG_INFINITY; _];
    let mut index = TILE_TOKENS;
    while index < 2 * TILE_TOKENS {
        masks[index] = 0.0;
        index += 1;
    }
    masks
};

/// What all the queries of a tile have in common.
pub(super) struct Weigher<'a, F: CacheOperand> {
    pub cap: Option<f32>,
    pub first_position: usize,
    pub values: &'a [&'a [F::Element]; TILE_SLABS],
}

impl<F: CacheOperand> Weigher<'_, F> {
    /// Writes the `weights` of a query that sees the positions from `seen[0]` up to `seen[1]`, in the input format of
    /// the products, and the denominator and the exponent of its `slot`. In an integer format, it returns the weighted
    /// sum of the values' minima. The `scores` may end before the tile does, after any number of whole chunks.
    #[inline(always)]
    pub fn run<S: Simd>(
        &self,
        simd: S,
        seen: [u32; 2],
        scores: &mut [f32],
        weights: &mut [f32],
        slot: &mut [f32],
    ) -> f32 {
        if let Some(cap) = self.cap {
            vectorized!(simd, {
                for scores in scores.chunks_exact_mut(S::LANES) {
                    simd.store(math::soft_cap(simd, simd.load(scores), cap * LOG2_E), scores);
                }
            });
        }
        let [start, end] = [seen[0] as usize, seen[1] as usize];
        if start > self.first_position || end < self.first_position + scores.len() {
            let in_tile = |position: usize| position.saturating_sub(self.first_position).min(TILE_TOKENS);
            hide(simd, scores, in_tile(start)..in_tile(end));
        }
        let mut exponent = None;
        loop {
            let (sum, minima) = self.exponentiate(simd, scores, weights);
            let is_too_large = simd.any_greater(sum, simd.splat(SAFE_RANGE));
            if !is_too_large && simd.any_greater(sum, simd.splat(SAFE_RANGE.recip())) || exponent.is_some() {
                let len = slot.len();
                simd.store(sum, &mut slot[len - DENOMINATOR..]);
                slot[len - EXPONENT] = exponent.unwrap_or(0.0);
                return minima;
            }
            exponent = Some(subtract_maximum(simd, scores));
        }
    }

    /// Writes the powers of the scores, and returns their sum in each lane and the weighted sum of the values' minima.
    #[inline(always)]
    fn exponentiate<S: Simd>(&self, simd: S, scores: &[f32], weights: &mut [f32]) -> (S::Vector, f32) {
        let mut sum = simd.zero();
        let mut minima_sum = simd.zero();
        let chunk_len = CHUNK_VECTORS * S::LANES;
        let chunks = scores.chunks_exact(chunk_len).zip(weights.chunks_exact_mut(chunk_len / F::Input::GROUP));
        for (chunk, (scores, weights)) in chunks.enumerate() {
            for vector in 0..CHUNK_VECTORS / F::Input::GROUP {
                let at = vector * S::LANES * F::Input::GROUP;
                let mut powers;
                if F::Input::GROUP == 2 {
                    powers = simd.exp2_to_bf16([simd.load(&scores[at..]), simd.load(&scores[at + S::LANES..])]);
                    sum = simd.dot_bf16(sum, powers, simd.splat(TWO_BF16_ONES));
                } else {
                    powers = math::exp2(simd, simd.min(simd.splat(MAX_SCORE), simd.load(&scores[at..])));
                    sum = simd.add(sum, powers);
                }
                if F::HAS_GRIDS {
                    let token = chunk * chunk_len + at;
                    let [scales, minima] = F::grids(simd, self.values[token / SLAB_TOKENS], token % SLAB_TOKENS);
                    // A hidden position may have a NaN from the block's earlier owner, which survives a weight of zero.
                    let least = simd.splat(f32::MIN_POSITIVE);
                    minima_sum = simd.mul_add(powers, simd.zero_where_less(minima, powers, least), minima_sum);
                    powers = simd.mul(powers, simd.zero_where_less(scales, powers, least));
                }
                simd.store(powers, &mut weights[vector * S::LANES..]);
            }
        }
        (sum, if F::HAS_GRIDS { math::sum_lanes(simd, minima_sum) } else { 0.0 })
    }
}

/// Sets one query's scores to minus infinity, except those in `seen`. The hidden ones may have been NaN.
#[inline(always)]
fn hide<S: Simd>(simd: S, scores: &mut [f32], seen: Range<usize>) {
    let before = MASKS[TILE_TOKENS - seen.start..].chunks_exact(S::LANES);
    let after = MASKS[2 * TILE_TOKENS - seen.end..].chunks_exact(S::LANES);
    for (scores, (before, after)) in scores.chunks_exact_mut(S::LANES).zip(before.zip(after)) {
        let mask = simd.add(simd.load(before), simd.load(after));
        simd.store(simd.add(simd.zero_where_less(simd.load(scores), mask, simd.zero()), mask), scores);
    }
}

/// Subtracts the integer next to the highest score from all of them, and returns it.
#[cold]
fn subtract_maximum<S: Simd>(simd: S, scores: &mut [f32]) -> f32 {
    vectorized!(simd, {
        let mut peak = simd.splat(LEAST_EXPONENT);
        for scores in scores.chunks_exact(S::LANES) {
            peak = simd.max(simd.load(scores), peak);
        }
        let exponent = math::max_lanes(simd, peak).round_ties_even();
        for scores in scores.chunks_exact_mut(S::LANES) {
            simd.store(simd.sub(simd.load(scores), simd.splat(exponent)), scores);
        }
        exponent
    })
}
