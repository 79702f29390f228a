//! The product of a panel in groups and some rows.
//!
//! Each group is an exact integer sum, which is scaled and added to a float sum, in the order of the groups. The first
//! tile decodes the codes in registers. If more tiles follow, it leaves them its bytes, so all get the same result.

use bytemuck::{cast, cast_slice};
use flowrig_quant::groups::UNIT;
use half::f16;

use super::encode::{InputUnit, input_units};
use super::{LANE_BYTES, Run, UNIT_STEPS};
use crate::linear::Packing;
use crate::linear::encode::Inputs;
use crate::linear::finish::{self, Output};
use crate::linear::product::Tile;
use crate::matrix::padded;
use crate::memory::{CACHE_LINE, prefetch, with_scratch};
use crate::simd::{Simd, vectorized};
use crate::tile::{MAX_TILE_VECTORS, Sums, with_tile_rows};

/// Of one call, which decodes the panel once for all of them.
pub(in crate::linear) const MAX_ROWS: usize = 96;
/// Adding an integer below 2^22 to this float's bits adds it to the float, which saves each sum its conversion.
const ORIGIN: f32 = 1.5 * (1 << 23) as f32;

/// What a tile does with the decoded bytes.
type Role = u8;
const ALONE: Role = 0;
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

/// Asks for the weights that are ahead, an equal share for each unit.
struct Fetcher {
    next: *const u8,
    share: usize,
}

impl Fetcher {
    #[inline(always)]
    fn fetch(&mut self, units: usize) {
        let bytes = units * self.share;
        (0..bytes.div_ceil(CACHE_LINE)).for_each(|line| prefetch(self.next.wrapping_add(line * CACHE_LINE)));
        self.next = self.next.wrapping_add(bytes);
    }
}

