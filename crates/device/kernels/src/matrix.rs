//! The buffer that holds activations, with one padded row of `f32` for each token.

use std::ops::Range;

use crate::memory::{Arena, CACHE_LINE, Region, SharedSlice};

/// Rows are padded with zeros to a multiple of this many columns, so that no loop needs a tail.
pub(crate) const COLUMN_MULTIPLE: usize = flowrig_quant::int8::ROTATION_BLOCK;

pub(crate) fn padded(columns: usize) -> usize {
    columns.next_multiple_of(COLUMN_MULTIPLE)
}

/// Returns the distance between rows of `words` 32-bit words. It is an odd number of cache lines, so that the same
/// column of neighbouring rows falls into different cache sets.
pub(crate) fn row_stride(words: usize) -> usize {
    (words.div_ceil(CACHE_LINE / 4) | 1) * (CACHE_LINE / 4)
}

/// A row-major matrix of `f32`.
pub struct Matrix {
    values: Region,
    rows: usize,
    columns: usize,
    stride: usize,
}

impl Matrix {
    pub(crate) fn new(arena: &mut Arena, rows: usize, columns: usize) -> std::io::Result<Self> {
        let stride = row_stride(padded(columns));
        Ok(Self { values: arena.allocate(rows.saturating_mul(stride * 4))?, rows, columns, stride })
    }

    /// Moves the rows into a new matrix, and leaves this one with none.
    pub fn take(&mut self) -> Self {
        Self { values: self.values.take(), rows: std::mem::take(&mut self.rows), ..*self }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    #[inline]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.padded_row(row)[..self.columns]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values.as_mut_slice()[row * self.stride..][..self.columns]
    }

    /// Copies a row of `source`. The padding is copied too, which clears any NaN that earlier sums left there.
    pub fn copy_row(&mut self, row: usize, source: &Self, source_row: usize) {
        assert_eq!(self.columns, source.columns);
        let values = source.padded_row(source_row);
        self.values.as_mut_slice()[row * self.stride..][..values.len()].copy_from_slice(values);
    }

    /// Returns the bytes of all rows, including the padding between them.
    pub fn bytes(&self) -> &[u8] {
        self.values.as_slice()
    }

    /// Like [`Self::bytes`], but mutable. The caller has to leave each row's padding zero.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.values.as_mut_slice()
    }

    /// Returns where `rows` lie in [`Self::bytes`].
    pub fn span(&self, rows: Range<usize>) -> Range<usize> {
        4 * self.stride * rows.start..4 * self.stride * rows.end
    }

    pub fn rows_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.values.as_mut_slice().chunks_exact_mut(self.stride).map(|row| &mut row[..self.columns])
    }

    #[inline]
    pub(crate) fn padded_row(&self, row: usize) -> &[f32] {
        &self.values.as_slice()[row * self.stride..][..padded(self.columns)]
    }

    pub(crate) fn share(&mut self) -> SharedMatrix<'_> {
        SharedMatrix { values: SharedSlice::new(self.values.as_mut_slice()), stride: self.stride }
    }
}

/// A matrix that the tasks of one job write disjoint parts of.
#[derive(Clone, Copy)]
pub(crate) struct SharedMatrix<'a> {
    values: SharedSlice<'a, f32>,
    stride: usize,
}

impl SharedMatrix<'_> {
    #[inline(always)]
    pub fn prefetch(&self, row: usize, column: usize, len: usize) {
        for offset in (0..len).step_by(CACHE_LINE / 4) {
            self.values.prefetch(row * self.stride + column + offset);
        }
    }

    /// # Safety
    /// No live [`Self::part`] may overlap these columns.
    #[inline(always)]
    pub unsafe fn read(&self, row: usize, column: usize, len: usize) -> &[f32] {
        // SAFETY: This function's caller gives the same guarantee.
        unsafe { self.values.read(row * self.stride + column, len) }
    }

    /// # Safety
    /// No other live part may overlap this one.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part(&self, row: usize, column: usize, len: usize) -> &mut [f32] {
        // SAFETY: This function's caller gives the same guarantee.
        unsafe { self.values.part(row * self.stride + column, len) }
    }
}
