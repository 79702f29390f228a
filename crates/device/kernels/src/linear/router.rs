//! The linear layer that scores a mixture's experts. It is in `f32`, and has too few outputs to give each core a panel.
//!
//! So its lanes run along the inner dimension, and a *strip* of four weight rows can be a task. Each lane sums its
//! inputs in order, and the lanes are added at the end, whatever the number of rows.

use std::io;
use std::ops::Range;

use flowrig_quant::Activation;

use super::LinearSource;
use crate::isa::with_simd;
use crate::matrix::{padded, row_stride};
use crate::memory::{Region, prefetch, with_scratch};
use crate::simd::{MAX_LANES, Simd, math, vectorized};
use crate::tile::{even_part, strided, with_tile_rows};
use crate::{Kernels, Matrix, Norm};

const STRIP_OUTPUTS: usize = 4;
/// The sums and the inputs of this many rows fit into 16 registers.
const TILE_ROWS: usize = 3;
/// A task's rows share each read of a strip, and have to stay in the L2 cache.
const MAX_TASK_ROWS: usize = 4 * TILE_ROWS;
const PREFETCH_PIECES: usize = 32;

/// The weights of a strip's outputs for some consecutive inputs.
type Piece = [[f32; MAX_LANES]; STRIP_OUTPUTS];

pub struct Router {
    inputs: usize,
    outputs: usize,
    /// The [`Piece`]s of each strip in turn.
    strips: Region,
    bias: Vec<f32>,
}

impl Kernels {
    pub fn pack_router(&mut self, source: &LinearSource) -> io::Result<Router> {
        let &LinearSource { inputs, outputs, activation, read_rows, bias } = source;
        assert_eq!(activation, Activation::None);
        let pieces = padded(inputs) / MAX_LANES;
        let mut strips = self.arena.allocate(outputs.div_ceil(STRIP_OUTPUTS) * pieces * size_of::<Piece>())?;
        let mut weights = vec![0.0; outputs * inputs];
        read_rows(0..outputs, &mut weights)?;
        for (strip, rows) in
            strips.as_mut_slice::<Piece>().chunks_mut(pieces).zip(weights.chunks(STRIP_OUTPUTS * inputs))
        {
            for (output, row) in rows.chunks(inputs).enumerate() {
                for (piece, values) in strip.iter_mut().zip(row.chunks(MAX_LANES)) {
                    piece[output][..values.len()].copy_from_slice(values);
                }
            }
        }
        Ok(Router { inputs, outputs, strips, bias: bias.map_or(vec![0.0; outputs], <[f32]>::to_vec) })
    }

    /// Applies `norm`, if any, and then `router` to each of `rows`, and overwrites the same row of `scores`.
    pub fn score(
        &mut self,
        input: &Matrix,
        rows: Range<usize>,
        norm: Option<&Norm>,
        router: &Router,
        scores: &mut Matrix,
    ) {
        assert_eq!((input.columns(), scores.columns()), (router.inputs, router.outputs));
        assert!(norm.is_none_or(|norm| norm.len == router.inputs));
        let isa = self.isa;
        let scores = scores.share();
        let len = padded(router.inputs);
        let stride = row_stride(len);
        let strips = router.outputs.div_ceil(STRIP_OUTPUTS);
        // Each task normalises its own rows, which saves a job, so the strips are split only if the rows are too few.
        let task_rows = (rows.len() / self.threads()).clamp(TILE_ROWS, MAX_TASK_ROWS);
        let bands = rows.len().div_ceil(task_rows);
        let parts = (self.threads() / bands.max(1)).clamp(1, strips);
        self.pool.run(bands * parts, &|task| {
            let band = even_part(rows.len(), bands, task / parts);
            let band = rows.start + band.start..rows.start + band.end;
            with_scratch(band.len() * stride, |normalised| {
                with_simd!(isa, |simd| {
                    vectorized!(simd, normalise(simd, input, band.clone(), norm, normalised));
                    for strip in even_part(strips, parts, task % parts) {
                        let pieces = &router.strips.as_slice()[strip * len / MAX_LANES..][..len / MAX_LANES];
                        let outputs = strip * STRIP_OUTPUTS..router.outputs.min((strip + 1) * STRIP_OUTPUTS);
                        for first in band.clone().step_by(TILE_ROWS) {
                            let inputs = &normalised[(first - band.start) * stride..];
                            let height = TILE_ROWS.min(band.end - first);
                            let sums = with_tile_rows!(height, TILE_ROWS, |ROWS| {
                                vectorized!(simd, multiply(simd, strided::<ROWS>(inputs, stride), pieces))
                            });
                            for (row, sums) in (first..band.end).zip(sums) {
                                // SAFETY: Each task has its own pair of a range of rows and a range of strips.
                                let scores = unsafe { scores.part(row, outputs.start, outputs.len()) };
                                for ((score, sum), bias) in
                                    scores.iter_mut().zip(sums).zip(&router.bias[outputs.start..])
                                {
                                    *score = sum + bias;
                                }
                            }
                        }
                    }
                })
            });
        });
    }
}

#[inline(always)]
fn normalise<S: Simd>(simd: S, input: &Matrix, rows: Range<usize>, norm: Option<&Norm>, normalised: &mut [f32]) {
    for (row, normalised) in rows.zip(normalised.chunks_exact_mut(row_stride(padded(input.columns())))) {
        let values = input.padded_row(row);
        let Some(norm) = norm else {
            normalised[..values.len()].copy_from_slice(values);
            continue;
        };
        for (normalised, value) in normalised.iter_mut().zip(norm.apply(simd, values)) {
            *normalised = value;
        }
    }
}

/// Returns the products of each of `inputs` with a strip. Those of rows past `ROWS` are zero.
#[inline(always)]
fn multiply<S: Simd, const ROWS: usize>(
    simd: S,
    inputs: [&[f32]; ROWS],
    pieces: &[Piece],
) -> [[f32; STRIP_OUTPUTS]; TILE_ROWS] {
    let mut lanes = [[simd.zero(); STRIP_OUTPUTS]; ROWS];
    let inputs = inputs.map(|row| &row.as_chunks::<MAX_LANES>().0[..pieces.len()]);
    for (index, piece) in pieces.iter().enumerate() {
        for output in 0..STRIP_OUTPUTS {
            prefetch(std::ptr::from_ref(&piece[output]).wrapping_add(PREFETCH_PIECES * STRIP_OUTPUTS));
        }
        for vector in 0..MAX_LANES / S::LANES {
            for output in 0..STRIP_OUTPUTS {
                let weights = simd.load(&piece[output][vector * S::LANES..]);
                for row in 0..ROWS {
                    let input = simd.load(&inputs[row][index][vector * S::LANES..]);
                    lanes[row][output] = simd.mul_add(weights, input, lanes[row][output]);
                }
            }
        }
    }
    let mut sums = [[0.0; STRIP_OUTPUTS]; TILE_ROWS];
    for row in 0..ROWS {
        for output in 0..STRIP_OUTPUTS {
            sums[row][output] = math::sum_lanes(simd, lanes[row][output]);
        }
    }
    sums
}
