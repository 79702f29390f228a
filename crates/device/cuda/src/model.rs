//! A program's buffers and parameters on the GPU, which its operations refer to by their indices.

use std::io;
use std::sync::Arc;

use flowrig_device::parameters::HostParameters;
use flowrig_program::{Columns, Program};

use crate::driver::{Address, Buffer};
use crate::linear::Linear;
use crate::matrix::{Matrix, ROW_MULTIPLE};
use crate::stream::Stream;

pub(crate) struct Norm {
    /// These are padded with zeros, as a row of a [`Matrix`] is.
    pub gains: Buffer,
    pub epsilon: f32,
}

/// Each list is in the order of the program's list of the same name.
pub(crate) struct Model {
    pub program: Arc<Program>,
    pub buffers: Vec<Matrix>,
    pub linears: Vec<Linear>,
    pub norms: Vec<Norm>,
    pub vectors: Vec<Buffer>,
}

/// Returns the rows and the columns of each buffer. Those between the layers of experts have no rows, since the
/// products keep these activations in memory of their own.
pub(crate) fn buffer_shapes(program: &Program, step_tokens: usize, head_rows: usize) -> Vec<[usize; 2]> {
    let rows = |buffer: &flowrig_program::Buffer| match buffer.rows_per_token {
        1 => buffer.rows(step_tokens, head_rows),
        _ => 0,
    };
    program.buffers.iter().map(|buffer| [rows(buffer), buffer.columns]).collect()
}

impl Model {
    pub fn load(
        stream: &Stream,
        program: Arc<Program>,
        shapes: &[[usize; 2]],
        HostParameters { linears, gains, vectors }: HostParameters,
    ) -> io::Result<Self> {
        let context = &stream.context;
        let mut norms = Vec::new();
        for (mut gains, norm) in gains.into_iter().zip(&program.norms) {
            gains.resize(norm.len.next_multiple_of(ROW_MULTIPLE), 0.0);
            norms.push(Norm { gains: Buffer::of(context, &gains)?, epsilon: norm.epsilon });
        }
        Ok(Self {
            buffers: shapes
                .iter()
                .map(|&[rows, columns]| Matrix::new(stream, rows, columns))
                .collect::<io::Result<_>>()?,
            vectors: vectors.iter().map(|values| Buffer::of(context, values)).collect::<io::Result<_>>()?,
            linears: linears.map(|reader| Linear::load(stream, &reader)).collect::<io::Result<_>>()?,
            program,
            norms,
        })
    }

    /// Returns the address of `len` columns in a row, and the number of values from there to the next row.
    pub fn locate(&self, columns: Columns, len: usize, row: usize) -> (Address, u32) {
        let matrix = &self.buffers[columns.buffer];
        assert!(columns.first + len <= matrix.columns);
        (matrix.at(row, columns.first), matrix.stride() as u32)
    }
}
