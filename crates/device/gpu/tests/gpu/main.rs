//! Checks each operation on the GPU against the interpreter, with and without each optional feature.
//!
//! These tests choose sizes around the kernels' edges, and formats that no small checkpoint has. The interpreter's own
//! tests run whole models on the GPU.

mod attention;
mod convolution;
mod experts;
mod layers;
mod linear;
mod loading;
mod model;
mod sampling;

use std::ops::Range;

use flowrig_device::Batch;
use flowrig_gpu::{Adapter, Features};
use flowrig_step::{RequestId, Span};
use rand::prelude::*;

fn values(random: &mut StdRng, len: usize) -> Vec<f32> {
    (0..len).map(|_| random.random_range(-1.0..1.0)).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn batch_of(rows: Range<usize>) -> Batch<'static> {
    Batch { rows, ..Batch::default() }
}

/// Returns a span that uses no cache yet.
fn span(positions: Range<usize>) -> Span {
    Span {
        request: RequestId(0),
        start: positions.start,
        tokens: vec![0; positions.len()],
        tables: Vec::new(),
        state: Default::default(),
        queries: Vec::new(),
    }
}

/// The `tolerance` is relative to the size of each expected value plus the size of a typical one.
#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, case: impl std::fmt::Debug) {
    assert_eq!(actual.len(), expected.len());
    let squares: f64 = expected.iter().map(|&value| f64::from(value).powi(2)).sum();
    let typical = (squares / expected.len() as f64).sqrt() as f32;
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= tolerance * (typical + expected.abs()),
            "{actual} for {expected} at {index} of {case:?}"
        );
    }
}

/// Returns one adapter for each value of `key`, for kernels that depend on only some of the features.
fn adapters_by<K: PartialEq>(key: impl Fn(Features) -> K) -> Vec<Adapter> {
    let mut distinct = Vec::<Adapter>::new();
    for adapter in Adapter::for_tests() {
        if distinct.iter().all(|other| key(other.features) != key(adapter.features)) {
            distinct.push(adapter);
        }
    }
    distinct
}
