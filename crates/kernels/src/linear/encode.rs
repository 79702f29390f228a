//! Turns rows of activations into the format that a linear layer multiplies, normalising them on the way.

use super::quantize::{RowScale, quantize};
use super::{Norm, Projection};
use crate::format::{FloatOperand, Operand};
use crate::integer::Int8Operand;
use crate::matrix::{padded, row_stride};
use crate::memory::{Scratch, SharedSlice, with_scratch};
use crate::pool::Pool;
use crate::simd::{Simd, math, vectorized};

/// Enough work to be worth handing to another thread.
const ROWS_PER_TASK: usize = 4;

/// The buffers behind [`Inputs`], kept from one product to the next.
#[derive(Default)]
pub(crate) struct EncodedRows {
    words: Scratch,
    scales: Vec<RowScale>,
}

#[derive(Clone, Copy)]
pub(super) struct Inputs<'a> {
    pub words: &'a [f32],
    pub stride: usize,
    pub scales: &'a [RowScale],
}

impl EncodedRows {
    pub(super) fn encode_float<S: Simd, F: FloatOperand>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        projection: &Projection,
    ) -> Inputs<'_> {
        self.encode::<S, F>(simd, pool, projection, &|values, _, words| {
            vectorized!(simd, {
                for (index, values) in values.chunks_exact(S::LANES).enumerate() {
                    F::store_input(simd, simd.load(values), words, index * S::LANES);
                }
            });
            RowScale::default()
        })
    }

    pub(super) fn encode_int8<S: Simd>(&mut self, simd: S, pool: &mut Pool, projection: &Projection) -> Inputs<'_> {
        self.encode::<S, S::Int8>(simd, pool, projection, &|values, scratch, words| {
            let (rotated, codes) = scratch.split_at_mut(values.len());
            let codes = &mut bytemuck::cast_slice_mut(codes)[..values.len()];
            vectorized!(simd, {
                let scale = quantize(simd, values, rotated, codes);
                RowScale { scale, surplus: S::Int8::store_inputs(codes, words) }
            })
        })
    }

    fn encode<S: Simd, F: Operand>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        Projection { input, rows, norm, .. }: &Projection,
        encode_row: &EncodeRow,
    ) -> Inputs<'_> {
        let len = padded(input.columns());
        let row_words = len / F::GROUP * F::INPUT_WORDS;
        let stride = row_stride(row_words);
        self.scales.resize(rows.len(), RowScale::default());
        let words = self.words.floats(rows.len() * stride);
        let (shared_words, scales) = (SharedSlice::new(words), SharedSlice::new(&mut self.scales));
        pool.run(rows.len().div_ceil(ROWS_PER_TASK), &|task| {
            with_scratch(3 * len, |scratch| {
                let (normalised, scratch) = scratch.split_at_mut(len);
                for index in (task * ROWS_PER_TASK..rows.len()).take(ROWS_PER_TASK) {
                    let mut values = input.padded_row(rows.start + index);
                    if let Some(norm) = norm {
                        vectorized!(simd, normalise(simd, norm, values, normalised));
                        values = normalised;
                    }
                    // SAFETY: each row belongs to one task.
                    let (words, scale) =
                        unsafe { (shared_words.part(index * stride, row_words), scales.part(index, 1)) };
                    scale[0] = encode_row(values, scratch, words);
                }
            });
        });
        Inputs { words, stride, scales: &self.scales }
    }
}

/// Takes a row, working memory of twice its length, and the words to fill.
type EncodeRow<'a> = dyn Fn(&[f32], &mut [f32], &mut [f32]) -> RowScale + Sync + 'a;

#[inline(always)]
fn normalise<S: Simd>(simd: S, norm: &Norm, values: &[f32], normalised: &mut [f32]) {
    let mut squares = [simd.zero(); 4];
    for chunk in values.chunks_exact(4 * S::LANES) {
        for chain in 0..4 {
            let vector = simd.load(&chunk[chain * S::LANES..]);
            squares[chain] = simd.mul_add(vector, vector, squares[chain]);
        }
    }
    let sum = math::sum_lanes(simd, simd.add(simd.add(squares[0], squares[1]), simd.add(squares[2], squares[3])));
    let factor = (sum / norm.len as f32 + norm.epsilon).sqrt().recip();
    for ((normalised, value), gain) in normalised.iter_mut().zip(values).zip(&norm.gains) {
        *normalised = value * factor * gain;
    }
}
