//! RMSNorm. It usually runs inside the linear layer that follows it, while that encodes its input.

use std::ops::Range;

use flowrig_profile::Phase;

use crate::isa::with_simd;
use crate::matrix::padded;
use crate::simd::{Simd, math, vectorized};
use crate::{Kernels, Matrix};

pub struct Norm {
    gains: Vec<f32>,
    pub(crate) len: usize,
    epsilon: f32,
}

impl Norm {
    pub fn new(mut gains: Vec<f32>, epsilon: f32) -> Self {
        let len = gains.len();
        gains.resize(padded(len), 0.0);
        Self { gains, len, epsilon }
    }

    /// Normalises `values`, which are padded with zeros to whole vectors.
    #[inline(always)]
    pub(crate) fn apply<S: Simd>(&self, simd: S, values: &[f32]) -> impl Iterator<Item = f32> {
        let (mut squares, chunks) = ([simd.zero(); 4], values.chunks_exact(4 * S::LANES));
        for rest in chunks.remainder().chunks_exact(S::LANES) {
            squares[0] = simd.mul_add(simd.load(rest), simd.load(rest), squares[0]);
        }
        for chunk in chunks {
            for chain in 0..4 {
                let vector = simd.load(&chunk[chain * S::LANES..]);
                squares[chain] = simd.mul_add(vector, vector, squares[chain]);
            }
        }
        let sum = math::sum_lanes(simd, simd.add(simd.add(squares[0], squares[1]), simd.add(squares[2], squares[3])));
        let factor = (sum / self.len as f32 + self.epsilon).sqrt().recip();
        values.iter().zip(&self.gains).map(move |(value, gain)| value * factor * gain)
    }
}

impl Kernels {
    /// Normalises each of `rows`, and adds it to the same row of `output`.
    pub fn add_normalised(&mut self, input: &Matrix, rows: Range<usize>, norm: &Norm, output: &mut Matrix) {
        assert!(input.columns() == norm.len && output.columns() == norm.len);
        let (isa, output) = (self.isa, output.share());
        let _span = Phase::Encoding.span();
        self.pool.run_rows(rows, &|rows| {
            for row in rows {
                // SAFETY: `run_rows` gives each row to one task.
                let sums = unsafe { output.part(row, 0, norm.len) };
                with_simd!(isa, |simd| vectorized!(simd, {
                    for (sum, value) in sums.iter_mut().zip(norm.apply(simd, input.padded_row(row))) {
                        *sum += value;
                    }
                }));
            }
        });
    }
}
