use flowrig_gpu::{Adapter, Gpu, Tile};
use flowrig_model::{Device, Projection};
use flowrig_quant::{Activation, Gate};
use rand::prelude::*;

use crate::layers::{KINDS, Kind, Layer};
use crate::{EPSILON, adapters_by, assert_close, bits, matrix, normalised, values};

#[derive(Clone, Copy, Debug)]
struct Case {
    rows: usize,
    inputs: usize,
    outputs: usize,
    /// With one come a norm and a bias. Otherwise the result is added to the output.
    activation: Activation,
    /// Of the inputs, which f16 could not hold unscaled.
    size: f32,
}

const CASES: [Case; 7] = [
    Case { rows: 1, inputs: 1, outputs: 1, activation: Activation::None, size: 1.0 },
    Case { rows: 7, inputs: 63, outputs: 15, activation: Activation::Gated(Gate::GeluTanh), size: 1e6 },
    Case { rows: 16, inputs: 64, outputs: 64, activation: Activation::None, size: 1e9 },
    Case {
        rows: 17,
        inputs: 513,
        outputs: 33,
        activation: Activation::Gated(Gate::Clamped { slope: 1.7, limit: 12.0 }),
        size: 1.0,
    },
    Case { rows: 33, inputs: 1100, outputs: 17, activation: Activation::None, size: 1e-9 },
    Case { rows: 9, inputs: 200, outputs: 5, activation: Activation::Capped(6.0), size: 1.0 },
    Case { rows: 131, inputs: 130, outputs: 65, activation: Activation::Gated(Gate::Silu), size: 1.0 },
];

fn check(
    gpu: &mut Gpu,
    adapter: &Adapter,
    tiles: &[Tile],
    case @ Case { rows, inputs, outputs, activation, size }: Case,
    kind: Kind,
) {
    let (random, fused) = (&mut StdRng::seed_from_u64(1), activation != Activation::None);
    let (layer, gains) = (Layer::new(random, kind, [inputs, outputs], activation), values(random, inputs));
    let linear = gpu.pack(&Layer::source(vec![&layer])).unwrap();
    let by = Projection { norm: fused.then(|| gpu.norm(gains.clone(), EPSILON).unwrap()), linear };
    // One row before and one after must stay as they are. The row before that has a fault, which must show.
    let sized = |values: Vec<f32>| values.into_iter().map(|value| value * size).collect::<Vec<_>>();
    let mut input = sized(values(random, (rows + 3) * inputs));
    input[(rows + 2) * inputs - 1] = f32::NAN;
    let before = sized(values(random, (rows + 3) * outputs));

    let row = |(input, before): (&[f32], &[f32])| match fused {
        true => layer.apply(&normalised(input, &gains)),
        false => layer.apply(input).iter().zip(before).map(|(sum, before)| sum + before).collect(),
    };
    let expected = Vec::from_iter(input.chunks(inputs).zip(before.chunks(outputs)).skip(1).take(rows).flat_map(row));
    // A gate multiplies two errors.
    let tolerance = kind.tolerance(adapter.features) * activation.rows_per_output() as f32;

    let (input, mut output, mut first_bits) = (matrix(gpu, inputs, &input), matrix(gpu, outputs, &before), None);
    for &tile in tiles {
        gpu.tiles = vec![tile];
        gpu.write(&before, &mut output, 0..rows + 3);
        (if fused { Gpu::project } else { Gpu::project_add })(gpu, &by, &input, &mut output, 1..rows + 2);
        let (all, place) = (gpu.read(&output, 0..rows + 3).unwrap(), (case, kind, tile, adapter.features));
        let actual = &all[outputs..][..rows * outputs];
        assert_close(actual, &expected, tolerance, place);
        assert!(all[(rows + 1) * outputs..][..outputs].iter().all(|value| value.is_nan()), "{place:?}");
        for row in [0, rows + 2] {
            assert_eq!(bits(&all[row * outputs..][..outputs]), bits(&before[row * outputs..][..outputs]));
        }
        assert!(*first_bits.get_or_insert_with(|| bits(actual)) == bits(actual), "other bits with {place:?}");
    }
}

