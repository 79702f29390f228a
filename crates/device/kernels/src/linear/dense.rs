//! Splits a dense linear layer into tasks for the pool. A task is one *panel* of weights and some *tiles* of input
//! rows. A tile is the few rows and outputs whose sums fit in registers, and a panel is the packed weights of those
//! outputs.

use std::ops::Range;

use super::encode::Input;
use super::product::{Tile, TileRow};
use super::{Linear, Store};
use crate::tile::even_part;
use crate::{Kernels, Matrix, Norm};

/// Input rows go through the layer in bands, each of which meets every panel before the next starts. A band may take
/// this many eighths of the L2 cache, which leaves room for two panels and the output.
const BAND_EIGHTHS: usize = 3;
/// Each thread gets about this many tasks. Smaller ones would shorten the wait for the last task, but taking a task is
/// an atomic operation, which stalls until earlier stores are done.
const TASKS_PER_THREAD: usize = 48;

impl Kernels {
    /// Applies `norm`, if any, and then `linear` to each of `rows`, and stores the result in the same row of `output`.
    pub fn project(
        &mut self,
        input: &Matrix,
        rows: Range<usize>,
        norm: Option<&Norm>,
        linear: &Linear,
        output: &mut Matrix,
        store: Store,
    ) {
        let input = Input { matrix: input, rows: rows.clone(), norm };
        let rows = Vec::from_iter(rows.map(|row| TileRow::new(row, row, 1.0)));
        let band_bytes = (self.cache_bytes * BAND_EIGHTHS).div_ceil(8);
        self.with_product(&input, linear, output, store, &|pool, product| {
            let bands = product.input_bytes.div_ceil(band_bytes).min(rows.len());
            let panels = linear.panel_count;
            let tiles = rows.len().div_ceil(bands * product.max_rows);
            let task_tiles = (bands * panels * tiles / pool.threads() / TASKS_PER_THREAD).max(1);
            let parts = tiles.div_ceil(task_tiles);
            // Tasks are ordered by NUMA node, band, panel and part, so threads start on weights in their own node.
            let stripe_panels = panels.div_ceil(pool.nodes().len().max(1));
            pool.run(bands * panels * parts, &|task| {
                let (first, part) = (task / parts / (bands * stripe_panels) * stripe_panels, task % parts);
                let (index, width) = (task / parts - first * bands, stripe_panels.min(panels - first));
                let (band, panel) = (index / width, first + index % width);
                let Range { start, end } = even_part(tiles, parts, part);
                let boundary = |tile: usize| rows.len() * (band * tiles + tile) / (bands * tiles);
                let (rows, next) = (&rows[boundary(start)..boundary(end)], linear.panel(panel + 1));
                let ahead = &next[next.len() * start / tiles..next.len() * end / tiles];
                // SAFETY: Each task has its own pair of a panel and a range of rows, so no two write the same outputs.
                unsafe { product.multiply(&Tile { linear, panel, rows, ahead }) };
            });
        });
    }
}
