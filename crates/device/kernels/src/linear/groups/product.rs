//! Multiplies input rows by one panel of group-quantized weights. The parent module defines panels, units, steps,
//! planes and runs.
//!
//! Each group gives an exact integer sum, which is scaled and added to a float sum in the order of the groups. The
//! first tile of rows decodes the weights in registers, and saves the bytes if more tiles follow. Since the integer
//! sums are exact, a row's result does not depend on which tile it is in.

use bytemuck::cast_slice;
use flowrig_quant::groups::{UNIT, input_group};
use half::f16;

use super::encode::{STATS_WORDS, row_words};
use super::{LANE_BYTES, Run, UNIT_STEPS};
use crate::linear::Packing;
use crate::linear::encode::Inputs;
use crate::linear::finish::{self, Output};
use crate::linear::product::Tile;
use crate::matrix::padded;
use crate::memory::{CACHE_LINE, prefetch, with_scratch};
use crate::simd::{Simd, vectorized};
use crate::tile::{MAX_TILE_VECTORS, Sums, with_tile_rows};

/// The most rows that one call of [`run`] takes. It decodes the panel once for all of them.
pub(in crate::linear) const MAX_ROWS: usize = 96;
/// The most rows in a tile that decodes. It is lower than other tiles, because decoding takes registers too.
const DECODING_ROWS: usize = 4;
/// Integer sums start from the bits of this float. Adding an integer below 2^22 to those bits adds it to the float's
/// value, so no sum has to be converted.
const ORIGIN: f32 = 1.5 * (1 << 23) as f32;

/// Whether a tile only decodes the weights (`ONLY`), also saves them (`FIRST`), or reads the saved bytes (`LATER`).
type Role = u8;
const ONLY: Role = 0;
const FIRST: Role = 1;
const LATER: Role = 2;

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

pub(in crate::linear) fn run<S: Simd>(simd: S, inputs: &Inputs, whole: &Tile, output: &Output) {
    let later = whole.rows.len().saturating_sub(DECODING_ROWS).div_ceil(S::INT8_TILE_ROWS);
    let words = if later > 0 { S::TILE_COLUMNS * padded(whole.linear.inputs) / LANE_BYTES } else { 0 };
    with_scratch(words, |decoded| {
        let (mut rows, mut ahead) = (whole.rows, whole.ahead);
        for left in (1..=later + 1).rev() {
            let own = rows.split_off(..if left > later { DECODING_ROWS.min(rows.len()) } else { rows.len() / left });
            let tile = &Tile {
                rows: own.expect("there are rows"),
                ahead: ahead.split_off(..ahead.len() / left).expect("it is a share"),
                ..*whole
            };
            finish::fetch::<S>(tile, output);
            with_tile_rows!(tile.rows.len(), S::INT8_TILE_ROWS, |ROWS| {
                let sums = &mut [[simd.zero(); MAX_TILE_VECTORS]; ROWS];
                if const { ROWS <= DECODING_ROWS } && later == 0 {
                    vectorized!(simd, multiply::<S, ROWS, ONLY>(simd, inputs, tile, decoded, sums))
                } else if const { ROWS == DECODING_ROWS } && left > later {
                    vectorized!(simd, multiply::<S, ROWS, FIRST>(simd, inputs, tile, decoded, sums))
                } else {
                    vectorized!(simd, multiply::<S, ROWS, LATER>(simd, inputs, tile, decoded, sums))
                }
                finish::run(simd, sums, inputs, tile, output)
            });
        }
    });
}

