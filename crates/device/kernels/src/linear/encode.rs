//! Turns rows of activations into the format that a linear layer multiplies, normalising them on the way.

use std::ops::Range;

use flowrig_profile::Phase;

use super::product::TileRow;
use super::quantize::{RowScale, quantize};
use crate::format::{FloatOperand, Operand};
use crate::integer::Int8Operand;
use crate::matrix::{padded, row_stride};
use crate::memory::{Scratch, SharedSlice, prefetch_all, with_scratch};
use crate::pool::Pool;
use crate::simd::{Simd, vectorized};
use crate::{Matrix, Norm};

/// This many values are encoded sooner than the pool could start and end a job.
const MAX_INLINE_VALUES: usize = 6 << 10;

/// The rows that a linear layer reads, and the norm to apply to them first.
pub(super) struct Input<'a> {
    pub matrix: &'a Matrix,
    pub rows: Range<usize>,
    pub norm: Option<&'a Norm>,
}

/// The buffers behind [`Inputs`], which are reused from one product to the next.
#[derive(Default)]
pub(crate) struct EncodedRows {
    words: Scratch,
    scales: Vec<RowScale>,
}

/// An [`Input`] after encoding. Each row is a run of 32-bit words, whose meaning depends on the weights' format.
#[derive(Clone, Copy)]
pub(super) struct Inputs<'a> {
    words: &'a [f32],
    first_row: usize,
    stride: usize,
    scales: &'a [RowScale],
}

impl<'a> Inputs<'a> {
    #[inline(always)]
    pub fn rows<const ROWS: usize>(&self, rows: &[TileRow]) -> [&'a [f32]; ROWS] {
        let mut words = [self.words; ROWS];
        for row in 0..ROWS {
            words[row] = &self.words[(rows[row].input as usize - self.first_row) * self.stride..];
        }
        words
    }

    /// Returns the number of words from the start of one row to that of the next.
    #[cfg(target_arch = "x86_64")]
    pub fn stride(&self) -> usize {
        self.stride
    }

    #[inline(always)]
    pub fn scale(&self, row: TileRow) -> RowScale {
        self.scales[row.input as usize - self.first_row]
    }
}

impl EncodedRows {
    pub(super) fn encode_float<'a, S: Simd, F: FloatOperand>(
        &'a mut self,
        simd: S,
        pool: &mut Pool,
        input: &Input<'a>,
    ) -> Inputs<'a> {
        // Rows of `f32` that need no norm are multiplied where they are.
        if F::Input::GROUP == 1 && input.norm.is_none() {
            let stride = row_stride(padded(input.matrix.columns()));
            return Inputs { words: bytemuck::cast_slice(input.matrix.bytes()), first_row: 0, stride, scales: &[] };
        }
        self.encode(simd, pool, input, padded(input.matrix.columns()) / F::Input::GROUP, &|values, _, words| {
            vectorized!(simd, {
                for (index, values) in values.chunks_exact(S::LANES).enumerate() {
                    F::Input::store_input(simd, simd.load(values), words, index * S::LANES);
                }
            });
            RowScale::default()
        })
    }

    pub(super) fn encode_int8<S: Simd>(&mut self, simd: S, pool: &mut Pool, input: &Input) -> Inputs<'_> {
        self.encode(simd, pool, input, S::Int8::row_words(padded(input.matrix.columns())), &|values, scratch, words| {
            let (rotated, codes) = scratch.split_at_mut(values.len());
            let codes = &mut bytemuck::cast_slice_mut(codes)[..values.len()];
            vectorized!(simd, {
                let scale = quantize(simd, values, rotated, codes);
                RowScale { scale, surplus: S::Int8::store_inputs(codes, words) }
            })
        })
    }

    /// Normalises each row and passes it to `encode_row`, which fills `row_words` words, on all threads.
    pub(super) fn encode<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        Input { matrix: input, rows, norm }: &Input,
        row_words: usize,
        encode_row: &EncodeRow,
    ) -> Inputs<'_> {
        let len = padded(input.columns());
        let stride = row_stride(row_words);
        self.scales.resize(rows.len(), RowScale::default());
        let words = self.words.floats(rows.len() * stride);
        let (shared_words, scales) = (SharedSlice::new(words), SharedSlice::new(&mut self.scales));
        let _span = Phase::Encoding.span();
        let encode_rows = |indices: Range<usize>| {
            with_scratch(3 * len, |scratch| {
                let (normalised, scratch) = scratch.split_at_mut(len);
                for index in indices {
                    // The next row is mostly in the cache of another core, which wrote it.
                    if index + 1 < rows.len() {
                        prefetch_all(input.padded_row(rows.start + index + 1));
                    }
                    let mut values = input.padded_row(rows.start + index);
                    if let Some(norm) = norm {
                        vectorized!(simd, {
                            for (normalised, value) in normalised.iter_mut().zip(norm.apply(simd, values)) {
                                *normalised = value;
                            }
                        });
                        values = normalised;
                    }
                    // SAFETY: `run_rows` gives each index to one task, and the parts of two indices do not overlap.
                    let (words, scale) =
                        unsafe { (shared_words.part(index * stride, row_words), scales.part(index, 1)) };
                    scale[0] = encode_row(values, scratch, words);
                }
            });
        };
        match rows.len() * len <= MAX_INLINE_VALUES {
            true => encode_rows(0..rows.len()),
            false => pool.run_rows(0..rows.len(), &encode_rows),
        }
        Inputs { words, first_row: rows.start, stride, scales: &self.scales }
    }
}

/// Encodes one row. The arguments are its values, working memory of twice their length, and the words to fill.
type EncodeRow<'a> = dyn Fn(&[f32], &mut [f32], &mut [f32]) -> RowScale + Sync + 'a;