pub(in crate::linear) fn run<S: Simd>(simd: S, inputs: &Inputs, whole: &Tile, output: &Output) {
    let tiles = whole.rows.len().div_ceil(S::INT8_TILE_ROWS);
    let words = if tiles > 1 { S::TILE_COLUMNS * padded(whole.linear.inputs) / LANE_BYTES } else { 0 };
    with_scratch(words, |decoded| {
        let (mut rows, mut ahead) = (whole.rows, whole.ahead);
        for left in (1..=tiles).rev() {
            let is_first = left == tiles && tiles > 1;
            let own = rows.split_off(..if is_first { S::INT8_TILE_ROWS } else { rows.len() / left });
            let tile = &Tile {
                rows: own.expect("there are rows"),
                ahead: ahead.split_off(..ahead.len() / left).expect("it is a share"),
                ..*whole
            };
            finish::fetch::<S>(tile, output);
            with_tile_rows!(tile.rows.len(), S::INT8_TILE_ROWS, |ROWS| {
                let sums = if const { ROWS == S::INT8_TILE_ROWS } && is_first {
                    vectorized!(simd, multiply::<S, ROWS, FIRST>(simd, inputs, tile, decoded))
                } else if tiles > 1 {
                    vectorized!(simd, multiply::<S, ROWS, LATER>(simd, inputs, tile, decoded))
                } else {
                    vectorized!(simd, multiply::<S, ROWS, ALONE>(simd, inputs, tile, decoded))
                };
                finish::run(simd, &sums, inputs, tile, output)
            });
        }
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

/// What is left of a tile's inner dimension.
struct Walk<'a, S: Simd, const ROWS: usize> {
    simd: S,
    inputs: [&'a [InputUnit]; ROWS],
    first_unit: usize,
    panel: &'a [u8],
    decoded: &'a mut [f32],
    fetcher: Fetcher,
}

#[inline(always)]
fn multiply<S: Simd, const ROWS: usize, const ROLE: Role>(
    simd: S,
    inputs: &Inputs,
    tile: &Tile,
    decoded: &mut [f32],
) -> Sums<S, ROWS> {
    let Packing::Groups(groups) = &tile.linear.packing else { unreachable!("the layers of a product are alike") };
    let units = padded(tile.linear.inputs) / UNIT;
    let fetcher = Fetcher { next: tile.ahead.as_ptr(), share: tile.ahead.len().div_ceil(units) };
    let panel = tile.linear.panel(tile.panel);
    let mut walk = Walk { simd, inputs: [&[]; ROWS], first_unit: 0, panel, decoded, fetcher };
    for (row, words) in inputs.rows::<ROWS>(tile.rows).into_iter().enumerate() {
        walk.inputs[row] = input_units(words, units);
    }
    let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; ROWS];
    for run in groups.panels[tile.panel].runs.iter() {
        match (ROLE, const { S::HAS_NARROW_DOT } && run.is_narrow) {
            (LATER, true) => walk.add::<8, true, ROLE>(run, &mut sums),
            (LATER, false) => walk.add::<8, false, ROLE>(run, &mut sums),
            (_, true) => with_bits!(run.layout.codes, |BITS| walk.add::<BITS, true, ROLE>(run, &mut sums)),
            (_, false) => with_bits!(run.layout.codes, |BITS| walk.add::<BITS, false, ROLE>(run, &mut sums)),
        }
    }
    let scales = &tile.linear.scales[tile.panel * S::TILE_COLUMNS..][..S::TILE_COLUMNS];
    for row in 0..ROWS {
        for vector in 0..S::TILE_VECTORS {
            sums[row][vector] = simd.mul(sums[row][vector], simd.load(&scales[vector * S::LANES..]));
        }
    }
    sums
}

impl<S: Simd, const ROWS: usize> Walk<'_, S, ROWS> {
    #[inline(always)]
    fn add<const BITS: usize, const NARROW: bool, const ROLE: Role>(&mut self, run: &Run, sums: &mut Sums<S, ROWS>) {
        let (simd, width, units) = (self.simd, S::TILE_COLUMNS, run.group_units());
        let (table, code_bytes) = (simd.load_table(&run.table), units * unit_bytes::<S>(run.layout.codes.bits()));
        let (group_bytes, end) = (width * run.layout.group_bytes(), self.first_unit + run.units);
        while self.first_unit < end {
            let first = self.first_unit;
            self.first_unit += units;
            assert!(first < self.first_unit && self.first_unit < self.inputs[0].len());
            let (codes, scales) = self.panel.split_off(..group_bytes).expect("the panel holds it").split_at(code_bytes);
            let words = if ROLE == ALONE { 0 } else { units * UNIT_STEPS * width };
            let decoded = self.decoded.split_off_mut(..words).expect("there is room for the panel");
            let (mut input_sums, mut integers) = ([0; ROWS], [[simd.zero(); MAX_TILE_VECTORS]; ROWS]);
            for row in 0..ROWS {
                input_sums[row] = self.inputs[row][first + units].before.wrapping_sub(self.inputs[row][first].before);
                let start = cast::<_, i32>(ORIGIN) - i32::from(run.offset) * input_sums[row];
                integers[row] = [simd.splat(cast(start)); MAX_TILE_VECTORS];
            }
            if ROLE == LATER {
                self.fetcher.fetch(units);
            }
            for index in 0..units {
                if ROLE != LATER {
                    self.fetcher.fetch(1);
                }
                let decoded = match ROLE {
                    ALONE => &mut [],
                    _ => &mut decoded[index * UNIT_STEPS * width..][..UNIT_STEPS * width],
                };
                for step in 0..UNIT_STEPS {
                    let mut levels = [simd.zero(); MAX_TILE_VECTORS];
                    for vector in 0..S::TILE_VECTORS {
                        levels[vector] = if ROLE == LATER {
                            simd.load(&decoded[step * width + vector * S::LANES..])
                        } else {
                            let unit = &codes[index * unit_bytes::<S>(BITS)..][..unit_bytes::<S>(BITS)];
                            decode::<S, BITS>(simd, unit, table, step, vector)
                        };
                        if ROLE == FIRST {
                            simd.store(levels[vector], &mut decoded[step * width + vector * S::LANES..]);
                        }
                    }
                    for row in 0..ROWS {
                        let input = simd.splat(self.inputs[row][first + index].codes[step]);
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
                    let product = simd.scale_difference(integers[row][vector], ORIGIN, scale);
                    let input_scale = simd.splat(self.inputs[row][first].scale);
                    sums[row][vector] = simd.mul_add(product, input_scale, sums[row][vector]);
                }
            }
            if run.layout.has_minima {
                for vector in 0..S::TILE_VECTORS {
                    let minimum = simd.load_f16(&minima[..width][vector * S::LANES..]);
                    for row in 0..ROWS {
                        let input_sum = simd.splat(self.inputs[row][first].scale * input_sums[row] as f32);
                        sums[row][vector] = simd.mul_add(minimum, input_sum, sums[row][vector]);
                    }
                }
            }
        }
    }
}
