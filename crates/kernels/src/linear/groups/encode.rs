//! Activations in groups of int8.
//!
//! A row is its units, and one more that holds the sum of all codes. The weights' groups may then have any length up to
//! that of the activations'.

use bytemuck::{Pod, Zeroable, cast, cast_slice, cast_slice_mut};
use flowrig_quant::groups::{UNIT, input_group};
use flowrig_quant::int8::scale_and_factor;

use super::{Groups, UNIT_STEPS};
use crate::linear::EncodedRows;
use crate::linear::encode::{Input, Inputs};
use crate::linear::quantize::{RowScale, rotate};
use crate::matrix::padded;
use crate::pool::Pool;
use crate::simd::{Simd, math, vectorized};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct InputUnit {
    pub codes: [f32; UNIT_STEPS],
    pub scale: f32,
    /// The sum of all earlier units' codes.
    pub before: i32,
}

const fn row_words(units: usize) -> usize {
    (units + 1) * size_of::<InputUnit>() / size_of::<f32>()
}

#[inline(always)]
pub(super) fn input_units(words: &[f32], units: usize) -> &[InputUnit] {
    cast_slice(&words[..row_words(units)])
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
        self.encode(simd, pool, input, row_words(units), &|values, scratch, words| {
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
                    true => quantize::<S, { input_group(true) }>(simd, values, cast_slice_mut(words)),
                    false => quantize::<S, { input_group(false) }>(simd, values, cast_slice_mut(words)),
                }
            });
            RowScale::default()
        })
    }
}

#[inline(always)]
fn quantize<S: Simd, const GROUP: usize>(simd: S, values: &[f32], units: &mut [InputUnit]) {
    // Two passes, since one would wait for each group's division.
    for (values, units) in values.chunks_exact(GROUP).zip(units.chunks_exact_mut(GROUP / UNIT)) {
        let mut peak = simd.zero();
        for values in values.chunks_exact(S::LANES) {
            peak = simd.max_magnitude(peak, simd.load(values));
        }
        let (scale, factor) = scale_and_factor(math::max_magnitude_lanes(simd, peak));
        units.iter_mut().for_each(|unit| (unit.scale, unit.codes[0]) = (scale, factor));
    }
    let mut before = 0i32;
    for (values, unit) in values.chunks_exact(UNIT).zip(&mut *units) {
        let (factor, mut codes) = (simd.splat(unit.codes[0]), [0i8; UNIT]);
        for (values, codes) in values.chunks_exact(S::LANES).zip(codes.chunks_exact_mut(S::LANES)) {
            simd.store_i8(simd.round_to_int(simd.mul(simd.load(values), factor)), codes);
        }
        (unit.codes, unit.before) = (cast(codes), before);
        // A sum of unsigned bytes is one instruction.
        let biased: i32 = codes.iter().map(|&code| i32::from(code.cast_unsigned() ^ 128)).sum();
        before = before.wrapping_add(biased - 128 * UNIT as i32);
    }
    units[values.len() / UNIT].before = before;
}
