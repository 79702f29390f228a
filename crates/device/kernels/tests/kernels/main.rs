//! Tests every kernel against a plain reference, on every instruction set of this CPU.

mod attention;
mod convolution;
mod experts;
mod groups;
mod heads;
mod linear;
mod logits;
mod sum;
mod units;

use flowrig_kernels::{Isa, Kernels, Matrix};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// Returns this CPU's instruction sets and any model of one, or only the one that `FLOWRIG_ISA` names if that is set.
fn isas() -> impl Iterator<Item = Isa> {
    let (mut isas, only) = (Isa::for_tests(), std::env::var("FLOWRIG_ISA").unwrap_or_default());
    isas.retain(|isa| only.is_empty() || isa.name() == only);
    assert!(!isas.is_empty(), "this CPU lacks {only}");
    isas.into_iter()
}

fn kernels_for_each_isa(threads: usize) -> impl Iterator<Item = Kernels> {
    isas().map(move |isa| Kernels::new(isa, threads).unwrap())
}

fn random_rows(seed: u64, rows: usize, columns: usize) -> Vec<Vec<f32>> {
    let mut rng = StdRng::seed_from_u64(seed);
    (0..rows).map(|_| (0..columns).map(|_| rng.random_range(-1.0..1.0)).collect()).collect()
}

fn matrix_of(kernels: &mut Kernels, rows: &[Vec<f32>]) -> Matrix {
    let mut matrix = kernels.matrix(rows.len(), rows[0].len()).unwrap();
    matrix.rows_mut().zip(rows).for_each(|(row, values)| row.copy_from_slice(values));
    matrix
}

/// Returns an output that is filled with NaN, so that an element that a kernel fails to write is noticed.
fn nan_matrix(kernels: &mut Kernels, rows: usize, columns: usize) -> Matrix {
    matrix_of(kernels, &vec![vec![f32::NAN; columns]; rows])
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

fn normalised(values: &[f32], gains: &[f32], epsilon: f32) -> Vec<f32> {
    let rms = (dot(values, values) / values.len() as f32 + epsilon).sqrt();
    values.iter().zip(gains).map(|(value, gain)| value / rms * gain).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, case: &str) {
    assert_eq!(actual.len(), expected.len(), "{case}");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let limit = tolerance * expected.abs().max(1.0);
        assert!((actual - expected).abs() <= limit, "{case}: element {index} is {actual}, not {expected}");
    }
}
