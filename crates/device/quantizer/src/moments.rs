//! The second moments of a linear layer's inputs, which say what an error in each direction of its weights costs.

use std::array::from_fn;

use faer::linalg::matmul::triangular::{BlockStructure, matmul};
use faer::{Accum, Mat, MatRef, Side, get_global_parallelism};
use flowrig_quant::groups::BLOCK;
use flowrig_quant::int8;
use rayon::prelude::*;

/// Rows are summed in batches of this many, for the speed of the product.
const BATCH_ROWS: usize = 1024;
/// This is GPTQ's damping. It is relative to each channel's own *energy* (the sum of its squared inputs), since one
/// outlier can outweigh all others together.
const DAMPING: f64 = 0.01;
/// With few samples, as a rarely routed expert has, correlations are mostly chance. This much damping is added when
/// there are as many samples as channels.
const SCARCE_DAMPING: f64 = 0.3;
/// Every channel gets this share of the mean energy, for the sake of those that the samples hardly use.
const FLOOR: f64 = 1e-6;

pub(crate) struct Moments {
    /// The sums of the products of each two channels. Only the lower triangle is kept.
    sums: Mat<f32>,
    batch: Vec<f32>,
    samples: usize,
}

impl Moments {
    pub fn new(channels: usize) -> Self {
        Self { sums: Mat::zeros(channels, channels), batch: Vec::new(), samples: 0 }
    }

    pub fn add(&mut self, row: &[f32], weight: f32) {
        self.batch.extend(row.iter().map(|value| value * weight));
        self.samples += 1;
        if self.samples.is_multiple_of(BATCH_ROWS) {
            self.sum_batch();
        }
    }

    fn sum_batch(&mut self) {
        use BlockStructure::{Rectangular, TriangularLower};
        let channels = self.sums.nrows();
        let batch = MatRef::from_column_major_slice(&self.batch, channels, self.batch.len() / channels);
        let (sums, threads) = (self.sums.as_mut(), get_global_parallelism());
        matmul(sums, TriangularLower, Accum::Add, batch, Rectangular, batch.transpose(), Rectangular, 1.0, threads);
        self.batch.clear();
    }

    pub fn finish(mut self) -> Hessian {
        self.sum_batch();
        let sums = self.sums;
        let mean = sums.diagonal().column_vector().iter().map(|&sum| f64::from(sum)).sum::<f64>() / sums.nrows() as f64;
        let damping = DAMPING + SCARCE_DAMPING * sums.nrows() as f64 / self.samples.max(1) as f64;
        // Without any sample, all directions count the same.
        Hessian { sums, damping, floor: if mean == 0.0 { 1.0 } else { FLOOR * mean } }
    }
}

/// Finished moments, which are the Hessian of a layer's squared error with respect to one weight row.
pub(crate) struct Hessian {
    sums: Mat<f32>,
    damping: f64,
    floor: f64,
}

impl Hessian {
    pub fn energy(&self, channel: usize) -> f64 {
        f64::from(self.sums[(channel, channel)]) + self.floor
    }

    fn damped(&self, channels: &[Option<usize>], row: usize, column: usize) -> f64 {
        match (channels[row], channels[column]) {
            (Some(channel), _) if row == column => self.energy(channel) * (1.0 + self.damping),
            (Some(a), Some(b)) => f64::from(self.sums[(a.max(b), a.min(b))]),
            _ if row == column => self.floor,
            _ => 0.0,
        }
    }

    /// Returns the upper triangular `R` with `R * R^T` equal to the damped moments, or `None` if those are not finite.
    /// The inputs are taken from `channels`, where `None` is padding, and then rotated.
    pub fn factor(&self, channels: &[Option<usize>]) -> Option<Mat<f32>> {
        let len = channels.len();
        // The rotation keeps tiles apart, so each is done in the cache. Those below the diagonal are never read.
        let mut moments = vec![0.0; len * len];
        moments.par_chunks_mut(BLOCK * len).enumerate().for_each(|(block, columns)| {
            for top in (0..=block * BLOCK).step_by(BLOCK) {
                let mut tile: [[f64; BLOCK]; BLOCK] =
                    from_fn(|column| from_fn(|row| self.damped(channels, top + row, block * BLOCK + column)));
                int8::rotate(tile.as_flattened_mut());
                for row in 0..BLOCK {
                    let mut values = tile.each_ref().map(|column| column[row]);
                    int8::rotate(&mut values);
                    tile.iter_mut().zip(values).for_each(|(column, value)| column[row] = value);
                }
                columns
                    .chunks_mut(len)
                    .zip(&tile)
                    .for_each(|(column, part)| column[top..][..BLOCK].copy_from_slice(part));
            }
        });
        let reversed =
            MatRef::from_column_major_slice(&moments, len, len).reverse_rows_and_cols().llt(Side::Lower).ok()?;
        let upper = reversed.L().reverse_rows_and_cols();
        Some(Mat::from_fn(len, len, |row, column| if row <= column { upper[(row, column)] as f32 } else { 0.0 }))
    }
}
