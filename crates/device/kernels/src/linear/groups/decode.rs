//! Walks the groups of a panel, decodes their codes and scales their products. The parent module defines the terms.

use bytemuck::cast_slice;
use flowrig_quant::groups::input_group;
use half::f16;

use super::encode::STATS_WORDS;
use super::{Groups, LANE_BYTES, Run, UNIT_STEPS};
use crate::simd::Simd;
use crate::tile::Sums;

/// Integer sums start from the bits of this float. Adding an integer below 2^22 to those bits adds it to the float's
/// value, so no sum has to be converted.
pub(super) const ORIGIN: f32 = 1.5 * (1 << 23) as f32;

/// Evaluates `$body` with the constant `$bits` set to the width of `$codes`.
macro_rules! with_bits {
    ($codes:expr, |$bits:ident| $body:expr) => {
        with_bits!(@arms $codes, $bits, $body, 2 4 6 8)
    };
    (@arms $codes:expr, $bits:ident, $body:expr, $($width:literal)*) => {
        match $codes.bits() {
            $($width => {
                const $bits: usize = $width;
                $body
            })*
            bits => unreachable!("no code has {bits} bits"),
        }
    };
}
pub(super) use with_bits;

/// Decodes one vector of one step of a unit to bytes, each of which is a level plus the run's offset.
#[inline(always)]
pub(super) fn decode<S: Simd, const BITS: usize>(
    simd: S,
    unit: &[u8],
    table: S::Vector,
    step: usize,
    vector: usize,
) -> S::Vector {
    #[inline(always)]
    fn plane<S: Simd>(simd: S, unit: &[u8], plane: usize, vector: usize) -> S::Vector {
        simd.load_i8_quads(cast_slice(&unit[(plane * S::TILE_COLUMNS + vector * S::LANES) * LANE_BYTES..]))
    }
    match (BITS, step) {
        (2, _) => simd.byte_bits(plane(simd, unit, 0, vector), 2 * step, 0x03),
        (4, _) => simd.look_up_bytes(table, simd.byte_bits(plane(simd, unit, step / 2, vector), step % 2 * 4, 0x0F)),
        (6, 3) => {
            let low = simd.byte_bits(plane(simd, unit, 0, vector), 6, 0x03);
            let middle = simd.byte_bits(plane(simd, unit, 1, vector), 4, 0x0C);
            simd.add_int(simd.add_int(low, middle), simd.byte_bits(plane(simd, unit, 2, vector), 2, 0x30))
        }
        (6, _) => simd.byte_bits(plane(simd, unit, step, vector), 0, 0x3F),
        _ => plane(simd, unit, step, vector),
    }
}

pub(super) const fn unit_bytes<S: Simd>(bits: usize) -> usize {
    S::TILE_COLUMNS * UNIT_STEPS * LANE_BYTES * bits / 8
}

/// Where the inputs of one group lie in an encoded row, as indices of words.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub first_step: usize,
    pub steps: usize,
    pub input_scale: usize,
    pub input_sum: usize,
}

/// One group of a panel, as it is packed. `minima` is empty if its layout has none.
pub(super) struct PackedGroup<'a> {
    pub place: Place,
    pub codes: &'a [u8],
    pub scales: &'a [f16],
    pub minima: &'a [f16],
}

/// A position along the inner dimension. Every index in a [`Place`] that it gives is below `encode::row_words`.
pub(super) struct Cursor<'a> {
    /// What is still to come of the panel.
    pub panel: &'a [u8],
    pub step: usize,
    /// Each row has `steps` words of codes, and then the statistics of each group of `1 << stats_shift` words.
    steps: usize,
    stats_shift: u32,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub fn new(panel: &'a [u8], groups: &Groups, padded_inputs: usize) -> Self {
        let stats_shift = (input_group(groups.is_rotated) / LANE_BYTES).ilog2();
        Self { panel, step: 0, steps: padded_inputs / LANE_BYTES, stats_shift }
    }

    /// Moves past the next group, which belongs to `run` and has codes of `BITS` bits.
    #[inline(always)]
    pub fn next_group<S: Simd, const BITS: usize>(&mut self, run: &Run) -> PackedGroup<'a> {
        let first_step = self.step;
        let steps = run.layout.group / LANE_BYTES;
        self.step += steps;
        assert!(first_step < self.step && self.step <= self.steps);
        let input_scale = self.steps + (first_step >> self.stats_shift) * STATS_WORDS;
        let is_half = steps < 1 << self.stats_shift;
        let input_sum = input_scale + if is_half { 2 + (first_step >> (self.stats_shift - 1) & 1) } else { 1 };
        let code_bytes = steps / UNIT_STEPS * unit_bytes::<S>(BITS);
        let scale_bytes = S::TILE_COLUMNS * size_of::<f16>() * (1 + usize::from(run.layout.has_minima));
        let bytes = self.panel.split_off(..code_bytes + scale_bytes).expect("the panel holds its runs");
        let (codes, scales) = bytes.split_at(code_bytes);
        let (scales, minima) = cast_slice(scales).split_at(S::TILE_COLUMNS);
        PackedGroup { place: Place { first_step, steps, input_scale, input_sum }, codes, scales, minima }
    }
}

/// Adds a group's `products`, which have the weights' scales already, to `sums`, with any `minima` and each row's own
/// scale. The kernels for few rows and for many both round here, so that they agree in every bit.
#[inline(always)]
pub(super) fn add_scaled<S: Simd, const ROWS: usize>(
    simd: S,
    mut products: Sums<S, ROWS>,
    minima: Option<impl Fn(usize) -> S::Vector>,
    place: Place,
    input: impl Fn(usize, usize) -> f32,
    sums: &mut Sums<S, ROWS>,
) {
    if let Some(minima) = minima {
        for vector in 0..S::TILE_VECTORS {
            let minimum = minima(vector);
            for row in 0..ROWS {
                let input_sum = simd.splat(input(row, place.input_sum));
                products[row][vector] = simd.mul_add(minimum, input_sum, products[row][vector]);
            }
        }
    }
    for row in 0..ROWS {
        let input_scale = simd.splat(input(row, place.input_scale));
        for vector in 0..S::TILE_VECTORS {
            sums[row][vector] = simd.mul_add(products[row][vector], input_scale, sums[row][vector]);
        }
    }
}
