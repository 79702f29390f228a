//! Checks the kernel for group-quantized weights against scalar products, in every layout.

use flowrig_kernels::{Kernels, Linear, LinearSource, Store};
use flowrig_quant::groups::{BLOCK, Codes, Layout, Part, Row, Scheme};
use flowrig_quant::{Activation, Gate, int4, int8, mxfp4};
use rand::prelude::*;

use crate::{assert_close, bits, dot, kernels_for_each_isa, matrix_of, nan_matrix, random_rows};

const FULL_RANGE: Codes = Codes::Four([-128, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 127]);
const CODES: [Codes; 7] =
    [Codes::Two, Codes::linear(0), mxfp4::LAYOUT.codes, int4::LAYOUT.codes, FULL_RANGE, Codes::Six, Codes::Eight];

struct Layer {
    scheme: Scheme,
    inputs: usize,
    rows: Vec<Row>,
}

impl Layer {
    /// Makes random weights. Their scales and minima are far below f16's range, but exact in it once rescaled.
    fn random(random: &mut StdRng, inputs: usize, scheme: Scheme) -> Self {
        let mut row = |part: &Part| {
            let mut row = Row::default();
            row.reset(inputs);
            for (block, layout) in part.layouts.iter().enumerate() {
                let levels = layout.codes.levels();
                row.levels[block * BLOCK..][..BLOCK].fill_with(|| *levels.choose(random).unwrap());
                for start in (block * BLOCK..).step_by(layout.group).take(BLOCK / layout.group) {
                    let [scale, minimum] =
                        [-31, -28].map(|power| random.random_range(-999..999) as f32 * 2f32.powi(power));
                    row.set_group(start, layout.group, scale, if layout.has_minima { minimum } else { 0.0 });
                }
            }
            row
        };
        let rows = scheme.parts.iter().flat_map(|part| vec![part; part.rows]).map(&mut row).collect();
        Self { scheme, inputs, rows }
    }

    fn pack(&self, kernels: &mut Kernels, activation: Activation) -> Linear {
        let read_rows = &|range, rows: &mut [Row]| {
            rows.clone_from_slice(&self.rows[range]);
            Ok(())
        };
        let outputs = self.rows.len() / activation.rows_per_output();
        let source = LinearSource { inputs: self.inputs, outputs, activation, read_rows, bias: None };
        kernels.pack_groups(&source, &self.scheme).unwrap()
    }

    /// Compares the product with the reference, and checks that a row has the same bits in a batch of any size.
    fn check(&self, input: &[Vec<f32>], activation: Activation) {
        let weights = Vec::from_iter(self.rows.iter().map(Row::values));
        let outputs = weights.len() / activation.rows_per_output();
        let reference = |input: &Vec<f32>| {
            let input = quantized(input, self.scheme.is_rotated);
            let output = |index: usize| match activation {
                Activation::Gated(gate) => {
                    gate.apply(dot(&input, &weights[index]), dot(&input, &weights[outputs + index]))
                }
                _ => dot(&input, &weights[index]),
            };
            Vec::from_iter((0..outputs).map(output))
        };
        let expected = Vec::from_iter(input.iter().map(reference));
        for mut kernels in kernels_for_each_isa(2) {
            let (linear, matrix) = (self.pack(&mut kernels, activation), matrix_of(&mut kernels, input));
            let case = format!("{} {:?}", kernels.isa().name(), self.scheme.parts[0].layouts[0]);
            let mut all = nan_matrix(&mut kernels, input.len(), outputs);
            kernels.project(&matrix, 0..input.len(), None, &linear, &mut all, Store::Overwrite);
            expected.iter().enumerate().for_each(|(row, expected)| assert_close(all.row(row), expected, 2e-4, &case));
            for count in 1..input.len().min(10) {
                let mut some = nan_matrix(&mut kernels, input.len(), outputs);
                kernels.project(&matrix, 1..1 + count, None, &linear, &mut some, Store::Overwrite);
                (1..=count).for_each(|row| assert_eq!(bits(some.row(row)), bits(all.row(row)), "{case} {count}"));
            }
        }
    }
}

