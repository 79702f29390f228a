//! Turns one output's weights into a line of a [`Format`]. Each function returns the line's scale.

use flowrig_quant::groups::{BLOCK, Codes, Row, UNIT};
use flowrig_quant::{int8, power_for};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::format::Format;

/// At the top of f16's range, bf16 weights down to 2^-31 of the largest stay exact.
pub(crate) fn halves(values: &mut [f32], words: &mut [u32]) -> f32 {
    let scale = power_for(values.iter(), 15);
    let factor = scale.recip();
    values.iter_mut().for_each(|value| *value *= factor);
    bytemuck::cast_slice_mut::<_, f16>(words)[..values.len()].convert_from_f32_slice(values);
    scale
}

/// In this order, two masks turn four bytes into four f16.
fn shuffled([a, b, c, d]: [i8; 4]) -> [u8; 4] {
    [a, c, b, d].map(i8::cast_unsigned)
}

fn put_bytes(levels: &[i8], words: &mut [u32]) {
    words.iter_mut().zip(levels.as_chunks().0).for_each(|(word, &quad)| *word = u32::from_le_bytes(shuffled(quad)));
}

pub(crate) fn bytes(values: &[f32], words: &mut [u32]) -> f32 {
    let int8::Row { codes, scale } = int8::Row::encode(values);
    put_bytes(&codes, words);
    scale
}

pub(crate) struct GroupPacker<'a> {
    format: Format,
    wide_blocks: &'a [bool],
    codes: [u8; 256],
}

impl<'a> GroupPacker<'a> {
    pub fn new(format: Format, wide_blocks: &'a [bool]) -> Self {
        Self { format, wide_blocks, codes: Codes::Four(format.levels).code_of_each_level() }
    }

    pub fn pack(&self, row: &Row, mut words: &mut [u32], halves: &mut [f16]) -> f32 {
        // A word has two quads. For a look-up each takes half of it, and otherwise half of each byte.
        let (quad_shift, lane_shift) = if self.format.has_table() { (16, 4) } else { (4, 8) };
        let nibbles = |quad: &[i8; 4]| {
            shuffled(*quad)
                .into_iter()
                .rfold(0, |word, level| word << lane_shift | u32::from(self.codes[usize::from(level)]))
        };
        for (levels, &is_wide) in row.levels.chunks_exact(BLOCK).zip(self.wide_blocks) {
            let own = words.split_off_mut(..BLOCK / if is_wide { 4 } else { 8 }).expect("the line holds its blocks");
            if is_wide {
                put_bytes(levels, own);
                continue;
            }
            for (word, [first, second]) in own.iter_mut().zip(levels.as_chunks().0.as_chunks().0) {
                *word = nibbles(first) | nibbles(second) << quad_shift;
            }
        }
        // A level takes up to seven more bits of f16's range.
        let scale = power_for(row.scales.iter().chain(&row.minima), 8);
        let groups = row.scales.iter().zip(&row.minima).step_by(self.format.group / UNIT);
        let factors = groups
            .flat_map(|(scale, minimum)| [scale, minimum].into_iter().take(1 + usize::from(self.format.has_minima)));
        halves.iter_mut().zip(factors).for_each(|(half, factor)| *half = f16::from_f32(factor / scale));
        scale
    }
}
