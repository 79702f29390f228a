//! Rows of f32 activations.

use std::io;
use std::ops::Range;

use crate::Gpu;
use crate::kernel::Kernel;
use crate::stream::Cost;

/// Kernels take one workgroup for each row, and every API allows this many along one axis.
pub(crate) const MAX_WORKGROUPS: usize = 65_535;

/// Rows are padded with zeros to whole rotation blocks.
pub(crate) fn padded(columns: usize) -> usize {
    columns.next_multiple_of(flowrig_quant::int8::ROTATION_BLOCK)
}

pub struct Matrix {
    pub(crate) buffer: wgpu::Buffer,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

impl Matrix {
    pub(crate) fn stride(&self) -> usize {
        padded(self.columns)
    }
}

impl Gpu {
    pub(crate) fn matrix(&mut self, rows: usize, columns: usize) -> io::Result<Matrix> {
        if rows > MAX_WORKGROUPS {
            return Err(io::Error::other(format!(
                "a GPU takes at most {MAX_WORKGROUPS} rows in a step, counting each of a token's experts, not {rows}; lower --max-num-batched-tokens"
            )));
        }
        Ok(Matrix { buffer: self.stream.buffer(4 * rows * padded(columns))?, rows, columns })
    }

    pub(crate) fn write_rows(&mut self, values: &[f32], output: &Matrix, rows: Range<usize>) {
        assert!(rows.end <= output.rows && values.len() == rows.len() * output.columns);
        let mut padded = vec![0.0; rows.len() * output.stride()];
        for (padded, values) in padded.chunks_exact_mut(output.stride()).zip(values.chunks_exact(output.columns)) {
            padded[..values.len()].copy_from_slice(values);
        }
        self.stream.write(&output.buffer, 4 * rows.start * output.stride(), &padded);
    }

    /// Waits for all kernels, and returns the rows one after the other.
    pub(crate) fn read_rows(&mut self, matrix: &Matrix, rows: Range<usize>) -> io::Result<Vec<f32>> {
        assert!(rows.end <= matrix.rows);
        let padded = self.stream.read(&[(&matrix.buffer, rows.start * matrix.stride()..rows.end * matrix.stride())])?;
        Ok(Vec::from_iter(padded.chunks(matrix.stride()).map(|row| bytemuck::cast_slice(&row[..matrix.columns])))
            .concat())
    }

    pub(crate) fn select_rows(&mut self, input: &Matrix, rows: &[usize], output: &Matrix) {
        assert!(
            input.columns == output.columns && rows.len() <= output.rows && rows.iter().all(|&row| row < input.rows)
        );
        let arguments = [self.stream.table(rows.iter().copied()), input.stride() / 4];
        let buffers = [&self.stream.tables(), &input.buffer, &output.buffer];
        self.stream.dispatch(
            Kernel::Select,
            &buffers,
            &arguments,
            [rows.len(), 1, 1],
            Cost::moving(8 * rows.len() * input.columns),
        );
    }
}
