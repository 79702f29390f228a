//! A buffer of the program on the GPU: rows of f32 activations, each padded with zeros.

use std::io;
use std::ops::Range;

use crate::geometry::{MAX_WORKGROUPS, padded};
use crate::kernel::Kernel;
use crate::stream::{Cost, Stream};

pub(crate) struct Matrix {
    pub buffer: wgpu::Buffer,
    pub rows: usize,
    pub columns: usize,
}

impl Matrix {
    pub fn new(stream: &Stream, [rows, columns]: [usize; 2]) -> io::Result<Self> {
        if rows > MAX_WORKGROUPS {
            return Err(io::Error::other(format!(
                "a GPU takes at most {MAX_WORKGROUPS} rows in a step, counting each of a token's experts, not {rows}; lower --max-num-batched-tokens"
            )));
        }
        Ok(Self { buffer: stream.connection.buffer(4 * rows * padded(columns))?, rows, columns })
    }

    /// Returns the number of values from the start of one row to the start of the next.
    pub fn stride(&self) -> usize {
        padded(self.columns)
    }

    pub fn write(&self, stream: &mut Stream, rows: Range<usize>, values: &[f32]) {
        assert!(rows.end <= self.rows && values.len() == rows.len() * self.columns);
        let mut padded = vec![0.0; rows.len() * self.stride()];
        for (padded, values) in padded.chunks_exact_mut(self.stride()).zip(values.chunks_exact(self.columns)) {
            padded[..values.len()].copy_from_slice(values);
        }
        stream.write(&self.buffer, 4 * rows.start * self.stride(), &padded);
    }

    /// Waits for all kernels, and returns the rows one after the other.
    pub fn read(&self, stream: &mut Stream, rows: Range<usize>) -> io::Result<Vec<f32>> {
        assert!(rows.end <= self.rows);
        let padded = stream.read(&[(&self.buffer, rows.start * self.stride()..rows.end * self.stride())])?;
        Ok(Vec::from_iter(padded.chunks(self.stride()).map(|row| bytemuck::cast_slice(&row[..self.columns]))).concat())
    }

    /// Copies the `selected` rows of `input` to consecutive rows of this matrix.
    pub fn select(&self, stream: &mut Stream, first_row: usize, input: &Self, selected: &[usize]) {
        assert!(input.columns == self.columns && first_row + selected.len() <= self.rows);
        assert!(selected.iter().all(|&row| row < input.rows));
        let arguments = [stream.add_table(selected.iter().copied()), first_row, self.stride() / 4];
        let buffers = [&stream.tables(), &input.buffer, &self.buffer];
        let cost = Cost::moving(8 * selected.len() * self.columns);
        stream.dispatch(Kernel::Select, &buffers, &arguments, [selected.len(), 1, 1], cost);
    }
}
