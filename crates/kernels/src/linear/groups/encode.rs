//! Activations in groups of int8.
//!
//! A row is its codes, then each unit's scale, then the sums of all codes before each unit and before the end. The
//! weights' groups may then have any length up to that of the activations'.

use bytemuck::{cast_slice, cast_slice_mut};
use flowrig_quant::groups::{UNIT, input_group};
use flowrig_quant::int8::scale_and_factor;

use super::{Groups, LANE_BYTES, UNIT_STEPS};
use crate::linear::EncodedRows;
use crate::linear::encode::{Input, Inputs};
use crate::linear::quantize::{RowScale, rotate};
use crate::matrix::padded;
use crate::pool::Pool;
use crate::simd::{Simd, math, vectorized};

#[derive(Clone, Copy)]
pub(super) struct InputRow<'a> {
    pub codes: &'a [[f32; UNIT_STEPS]],
    pub scales: &'a [f32],
    pub sums: &'a [i32],
}

impl<'a> InputRow<'a> {
    /// The part `first..first + len` of a row of `units`.
    #[inline(always)]
    pub fn new(words: &'a [f32], units: usize, first: usize, len: usize) -> Self {
        Self {
            codes: &words.as_chunks().0[first..][..len],
            scales: &words[units * UNIT_STEPS + first..][..len],
            sums: cast_slice(&words[units * (UNIT_STEPS + 1) + first..][..len + 1]),
        }
    }
}

impl EncodedRows {
    pub(in crate::linear) fn encode_groups<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        input: &Input,
        &Groups { is_rotated, ref order, .. }: &Groups,
    ) -> Inputs<'_> {
        let units = padded(input.matrix.columns()) / UNIT;
        self.encode(simd, pool, input, units * (UNIT_STEPS + 2) + 1, &|values, scratch, words| {
            let (codes, words) = words.split_at_mut(values.len() / LANE_BYTES);
            let (codes, (scales, sums)) = (cast_slice_mut(codes), words.split_at_mut(units));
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
                quantize(simd, values, input_group(is_rotated), codes, scales);
                let (sums, mut sum) = (cast_slice_mut::<_, i32>(sums), 0i32);
                for (unit, codes) in codes.as_chunks::<UNIT>().0.iter().enumerate() {
                    sums[unit] = sum;
                    sum = sum.wrapping_add(codes.iter().map(|&code| i32::from(code)).sum());
                }
                sums[units] = sum;
            });
            RowScale::default()
        })
    }
}

#[inline(always)]
fn quantize<S: Simd>(simd: S, values: &[f32], group: usize, codes: &mut [i8], scales: &mut [f32]) {
    let groups = values.chunks_exact(group).zip(codes.chunks_exact_mut(group));
    for ((values, codes), scales) in groups.zip(scales.chunks_exact_mut(group / UNIT)) {
        let mut peak = simd.zero();
        for values in values.chunks_exact(S::LANES) {
            peak = simd.max_magnitude(peak, simd.load(values));
        }
        let (scale, factor) = scale_and_factor(math::max_magnitude_lanes(simd, peak));
        scales.fill(scale);
        for (values, codes) in values.chunks_exact(S::LANES).zip(codes.chunks_exact_mut(S::LANES)) {
            simd.store_i8(simd.round_to_int(simd.mul(simd.load(values), simd.splat(factor))), codes);
        }
    }
}
