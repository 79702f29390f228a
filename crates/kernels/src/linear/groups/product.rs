//! The product of a panel in groups and some rows.
//!
//! Each group is an exact integer sum, which is scaled and added to a float sum, in the order of the groups. For few rows
//! the codes are decoded in registers. For many, a chunk of the panel is first widened to bytes, with the same result.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use flowrig_quant::groups::{Codes, Layout, UNIT};
use half::f16;

use super::encode::InputRow;
use super::{LANE_BYTES, Run, UNIT_STEPS};
use crate::linear::Packing;
use crate::linear::encode::Inputs;
use crate::linear::finish::{self, Output};
use crate::linear::product::{Tile, TileRow};
use crate::matrix::padded;
use crate::memory::{CACHE_LINE, prefetch, with_scratch};
use crate::simd::{Simd, vectorized};
use crate::tile::{MAX_TILE_VECTORS, with_tile_rows};

/// Of one call, which widens the panel once for all of them.
pub(in crate::linear) const MAX_ROWS: usize = 48;
/// Half a tile of int8, since each sum takes two registers.
const TILE_ROWS: usize = 3;
const MIN_WIDENED_ROWS: usize = 2 * TILE_ROWS + 1;
/// A widened chunk stays in the first-level cache.
const CHUNK_UNITS: usize = 16;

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

/// Asks for the weights that are ahead, an equal share for each unit of each tile.
#[derive(Clone, Copy)]
struct Fetcher {
    next: *const u8,
    due: *const u8,
    share: usize,
}

impl Fetcher {
    #[inline(always)]
    fn fetch(&mut self) {
        self.due = self.due.wrapping_add(self.share);
        while self.next < self.due {
            prefetch(self.next);
            self.next = self.next.wrapping_add(CACHE_LINE);
        }
    }
}

/// Whole groups of one run.
#[derive(Clone, Copy)]
struct Chunk<'a> {
    run: Run,
    bytes: &'a [u8],
    first_unit: usize,
}

struct Walk<'a> {
    inputs: &'a Inputs<'a>,
    row_units: usize,
    fetcher: Fetcher,
}

pub(in crate::linear) fn run<S: Simd>(simd: S, inputs: &Inputs, tile: &Tile, output: &Output) {
    let Packing::Groups(groups) = &tile.linear.packing else { unreachable!("the layers of a product are alike") };
    finish::fetch::<S>(tile, output);
    let (width, rows, row_units) = (S::TILE_COLUMNS, tile.rows, padded(tile.linear.inputs) / UNIT);
    let share = tile.ahead.len().div_ceil(row_units * rows.len().div_ceil(TILE_ROWS));
    let fetcher = Fetcher { next: tile.ahead.as_ptr(), due: tile.ahead.as_ptr(), share };
    let mut walk = Walk { inputs, row_units, fetcher };
    // A unit has a word for each step, and at most one for its scale and minimum.
    with_scratch(width * (rows.len() + CHUNK_UNITS * (UNIT_STEPS + 1)), |memory| {
        let (sums, widened) = memory.split_at_mut(width * rows.len());
        sums.fill(0.0);
        let (mut panel, mut first_unit) = (tile.linear.panel(tile.panel), 0);
        for run in groups.panels[tile.panel].runs.iter() {
            let (is_many, end) = (rows.len() >= MIN_WIDENED_ROWS, first_unit + run.units);
            while first_unit < end {
                let run = Run { units: if is_many { CHUNK_UNITS.min(end - first_unit) } else { run.units }, ..*run };
                let bytes = panel.split_off(..width * run.bytes()).expect("the panel holds its runs");
                let mut chunk = Chunk { run, bytes, first_unit };
                if is_many && run.layout.codes != Codes::Eight {
                    chunk = with_bits!(run.layout.codes, |BITS| widen::<S, BITS>(simd, chunk, cast_slice_mut(widened)));
                }
                walk.add(simd, &chunk, rows, sums);
                first_unit += run.units;
            }
        }
        finish::run_stored(simd, sums, inputs, tile, output);
    });
}

/// One vector of one step of a unit, as levels with their offset.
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

fn widen<'a, S: Simd, const BITS: usize>(
    simd: S,
    Chunk { run, bytes, first_unit }: Chunk,
    widened: &'a mut [u8],
) -> Chunk<'a> {
    let wide = Run { layout: Layout { codes: Codes::Eight, ..run.layout }, ..run };
    let widened = &mut widened[..S::TILE_COLUMNS * wide.bytes()];
    vectorized!(simd, {
        let (table, group_bytes) = (simd.load_table(&run.table), S::TILE_COLUMNS * run.layout.group_bytes());
        let wide_groups = widened.chunks_exact_mut(S::TILE_COLUMNS * wide.layout.group_bytes());
        for (group, wide_group) in bytes.chunks_exact(group_bytes).zip(wide_groups) {
            let (codes, scales) = group.split_at(run.group_units() * unit_bytes::<S>(BITS));
            let (wide_codes, wide_scales) = wide_group.split_at_mut(run.group_units() * unit_bytes::<S>(8));
            wide_scales.copy_from_slice(scales);
            let wide_units = cast_slice_mut::<_, f32>(wide_codes).chunks_exact_mut(UNIT_STEPS * S::TILE_COLUMNS);
            for (unit, wide_unit) in codes.chunks_exact(unit_bytes::<S>(BITS)).zip(wide_units) {
                for step in 0..UNIT_STEPS {
                    for vector in 0..S::TILE_VECTORS {
                        let levels = decode::<S, BITS>(simd, unit, table, step, vector);
                        simd.store(levels, &mut wide_unit[step * S::TILE_COLUMNS + vector * S::LANES..]);
                    }
                }
            }
        }
    });
    Chunk { run: wide, bytes: widened, first_unit }
}

