//! The shapes that a product is cut into. All give the same bits, so the choice is only about speed.

use serde::Serialize;

use crate::Cooperative;

/// One workgroup's share of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Tile {
    pub rows: usize,
    pub columns: usize,
    /// How much of the inner dimension is in workgroup memory at once. A small tile needs more, to keep memory busy.
    pub depth: usize,
    /// All fetch. The units that multiply may be fewer.
    pub threads: usize,
    pub unit_rows: usize,
    pub unit_columns: usize,
}

/// A tile is too large if it leaves fewer workgroups than a large GPU has multiprocessors.
const ENOUGH_WORKGROUPS: usize = 120;

impl Tile {
    pub const fn new(
        [rows, columns, depth]: [usize; 3],
        threads: usize,
        [unit_rows, unit_columns]: [usize; 2],
    ) -> Self {
        Self { rows, columns, depth, threads, unit_rows, unit_columns }
    }

    /// Smallest first.
    pub fn all(cooperative: Option<Cooperative>) -> Vec<Self> {
        let Some(Cooperative { side, subgroup_size }) = cooperative else {
            return vec![
                Self::new([8, 16, 256], 128, [8, 8]),
                Self::new([32, 32, 64], 128, [8, 16]),
                Self::new([64, 64, 32], 256, [16, 16]),
            ];
        };
        // In matrices and subgroups.
        let tile = |[rows, columns, depth]: [usize; 3], subgroups: usize, units| {
            Self::new([rows * side, columns * side, depth * side], subgroups * subgroup_size, units)
        };
        vec![
            tile([1, 1, 16], 4, [1, 1]),
            tile([2, 2, 16], 8, [2, 2]),
            tile([4, 4, 8], 8, [2, 4]),
            tile([8, 8, 4], 8, [2, 4]),
        ]
    }

    pub(crate) fn workgroups(self, rows: usize, columns: usize) -> [usize; 3] {
        [rows.div_ceil(self.rows), columns.div_ceil(self.columns), 1]
    }

    pub(crate) fn choose(tiles: &[Self], rows: usize, columns: usize) -> Self {
        let suits = |tile: &&Self| {
            2 * rows > tile.rows && tile.workgroups(rows, columns).iter().product::<usize>() >= ENOUGH_WORKGROUPS
        };
        *tiles.iter().rfind(suits).unwrap_or(&tiles[0])
    }
}
