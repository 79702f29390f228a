use flowrig_gpu::{Adapter, Gpu, Linear, Tile};
use flowrig_kernels::LinearSource;
use flowrig_model::{Attention, Device, Projection};
use flowrig_quant::{Activation, FloatFormat, Gate, WeightFormat, int8};
use rand::prelude::*;

use crate::{NO_CACHE, assert_close, bits, matrix, values};

const FORMATS: [WeightFormat; 2] = [WeightFormat::Float(FloatFormat::Bf16), WeightFormat::Int8];

#[derive(Clone, Copy, Debug)]
struct Case {
    rows: usize,
    inputs: usize,
    outputs: usize,
    /// With a gate, a norm and a bias. Otherwise the result is added to the output.
    fused: bool,
    /// Of the inputs, which f16 could not hold unscaled.
    size: f32,
}

const CASES: [Case; 6] = [
    Case { rows: 1, inputs: 1, outputs: 1, fused: false, size: 1.0 },
    Case { rows: 7, inputs: 63, outputs: 15, fused: true, size: 1e6 },
    Case { rows: 16, inputs: 64, outputs: 64, fused: false, size: 1e9 },
    Case { rows: 17, inputs: 513, outputs: 33, fused: true, size: 1.0 },
    Case { rows: 33, inputs: 1100, outputs: 17, fused: false, size: 1e-9 },
    Case { rows: 131, inputs: 130, outputs: 129, fused: true, size: 1.0 },
];

/// The layer, and its weights as the format holds them.
fn pack(
    gpu: &mut Gpu,
    weights: &[f32],
    inputs: usize,
    bias: Option<&[f32]>,
    format: WeightFormat,
) -> (Linear, Vec<f32>) {
    let weights: Vec<f32> = weights.iter().map(|&weight| FloatFormat::Bf16.round(weight)).collect();
    let (gated, rows) = (bias.is_some(), weights.len() / inputs);
    let read_rows = |rows: std::ops::Range<usize>, values: &mut [f32]| {
        values.copy_from_slice(&weights[rows.start * inputs..rows.end * inputs]);
        Ok(())
    };
    let source = LinearSource {
        inputs,
        outputs: if gated { rows / 2 } else { rows },
        activation: if gated { Activation::Gated(Gate::Silu) } else { Activation::None },
        read_rows: &read_rows,
        bias,
    };
    let linear = gpu.pack(&source, format).unwrap();
    let quantized = weights.chunks(inputs).flat_map(|row| int8::Row::encode(row).decode().into_iter().take(inputs));
    (linear, if format == WeightFormat::Int8 { quantized.collect() } else { weights.clone() })
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

fn check(
    gpu: &mut Gpu,
    tiles: &[Tile],
    case @ Case { rows, inputs, outputs, fused, size }: Case,
    format: WeightFormat,
) {
    let random = &mut StdRng::seed_from_u64(1);
    let (gains, bias) = (values(random, inputs), values(random, 2 * outputs));
    let weights = values(random, inputs * outputs * if fused { 2 } else { 1 });
    let (linear, weights) = pack(gpu, &weights, inputs, fused.then_some(&bias[..]), format);
    let by = Projection { norm: fused.then(|| gpu.norm(gains.clone(), 1e-5).unwrap()), linear };
    // One row before and one after must stay as they are.
    let sized = |values: Vec<f32>| values.into_iter().map(|value| value * size).collect::<Vec<_>>();
    let input = sized(values(random, (rows + 2) * inputs));
    let before = if fused { vec![f32::NAN; (rows + 2) * outputs] } else { sized(values(random, (rows + 2) * outputs)) };

    let mut expected = before[outputs..][..rows * outputs].to_vec();
    for (input, expected) in input.chunks(inputs).skip(1).zip(expected.chunks_mut(outputs)) {
        let factor = (dot(input, input) / inputs as f32 + 1e-5).sqrt().recip();
        let normed: Vec<f32> = input.iter().zip(&gains).map(|(value, gain)| value * factor * gain).collect();
        let product = |input: &[f32], row: usize| dot(input, &weights[row * inputs..][..inputs]);
        for (column, expected) in expected.iter_mut().enumerate() {
            if fused {
                let [gate, value] = [column, outputs + column].map(|row| product(&normed, row) + bias[row]);
                *expected = gate / (1.0 + (-gate).exp()) * value;
            } else {
                *expected += product(input, column);
            }
        }
    }

    let (input, mut output) = (matrix(gpu, inputs, &input), matrix(gpu, outputs, &before));
    let attention = flowrig_spec::AttentionSpec { heads: 1, kv_heads: 1, head_size: 16, ..crate::attention::spec() };
    gpu.cache(&[&Attention::plain(attention, 0, 0)], NO_CACHE).unwrap();
    let mut first_bits = None;
    for &tile in tiles {
        gpu.tiles = vec![tile];
        gpu.write(&before, &mut output, 0..rows + 2);
        if fused {
            gpu.project(&by, &input, &mut output, 1..rows + 1)
        } else {
            gpu.project_add(&by, &input, &mut output, 1..rows + 1)
        }
        let actual = gpu.read(&output, 0..rows + 2).unwrap();
        assert_close(&actual[outputs..][..rows * outputs], &expected, 3e-3, (case, format, tile));
        for row in [0, rows + 1] {
            assert_eq!(bits(&actual[row * outputs..][..outputs]), bits(&before[row * outputs..][..outputs]));
        }
        assert!(
            *first_bits.get_or_insert_with(|| bits(&actual)) == bits(&actual),
            "{tile:?} changes the bits of {case:?}"
        );
    }
}

#[test]
fn every_tile_gives_the_reference_product_in_the_same_bits() {
    for adapter in Adapter::for_tests() {
        let mut gpu = Gpu::new(&adapter).unwrap();
        for (case, format) in CASES.into_iter().flat_map(|case| FORMATS.map(|format| (case, format))) {
            check(&mut gpu, &Tile::all(adapter.cooperative), case, format);
        }
    }
}

#[test]
fn weights_larger_than_a_binding_are_split() {
    for mut adapter in Adapter::for_tests() {
        adapter.max_buffer_bytes = 21_000;
        let mut gpu = Gpu::new(&adapter).unwrap();
        for format in FORMATS {
            for fused in [false, true] {
                check(
                    &mut gpu,
                    &Tile::all(adapter.cooperative)[..1],
                    Case { rows: 2, inputs: 1100, outputs: 45, fused, size: 1.0 },
                    format,
                );
            }
            let (table, weights) =
                pack(&mut gpu, &values(&mut StdRng::seed_from_u64(2), 45 * 1100), 1100, None, format);
            let (mut rows, mut chosen) = (matrix(&mut gpu, 1100, &[f32::NAN; 4400]), gpu.buffer(3, 1100).unwrap());
            gpu.embed(&table, &[44, 0, 18], 3.0, &mut rows, 1);
            gpu.select(&rows, &[2, 3, 1], &mut chosen);
            let expected = [0, 18, 44].map(|token| &weights[token * 1100..][..1100]).concat();
            let expected: Vec<f32> = expected.into_iter().map(|weight| 3.0 * weight).collect();
            assert_close(&gpu.read(&chosen, 0..3).unwrap(), &expected, 1e-6, format);
        }
    }
}