impl Walk<'_> {
    fn add<S: Simd>(&mut self, simd: S, chunk: &Chunk, rows: &[TileRow], sums: &mut [f32]) {
        for (rows, sums) in rows.chunks(TILE_ROWS).zip(sums.chunks_mut(TILE_ROWS * S::TILE_COLUMNS)) {
            with_tile_rows!(rows.len(), TILE_ROWS, |ROWS| with_bits!(chunk.run.layout.codes, |BITS| {
                if const { S::HAS_NARROW_DOT } && chunk.run.is_narrow {
                    vectorized!(simd, self.add_tile::<S, BITS, ROWS, true>(simd, chunk, rows, sums))
                } else {
                    vectorized!(simd, self.add_tile::<S, BITS, ROWS, false>(simd, chunk, rows, sums))
                }
            }));
        }
    }

    #[inline(always)]
    fn add_tile<S: Simd, const BITS: usize, const ROWS: usize, const NARROW: bool>(
        &mut self,
        simd: S,
        Chunk { run, bytes, first_unit }: &Chunk,
        rows: &[TileRow],
        stored: &mut [f32],
    ) {
        let (width, group_units, mut fetcher) = (S::TILE_COLUMNS, run.group_units(), self.fetcher);
        let (table, stored) = (simd.load_table(&run.table), &mut stored[..ROWS * width]);
        let mut inputs = [InputRow { codes: &[], scales: &[], sums: &[] }; ROWS];
        let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; ROWS];
        for (row, words) in self.inputs.rows::<ROWS>(rows).into_iter().enumerate() {
            inputs[row] = InputRow::new(words, self.row_units, *first_unit, run.units);
            for vector in 0..S::TILE_VECTORS {
                sums[row][vector] = simd.load(&stored[row * width + vector * S::LANES..]);
            }
        }
        let mut first = 0;
        for group in bytes.chunks_exact(width * run.layout.group_bytes()) {
            let (codes, scales) = group.split_at(group_units * unit_bytes::<S>(BITS));
            let (mut input_sums, mut integers) = ([0; ROWS], sums);
            for row in 0..ROWS {
                input_sums[row] = inputs[row].sums[first + group_units].wrapping_sub(inputs[row].sums[first]);
                integers[row] = [simd.splat(cast(-i32::from(run.offset) * input_sums[row])); MAX_TILE_VECTORS];
            }
            for (index, unit) in (first..).zip(codes.chunks_exact(unit_bytes::<S>(BITS))) {
                fetcher.fetch();
                for step in 0..UNIT_STEPS {
                    let mut levels = [simd.zero(); MAX_TILE_VECTORS];
                    for vector in 0..S::TILE_VECTORS {
                        levels[vector] = decode::<S, BITS>(simd, unit, table, step, vector);
                    }
                    for row in 0..ROWS {
                        let input = simd.splat(inputs[row].codes[index][step]);
                        for vector in 0..S::TILE_VECTORS {
                            integers[row][vector] = simd.dot_u8::<NARROW>(integers[row][vector], levels[vector], input);
                        }
                    }
                }
            }
            let (scales, minima) = cast_slice::<_, f16>(scales).split_at(width);
            for vector in 0..S::TILE_VECTORS {
                let scale = simd.load_f16(&scales[vector * S::LANES..]);
                for row in 0..ROWS {
                    let scale = simd.mul(scale, simd.splat(inputs[row].scales[first]));
                    sums[row][vector] =
                        simd.mul_add(simd.int_to_float(integers[row][vector]), scale, sums[row][vector]);
                }
            }
            if run.layout.has_minima {
                for vector in 0..S::TILE_VECTORS {
                    let minimum = simd.load_f16(&minima[..width][vector * S::LANES..]);
                    for row in 0..ROWS {
                        let input_sum = simd.splat(inputs[row].scales[first] * input_sums[row] as f32);
                        sums[row][vector] = simd.mul_add(minimum, input_sum, sums[row][vector]);
                    }
                }
            }
            first += group_units;
        }
        for row in 0..ROWS {
            for vector in 0..S::TILE_VECTORS {
                simd.store(sums[row][vector], &mut stored[row * width + vector * S::LANES..]);
            }
        }
        self.fetcher = fetcher;
    }
}