/// Returns the input as the kernel sees it, after quantization to int8 groups.
fn quantized(input: &[f32], is_rotated: bool) -> Vec<f32> {
    if !is_rotated {
        return Row::of_floats(input).values();
    }
    let block = |block: &[f32]| {
        let int8::Row { codes, scale } = int8::Row::encode(block);
        codes.into_iter().map(move |code| scale * f32::from(code))
    };
    input.chunks(BLOCK).flat_map(block).collect()
}

fn large_rows(seed: u64, rows: usize, columns: usize) -> Vec<Vec<f32>> {
    random_rows(seed, rows, columns).into_iter().map(|row| row.iter().map(|value| value * 1e4).collect()).collect()
}

fn random_layout(random: &mut StdRng, is_rotated: bool) -> Layout {
    let group = *[16, 32, 64][usize::from(is_rotated)..][..2].choose(random).unwrap();
    Layout { codes: *CODES.choose(random).unwrap(), group, has_minima: random.random() }
}

/// Makes a layer whose parts have these numbers of `rows` and end inside panels, with a layout for every 64 columns.
fn mixed(random: &mut StdRng, inputs: usize, rows: &[usize], is_rotated: bool) -> Layer {
    let part = |&rows| Part {
        rows,
        layouts: (0..inputs.div_ceil(BLOCK)).map(|_| random_layout(random, is_rotated)).collect(),
    };
    let parts = rows.iter().map(part).collect();
    Layer::random(random, inputs, Scheme { is_rotated, order: None, parts })
}

#[test]
fn each_layout_matches_the_reference_with_the_same_bits_for_any_rows() {
    let random = &mut StdRng::seed_from_u64(1);
    for codes in CODES {
        for (group, has_minima, inputs, rows) in [(16, true, 32, 1), (32, false, 352, 65), (64, false, 570, 17)] {
            let parts = vec![Part::uniform(rows, inputs, Layout { codes, group, has_minima })];
            let layer = Layer::random(random, inputs, Scheme { is_rotated: group == 64, order: None, parts });
            layer.check(&large_rows(2, 53, inputs), Activation::None);
        }
    }
}

#[test]
fn more_rows_than_share_one_decoding_match_the_reference() {
    let parts = vec![Part::uniform(3, 64, Layout { codes: Codes::linear(0), group: 32, has_minima: true })];
    let layer = Layer::random(&mut StdRng::seed_from_u64(2), 64, Scheme { is_rotated: false, order: None, parts });
    layer.check(&large_rows(2, 390, 64), Activation::None);
}

#[test]
fn rows_and_blocks_may_differ_in_their_layouts() {
    let random = &mut StdRng::seed_from_u64(3);
    for (is_rotated, activation) in [(false, Activation::None), (true, Activation::Gated(Gate::Silu))] {
        mixed(random, 300, &[64, 70, 3, 3], is_rotated).check(&large_rows(4, 19, 300), activation);
    }
}

