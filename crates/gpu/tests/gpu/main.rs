//! Each operation against its plain reference, with and without cooperative matrices.

mod attention;
mod draws;
mod linear;

use flowrig_gpu::{Adapter, Gpu, Matrix};
use flowrig_model::{CacheSettings, Device};
use flowrig_quant::{CacheFormat, FloatFormat};
use rand::prelude::*;

const NO_CACHE: CacheSettings =
    CacheSettings { format: CacheFormat::Float(FloatFormat::F16), block_size: 16, max_bytes: 1 << 30, max_blocks: 1 };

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

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, case: impl std::fmt::Debug) {
    assert_eq!(actual.len(), expected.len());
    let size = (expected.iter().map(|value| value * value).sum::<f32>() / expected.len() as f32).sqrt();
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= tolerance * (size + expected.abs()),
            "{actual} for {expected} at {index} of {case:?}"
        );
    }
}

#[test]
fn a_buffer_past_the_binding_limit_is_refused_with_a_remedy() {
    for mut adapter in Adapter::for_tests() {
        adapter.max_buffer_bytes = 1000;
        let error = Gpu::new(&adapter).unwrap().buffer(4, 64).err().unwrap();
        assert!(error.to_string().contains("--max-num-batched-tokens"), "{error}");
    }
}
