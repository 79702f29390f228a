//! Checks float, int8 and MXFP4 linear layers, and what is fused into them, against scalar references.

use std::iter::repeat;

use flowrig_kernels::{Kernels, Linear, LinearSource, Norm, Store};
use flowrig_quant::{Activation, FloatFormat, Gate, WeightFormat, int8, mxfp4};
use rand::prelude::*;

use crate::{assert_close, bits, dot, isas, kernels_for_each_isa, matrix_of, nan_matrix, normalised, random_rows};

pub const FORMATS: [WeightFormat; 4] = [
    WeightFormat::Int8,
    WeightFormat::Float(FloatFormat::Bf16),
    WeightFormat::Float(FloatFormat::F16),
    WeightFormat::Float(FloatFormat::F32),
];

pub fn pack(
    kernels: &mut Kernels,
    rows: &[Vec<f32>],
    format: WeightFormat,
    activation: Activation,
    bias: Option<&[f32]>,
) -> Linear {
    let source = LinearSource {
        inputs: rows[0].len(),
        outputs: rows.len() / activation.rows_per_output(),
        activation,
        read_rows: &|range, values| {
            values.copy_from_slice(&rows[range].concat());
            Ok(())
        },
        bias,
    };
    kernels.pack(&source, format).unwrap()
}

/// Returns values that every float format holds exactly, so only the order of summation differs from the reference.
pub fn exact_rows(seed: u64, rows: usize, columns: usize) -> Vec<Vec<f32>> {
    let round = |row: Vec<f32>| row.into_iter().map(|value| (value * 128.0).round() / 128.0).collect();
    random_rows(seed, rows, columns).into_iter().map(round).collect()
}

pub fn reference(format: WeightFormat, input: &[f32], weights: &[Vec<f32>]) -> Vec<f32> {
    let encoded = int8::Row::encode(input);
    let product = |row: &Vec<f32>| match format {
        WeightFormat::Int8 => encoded.dot(&int8::Row::encode(row)),
        _ => dot(input, row),
    };
    weights.iter().map(product).collect()
}

#[test]
fn products_match_the_reference_around_every_tile_edge() {
    let shapes = [(1, 1), (63, 15), (64, 64), (65, 65), (130, 129)];
    for (format, (inputs, outputs)) in FORMATS.into_iter().flat_map(|format| shapes.map(|shape| (format, shape))) {
        let (weights, rows) = (exact_rows(1, outputs, inputs), exact_rows(2, 15, inputs));
        let expected: Vec<_> = rows.iter().map(|row| reference(format, row, &weights)).collect();
        for mut kernels in kernels_for_each_isa(3) {
            let (linear, input) =
                (pack(&mut kernels, &weights, format, Activation::None, None), matrix_of(&mut kernels, &rows));
            for count in 1..=13 {
                let case = format!("{} {format} {count}x{inputs}x{outputs}", kernels.isa().name());
                let mut output = nan_matrix(&mut kernels, rows.len(), outputs);
                kernels.project(&input, 1..1 + count, None, &linear, &mut output, Store::Overwrite);
                let tolerance = if format == WeightFormat::Int8 { 0.0 } else { 1e-5 };
                (1..1 + count).for_each(|row| assert_close(output.row(row), &expected[row], tolerance, &case));
                assert!(output.row(0).iter().chain(output.row(1 + count)).all(|value| value.is_nan()), "{case}");
            }
        }
    }
}

#[test]
fn extreme_codes_neither_saturate_nor_overflow() {
    // A lone value in each rotation block becomes codes that are all 127, or all -127.
    let spike = |sign: f32| (0..int8::MAX_ROW_LEN).map(|i| if i % 64 == 0 { sign } else { 0.0 }).collect::<Vec<_>>();
    let rows = [spike(1.0), spike(-1.0)];
    assert!(int8::Row::encode(&rows[1]).codes.iter().all(|&code| code == -127));
    for mut kernels in kernels_for_each_isa(2) {
        let linear = pack(&mut kernels, &rows, WeightFormat::Int8, Activation::None, None);
        let (input, mut output) = (matrix_of(&mut kernels, &rows), nan_matrix(&mut kernels, 2, 2));
        kernels.project(&input, 0..2, None, &linear, &mut output, Store::Overwrite);
        for (index, row) in rows.iter().enumerate() {
            assert_eq!(output.row(index), reference(WeightFormat::Int8, row, &rows), "{}", kernels.isa().name());
        }
    }
}

