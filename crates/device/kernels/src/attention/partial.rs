//! The partial result of one query over some tiles, and how two of them are added.
//!
//! A result is a numerator for each channel and a denominator, all of which leave out a common factor of `2^exponent`
//! to stay in range. Exponents are integers, so bringing two results to the same one is exact, and their sum rounds
//! once and does not depend on their order. A *slot* holds the numerators, and then a cache line each for the
//! denominator and the exponent. The denominator is a vector, which is summed across its lanes only at the end.

use crate::simd::{MAX_LANES, Simd, math};

/// The exponent of a query that sees no position of a tile. It is finite, since infinities would give NaN.
pub(super) const LEAST_EXPONENT: f32 = -1e30;
/// Where the denominator and the exponent lie, counted back from the end of a slot.
pub(super) const DENOMINATOR: usize = 2 * MAX_LANES;
pub(super) const EXPONENT: usize = MAX_LANES;

/// Returns the length of a slot for padded values of `value_len` channels.
#[inline(always)]
pub(super) fn slot_len(value_len: usize) -> usize {
    value_len + DENOMINATOR
}

/// Writes the result for no positions, which changes no other that it is added to.
#[inline(always)]
pub(super) fn clear(slot: &mut [f32]) {
    let (sums, exponent) = slot.split_at_mut(slot.len() - EXPONENT);
    sums.fill(0.0);
    exponent[0] = LEAST_EXPONENT;
}

/// Adds the result in `other` to that in `slot`.
#[inline(always)]
pub(super) fn add<S: Simd>(simd: S, slot: &mut [f32], other: &[f32]) {
    let (sums, exponent) = slot.split_at_mut(slot.len() - EXPONENT);
    let (other_sums, other_exponent) = other.split_at(sums.len());
    // The denominator has one vector, whatever its room.
    let len = sums.len() - (MAX_LANES - S::LANES);
    let vectors = sums[..len].chunks_exact_mut(S::LANES).zip(other_sums.chunks_exact(S::LANES));
    if exponent[0] == other_exponent[0] {
        for (own, other) in vectors {
            simd.store(simd.add(simd.load(own), simd.load(other)), own);
        }
        return;
    }
    let larger = exponent[0].max(other_exponent[0]);
    let own_factor = math::exp2_of_integer(simd, simd.splat(exponent[0] - larger));
    let other_factor = math::exp2_of_integer(simd, simd.splat(other_exponent[0] - larger));
    exponent[0] = larger;
    for (own, other) in vectors {
        simd.store(simd.add(simd.mul(simd.load(own), own_factor), simd.mul(simd.load(other), other_factor)), own);
    }
}

/// Returns what a whole result's numerators are multiplied by. A `sink` is one more score, which has no value.
#[inline(always)]
pub(super) fn normaliser<S: Simd>(simd: S, slot: &[f32], sink: Option<f32>) -> f32 {
    let denominator = math::sum_lanes(simd, simd.load(&slot[slot.len() - DENOMINATOR..]));
    let Some(sink) = sink else { return denominator.recip() };
    let exponent = slot[slot.len() - EXPONENT];
    let larger = exponent.max(sink);
    let own = simd.first_lane(math::exp2(simd, simd.splat(exponent - larger)));
    own / (own * denominator + simd.first_lane(math::exp2(simd, simd.splat(sink - larger))))
}
