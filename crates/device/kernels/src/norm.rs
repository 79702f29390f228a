//! RMSNorm and LayerNorm. The first usually runs inside the linear layer that follows it, while that encodes its input.

use std::ops::Range;

use flowrig_profile::Phase;

use crate::isa::with_simd;
use crate::matrix::padded;
use crate::memory::with_scratch;
use crate::simd::{Simd, math, vectorized};
use crate::{Kernels, Matrix, Store};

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

    /// Returns what values with this mean square are multiplied by, before their gains.
    fn factor(&self, mean_square: f32) -> f32 {
        (mean_square + self.epsilon).sqrt().recip()
    }

    /// Normalises `values`, which are padded with zeros to whole vectors.
    #[inline(always)]
    pub(crate) fn apply<S: Simd>(&self, simd: S, values: &[f32]) -> impl Iterator<Item = f32> {
        let factor = self.factor(sum_of_squares(simd, values) / self.len as f32);
        values.iter().zip(&self.gains).map(move |(value, gain)| value * factor * gain)
    }
}

/// `values` must be padded with zeros to whole vectors.
#[inline(always)]
fn sum_of_squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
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
    math::sum_lanes(simd, simd.add(simd.add(squares[0], squares[1]), simd.add(squares[2], squares[3])))
}

/// Calls `work` with room for `len` values, which zeros follow up to whole vectors.
fn with_padded(len: usize, work: impl FnOnce(&mut [f32])) {
    with_scratch(padded(len), |values| {
        values[len..].fill(0.0);
        work(values);
    });
}

/// A norm that runs by itself, on some columns of each row.
#[derive(Clone)]
pub struct Normalisation<'a> {
    /// The matrix that is read, and its first column. Without one, the output's columns are normalised in place.
    pub input: Option<(&'a Matrix, usize)>,
    /// The columns of the output.
    pub columns: Range<usize>,
    /// Each run of this many columns is normalised apart. The gains start again when they are used up.
    pub group_len: usize,
    pub norm: &'a Norm,
    /// Whether each group's mean is subtracted first, and what is added to each column at the very end.
    pub is_centred: bool,
    pub bias: Option<&'a [f32]>,
    /// If a column of a matrix has each row's mean square, that is taken in place of its own.
    pub mean_square: Option<(&'a Matrix, usize)>,
    pub store: Store,
    /// This multiplies the output's columns at the end.
    pub factor: f32,
}

impl Normalisation<'_> {
    /// `group` has room for the values of one group, and padding.
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, row: usize, group: &mut [f32], output: &mut [f32]) {
        let &Self { group_len, norm, factor: last_factor, .. } = self;
        for (index, output) in output.chunks_exact_mut(group_len).enumerate() {
            let start = index * group_len;
            let input = self.input.map_or(&*output, |(matrix, first)| &matrix.row(row)[first + start..][..group_len]);
            group[..group_len].copy_from_slice(input);
            if self.is_centred {
                let mut sums = simd.zero();
                for values in group.chunks_exact(S::LANES) {
                    sums = simd.add(sums, simd.load(values));
                }
                let mean = math::sum_lanes(simd, sums) / group_len as f32;
                group[..group_len].iter_mut().for_each(|value| *value -= mean);
            }
            let factor = norm.factor(match self.mean_square {
                Some((matrix, column)) => matrix.row(row)[column],
                None => sum_of_squares(simd, group) / group_len as f32,
            });
            let results = group.iter().zip(&norm.gains[start % norm.len..]).map(|(value, gain)| value * factor * gain);
            for (output, result) in output.iter_mut().zip(results) {
                *output = last_factor * if self.store == Store::Add { *output + result } else { result };
            }
        }
        for (output, bias) in output.iter_mut().zip(self.bias.unwrap_or_default()) {
            *output += bias;
        }
    }
}

impl Kernels {
    pub fn normalise(&mut self, job: &Normalisation, rows: Range<usize>, output: &mut Matrix) {
        let Normalisation { columns, group_len, norm, .. } = job;
        assert!(columns.end <= output.columns() && columns.len() % group_len == 0 && norm.len % group_len == 0);
        let (isa, output) = (self.isa, output.share());
        let _span = Phase::Encoding.span();
        self.pool.run_rows(rows, &|rows| {
            with_padded(*group_len, |group| {
                for row in rows {
                    // SAFETY: `run_rows` gives each row to one task.
                    let output = unsafe { output.part(row, columns.start, columns.len()) };
                    with_simd!(isa, |simd| vectorized!(simd, job.run(simd, row, group, output)));
                }
            });
        });
    }

    /// Writes `scale` times the sum of the squares of some `columns` of `input` to one `column` of `output`.
    pub fn sum_squares(
        &mut self,
        (input, columns): (&Matrix, Range<usize>),
        rows: Range<usize>,
        scale: f32,
        (output, column): (&mut Matrix, usize),
    ) {
        assert!(column < output.columns());
        let (isa, output) = (self.isa, output.share());
        self.pool.run_rows(rows, &|rows| {
            with_padded(columns.len(), |values| {
                for row in rows {
                    values[..columns.len()].copy_from_slice(&input.row(row)[columns.clone()]);
                    let sum = with_simd!(isa, |simd| vectorized!(simd, sum_of_squares(simd, values)));
                    // SAFETY: `run_rows` gives each row to one task.
                    let output = unsafe { output.part(row, column, 1) };
                    output[0] = scale * sum;
                }
            });
        });
    }
}