#[test]
fn inputs_at_the_edge_of_sixteen_bit_sums_are_exact() {
    let row_of = |codes: &mut dyn FnMut(usize) -> i8| {
        let mut row = Vec::from_iter((0..1088).map(|index| f32::from(if index == 0 { 127 } else { codes(index) })));
        int8::rotate(&mut row);
        row
    };
    let weights = [127, -127].map(|code| row_of(&mut |_| code));
    let (random, levels) = (&mut StdRng::seed_from_u64(1), [0, 0, 1, 32, 33, 64, 65, 127]);
    let mut code = |_| levels.choose(random).unwrap() * [1, -1].choose(random).unwrap();
    let rows = Vec::from_iter((0..40).map(|_| row_of(&mut code)));
    for mut kernels in kernels_for_each_isa(2) {
        let linear = pack(&mut kernels, &weights, WeightFormat::Int8, Activation::None, None);
        let (input, mut output) = (matrix_of(&mut kernels, &rows), nan_matrix(&mut kernels, rows.len(), 2));
        kernels.project(&input, 0..rows.len(), None, &linear, &mut output, Store::Overwrite);
        for (index, row) in rows.iter().enumerate() {
            assert_eq!(output.row(index), reference(WeightFormat::Int8, row, &weights), "{}", kernels.isa().name());
        }
    }
}

#[test]
fn the_norm_bias_gate_and_residual_are_fused_correctly() {
    let (inputs, outputs) = (70, 37);
    let (weights, rows) = (exact_rows(3, 2 * outputs, inputs), random_rows(4, 7, inputs));
    let (gains, residual) = (random_rows(5, 1, inputs).remove(0), random_rows(6, 7, outputs));
    let mut bias = random_rows(7, 1, 2 * outputs).remove(0);
    (bias[0], bias[1]) = (-200.0, 20.0);
    let gates = [Gate::Silu, Gate::GeluTanh, Gate::Clamped { slope: 1.7, limit: 1.5 }];
    for (format, tolerance) in FORMATS.into_iter().zip([1e-3, 0.05, 1e-4, 1e-4]) {
        for (gate, mut kernels) in gates.into_iter().flat_map(|gate| repeat(gate).zip(kernels_for_each_isa(2))) {
            let linear = pack(&mut kernels, &weights, format, Activation::Gated(gate), Some(&bias));
            let (input, mut output) = (matrix_of(&mut kernels, &rows), matrix_of(&mut kernels, &residual));
            kernels.project(&input, 0..7, Some(&Norm::new(gains.clone(), 0.1)), &linear, &mut output, Store::Add);
            for (index, row) in rows.iter().enumerate() {
                let sums = reference(format, &normalised(row, &gains, 0.1), &weights);
                let gated = |i: usize| {
                    residual[index][i] + gate.apply(sums[i] + bias[i], sums[outputs + i] + bias[outputs + i])
                };
                let expected: Vec<f32> = (0..outputs).map(gated).collect();
                assert_close(output.row(index), &expected, tolerance, &format!("{} {format}", kernels.isa().name()));
            }
        }
    }
}

#[test]
fn a_soft_cap_is_a_scaled_tanh() {
    let sums = [0.0, 1e-3, -0.7, 29.0, -95.0, 1e30, -1e30];
    for mut kernels in kernels_for_each_isa(1) {
        let linear = pack(&mut kernels, &sums.map(|sum| vec![sum]), FORMATS[3], Activation::Capped(30.0), None);
        let (input, mut output) = (matrix_of(&mut kernels, &[vec![1.0]]), nan_matrix(&mut kernels, 1, sums.len()));
        kernels.project(&input, 0..1, None, &linear, &mut output, Store::Overwrite);
        assert_close(output.row(0), &sums.map(|sum| 30.0 * (sum / 30.0).tanh()), 1e-5, kernels.isa().name());
    }
}

#[test]
fn mxfp4_gives_the_bits_of_its_values_as_floats() {
    let random = &mut StdRng::seed_from_u64(5);
    for (inputs, outputs, activation) in [(32, 1, Activation::None), (160, 67, Activation::Gated(Gate::Silu))] {
        let (row_bytes, row_count) =
            (WeightFormat::Mxfp4.bytes(inputs).unwrap(), outputs * activation.rows_per_output());
        let byte =
            |index| if index % mxfp4::BLOCK_BYTES == 0 { random.random_range(115..130) } else { random.random() };
        let blocks: Vec<u8> = (0..row_count * row_bytes).map(byte).collect();
        let read_rows = &|rows: std::ops::Range<usize>, bytes: &mut [u8]| {
            bytes.copy_from_slice(&blocks[rows.start * row_bytes..rows.end * row_bytes]);
            Ok(())
        };
        let (weights, bias) =
            (Vec::from_iter(blocks.chunks(row_bytes).map(mxfp4::decode)), random_rows(1, 1, row_count));
        for mut kernels in kernels_for_each_isa(2) {
            let source = LinearSource { inputs, outputs, activation, read_rows, bias: Some(&bias[0]) };
            let layers = [
                kernels.pack_mxfp4(&source).unwrap(),
                pack(&mut kernels, &weights, FORMATS[3], activation, source.bias),
            ];
            let input = matrix_of(&mut kernels, &random_rows(2, 7, inputs));
            for count in 1..=7 {
                let [actual, expected] = layers.each_ref().map(|linear| {
                    let mut output = nan_matrix(&mut kernels, count, outputs);
                    kernels.project(&input, 0..count, None, linear, &mut output, Store::Overwrite);
                    Vec::from_iter(output.rows_mut().map(|row| row.to_vec()))
                });
                assert_eq!(actual, expected, "{} {count}x{inputs}x{outputs}", kernels.isa().name());
            }
        }
    }
}

