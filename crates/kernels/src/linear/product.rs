//! The product of encoded rows and packed weights. One task is one register tile.

use std::ops::Range;

use bytemuck::{cast, cast_slice};

use super::encode::Inputs;
use super::{Linear, Projection, Store};
use crate::Matrix;
use crate::format::Operand;
use crate::matrix::{SharedMatrix, padded};
use crate::memory::{CACHE_LINE, prefetch};
use crate::pool::Pool;
use crate::simd::{Simd, math, vectorized};
use crate::tile::{self, MAX_TILE_VECTORS, Operands, Sums, even_part, with_tile_rows};

/// A band of input rows meets every panel before the next band starts, so it should stay in the second-level cache.
const BAND_BYTES: usize = 384 << 10;

const fn max_tile_rows<S: Simd, F: Operand>() -> usize {
    if F::INTEGER { S::INT8_TILE_ROWS } else { S::FLOAT_TILE_ROWS }
}

struct Product<'a> {
    linear: &'a Linear,
    inputs: Inputs<'a>,
    output: SharedMatrix<'a>,
    first_output_row: usize,
    store: Store,
    tiles_per_band: usize,
}

struct Tile {
    rows: Range<usize>,
    panel: usize,
    index_in_band: usize,
}

pub(super) fn run<S: Simd, F: Operand>(
    simd: S,
    pool: &mut Pool,
    Projection { rows, linear, store, .. }: &Projection,
    inputs: Inputs,
    output: &mut Matrix,
) {
    let panels = linear.packed_columns() / S::TILE_COLUMNS;
    let bands = size_of_val(inputs.words).div_ceil(BAND_BYTES);
    let tiles_per_band = rows.len().div_ceil(bands * max_tile_rows::<S, F>());
    let product =
        Product { linear, inputs, output: output.share(), first_output_row: rows.start, store: *store, tiles_per_band };
    pool.run(bands * panels * tiles_per_band, &|task| {
        let (band, panel, index_in_band) =
            (task / tiles_per_band / panels, task / tiles_per_band % panels, task % tiles_per_band);
        let rows = even_part(rows.len(), bands * tiles_per_band, band * tiles_per_band + index_in_band);
        if !rows.is_empty() {
            let tile = Tile { rows, panel, index_in_band };
            with_tile_rows!(tile.rows.len(), max_tile_rows::<S, F>(), |ROWS| {
                vectorized!(simd, product.run_tile::<S, F, ROWS>(simd, &tile))
            });
        }
    });
}

impl Product<'_> {
    #[inline(always)]
    fn run_tile<S: Simd, F: Operand, const ROWS: usize>(&self, simd: S, tile: &Tile) {
        let steps = padded(self.linear.inputs) / F::GROUP;
        let step_len = S::TILE_COLUMNS * F::GROUP;
        let panel = &self.linear.panels.as_slice::<F::Element>()[tile.panel * steps * step_len..][..steps * step_len];
        let mut stationary = [panel; MAX_TILE_VECTORS];
        for vector in 0..S::TILE_VECTORS {
            stationary[vector] = &panel[vector * S::LANES * F::GROUP..];
        }
        let operands = Operands::<F> {
            inputs: &self.inputs.words[tile.rows.start * self.inputs.stride..],
            input_stride: self.inputs.stride,
            stationary,
            stationary_stride: step_len,
            steps,
        };

        let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; ROWS];
        if F::INTEGER {
            let column_starts: &[f32] =
                cast_slice(&self.linear.starts[tile.panel * S::TILE_COLUMNS..][..S::TILE_COLUMNS]);
            for (sums, row) in sums.iter_mut().zip(&self.inputs.scales[tile.rows.start..][..ROWS]) {
                let row_start = simd.splat(cast(row.surplus.wrapping_neg()));
                for vector in 0..S::TILE_VECTORS {
                    sums[vector] = simd.add_int(row_start, simd.load(&column_starts[vector * S::LANES..]));
                }
            }
        }

        // The tiles of a panel each fetch their share of the next, which hides memory time behind the arithmetic.
        let step_bytes = step_len * size_of::<F::Element>();
        let advance = step_bytes.div_ceil(self.tiles_per_band);
        let mut ahead = panel.as_ptr_range().end.wrapping_byte_add(tile.index_in_band * advance * steps);
        tile::multiply(
            simd,
            &mut sums,
            S::TILE_VECTORS,
            operands,
            #[inline(always)]
            || {
                prefetch(ahead);
                for line in 1..step_bytes / CACHE_LINE {
                    if line * CACHE_LINE < advance {
                        prefetch(ahead.wrapping_byte_add(line * CACHE_LINE));
                    }
                }
                ahead = ahead.wrapping_byte_add(advance);
            },
        );
        self.finish::<S, F, ROWS>(simd, tile, sums);
    }

    /// Scales, adds the bias, gates and stores.
    #[inline(always)]
    fn finish<S: Simd, F: Operand, const ROWS: usize>(&self, simd: S, tile: &Tile, mut sums: Sums<S, ROWS>) {
        let first_column = tile.panel * S::TILE_COLUMNS;
        if F::INTEGER {
            let column_scales = &self.linear.scales[first_column..][..S::TILE_COLUMNS];
            let row_scales = &self.inputs.scales[tile.rows.start..][..ROWS];
            for row in 0..ROWS {
                for vector in 0..S::TILE_VECTORS {
                    let scale =
                        simd.mul(simd.splat(row_scales[row].scale), simd.load(&column_scales[vector * S::LANES..]));
                    sums[row][vector] = simd.mul(simd.int_to_float(sums[row][vector]), scale);
                }
            }
        }
        if let Some(bias) = &self.linear.bias {
            let bias = &bias[first_column..][..S::TILE_COLUMNS];
            for row in 0..ROWS {
                for vector in 0..S::TILE_VECTORS {
                    sums[row][vector] = simd.add(sums[row][vector], simd.load(&bias[vector * S::LANES..]));
                }
            }
        }
        if self.linear.gated {
            let half = S::TILE_VECTORS / 2;
            for row in 0..ROWS {
                for vector in 0..half {
                    sums[row][vector] = simd.mul(math::silu(simd, sums[row][vector]), sums[row][half + vector]);
                }
            }
            self.write(simd, tile, half, sums);
        } else {
            self.write(simd, tile, S::TILE_VECTORS, sums);
        }
    }

    #[inline(always)]
    fn write<S: Simd, const ROWS: usize>(&self, simd: S, tile: &Tile, vectors: usize, sums: Sums<S, ROWS>) {
        let (first_row, width) = (self.first_output_row + tile.rows.start, vectors * S::LANES);
        for row in 0..ROWS {
            // SAFETY: no two tiles have a row and a panel in common.
            let output = unsafe { self.output.part(first_row + row, tile.panel * width, width) };
            for vector in 0..vectors {
                let output = &mut output[vector * S::LANES..];
                match self.store {
                    Store::Overwrite => simd.store(sums[row][vector], output),
                    Store::Add => simd.store(simd.add(simd.load(output), sums[row][vector]), output),
                }
            }
        }
    }
}