/// Scales that are powers of two take a way of their own. Some columns here have a block that must not take it.
#[test]
fn mxfp4_keeps_its_values_however_far_its_exponents_spread() {
    const INPUTS: usize = 1120;
    const ROWS: usize = 130;
    let random = &mut StdRng::seed_from_u64(9);
    let row = |index: usize| {
        let mut blocks = Vec::from_iter((0..INPUTS / mxfp4::BLOCK_LEN * mxfp4::BLOCK_BYTES).map(|_| random.random()));
        blocks.chunks_mut(mxfp4::BLOCK_BYTES).for_each(|block| block[0] = random.random_range(85..=110));
        match index {
            70 => blocks[0] = 0,
            129 => blocks[20 * mxfp4::BLOCK_BYTES] = 110 - 38,
            _ => {}
        }
        let mut row = Row::default();
        mxfp4::to_row(&blocks, &mut row);
        (row, mxfp4::decode(&blocks))
    };
    let (rows, values): (_, Vec<_>) = (0..ROWS).map(row).unzip();
    let parts = vec![Part::uniform(ROWS, INPUTS, mxfp4::LAYOUT)];
    let layer = Layer { scheme: Scheme { is_rotated: false, order: None, parts }, inputs: INPUTS, rows };
    layer.check(&large_rows(10, 19, INPUTS), Activation::None);

    // Each input row picks one weight of every column, and is exact in eight bits.
    let picked = [0, 31, 32, 300, 20 * mxfp4::BLOCK_LEN, 650, INPUTS - 1].repeat(3);
    let one_hot = |&own| Vec::from_iter((0..INPUTS).map(|input| if input == own { 127.0 } else { 0.0 }));
    let inputs = Vec::from_iter(picked.iter().map(one_hot));
    for mut kernels in kernels_for_each_isa(1) {
        let linear = layer.pack(&mut kernels, Activation::None);
        let input = matrix_of(&mut kernels, &inputs);
        let mut output = nan_matrix(&mut kernels, picked.len(), ROWS);
        kernels.project(&input, 0..picked.len(), None, &linear, &mut output, Store::Overwrite);
        for (row, input) in picked.iter().copied().enumerate() {
            let expected = Vec::from_iter(values.iter().map(|weights| 127.0 * weights[input]));
            assert_eq!(output.row(row), expected, "{} {input}", kernels.isa().name());
        }
    }
}

#[test]
fn extreme_codes_do_not_saturate() {
    for codes in CODES {
        let parts = vec![Part::uniform(2, 64, Layout { codes, group: 32, has_minima: false })];
        let mut layer =
            Layer::random(&mut StdRng::seed_from_u64(5), 64, Scheme { is_rotated: false, order: None, parts });
        layer.rows[0].levels.fill(codes.levels().into_iter().max().unwrap());
        layer.rows[1].levels.fill(codes.levels().into_iter().min().unwrap());
        layer.check(
            &[1e4, -1e4].repeat(9).into_iter().map(|value| vec![value; 64]).collect::<Vec<_>>(),
            Activation::None,
        );
    }
}

#[test]
fn a_table_in_groups_gives_its_rows_back() {
    for is_rotated in [false, true] {
        let layer = mixed(&mut StdRng::seed_from_u64(6), 1000, &[70, 9], is_rotated);
        for mut kernels in kernels_for_each_isa(2) {
            let (table, mut output) = (layer.pack(&mut kernels, Activation::None), nan_matrix(&mut kernels, 3, 1000));
            kernels.look_up(&table, &[78, 0, 69], 1.0, (&mut output, flowrig_kernels::Store::Overwrite), 0);
            for (row, index) in [78, 0, 69].into_iter().enumerate() {
                let mut expected = layer.rows[index].values();
                if is_rotated {
                    int8::rotate(&mut expected);
                }
                assert_eq!(output.row(row), &expected[..1000], "{}", kernels.isa().name());
            }
        }
    }
}

#[test]
fn nan_in_an_input_or_a_scale_is_not_quantized_away() {
    let mut layer = mixed(&mut StdRng::seed_from_u64(7), 100, &[2], false);
    layer.rows[1].set_group(0, 32, f32::NAN, 0.0);
    let mut rows = random_rows(8, 2, 100);
    rows[1][99] = f32::NAN;
    for mut kernels in kernels_for_each_isa(1) {
        let (linear, input) = (layer.pack(&mut kernels, Activation::None), matrix_of(&mut kernels, &rows));
        let mut output = kernels.matrix(2, 2).unwrap();
        kernels.project(&input, 0..2, None, &linear, &mut output, Store::Overwrite);
        assert_eq!(
            [0, 1].map(|row| [0, 1].map(|column| output.row(row)[column].is_nan())),
            [[false, true], [true, true]]
        );
    }
}
