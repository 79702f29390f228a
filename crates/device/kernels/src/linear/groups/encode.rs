//! Quantizes activations to int8 with a scale for each group, for a product with group-quantized weights.
//!
//! An encoded row is its codes, followed by four floats of statistics for each group: its scale, the sum of its codes,
//! and the sums of its two halves. With those, the weights' groups may be as long as the activations' or half as long.

use bytemuck::{cast_slice, cast_slice_mut};
use flowrig_quant::groups::input_group;
use flowrig_quant::int8::scale_and_factor;

use super::{Groups, LANE_BYTES};
use crate::linear::EncodedRows;
use crate::linear::encode::{Input, Inputs};
use crate::linear::quantize::{RowScale, rotate};
use crate::matrix::padded;
use crate::pool::Pool;
use crate::simd::{Simd, math, vectorized};

pub(super) const STATS_WORDS: usize = 4;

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
        &Groups { is_rotated, ref order, .. }: &Groups,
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
                    true => quantize::<S, { input_group(true) }>(simd, values, words),
                    false => quantize::<S, { input_group(false) }>(simd, values, words),
                }
            });
            RowScale::default()
        })
    }
}

#[inline(always)]
fn quantize<S: Simd, const GROUP: usize>(simd: S, values: &[f32], words: &mut [f32]) {
    let (codes, all_stats) = words.split_at_mut(values.len() / LANE_BYTES);
    let (groups, all_stats) = (values.as_chunks::<GROUP>().0, all_stats.as_chunks_mut::<STATS_WORDS>().0);
    // Three separate passes keep each from waiting for a division or a store. Until the last, word 1 holds the factor.
    for (values, stats) in groups.iter().zip(&mut *all_stats) {
        let mut peak = simd.zero();
        for values in values.chunks_exact(S::LANES) {
            peak = simd.max_magnitude(peak, simd.load(values));
        }
        (stats[0], stats[1]) = scale_and_factor(math::max_magnitude_lanes(simd, peak));
    }
    for ((values, codes), &[_, factor, ..]) in
        groups.iter().zip(cast_slice_mut(codes).chunks_exact_mut(GROUP)).zip(&*all_stats)
    {
        for (values, codes) in values.chunks_exact(S::LANES).zip(codes.chunks_exact_mut(S::LANES)) {
            simd.store_i8(simd.round_to_int(simd.mul(simd.load(values), simd.splat(factor))), codes);
        }
    }
    for (codes, stats) in cast_slice::<_, u8>(codes).chunks_exact(GROUP).zip(all_stats) {
        for half in 0..2 {
            // A sum of unsigned bytes is one instruction.
            let biased: i32 = codes[half * GROUP / 2..][..GROUP / 2].iter().map(|&code| i32::from(code ^ 128)).sum();
            stats[2 + half] = (biased - 128 * GROUP as i32 / 2) as f32;
        }
        stats[1] = stats[2] + stats[3];
    }
}