/// Decodes one vector of one step of a unit to bytes, each of which is a level plus the run's offset.
#[inline(always)]
fn decode<S: Simd, const BITS: usize>(simd: S, unit: &[u8], table: S::Vector, step: usize, vector: usize) -> S::Vector {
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

const fn unit_bytes<S: Simd>(bits: usize) -> usize {
    S::TILE_COLUMNS * UNIT * bits / 8
}

/// A tile's position along the inner dimension. `panel` and `decoded` shrink to what is still to come.
struct Cursor<'a, S: Simd, const ROWS: usize> {
    simd: S,
    /// Each row has `steps` words of codes, and then the statistics of each group of `1 << stats_shift` words.
    inputs: [&'a [f32]; ROWS],
    steps: usize,
    stats_shift: u32,
    step: usize,
    panel: &'a [u8],
    decoded: &'a mut [f32],
    /// The next address to prefetch, and the number of bytes by which each step advances it.
    ahead: (*const u8, usize),
}

#[inline(always)]
fn multiply<S: Simd, const ROWS: usize, const ROLE: Role>(
    simd: S,
    inputs: &Inputs,
    tile: &Tile,
    decoded: &mut [f32],
    sums: &mut Sums<S, ROWS>,
) {
    let Packing::Groups(groups) = &tile.linear.packing else { unreachable!("the layers of a product are alike") };
    let (len, group) = (padded(tile.linear.inputs), input_group(groups.is_rotated));
    let inputs = inputs.rows::<ROWS>(tile.rows);
    let (steps, stats_shift) = (len / LANE_BYTES, (group / LANE_BYTES).ilog2());
    assert!(inputs.iter().all(|row| row.len() >= row_words(len, groups.is_rotated)));
    let (panel, ahead) = (tile.linear.panel(tile.panel), (tile.ahead.as_ptr(), tile.ahead.len().div_ceil(steps)));
    let mut cursor = Cursor { simd, inputs, steps, stats_shift, step: 0, panel, decoded, ahead };
    for run in groups.panels[tile.panel].runs.iter() {
        match (ROLE, const { S::HAS_NARROW_DOT } && run.is_narrow) {
            (LATER, true) => cursor.add::<8, true, ROLE>(run, sums),
            (LATER, false) => cursor.add::<8, false, ROLE>(run, sums),
            (_, true) => with_bits!(run.layout.codes, |BITS| cursor.add::<BITS, true, ROLE>(run, sums)),
            (_, false) => with_bits!(run.layout.codes, |BITS| cursor.add::<BITS, false, ROLE>(run, sums)),
        }
    }
    let scales = &tile.linear.scales[tile.panel * S::TILE_COLUMNS..][..S::TILE_COLUMNS];
    for row in 0..ROWS {
        for vector in 0..S::TILE_VECTORS {
            sums[row][vector] = simd.mul(sums[row][vector], simd.load(&scales[vector * S::LANES..]));
        }
    }
}

impl<S: Simd, const ROWS: usize> Cursor<'_, S, ROWS> {
    /// Adds the products of one run to `sums`, group by group, and moves past that run.
    #[inline(always)]
    fn add<const BITS: usize, const NARROW: bool, const ROLE: Role>(&mut self, run: &Run, sums: &mut Sums<S, ROWS>) {
        let (simd, width, steps) = (self.simd, S::TILE_COLUMNS, run.layout.group / LANE_BYTES);
        let (table, offset) = (simd.load_table(&run.table), simd.splat(-f32::from(run.offset)));
        let (group_bytes, end) = (width * run.layout.group_bytes(), self.step + run.units * UNIT_STEPS);
        let code_bytes = width * run.layout.group * run.layout.codes.bits() / 8;
        let is_half = steps < 1 << self.stats_shift;
        while self.step < end {
            let first = self.step;
            self.step += steps;
            assert!(first < self.step && self.step <= self.steps);
            let (codes, scales) = self.panel.split_off(..group_bytes).expect("the panel holds it").split_at(code_bytes);
            let words = if ROLE == ONLY { 0 } else { steps * width };
            let decoded = self.decoded.split_off_mut(..words).expect("there is room for the panel");
            let stats = self.steps + (first >> self.stats_shift) * STATS_WORDS;
            let input_sum = stats + if is_half { 2 + (first >> (self.stats_shift - 1) & 1) } else { 1 };
            let inputs = self.inputs;
            // SAFETY: Every index is a step or lies in that step's statistics. `multiply` checked the rows for both.
            let input = |row: usize, index: usize| unsafe { *inputs[row].get_unchecked(index) };

            let mut integers = [[simd.zero(); MAX_TILE_VECTORS]; ROWS];
            for row in 0..ROWS {
                let start = simd.mul_add(simd.splat(input(row, input_sum)), offset, simd.splat(ORIGIN));
                integers[row] = [start; MAX_TILE_VECTORS];
            }
            // A later tile has no registers to spare, and would spill if its steps were unrolled.
            let (turn_steps, mut step) = (if ROLE == LATER { 1 } else { UNIT_STEPS }, first);
            for turn in 0..steps / turn_steps {
                for own_step in 0..turn_steps {
                    self.fetch::<BITS>();
                    let (mut levels, word) = ([simd.zero(); MAX_TILE_VECTORS], (step - first) * width);
                    for vector in 0..S::TILE_VECTORS {
                        let lanes = word + vector * S::LANES..word + (vector + 1) * S::LANES;
                        levels[vector] = if ROLE == LATER {
                            // SAFETY: `decoded` was just cut to `width` words for each of the group's steps.
                            simd.load(unsafe { decoded.get_unchecked(lanes.clone()) })
                        } else {
                            let unit = &codes[turn * unit_bytes::<S>(BITS)..][..unit_bytes::<S>(BITS)];
                            decode::<S, BITS>(simd, unit, table, own_step, vector)
                        };
                        if ROLE == FIRST {
                            // SAFETY: `decoded` was just cut to `width` words for each of the group's steps.
                            simd.store(levels[vector], unsafe { decoded.get_unchecked_mut(lanes) });
                        }
                    }
                    for row in 0..ROWS {
                        let input = simd.splat(input(row, step));
                        for vector in 0..S::TILE_VECTORS {
                            integers[row][vector] = simd.dot_u8::<NARROW>(integers[row][vector], levels[vector], input);
                        }
                    }
                    step += 1;
                }
            }

            let (scales, minima) = cast_slice::<_, f16>(scales).split_at(width);
            for vector in 0..S::TILE_VECTORS {
                let scale = simd.load_f16(&scales[vector * S::LANES..]);
                for row in 0..ROWS {
                    integers[row][vector] = simd.scale_difference(integers[row][vector], ORIGIN, scale);
                }
            }
            let mut products = integers;
            if run.layout.has_minima {
                for vector in 0..S::TILE_VECTORS {
                    let minimum = simd.load_f16(&minima[..width][vector * S::LANES..]);
                    for row in 0..ROWS {
                        let input_sum = simd.splat(input(row, input_sum));
                        products[row][vector] = simd.mul_add(minimum, input_sum, products[row][vector]);
                    }
                }
            }
            for row in 0..ROWS {
                let input_scale = simd.splat(input(row, stats));
                for vector in 0..S::TILE_VECTORS {
                    sums[row][vector] = simd.mul_add(products[row][vector], input_scale, sums[row][vector]);
                }
            }
        }
    }

    #[inline(always)]
    fn fetch<const BITS: usize>(&mut self) {
        let (address, advance) = self.ahead;
        prefetch(address);
        // Prefetches at most the cache lines of one step's codes, and one more for its share of the scales.
        for line in 1..=(S::TILE_COLUMNS * LANE_BYTES * BITS / 8).div_ceil(CACHE_LINE) {
            if line * CACHE_LINE >= advance {
                break;
            }
            prefetch(address.wrapping_add(line * CACHE_LINE));
        }
        self.ahead.0 = address.wrapping_add(advance);
    }
}
