//! The SIMD form of [`flowrig_quant::int8`]'s rotation and quantization. It gives the same bits as the scalar one.

use flowrig_quant::int8::{ROTATION_BLOCK, ROTATION_GAIN, scale_and_factor};

use crate::simd::{MAX_LANES, Simd, math};

/// The number of vectors in a rotation block on the narrowest instruction set.
const MAX_BLOCK_VECTORS: usize = ROTATION_BLOCK / 4;

/// For each stage of the Hadamard transform within a vector, this has -1 in the lanes that take a difference.
const SIGNS: [[f32; MAX_LANES]; 4] = {
    let (mut signs, mut index) = ([[1.0; MAX_LANES]; 4], 0);
    while index < 4 * MAX_LANES {
        let (stage, lane) = (index / MAX_LANES, index % MAX_LANES);
        if lane >> stage & 1 == 1 {
            signs[stage][lane] = -1.0;
        }
        index += 1;
    }
    signs
};

/// Writes the rotation of `values` to `rotated`, and returns its largest magnitude.
#[inline(always)]
pub(super) fn rotate<S: Simd>(simd: S, values: &[f32], rotated: &mut [f32]) -> f32 {
    // A block's stages wait for each other, so AVX-512 fills its registers with several blocks.
    const BLOCKS: usize = MAX_BLOCK_VECTORS * MAX_LANES / ROTATION_BLOCK;
    let mut peak = simd.zero();
    let mut done = 0;
    if S::LANES == MAX_LANES {
        done = values.len() - values.len() % (BLOCKS * ROTATION_BLOCK);
        peak = rotate_blocks::<S, BLOCKS>(simd, &values[..done], rotated, peak);
    }
    peak = rotate_blocks::<S, 1>(simd, &values[done..], &mut rotated[done..], peak);
    math::max_magnitude_lanes(simd, peak)
}

/// Rotates so many blocks at a time, and returns `peak` raised to their magnitudes.
#[inline(always)]
fn rotate_blocks<S: Simd, const BLOCKS: usize>(
    simd: S,
    values: &[f32],
    rotated: &mut [f32],
    mut peak: S::Vector,
) -> S::Vector {
    let len = BLOCKS * ROTATION_BLOCK;
    let count = len / S::LANES;
    for (values, rotated) in values.chunks_exact(len).zip(rotated.chunks_exact_mut(len)) {
        let mut vectors = [simd.zero(); MAX_BLOCK_VECTORS];
        for index in 0..count {
            vectors[index] = simd.load(&values[index * S::LANES..]);
        }
        for stage in 0..S::LANES.ilog2() as usize {
            for vector in &mut vectors[..count] {
                *vector = simd.mul_add(*vector, simd.load(&SIGNS[stage]), simd.swap_lanes(*vector, 1 << stage));
            }
        }
        for stage in 0..(ROTATION_BLOCK / S::LANES).ilog2() {
            for low in 0..count {
                let high = low | 1 << stage;
                if low != high {
                    let (a, b) = (vectors[low], vectors[high]);
                    (vectors[low], vectors[high]) = (simd.add(a, b), simd.sub(a, b));
                }
            }
        }
        for index in 0..count {
            let vector = simd.mul(vectors[index], simd.splat(ROTATION_GAIN));
            peak = simd.max_magnitude(peak, vector);
            simd.store(vector, &mut rotated[index * S::LANES..]);
        }
    }
    peak
}

#[derive(Clone, Copy, Default)]
pub(super) struct RowScale {
    pub scale: f32,
    /// The row's share of what the integer instruction sums beyond the product (see [`crate::integer`]).
    pub surplus: i32,
}

/// Rotates and quantizes one padded row, and returns its scale. `scratch` is as long as the row.
#[inline(always)]
pub(super) fn quantize<S: Simd>(simd: S, values: &[f32], scratch: &mut [f32], codes: &mut [i8]) -> f32 {
    let (scale, factor) = scale_and_factor(rotate(simd, values, scratch));
    for (rotated, codes) in scratch.chunks_exact(S::LANES).zip(codes.chunks_exact_mut(S::LANES)) {
        simd.store_i8(simd.round_to_int(simd.mul(simd.load(rotated), simd.splat(factor))), codes);
    }
    scale
}
