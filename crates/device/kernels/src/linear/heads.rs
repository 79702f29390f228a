//! Multiplies each head of a row by a matrix of its own, as latent attention does before and after it attends.
//!
//! The matrices are packed as one float layer, in which each head's weight rows are padded to whole *panels*: the
//! packed weights of one register tile's outputs. A task is one head and a band of rows.

use std::io;
use std::ops::Range;

use bytemuck::cast_slice;
use flowrig_quant::{FloatFormat, WeightFormat};

use super::{Linear, LinearSource};
use crate::format::{FloatOperand, Operand, with_float_operand};
use crate::isa::with_simd;
use crate::matrix::{padded, row_stride};
use crate::memory::{CACHE_LINE, prefetch, with_scratch};
use crate::pool::Pool;
use crate::simd::{Simd, vectorized};
use crate::tile::{self, MAX_TILE_VECTORS, Operands, with_tile_rows};
use crate::{Kernels, Matrix};

/// A task takes at most this many rows, whose inputs then stay in the L2 cache beside a head's weights.
const BAND_ROWS: usize = 48;

/// One matrix for each head, packed for one instruction set.
pub struct HeadLinears {
    packed: Linear,
    format: FloatFormat,
    heads: usize,
    /// The number of outputs of one head.
    outputs: usize,
}

/// The arguments of [`Kernels::project_heads`].
struct Projection<'a> {
    input: &'a Matrix,
    rows: Range<usize>,
    passed: usize,
    linears: &'a HeadLinears,
}

impl Kernels {
    /// Packs a layer whose weight rows are those of one head after those of the other. It has no bias or activation.
    pub fn pack_heads(&mut self, source: &LinearSource, heads: usize, format: FloatFormat) -> io::Result<HeadLinears> {
        let outputs = source.outputs / heads;
        let stride = padded(outputs);
        // A panel never reaches over two heads.
        let read_rows = |rows: Range<usize>, values: &mut [f32]| {
            let first = rows.start / stride * outputs + (rows.start % stride).min(outputs);
            let len = outputs.saturating_sub(rows.start % stride).min(rows.len());
            let (real, padding) = values.split_at_mut(len * source.inputs);
            padding.fill(0.0);
            if len > 0 { (source.read_rows)(first..first + len, real) } else { Ok(()) }
        };
        let whole = LinearSource { outputs: heads * stride, read_rows: &read_rows, ..*source };
        Ok(HeadLinears { packed: self.pack(&whole, WeightFormat::Float(format))?, format, heads, outputs })
    }

    /// Copies the first `passed` channels of each head of `input`, and appends the product of its other channels.
    pub fn project_heads(
        &mut self,
        input: &Matrix,
        rows: Range<usize>,
        passed: usize,
        linears: &HeadLinears,
        output: &mut Matrix,
    ) {
        fn of_format<S: Simd>(simd: S, pool: &mut Pool, projection: &Projection, output: &mut Matrix) {
            with_float_operand!(projection.linears.format, run::<S, _>(simd, pool, projection, output));
        }
        assert_eq!(output.columns(), linears.heads * (passed + linears.outputs));
        let projection = Projection { input, rows, passed, linears };
        with_simd!(linears.packed.isa, |simd| of_format(simd, &mut self.pool, &projection, output));
    }
}

fn run<S: Simd, F: FloatOperand>(simd: S, pool: &mut Pool, projection: &Projection, output: &mut Matrix) {
    let &Projection { input, ref rows, passed, linears: &HeadLinears { ref packed, heads, outputs, .. } } = projection;
    let len = padded(packed.inputs);
    let stride = row_stride(len / F::Input::GROUP);
    let bands = rows.len().div_ceil(BAND_ROWS);
    let output = output.share();
    pool.run(heads * bands, &|task| {
        let head = task / bands;
        let band = tile::even_part(rows.len(), bands, task % bands);
        let first_row = rows.start + band.start;
        // SAFETY: Each pair of a row and a head belongs to one task, which drops a slice before it takes the next.
        let results = |row: usize| unsafe { output.part(first_row + row, head * (passed + outputs), passed + outputs) };
        with_scratch(band.len() * stride, |encoded| {
            vectorized!(simd, {
                for (row, words) in encoded.chunks_exact_mut(stride).enumerate() {
                    let channels = &input.row(first_row + row)[head * (passed + packed.inputs)..];
                    let (kept, values) = channels[..passed + packed.inputs].split_at(passed);
                    results(row)[..passed].copy_from_slice(kept);
                    for at in (0..len).step_by(S::LANES) {
                        F::Input::store_input(simd, simd.load_part(&values[at.min(values.len())..]), words, at);
                    }
                }
            });
            for column in (0..outputs).step_by(S::TILE_COLUMNS) {
                let panel = (head * padded(outputs) + column) / S::TILE_COLUMNS;
                for row in (0..band.len()).step_by(S::FLOAT_TILE_ROWS) {
                    with_tile_rows!((band.len() - row).min(S::FLOAT_TILE_ROWS), S::FLOAT_TILE_ROWS, |ROWS| {
                        let sums = vectorized!(
                            simd,
                            multiply::<S, F, ROWS>(simd, &encoded[row * stride..], stride, packed, panel)
                        );
                        vectorized!(simd, {
                            for (row, sums) in (row..).zip(sums) {
                                let parts = results(row)[passed + column..].chunks_mut(S::LANES);
                                for (values, &sum) in parts.zip(&sums[..S::TILE_VECTORS]) {
                                    simd.store_part(sum, values);
                                }
                            }
                        });
                    });
                }
            }
        });
    });
}

/// Multiplies some encoded rows by a panel, and meanwhile prefetches the next panel.
#[inline(always)]
fn multiply<S: Simd, F: Operand, const ROWS: usize>(
    simd: S,
    encoded: &[f32],
    stride: usize,
    packed: &Linear,
    panel: usize,
) -> tile::Sums<S, ROWS> {
    let steps = padded(packed.inputs) / F::GROUP;
    let step_bytes = S::TILE_COLUMNS * F::GROUP * size_of::<F::Element>();
    let operands =
        Operands::<F, ROWS>::of_panel::<S>(tile::strided(encoded, stride), cast_slice(packed.panel(panel)), steps);
    let mut ahead = packed.panel(panel + 1).as_ptr();
    let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; ROWS];
    tile::multiply(simd, &mut sums, S::TILE_VECTORS, operands, || {
        (0..step_bytes).step_by(CACHE_LINE).for_each(|offset| prefetch(ahead.wrapping_add(offset)));
        ahead = ahead.wrapping_add(step_bytes);
    });
    sums
}
