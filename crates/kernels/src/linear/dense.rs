//! One linear layer for a range of rows. One task is one register tile.

use std::ops::Range;

use super::encode::Input;
use super::product::{Ahead, Tile, TileRow};
use super::{Linear, Store};
use crate::tile::{MAX_TILE_ROWS, even_part};
use crate::{Kernels, Matrix, Norm};

/// A band of input rows meets every panel before the next band starts, so it should stay in the second-level cache.
const BAND_BYTES: usize = 384 << 10;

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
        self.with_product(&input, linear, output, store, &|pool, product| {
            let (bands, panels) = (product.input_bytes.div_ceil(BAND_BYTES), linear.panel_count);
            let parts = rows.len().div_ceil(bands * product.max_rows);
            pool.run(bands * panels * parts, &|task| {
                let (band, panel, part) = (task / parts / panels, task / parts % panels, task % parts);
                let Range { start, end } = even_part(rows.len(), bands * parts, band * parts + part);
                let row = |index| TileRow::new(rows.start + start + index, rows.start + start + index, 1.0);
                let tile_rows: [_; MAX_TILE_ROWS] = std::array::from_fn(row);
                let ahead = Ahead { panel: linear.panel(panel + 1), parts, part };
                // SAFETY: no two tasks have a row and a panel in common.
                unsafe { product.multiply(&Tile { linear, panel, rows: &tile_rows[..end - start], ahead }) };
            });
        });
    }
}
