//! Reductions and elementary functions, written once for every instruction set.

use std::f32::consts::{LN_2, LOG2_E};

use super::{MAX_LANES, Simd};

macro_rules! reduction {
    ($($name:ident => $combine:ident),*) => {$(
        #[inline(always)]
        pub(crate) fn $name<S: Simd>(simd: S, mut vector: S::Vector) -> f32 {
            for stage in 0..S::LANES.ilog2() {
                vector = simd.$combine(vector, simd.swap_lanes(vector, 1 << stage));
            }
            simd.first_lane(vector)
        }
    )*};
}
reduction!(sum_lanes => add, min_lanes => min, max_lanes => max, max_magnitude_lanes => max_magnitude);

/// Transposes the square of 32-bit words in the first `S::LANES` vectors.
#[inline(always)]
pub(crate) fn transpose<S: Simd>(simd: S, vectors: &mut [S::Vector; MAX_LANES]) {
    // Each perfect shuffle moves one bit of a word's index from its row to its column.
    for _ in 0..S::LANES.ilog2() {
        let before = *vectors;
        for row in 0..S::LANES / 2 {
            [vectors[2 * row], vectors[2 * row + 1]] = simd.zip(before[row], before[row + S::LANES / 2]);
        }
    }
}

/// Below this, [`exp2`] gives zero. Products of its results then stay clear of subnormals, which are slow.
const MIN_EXPONENT: f32 = -80.0;

/// Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// Returns what [`exp2`] does, for integers.
#[inline(always)]
pub(crate) fn exp2_of_integer<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    simd.zero_where_less(simd.bits_to_exponent(simd.add(x, simd.splat(ROUNDER + 127.0))), x, simd.splat(MIN_EXPONENT))
}

/// Returns `2^x` for `x < 127`, with a relative error below 3e-7. NaN gives NaN, and zero gives exactly one.
#[inline(always)]
pub(crate) fn exp2<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    const TAYLOR: [f32; 7] = {
        let (mut terms, mut power) = ([1.0; 7], 1);
        while power < terms.len() {
            terms[power] = terms[power - 1] * LN_2 / power as f32;
            power += 1;
        }
        terms
    };
    // The low bits get the integer with the exponent's bias.
    let rounder = simd.splat(ROUNDER + 127.0);
    let whole = simd.add(x, rounder);
    let fraction = simd.sub(x, simd.sub(whole, rounder));
    let mut series = simd.splat(TAYLOR[6]);
    for power in (0..6).rev() {
        series = simd.mul_add(series, fraction, simd.splat(TAYLOR[power]));
    }
    simd.zero_where_less(simd.mul(series, simd.bits_to_exponent(whole)), x, simd.splat(MIN_EXPONENT))
}

#[inline(always)]
pub(crate) fn times_sigmoid<S: Simd>(simd: S, value: S::Vector, x: S::Vector) -> S::Vector {
    let exponent = simd.min(simd.splat(-MIN_EXPONENT), simd.mul(x, simd.splat(-LOG2_E)));
    simd.div(value, simd.add(simd.splat(1.0), exp2(simd, exponent)))
}

/// Returns GELU in its exact form, with an absolute error below `3e-7` beside the rounding of the result.
#[inline(always)]
pub(crate) fn gelu<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // This is a minimax fit of the binary logarithm of the normal distribution's tail, which is nearly a parabola.
    const TAIL: [f32; 7] = [-1.0, -1.1511277, -0.45900184, -0.05310522, 0.00788568, -0.00071101385, 2.6573629e-5];
    const FITTED_UP_TO: f32 = 6.5;
    let size = simd.min(simd.max_magnitude(simd.zero(), x), simd.splat(FITTED_UP_TO));
    let mut exponent = simd.splat(TAIL[6]);
    for power in (0..6).rev() {
        exponent = simd.mul_add(exponent, size, simd.splat(TAIL[power]));
    }
    simd.sub(simd.max(simd.zero(), x), simd.mul(size, exp2(simd, exponent)))
}

/// Returns `cap * tanh(x / cap)`, with an absolute error below `3e-7 * cap`.
#[inline(always)]
pub(crate) fn soft_cap<S: Simd>(simd: S, x: S::Vector, cap: f32) -> S::Vector {
    simd.sub(times_sigmoid(simd, simd.splat(2.0 * cap), simd.mul(x, simd.splat(2.0 / cap))), simd.splat(cap))
}