/// `tiles` chooses among all, by a number that changes with the kind and with the adapter.
fn check_kinds(kinds: &[Kind], tiles: impl Fn(Vec<Tile>, usize) -> Vec<Tile>) {
    for (first_turn, adapter) in Adapter::for_tests().into_iter().enumerate() {
        let mut gpu = Gpu::new(&adapter).unwrap();
        for (turn, &kind) in (first_turn..).zip(kinds) {
            let tiles = tiles(Tile::all(adapter.features), turn);
            CASES.into_iter().for_each(|case| check(&mut gpu, &adapter, &tiles, case, kind));
        }
    }
}

#[test]
fn every_tile_gives_the_reference_product_in_the_same_bits() {
    check_kinds(&KINDS[..2], |all, _| all);
}

/// With a small and a large tile, since a software adapter takes seconds to compile each.
#[test]
fn so_it_does_with_weights_in_groups() {
    check_kinds(&KINDS[2..], |all, turn| vec![all[turn % 2], all[2 + turn / 2 % 2]]);
}

#[test]
fn weights_larger_than_a_binding_are_split() {
    for mut adapter in adapters_by(|features| (features.f16, features.cooperative.is_some())) {
        adapter.max_buffer_bytes = 1 << 18;
        let mut gpu = Gpu::new(&adapter).unwrap();
        for (kind, case) in [(Kind::F16, CASES[0]), (Kind::Calibrated, CASES[6])] {
            check(
                &mut gpu,
                &adapter,
                &Tile::all(adapter.features)[..1],
                Case { rows: 2, inputs: 1100, outputs: 301, ..case },
                kind,
            );
        }
        // A table is in its own order.
        for kind in KINDS.into_iter().filter(|&kind| kind != Kind::Calibrated) {
            let layer = Layer::new(&mut StdRng::seed_from_u64(2), kind, [1100, 501], Activation::None);
            let table = gpu.pack(&Layer::source(vec![&layer])).unwrap();
            let (mut rows, mut chosen) = (matrix(&mut gpu, 1100, &[f32::NAN; 5500]), gpu.buffer(4, 1100).unwrap());
            gpu.embed(&table, &[500, 0, 118, 501], 3.0, &mut rows, 1);
            gpu.select(&rows, &[2, 3, 1, 4], &mut chosen);
            let scaled = [0, 118, 500].into_iter().flat_map(|token| &layer.weights[token]).map(|weight| 3.0 * weight);
            let tolerance = if matches!(kind, Kind::F16 | Kind::Int8) { 1e-6 } else { 2e-3 };
            assert_close(
                &gpu.read(&chosen, 0..4).unwrap(),
                &Vec::from_iter(scaled.chain([0.0; 1100])),
                tolerance,
                kind,
            );
        }
    }
}

#[test]
fn a_normalised_row_is_added() {
    for adapter in adapters_by(|features| features.subgroups) {
        let (mut gpu, random) = (Gpu::new(&adapter).unwrap(), &mut StdRng::seed_from_u64(5));
        for columns in [1, 63, 1024, 1100] {
            let [gains, input, before] = [1, 3, 3].map(|rows| values(random, rows * columns));
            let (norm, mut output) = (gpu.norm(gains.clone(), EPSILON).unwrap(), matrix(&mut gpu, columns, &before));
            let buffer = matrix(&mut gpu, columns, &input);
            gpu.add_normalised(&norm, &buffer, &mut output, 1..2);
            let mut expected = before.clone();
            expected[columns..]
                .iter_mut()
                .zip(normalised(&input[columns..][..columns], &gains))
                .for_each(|(sum, term)| *sum += term);
            assert_close(&gpu.read(&output, 0..3).unwrap(), &expected, 1e-5, columns);
        }
    }
}
