//! Small programs that a device's tests build by hand, with sizes and formats that no small checkpoint has.

pub mod attention;
pub mod attention_forms;
pub mod convolution;
pub mod encoder_rows;
pub mod experts;
pub mod heads;
pub mod index;
mod layers;
mod model;
mod paged;
pub mod products;
pub mod rows;
pub mod sampling;
pub mod scan;
pub mod self_attention;
mod states;
pub mod streams;

use std::ops::Range;

use flowrig_device::{Batch, Executable};
use flowrig_step::Span;
pub use layers::{KINDS, Kind, Layer};
pub use model::{Model, push, run};
use rand::prelude::*;

/// Loads a model on the device under test, for the checks that all GPUs share.
pub type Load<'a> = &'a dyn Fn(&Model) -> Box<dyn Executable>;

pub fn values(random: &mut StdRng, len: usize) -> Vec<f32> {
    (0..len).map(|_| random.random_range(-1.0..1.0)).collect()
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

pub fn batch_of(rows: Range<usize>) -> Batch<'static> {
    Batch { rows, ..Batch::default() }
}

/// Returns a span that uses no cache yet.
pub fn span(positions: Range<usize>) -> Span {
    Span { start: positions.start, tokens: vec![0; positions.len()], ..Span::default() }
}

/// The `tolerance` is relative to the size of each expected value plus the size of a typical one.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, case: impl std::fmt::Debug) {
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
