//! The tiles that a matrix product is cut into. All give the same bits, so the choice among them is only about speed.
//!
//! The tiles for cooperative matrices are sized for an H100. Its products are bound by the latency of memory: a slice
//! of the inner dimension takes nearly a microsecond even without its multiplications, and fetching two slices ahead is
//! slower.

use serde::Serialize;

use crate::features::{Cooperative, Features, MAX_SUBGROUPS};

/// The part of a product's output that one workgroup computes, and how it goes about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Tile {
    pub rows: usize,
    pub columns: usize,
    /// How many inputs of each row are in workgroup memory at once. A small tile needs more, to keep the memory busy.
    pub depth: usize,
    /// All of these threads fetch, but not all need to multiply.
    pub threads: usize,
    /// The units that multiply form a grid of this size. A unit is a subgroup with cooperative matrices, or else a
    /// thread.
    pub unit_rows: usize,
    pub unit_columns: usize,
    /// Whether the weights go straight from memory to the threads that multiply, which suits few rows.
    pub streams: bool,
}

/// A tile is too large if it leaves fewer workgroups than a large GPU has multiprocessors.
const ENOUGH_WORKGROUPS: usize = 120;

impl Tile {
    pub const fn new(
        [rows, columns, depth]: [usize; 3],
        threads: usize,
        [unit_rows, unit_columns]: [usize; 2],
    ) -> Self {
        Self { rows, columns, depth, threads, unit_rows, unit_columns, streams: false }
    }

    /// Returns a tile that streams, in which each thread takes 32 inputs of two columns. It adds in another order than
    /// cooperative matrices do, so it is used only without them.
    pub const fn streaming([rows, columns, depth]: [usize; 3]) -> Self {
        Self { streams: true, ..Self::new([rows, columns, depth], columns / 2 * depth / 32, [0, 0]) }
    }

    /// Returns the tiles for a set of features, from the smallest to the largest.
    pub fn all(features: Features) -> Vec<Self> {
        let Some(Cooperative { side, subgroup_size, .. }) = features.cooperative else {
            return vec![
                Self::streaming([1, 16, 1024]),
                Self::streaming([8, 16, 1024]),
                Self::new([32, 32, 64], 128, [8, 16]),
                Self::new([64, 64, if features.f16 { 64 } else { 32 }], 256, [16, 16]),
            ];
        };
        // These sizes count matrices and subgroups.
        let tile = |[rows, columns, depth]: [usize; 3], subgroups: usize, units| {
            Self::new([rows * side, columns * side, depth * side], subgroups * subgroup_size, units)
        };
        vec![
            tile([1, 1, 16], 4, [1, 1]),
            tile([2, 2, 16], MAX_SUBGROUPS, [2, 2]),
            tile([4, 4, 8], MAX_SUBGROUPS, [2, 4]),
            tile([8, 8, 4], MAX_SUBGROUPS, [2, 4]),
        ]
    }

    pub(crate) fn workgroups(self, rows: usize, columns: usize) -> [usize; 3] {
        [rows.div_ceil(self.rows), columns.div_ceil(self.columns), 1]
    }

    /// Returns the largest tile that is more than half full and keeps the GPU busy, or else the smallest.
    pub(crate) fn choose(tiles: &[Self], rows: usize, columns: usize) -> Self {
        let suits = |tile: &&Self| {
            // A tile that streams wastes no work on missing rows.
            let is_filled = if tile.streams { rows > 1 } else { 2 * rows > tile.rows };
            is_filled && tile.workgroups(rows, columns).iter().product::<usize>() >= ENOUGH_WORKGROUPS
        };
        *tiles.iter().rfind(suits).unwrap_or(&tiles[0])
    }
}
