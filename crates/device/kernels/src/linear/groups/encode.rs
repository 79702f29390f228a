//! Quantizes activations to int8 with a scale for each group, for a product with group-quantized weights.
//!
//! An encoded row is its codes, followed by four floats of statistics for each group: its scale, the sum of its codes,
//! and the sums of its two halves. With those, the weights' groups may be as long as the activations' or half as long.
//! MXFP4 needs no halves. It has an integer in place of the first, which cancels the offset of its levels.

use bytemuck::cast_slice_mut;
use flowrig_quant::groups::input_group;
use flowrig_quant::int8::MAX_CODE;
use flowrig_quant::mxfp4;

use super::{Groups, LANE_BYTES};
use crate::linear::EncodedRows;
use crate::linear::encode::{Input, Inputs};
use crate::linear::quantize::{RowScale, rotate};
use crate::matrix::padded;
use crate::pool::Pool;
use crate::simd::{MAX_LANES, Simd, vectorized};

pub(super) const STATS_WORDS: usize = 4;
pub(super) const MXFP4_CORRECTION: usize = 2;
const LEAST_MXFP4_LEVEL: f32 = mxfp4::LEVELS[15] as f32;

#[inline(always)]
pub(super) fn row_words(len: usize, is_rotated: bool) -> usize {
    len / LANE_BYTES + len / input_group(is_rotated) * STATS_WORDS
}

impl EncodedRows {
    pub(in crate::linear) fn encode_groups<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        input: &Input,
        &Groups { is_rotated, is_mxfp4, ref order, .. }: &Groups,
    ) -> Inputs<'_> {
        let words = row_words(padded(input.matrix.columns()), is_rotated);
        self.encode(simd, pool, input, words, &|values, scratch, words| {
            let (scratch, reordered) = scratch.split_at_mut(values.len());
            vectorized!(simd, {
                if let Some(order) = order {
                    reordered.iter_mut().zip(order).for_each(|(value, &input)| *value = values[input as usize]);
                    reordered[order.len()..].fill(0.0);
                }
                let values = if order.is_some() { &*reordered } else { values };
                if is_rotated {
                    rotate(simd, values, scratch);
                }
                let values = if is_rotated { &*scratch } else { values };
                match is_rotated {
                    true => quantize::<S, { input_group(true) }>(simd, values, false, words),
                    false => quantize::<S, { input_group(false) }>(simd, values, is_mxfp4, words),
                }
            });
            RowScale::default()
        })
    }
}

/// Quantizes `S::LANES` groups at a time, whose statistics then fill vectors, with one group in each lane.
#[inline(always)]
fn quantize<S: Simd, const GROUP: usize>(simd: S, values: &[f32], is_mxfp4: bool, words: &mut [f32]) {
    let (codes, all_stats) = words.split_at_mut(values.len() / LANE_BYTES);
    let all_codes = cast_slice_mut::<_, i8>(codes).as_chunks_mut::<GROUP>().0.chunks_mut(S::LANES);
    let all_groups = values.as_chunks::<GROUP>().0.chunks(S::LANES);
    for ((groups, codes), stats) in all_groups.zip(all_codes).zip(all_stats.chunks_mut(S::LANES * STATS_WORDS)) {
        let mut peaks = [simd.zero(); MAX_LANES];
        for (peak, values) in peaks.iter_mut().zip(groups) {
            for values in values.chunks_exact(S::LANES) {
                *peak = simd.max_magnitude(*peak, simd.load(values));
            }
        }
        let peaks = reduce_each::<S, true>(simd, peaks);
        // This is `int8::scale_and_factor`. A peak of NaN keeps its factor, but its scale spoils the result anyway.
        let scales = simd.div(peaks, simd.splat(MAX_CODE));
        let factors = simd.div(simd.splat(MAX_CODE), peaks);
        let factors = simd.to_array(simd.zero_where_less(factors, simd.splat(f32::MAX), factors));
        let mut halves = [[simd.zero(); MAX_LANES]; 2];
        for (group, (values, codes)) in groups.iter().zip(codes).enumerate() {
            for start in (0..GROUP).step_by(S::LANES) {
                let rounded = simd.round_to_int(simd.mul(simd.load(&values[start..]), simd.splat(factors[group])));
                simd.store_i8(rounded, &mut codes[start..]);
                let sum = &mut halves[2 * start / GROUP][group];
                *sum = simd.add_int(*sum, rounded);
            }
        }
        let first = simd.int_to_float(reduce_each::<S, false>(simd, halves[0]));
        let second = simd.int_to_float(reduce_each::<S, false>(simd, halves[1]));
        let sums = simd.add(first, second);
        let third = if is_mxfp4 { simd.round_to_int(simd.mul(sums, simd.splat(LEAST_MXFP4_LEVEL))) } else { first };
        let even_words = simd.zip(scales, third);
        let odd_words = simd.zip(sums, second);
        let interleaved = [simd.zip(even_words[0], odd_words[0]), simd.zip(even_words[1], odd_words[1])];
        for (&vector, stats) in interleaved.as_flattened().iter().zip(stats.chunks_mut(S::LANES)) {
            simd.store_part(vector, stats);
        }
    }
}

/// Returns a vector whose lane `i` has the largest magnitude in `vectors[i]`, or else the sum of its integer lanes.
#[inline(always)]
fn reduce_each<S: Simd, const PEAK: bool>(simd: S, mut vectors: [S::Vector; MAX_LANES]) -> S::Vector {
    for stage in 1..=S::LANES.ilog2() {
        let count = S::LANES >> stage;
        for index in 0..count {
            let [low, high] = simd.zip(vectors[index], vectors[count + index]);
            vectors[index] = if PEAK { simd.max_magnitude(low, high) } else { simd.add_int(low, high) };
        }
    }
    vectors[0]
}
