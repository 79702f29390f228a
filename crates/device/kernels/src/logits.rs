//! The passes over a whole vocabulary of logits that sampling needs: the two halves of a softmax.

use std::f32::consts::LOG2_E;

use crate::isa::{Isa, with_simd};
use crate::simd::{MAX_LANES, Simd, math, vectorized};

impl Isa {
    /// Returns the largest of `logits`, or NaN if any is NaN.
    pub fn max(self, logits: &[f32]) -> f32 {
        with_simd!(self, |simd| vectorized!(simd, max(simd, logits)))
    }

    /// Sets each weight to `exp((logit - max) * scale)`, and returns their sum. No logit may exceed `max`.
    pub fn exponentiate(self, logits: &[f32], max: f32, scale: f32, weights: &mut [f32]) -> f32 {
        assert_eq!(logits.len(), weights.len());
        with_simd!(self, |simd| vectorized!(simd, exponentiate(simd, logits, max, scale, weights)))
    }
}

/// Loads the logits after the last whole vector, padded with minus infinity.
#[inline(always)]
fn tail<S: Simd>(simd: S, logits: &[f32]) -> S::Vector {
    let (rest, mut lanes) = (logits.chunks_exact(S::LANES).remainder(), [f32::NEG_INFINITY; MAX_LANES]);
    lanes[..rest.len()].copy_from_slice(rest);
    simd.load(&lanes)
}

#[inline(always)]
fn max<S: Simd>(simd: S, logits: &[f32]) -> f32 {
    let mut largest = tail(simd, logits);
    let mut magnitude = simd.max_magnitude(simd.zero(), largest);
    for chunk in logits.chunks_exact(S::LANES) {
        let vector = simd.load(chunk);
        largest = simd.max(largest, vector);
        magnitude = simd.max_magnitude(magnitude, vector);
    }
    if math::max_magnitude_lanes(simd, magnitude).is_nan() { f32::NAN } else { math::max_lanes(simd, largest) }
}

#[inline(always)]
fn exponentiate<S: Simd>(simd: S, logits: &[f32], max: f32, scale: f32, weights: &mut [f32]) -> f32 {
    let (max, scale) = (simd.splat(max), simd.splat(scale * LOG2_E));
    let mut sum = math::exp2(simd, simd.mul(simd.sub(tail(simd, logits), max), scale));
    let rest = weights.chunks_exact_mut(S::LANES).into_remainder();
    rest.copy_from_slice(&simd.to_array(sum)[..rest.len()]);
    for (logits, weights) in logits.chunks_exact(S::LANES).zip(weights.chunks_exact_mut(S::LANES)) {
        let vector = math::exp2(simd, simd.mul(simd.sub(simd.load(logits), max), scale));
        simd.store(vector, weights);
        sum = simd.add(sum, vector);
    }
    math::sum_lanes(simd, sum)
}
