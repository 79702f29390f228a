//! Int8 linear layers on Arm's i8mm.

use bytemuck::cast_slice;

use super::MicroKernel;
use crate::i8mm::{I8mm, MAX_ROWS, STEP_BYTES};
use crate::linear::encode::Inputs;
use crate::linear::finish::{self, Output};
use crate::linear::product::Tile;
use crate::simd::Neon;
use crate::unit::UnitFormat;

impl MicroKernel for I8mm {
    const TILE_ROWS: usize = MAX_ROWS;

    fn multiplier(self, _: UnitFormat, inputs: &Inputs, output: &Output) -> impl Fn(&Tile) + Sync {
        move |whole| {
            // Full tiles come first, since an even split could give each tile an odd row.
            for tile in whole.chunks(MAX_ROWS) {
                match tile.rows.len().div_ceil(2) {
                    1 => run::<1>(self, inputs, &tile, output),
                    2 => run::<2>(self, inputs, &tile, output),
                    _ => run::<3>(self, inputs, &tile, output),
                }
            }
        }
    }
}

/// An odd row is paired with itself. It then takes as many instructions as it would with `SDOT`.
fn run<const PAIRS: usize>(unit: I8mm, inputs: &Inputs, tile: &Tile, output: &Output) {
    finish::fetch::<Neon>(tile, output);
    let codes = |row: usize| cast_slice(inputs.rows::<1>(&tile.rows[row.min(tile.rows.len() - 1)..])[0]);
    let pairs = std::array::from_fn(|pair| [codes(2 * pair), codes(2 * pair + 1)]);
    let panel = tile.linear.panel(tile.panel);
    let sums = unit.multiply::<PAIRS>(pairs, cast_slice(panel), tile.fetcher(panel.len() / STEP_BYTES, STEP_BYTES));
    finish::run(unit.vectors, &sums.as_flattened()[..tile.rows.len()], inputs, tile, output);
}
