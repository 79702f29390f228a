//! Multiplies input rows by one panel of group-quantized weights. The parent module defines the terms.
//!
//! Each group gives an exact integer sum, which is scaled and added to a float sum in the order of the groups. A few
//! rows decode the weights in registers, here, and more rows share a decoded copy in [`batch`]. Both round at the same
//! points, so a row's result does not depend on how many others there are.

use super::decode::{Cursor, ORIGIN, PackedGroup, add_scaled, decode, unit_bytes, with_bits};
use super::encode::row_words;
use super::{Groups, LANE_BYTES, MAX_NARROW_LEVEL, Run, UNIT_STEPS, batch};
use crate::linear::Packing;
use crate::linear::encode::Inputs;
use crate::linear::finish::{self, Output};
use crate::linear::product::Tile;
use crate::matrix::padded;
use crate::memory::{CACHE_LINE, prefetch};
use crate::simd::{Simd, vectorized};
use crate::tile::{MAX_TILE_VECTORS, Sums, with_tile_rows};

/// The most rows that share one decoding of a panel.
pub(in crate::linear) const MAX_ROWS: usize = 160;
/// This many make up for that decoding, so tasks should not have fewer.
pub(in crate::linear) const TASK_ROWS: usize = 96;
/// The most rows in a tile that decodes. It is lower than other tiles, because decoding takes registers too.
const DECODING_ROWS: usize = 4;
/// Where a product is one instruction, it leaves units free for decoding, and this many tiles do best to decode anew.
const MAX_DECODING_TILES: usize = 4;

pub(in crate::linear) fn run<S: Simd>(simd: S, inputs: &Inputs, whole: &Tile, output: &Output) {
    let Packing::Groups(groups) = &whole.linear.packing else { unreachable!("the layers of a product are alike") };
    if whole.rows.len() > DECODING_ROWS * if S::HAS_INT8_DOT { MAX_DECODING_TILES } else { 1 } {
        return whole.split(MAX_ROWS).for_each(|tile| batch::run(simd, groups, inputs, &tile, output));
    }
    for tile in whole.split(DECODING_ROWS) {
        finish::fetch::<S>(&tile, output);
        with_tile_rows!(tile.rows.len(), DECODING_ROWS, |ROWS| {
            let sums = &mut [[simd.zero(); MAX_TILE_VECTORS]; ROWS];
            vectorized!(simd, multiply::<S, ROWS>(simd, groups, inputs, &tile, sums));
            finish::run(simd, sums, inputs, &tile, output)
        });
    }
}

/// Multiplies finished sums by the powers of two that their columns' scales are relative to.
#[inline(always)]
pub(super) fn scale_columns<S: Simd>(simd: S, tile: &Tile, sums: &mut [[S::Vector; MAX_TILE_VECTORS]]) {
    let scales = &tile.linear.scales[tile.panel * S::TILE_COLUMNS..][..S::TILE_COLUMNS];
    for sums in sums {
        for vector in 0..S::TILE_VECTORS {
            sums[vector] = simd.mul(sums[vector], simd.load(&scales[vector * S::LANES..]));
        }
    }
}

/// A tile that decodes its weights as it goes.
struct Decoding<'a, S: Simd, const ROWS: usize> {
    simd: S,
    inputs: [&'a [f32]; ROWS],
    cursor: Cursor<'a>,
    /// The next address to prefetch, and the number of bytes by which each step advances it.
    ahead: (*const u8, usize),
}

#[inline(always)]
fn multiply<S: Simd, const ROWS: usize>(
    simd: S,
    groups: &Groups,
    inputs: &Inputs,
    tile: &Tile,
    sums: &mut Sums<S, ROWS>,
) {
    let len = padded(tile.linear.inputs);
    let inputs = inputs.rows::<ROWS>(tile.rows);
    assert!(inputs.iter().all(|row| row.len() >= row_words(len, groups.is_rotated)));
    let cursor = Cursor::new(tile.linear.panel(tile.panel), groups, len);
    let ahead = (tile.ahead.as_ptr(), tile.ahead.len().div_ceil(len / LANE_BYTES));
    let mut decoding = Decoding { simd, inputs, cursor, ahead };
    for run in groups.panels[tile.panel].runs.iter() {
        match const { S::HAS_NARROW_DOT } && run.top_level <= MAX_NARROW_LEVEL {
            true => with_bits!(run.layout.codes, |BITS| decoding.add::<BITS, true>(run, sums)),
            false => with_bits!(run.layout.codes, |BITS| decoding.add::<BITS, false>(run, sums)),
        }
    }
    scale_columns(simd, tile, sums);
}

impl<S: Simd, const ROWS: usize> Decoding<'_, S, ROWS> {
    /// Adds the products of one run to `sums`, group by group, and moves past that run.
    #[inline(always)]
    fn add<const BITS: usize, const NARROW: bool>(&mut self, run: &Run, sums: &mut Sums<S, ROWS>) {
        let simd = self.simd;
        let table = simd.load_table(&run.table);
        let offset = simd.splat(-f32::from(run.offset));
        let inputs = self.inputs;
        // SAFETY: Every index comes from the cursor, and `multiply` checked that the rows are long enough for those.
        let input = |row: usize, index: usize| unsafe { *inputs[row].get_unchecked(index) };
        let end = self.cursor.step + run.units * UNIT_STEPS;
        while self.cursor.step < end {
            let PackedGroup { place, codes, scales, minima } = self.cursor.next_group::<S, BITS>(run);
            let mut integers = [[simd.zero(); MAX_TILE_VECTORS]; ROWS];
            for row in 0..ROWS {
                let start = simd.mul_add(simd.splat(input(row, place.input_sum)), offset, simd.splat(ORIGIN));
                integers[row] = [start; MAX_TILE_VECTORS];
            }
            for (index, unit) in codes.chunks_exact(unit_bytes::<S>(BITS)).enumerate() {
                for step in 0..UNIT_STEPS {
                    self.fetch::<BITS>();
                    let mut levels = [simd.zero(); MAX_TILE_VECTORS];
                    for vector in 0..S::TILE_VECTORS {
                        levels[vector] = decode::<S, BITS>(simd, unit, table, step, vector);
                    }
                    for row in 0..ROWS {
                        let input = simd.splat(input(row, place.first_step + index * UNIT_STEPS + step));
                        for vector in 0..S::TILE_VECTORS {
                            integers[row][vector] = simd.dot_u8::<NARROW>(integers[row][vector], levels[vector], input);
                        }
                    }
                }
            }

            let mut products = integers;
            for vector in 0..S::TILE_VECTORS {
                let scale = simd.load_f16(&scales[vector * S::LANES..]);
                for row in 0..ROWS {
                    products[row][vector] = simd.scale_difference(integers[row][vector], ORIGIN, scale);
                }
            }
            let minima = run.layout.has_minima.then_some(
                #[inline(always)]
                |vector: usize| simd.load_f16(&minima[..S::TILE_COLUMNS][vector * S::LANES..]),
            );
            add_scaled(simd, products, minima, place, input, sums);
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
