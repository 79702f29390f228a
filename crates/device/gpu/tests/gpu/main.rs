//! Each kernel against its plain reference, with and without each optional feature.

mod attention;
mod draws;
mod experts;
mod layers;
mod linear;

use flowrig_gpu::{Adapter, Features, Gpu, Matrix, Unit};
use flowrig_model::Device;
use rand::prelude::*;

fn values(random: &mut StdRng, len: usize) -> Vec<f32> {
    (0..len).map(|_| random.random_range(-1.0..1.0)).collect()
}

fn matrix(gpu: &mut Gpu, columns: usize, values: &[f32]) -> Matrix {
    let mut matrix = gpu.buffer(values.len() / columns, columns).unwrap();
    gpu.write(values, &mut matrix, 0..values.len() / columns);
    matrix
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

const EPSILON: f32 = 1e-5;

fn normalised(values: &[f32], gains: &[f32]) -> Vec<f32> {
    let factor = (dot(values, values) / values.len() as f32 + EPSILON).sqrt().recip();
    values.iter().zip(gains).map(|(value, gain)| value * factor * gain).collect()
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, case: impl std::fmt::Debug) {
    assert_eq!(actual.len(), expected.len());
    let size = (dot(expected, expected) / expected.len() as f32).sqrt();
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= tolerance * (size + expected.abs()),
            "{actual} for {expected} at {index} of {case:?}"
        );
    }
}

/// For kernels that only some features change: one adapter for each value of `key`.
fn adapters_by<K: PartialEq>(key: impl Fn(Features) -> K) -> Vec<Adapter> {
    let mut distinct = Vec::<Adapter>::new();
    for adapter in Adapter::for_tests() {
        if distinct.iter().all(|other| key(other.features) != key(adapter.features)) {
            distinct.push(adapter);
        }
    }
    distinct
}

#[test]
fn what_does_not_fit_is_refused_with_a_remedy() {
    for mut adapter in adapters_by(|_| ()) {
        let mut spec = attention::model();
        spec.layers[0].attention.head_size = 272;
        let error = Gpu::new(&adapter).unwrap().prepare(&spec, 1).unwrap_err().to_string();
        assert!(error.contains("`head_dim` is 272") && error.contains("--device cpu"), "{error}");
        adapter.max_buffer_bytes = 1000;
        let error = Gpu::new(&adapter).unwrap().buffer(4, 64).err().unwrap();
        assert!(error.to_string().contains("--max-num-batched-tokens"), "{error}");
    }
}

#[test]
fn a_step_is_cut_to_what_a_binding_holds() {
    for mut adapter in adapters_by(|_| ()) {
        adapter.max_buffer_bytes = 1 << 20;
        let (spec, mut gpu) = (attention::model(), Gpu::new(&adapter).unwrap());
        let rows = adapter.step_rows(&spec, 1 << 20);
        assert!(gpu.prepare(&spec, rows).is_ok() && gpu.prepare(&spec, rows + 1).is_err(), "{rows}");
        assert_eq!(adapter.step_rows(&spec, 7), 7);
    }
}

#[test]
fn writes_larger_than_the_staging_memory_arrive_whole() {
    for adapter in adapters_by(|_| ()) {
        let (mut gpu, all) = (Gpu::new(&adapter).unwrap(), Vec::from_iter((0..2500 * 4096).map(|index| index as f32)));
        let buffer = matrix(&mut gpu, 4096, &all);
        assert!(gpu.read(&buffer, 0..2500).unwrap() == all);
    }
}

#[test]
fn each_unit_has_a_peak() {
    for adapter in adapters_by(|_| ()) {
        let peaks = Gpu::new(&adapter).unwrap().measure_peaks().unwrap();
        assert_eq!(peaks.f16_matrix_operations.is_some(), adapter.features.cooperative.is_some());
        for unit in [Unit::Memory, Unit::Floats, Unit::Integers, Unit::Matrices] {
            assert!(peaks.rate(unit).is_normal(), "{peaks:?}");
        }
    }
}
