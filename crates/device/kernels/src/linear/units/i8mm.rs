//! Linear layers on Arm's i8mm.

use bytemuck::cast_slice;

use super::{MicroKernel, RowCounts, UnitProduct};
use crate::i8mm::{I8mm, MAX_ROWS, STEP_BYTES, pairs, with_pairs};
use crate::linear::finish;
use crate::linear::groups::{self, Groups};
use crate::linear::product::Tile;
use crate::simd::{Neon, vectorized};

impl MicroKernel for I8mm {
    // NEON's int8 kernel cannot read this packing. An odd row takes as many instructions here as it would there.
    const ROWS: RowCounts = RowCounts { tile: MAX_ROWS, min_for_int8: 1, min_for_groups: 5 };

    fn multiply(self, &UnitProduct { inputs, output, .. }: &UnitProduct, whole: &Tile) {
        let panel = cast_slice(whole.linear.panel(whole.panel));
        // Full tiles come first, since an even split could give each tile an odd row.
        for tile in whole.chunks(MAX_ROWS) {
            finish::fetch::<Neon>(&tile, output);
            with_pairs!(tile.rows.len(), |PAIRS| {
                let rows = pairs::<PAIRS>(tile.rows.len(), |row| inputs.rows::<1>(&tile.rows[row..])[0]);
                let sums = vectorized!(self, {
                    self.sums::<PAIRS, false>(rows, 0, panel, tile.fetcher(panel.len() / STEP_BYTES, STEP_BYTES))
                });
                finish::run(self.vectors, &sums.as_flattened()[..tile.rows.len()], inputs, &tile, output);
            });
        }
    }

    fn multiply_groups(self, product: &UnitProduct, groups: &Groups, _: usize, whole: &Tile) {
        for tile in whole.split(groups::MAX_ROWS) {
            groups::i8mm::run(self, groups, product.inputs, &tile, product.output);
        }
    }
}