#[test]
fn a_row_has_the_same_bits_alone_and_in_a_batch_of_several_bands() {
    let (weights, rows) = (random_rows(8, 390, 2500), random_rows(9, 200, 2500));
    for (isa, format) in isas().flat_map(|isa| FORMATS.map(|format| (isa, format))) {
        let (mut one, mut two) = (Kernels::new(isa, 1).unwrap(), Kernels::new(isa, 2).unwrap());
        let (linear, input) = (pack(&mut two, &weights, format, Activation::None, None), matrix_of(&mut one, &rows));
        let (mut alone, mut together) = (nan_matrix(&mut one, 200, 390), nan_matrix(&mut one, 200, 390));
        two.project(&input, 0..200, None, &linear, &mut together, Store::Overwrite);
        assert!((0..200).all(|row| together.row(row).iter().all(|value| !value.is_nan())));
        for row in (0..200).step_by(7) {
            one.project(&input, row..row + 1, None, &linear, &mut alone, Store::Overwrite);
            assert_eq!(bits(alone.row(row)), bits(together.row(row)), "{} {format}", isa.name());
        }
    }
}

#[test]
fn nan_stays_in_its_row_and_is_not_quantized_away() {
    let (weights, mut rows) = (random_rows(10, 5, 100), random_rows(11, 3, 100));
    rows[1][99] = f32::NAN;
    for format in FORMATS {
        for mut kernels in kernels_for_each_isa(1) {
            let (linear, input) =
                (pack(&mut kernels, &weights, format, Activation::None, None), matrix_of(&mut kernels, &rows));
            let mut output = kernels.matrix(3, 5).unwrap();
            kernels.project(&input, 0..3, None, &linear, &mut output, Store::Overwrite);
            assert!((0..3).all(|row| output.row(row).iter().all(|value| value.is_nan() == (row == 1))));
        }
    }
}

#[test]
fn a_packed_table_gives_its_rows_back() {
    let (weights, indices) = (exact_rows(12, 131, 70), [130, 0, 64, 17]);
    for format in FORMATS {
        for mut kernels in kernels_for_each_isa(2) {
            let (table, mut output) =
                (pack(&mut kernels, &weights, format, Activation::None, None), nan_matrix(&mut kernels, 5, 70));
            kernels.look_up(&table, &indices, 3.0, (&mut output, Store::Overwrite), 1);
            for (row, index) in (1..).zip(indices) {
                let mut expected = weights[index as usize].clone();
                if format == WeightFormat::Int8 {
                    expected = int8::Row::encode(&expected).decode();
                }
                expected.iter_mut().for_each(|weight| *weight *= 3.0);
                assert_eq!(output.row(row), &expected[..70], "{} {format}", kernels.isa().name());
            }
        }
    }
}

#[test]
fn a_failed_read_fails_the_packing() {
    let read_rows = &|_, _: &mut [f32]| Err(std::io::Error::other("the disk is gone"));
    let source = LinearSource { inputs: 8, outputs: 200, activation: Activation::None, read_rows, bias: None };
    let result = kernels_for_each_isa(2).next().unwrap().pack(&source, WeightFormat::Int8);
    assert_eq!(result.err().unwrap().to_string(), "the disk is gone");
}

#[test]
fn panels_that_threads_share_give_the_bits_of_one_thread() {
    // The panels are longer than a chunk, and few enough that up to three threads meet in one.
    let (inputs, outputs) = (1100, 130);
    let weights = random_rows(1, outputs, inputs);
    let rows = random_rows(2, 100, inputs);
    for (format, isa) in FORMATS[..2].iter().flat_map(|&format| repeat(format).zip(isas())) {
        let run = |threads: usize, counts: &[usize]| {
            let mut kernels = Kernels::new(isa, threads).unwrap();
            let linear = pack(&mut kernels, &weights, format, Activation::None, None);
            let input = matrix_of(&mut kernels, &rows);
            // A result that is added twice, or never, shows in the sum.
            let mut output = matrix_of(&mut kernels, &vec![vec![1.0; outputs]; rows.len()]);
            let mut start = 0;
            for count in counts {
                kernels.project(&input, start..start + count, None, &linear, &mut output, Store::Add);
                start += count;
            }
            Vec::from_iter((0..rows.len()).map(|row| bits(output.row(row))))
        };
        let expected = run(1, &[100]);
        for threads in [2, 7] {
            assert!(run(threads, &[1, 2, 13, 35, 49]) == expected, "{} {format} on {threads} threads", isa.name());
        }
    }
}
