//! A program's buffer of `f32` activations on the GPU.

use std::io;
use std::ops::Range;

use crate::driver::{Address, Buffer};
use crate::stream::Stream;

/// Rows are padded to a multiple of this many values, so that kernels read and write whole vectors. The padding may
/// hold anything, and may be overwritten with anything.
pub(crate) const ROW_MULTIPLE: usize = 16;

pub(crate) struct Matrix {
    buffer: Buffer,
    pub columns: usize,
}

impl Matrix {
    pub fn bytes(rows: usize, columns: usize) -> usize {
        rows * columns.next_multiple_of(ROW_MULTIPLE) * size_of::<f32>()
    }

    pub fn new(stream: &Stream, rows: usize, columns: usize) -> io::Result<Self> {
        Ok(Self { buffer: Buffer::zeroed(&stream.context, Self::bytes(rows, columns))?, columns })
    }

    /// Returns the number of values from one row to the next.
    pub fn stride(&self) -> usize {
        self.columns.next_multiple_of(ROW_MULTIPLE)
    }

    pub fn row(&self, row: usize) -> Address {
        self.buffer.address + Self::bytes(row, self.columns) as Address
    }

    pub fn at(&self, row: usize, column: usize) -> Address {
        self.row(row) + (column * size_of::<f32>()) as Address
    }

    pub fn read(&self, stream: &mut Stream, rows: Range<usize>) -> io::Result<Vec<f32>> {
        let padded = stream.read(self.row(rows.start), rows.len() * self.stride())?;
        Ok(padded.chunks(self.stride()).flat_map(|row| &row[..self.columns]).copied().collect())
    }

    pub fn write(&self, stream: &mut Stream, rows: Range<usize>, values: &[f32]) {
        assert!(Self::bytes(rows.end, self.columns) <= self.buffer.bytes && values.len() == rows.len() * self.columns);
        let mut padded = vec![0.0; rows.len() * self.stride()];
        for (padded, row) in padded.chunks_mut(self.stride()).zip(values.chunks(self.columns)) {
            padded[..row.len()].copy_from_slice(row);
        }
        stream.write(self.row(rows.start), &padded);
    }
}
