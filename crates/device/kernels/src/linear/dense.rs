//! One linear layer for a range of rows. One task is some register tiles of one panel.

use std::ops::Range;

use super::encode::Input;
use super::product::{Tile, TileRow};
use super::{Linear, Store};
use crate::tile::even_part;
use crate::{Kernels, Matrix, Norm};

/// A band of input rows meets every panel before the next band starts, so it should stay in the second-level cache,
/// beside two panels and the output. It gets this many eighths.
const BAND_EIGHTHS: usize = 3;
/// Taking a task waits for the last one's stores, and the last task of all keeps other threads waiting.
const TASKS_PER_THREAD: usize = 48;

impl Kernels {
    /// For each of `rows`: normalises the input if there is a norm, applies `linear`, and stores the same row of `output`.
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
            let (bands, panels) = (product.input_bytes.div_ceil(band_bytes).min(rows.len()), linear.panel_count);
            let tiles = rows.len().div_ceil(bands * product.max_rows);
            let task_tiles = (bands * panels * tiles / pool.threads() / TASKS_PER_THREAD).max(1);
            let parts = tiles.div_ceil(task_tiles);
            // Each node's threads begin with all bands of the panels that lie in its memory.
            let stripe_panels = panels.div_ceil(pool.nodes().len().max(1));
            pool.run(bands * panels * parts, &|task| {
                let (first, part) = (task / parts / (bands * stripe_panels) * stripe_panels, task % parts);
                let (index, width) = (task / parts - first * bands, stripe_panels.min(panels - first));
                let (band, panel) = (index / width, first + index % width);
                let Range { start, end } = even_part(tiles, parts, part);
                let boundary = |tile: usize| rows.len() * (band * tiles + tile) / (bands * tiles);
                let (rows, next) = (&rows[boundary(start)..boundary(end)], linear.panel(panel + 1));
                let ahead = &next[next.len() * start / tiles..next.len() * end / tiles];
                // SAFETY: no two tasks have a row and a panel in common.
                unsafe { product.multiply(&Tile { linear, panel, rows, ahead }) };
            });
        });
    }
}
