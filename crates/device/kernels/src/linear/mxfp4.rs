//! Linear layers whose weights stay in [`flowrig_quant::mxfp4`]. A tile widens 32 inputs' weights at a time to `f32`.
//! That is slow, and serves only those who ask for `f32`. Otherwise MXFP4 is one of the layouts of [`super::groups`].
//!
//! A *panel* is the packed weights of one register tile's outputs, which are its *columns*. For every 32 inputs, it
//! holds four sets of one 32-bit lane for each column, with eight codes to a lane, and then each column's exponent.

use std::io;

use bytemuck::cast_slice;
use flowrig_quant::mxfp4::{BLOCK_BYTES, BLOCK_LEN, CODE_BYTES};

use super::encode::Inputs;
use super::finish::{self, Output};
use super::product::Tile;
use super::{Linear, LinearSource, Packing};
use crate::Kernels;
use crate::format::F32;
use crate::matrix::padded;
use crate::memory::with_scratch;
use crate::simd::{MAX_LANES, Simd, vectorized};
use crate::tile::{self, MAX_TILE_VECTORS, Operands, Sums, with_tile_rows};

const LANE_BYTES: usize = 4;
const LANE_CODES: usize = 2 * LANE_BYTES;

impl Kernels {
    /// Packs MXFP4 weights. The source gives each weight row as the bytes of whole stored blocks.
    pub fn pack_mxfp4(&mut self, source: &LinearSource<u8>) -> io::Result<Linear> {
        assert!(source.inputs.is_multiple_of(BLOCK_LEN));
        let bytes = source.packed_columns() * padded(source.inputs) / BLOCK_LEN * BLOCK_BYTES;
        let width = self.isa.tile_columns();
        let mut linear = self.empty_linear(source, Packing::Mxfp4, bytes)?;
        let (row_bytes, panel_bytes) = (source.inputs / BLOCK_LEN * BLOCK_BYTES, linear.panel_bytes);
        let mut panels: Vec<_> = linear.panels.as_mut_slice::<u8>().chunks_exact_mut(panel_bytes).collect();
        self.pool.try_for_each(&mut panels, |index, panel| {
            with_scratch((width * row_bytes).div_ceil(4), |memory| {
                source.read_panel(width, index, row_bytes, bytemuck::cast_slice_mut(memory), |column, row| {
                    for (packed, block) in panel.chunks_exact_mut(width * BLOCK_BYTES).zip(row.chunks(BLOCK_BYTES)) {
                        let (codes, exponents) = packed.split_at_mut(width * CODE_BYTES);
                        exponents[column] = block[0];
                        for (step, lane) in
                            codes.chunks_exact_mut(width * LANE_BYTES).zip(block[1..].chunks(LANE_BYTES))
                        {
                            step[column * LANE_BYTES..][..LANE_BYTES].copy_from_slice(lane);
                        }
                    }
                })
            })
        })?;
        Ok(linear)
    }
}

#[repr(align(64))]
struct Widened([f32; BLOCK_LEN * MAX_TILE_VECTORS * MAX_LANES]);

/// Multiplies the rows of `tile`, and stores the results.
pub(super) fn run<S: Simd>(simd: S, inputs: &Inputs, tile: &Tile, output: &Output) {
    for tile in tile.split(S::FLOAT_TILE_ROWS) {
        finish::fetch::<S>(&tile, output);
        with_tile_rows!(tile.rows.len(), S::FLOAT_TILE_ROWS, |ROWS| {
            let sums = vectorized!(simd, multiply::<S, ROWS>(simd, inputs, &tile));
            finish::run(simd, &sums, inputs, &tile, output)
        });
    }
}

#[inline(always)]
fn multiply<S: Simd, const ROWS: usize>(simd: S, inputs: &Inputs, tile: &Tile) -> Sums<S, ROWS> {
    let (width, mut rows) = (S::TILE_COLUMNS, inputs.rows(tile.rows));
    let mut fetch = tile.fetcher(padded(tile.linear.inputs) / BLOCK_LEN, width * BLOCK_BYTES);
    let (mut sums, mut widened) = ([[simd.zero(); MAX_TILE_VECTORS]; ROWS], Widened([0.0; _]));
    for block in tile.linear.panel(tile.panel).chunks_exact(width * BLOCK_BYTES) {
        fetch();
        let (codes, exponents) = block.split_at(width * CODE_BYTES);
        for column in (0..width).step_by(S::LANES) {
            let scales = simd.bits_to_exponent(simd.load_u8(&exponents[column..]));
            for step in 0..BLOCK_LEN / LANE_CODES {
                let mut lanes = simd.load_i8_quads(cast_slice(&codes[(step * width + column) * LANE_BYTES..]));
                for input in step * LANE_CODES..(step + 1) * LANE_CODES {
                    simd.store(simd.mul(simd.widen_fp4(lanes), scales), &mut widened.0[input * width + column..]);
                    lanes = simd.drop_nibble(lanes);
                }
            }
        }
        let operands = Operands::<F32, ROWS>::of_panel::<S>(rows, &widened.0, BLOCK_LEN);
        tile::multiply(simd, &mut sums, S::TILE_VECTORS, operands, || ());
        rows.iter_mut().for_each(|row| *row = &row[BLOCK_LEN..]);
    }
    sums
}
