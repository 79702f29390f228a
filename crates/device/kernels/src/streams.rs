//! Mixes, compares and adds to several residual streams, which a row holds one after the other.

use std::ops::Range;

use crate::isa::with_simd;
use crate::simd::{Simd, math, vectorized};
use crate::{Kernels, Matrix, Store};

/// Returns the weight of a stream, given a row and the stream's number.
pub type StreamWeights<'a> = dyn Fn(usize, usize) -> f32 + Sync + 'a;

impl Kernels {
    /// Calls `compute` with each of `rows` of `output`, on all threads.
    fn fill_rows(&mut self, rows: Range<usize>, output: &mut Matrix, compute: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        let columns = output.columns();
        let output = output.share();
        // SAFETY: `run_rows` gives each row to one task.
        self.pool.run_rows(rows, &|rows| rows.for_each(|row| compute(row, unsafe { output.part(row, 0, columns) })));
    }

    /// Multiplies each value of the first `count` streams by the sigmoid of its gate, and sums those streams.
    pub fn mix_streams(
        &mut self,
        streams: &Matrix,
        count: usize,
        gates: &Matrix,
        rows: Range<usize>,
        output: &mut Matrix,
    ) {
        let isa = self.isa;
        self.fill_rows(rows, output, &|row, sums| {
            let [streams, gates] = [streams, gates].map(|input| &input.row(row)[..count * sums.len()]);
            with_simd!(isa, |simd| vectorized!(simd, mix(simd, streams, gates, sums)));
        });
    }

    /// Stores the columns of `input` from `first` on in each stream of `output`, times the stream's weight.
    pub fn inject(
        &mut self,
        input: &Matrix,
        first: usize,
        weights: &StreamWeights,
        rows: Range<usize>,
        output: &mut Matrix,
        store: Store,
    ) {
        let isa = self.isa;
        self.fill_rows(rows, output, &|row, streams| {
            let values = &input.row(row)[first..];
            for (index, stream) in streams.chunks_exact_mut(values.len()).enumerate() {
                let weight = weights(row, index);
                let pairs = stream.iter_mut().zip(values);
                with_simd!(isa, |simd| vectorized!(simd, {
                    match store {
                        Store::Overwrite => pairs.for_each(|(place, value)| *place = weight * value),
                        Store::Add => pairs.for_each(|(place, value)| *place += weight * value),
                    }
                }));
            }
        });
    }

    /// Computes the dot product of each stream of `queries` with the same columns of `keys`.
    pub fn compare_streams(&mut self, queries: &Matrix, keys: &Matrix, rows: Range<usize>, output: &mut Matrix) {
        assert!(queries.columns() <= keys.columns() && queries.columns().is_multiple_of(output.columns()));
        let isa = self.isa;
        let len = queries.columns() / output.columns();
        self.fill_rows(rows, output, &|row, scores| {
            for (score, (query, key)) in
                scores.iter_mut().zip(queries.row(row).chunks(len).zip(keys.row(row).chunks(len)))
            {
                *score = with_simd!(isa, |simd| vectorized!(simd, dot(simd, query, key)));
            }
        });
    }
}

#[inline(always)]
fn mix<S: Simd>(simd: S, streams: &[f32], gates: &[f32], sums: &mut [f32]) {
    let len = sums.len();
    for (sums, first) in sums.chunks_mut(S::LANES).zip((0..).step_by(S::LANES)) {
        let mut sum = simd.zero();
        // A last vector reaches into the next stream, but those lanes are not stored.
        let mut at = first;
        while at < streams.len() {
            sum =
                simd.add(sum, math::times_sigmoid(simd, simd.load_part(&streams[at..]), simd.load_part(&gates[at..])));
            at += len;
        }
        simd.store_part(sum, sums);
    }
}

#[inline(always)]
fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sums = simd.zero();
    for (a, b) in a.chunks(S::LANES).zip(b.chunks(S::LANES)) {
        sums = simd.mul_add(simd.load_part(a), simd.load_part(b), sums);
    }
    math::sum_lanes(simd, sums)
}
