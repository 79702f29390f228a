//! Checks an encoder's small operations: its embeddings, LayerNorm, maps and pooling.

use std::ops::Range;

use flowrig_device::{Batch, Executable};
use flowrig_program::{BufferId, Columns, Embed, Ids, Map, Mapping, Normalise, Operation, Pool, Reduction, Store};
use flowrig_quant::Activation;
use flowrig_step::Span;
use rand::prelude::*;

use super::{Kind, Layer, Load, Model, assert_close, batch_of, bits, run, span, values};

/// Fills some buffers on both sides, runs an operation, and returns all rows of the first buffer from each.
fn on_both(
    sides: &mut [Box<dyn Executable>; 2],
    filled: &[(BufferId, &[f32])],
    rows: usize,
    operation: &Operation,
    batch: &Batch,
) -> [Vec<f32>; 2] {
    sides.each_mut().map(|side| {
        filled.iter().for_each(|&(buffer, values)| side.write_rows(buffer, 0..rows, values));
        run(side.as_mut(), operation.clone(), batch);
        side.read_rows(filled[0].0, 0..rows).unwrap()
    })
}

/// Where a value that is not finite is expected, it has to come. All others are compared as by [`assert_close`].
#[track_caller]
fn assert_alike([actual, expected]: [Vec<f32>; 2], tolerance: f32, case: impl std::fmt::Debug) {
    let (finite, others): (Vec<_>, Vec<_>) = actual.into_iter().zip(expected).partition(|both| both.1.is_finite());
    for (actual, expected) in others {
        assert!(actual == expected || actual.is_nan() && expected.is_nan(), "{actual} for {expected} in {case:?}");
    }
    let (actual, expected): (Vec<_>, Vec<_>) = finite.into_iter().unzip();
    assert_close(&actual, &expected, tolerance, case);
}

/// Checks that tables of these `kinds` are looked up by each kind of id, and that their rows are added to the output.
pub fn check_embeddings(load: Load, kinds: &[Kind]) {
    const COLUMNS: usize = 200;
    const ROWS: usize = 12;
    const PADDING: u32 = 1;
    let random = &mut StdRng::seed_from_u64(2);
    let mut model = Model::new(ROWS);
    let output = model.buffer(COLUMNS);
    for &kind in kinds {
        let table = model.linear(vec![Layer::new(random, kind, [COLUMNS, 37], Activation::None)], None);
        let embed = |ids| Operation::Embed(Embed { table, ids, first_token: 0, scale: 0.7, output, store: Store::Add });
        model
            .program
            .forward
            .extend([Ids::Tokens, Ids::Positions, Ids::PositionsAfter(PADDING), Ids::Types].map(embed));
    }
    let spans = [
        Span { tokens: vec![36, 0, PADDING, 5, PADDING, 9], second_text: Some(4), ..span(0..6) },
        Span { tokens: vec![7], ..span(0..1) },
        Span { tokens: vec![3, 3, 20], second_text: Some(35), ..span(34..37) },
    ];
    let before = values(random, ROWS * COLUMNS);
    let sides = &mut [load(&model), model.interpreted()];
    for (operations, kind) in model.program.forward.chunks(4).zip(kinds) {
        let tolerance = if matches!(kind, Kind::Bf16 | Kind::F16 | Kind::Int8) { 1e-6 } else { 2e-3 };
        for operation in operations {
            let results = on_both(sides, &[(output, &before)], ROWS, operation, &Batch::of_spans(1, &spans));
            assert_alike(results, tolerance, (kind, operation));
        }
    }
}

/// Checks LayerNorms of each of these `widths`: of whole rows and of some columns, in place, and without a bias.
pub fn check_centred_norms(load: Load, widths: &[usize]) {
    const ROWS: usize = 5;
    let random = &mut StdRng::seed_from_u64(5);
    let mut model = Model::new(ROWS);
    let mut norms = Vec::new();
    for &len in widths {
        let [input, output, wide] = [len, len, len + 9].map(|columns| model.buffer(columns));
        let plain = Normalise::of_rows(input, model.norm(values(random, len)), len, output, Store::Overwrite);
        let whole = Normalise { is_centred: true, bias: Some(model.vector(values(random, len))), ..plain };
        let part = Columns { buffer: wide, first: 3 };
        norms.extend([whole, Normalise { input: part, output: part, bias: None, ..whole }]);
    }
    let sides = &mut [load(&model), model.interpreted()];
    // With the large mean, a variance that came from the mean of the squares would have no correct digit.
    for (mean, tolerance) in [(0.3, 1e-5), (3000.0, 4e-3)] {
        for &norm @ Normalise { input, output, len, .. } in &norms {
            let columns = model.program.buffers[input.buffer].columns;
            let before = values(random, ROWS * columns);
            let mut inputs = Vec::from_iter(values(random, ROWS * columns).iter().map(|value| value + mean));
            inputs[3 * columns + input.first + len - 1] = f32::NAN;
            let filled = [(output.buffer, &before[..]), (input.buffer, &inputs)];
            let [actual, expected] = on_both(sides, &filled, ROWS, &Operation::Normalise(norm), &batch_of(1..4));
            // The values that stay may be large, and would hide the errors of the others.
            let is_result = |index: &usize| {
                (1..4).contains(&(index / columns)) && (output.first..output.first + len).contains(&(index % columns))
            };
            let (results, kept): (Vec<_>, Vec<_>) = (0..actual.len()).partition(is_result);
            assert!(kept.into_iter().all(|index| actual[index] == expected[index]), "a stray write in {norm:?}");
            let results = [actual, expected].map(|all| results.iter().map(|&index| all[index]).collect());
            assert_alike(results, tolerance, (norm, mean));
        }
    }
}

/// Checks each function in place and between buffers, on values among which some are not finite.
pub fn check_maps(load: Load) {
    const ROWS: usize = 4;
    const COLUMNS: usize = 1100;
    let random = &mut StdRng::seed_from_u64(6);
    let mut model = Model::new(ROWS);
    let [input, output] = [(); 2].map(|()| model.buffer(COLUMNS));
    let mut maps = Vec::new();
    for (len, from, to) in [(1, 7, 0), (70, 3, 33), (COLUMNS, 0, 0)] {
        let [low, high, lowest, highest] =
            [-0.25, 0.5, f32::NEG_INFINITY, f32::INFINITY].map(|bound| model.vector(vec![bound]));
        let [means, scales] = [(); 2].map(|()| model.vector(values(random, len)));
        let clamps = [(low, high), (lowest, highest), (high, low)].map(|(min, max)| Mapping::Clamp { min, max });
        let input = Columns { buffer: input, first: from };
        for function in clamps.into_iter().chain([Mapping::Standardise { factor: 1.7, means, scales }]) {
            maps.extend([input, Columns { buffer: output, first: to }].map(|output| Map {
                input,
                len,
                function,
                output,
            }));
        }
    }
    let before = values(random, ROWS * COLUMNS);
    let mut inputs = values(random, ROWS * COLUMNS);
    inputs[2 * COLUMNS + 7..][..3].copy_from_slice(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY]);
    let sides = &mut [load(&model), model.interpreted()];
    for map in maps {
        let filled = [(map.output.buffer, &before[..]), (input, &inputs)];
        assert_alike(on_both(sides, &filled, ROWS, &Operation::Map(map), &batch_of(1..3)), 1e-6, map);
    }
}

/// Checks each reduction of rows of each of these `widths`, and that a segment gives the same bits alone.
pub fn check_pooling(load: Load, widths: &[usize]) {
    const ROWS: usize = 400;
    const JOINED: usize = 3;
    // Segments come in any order and may overlap. Row 396 has a NaN.
    const MIXED: [Range<usize>; 5] = [40..371, 2..3, 3..36, 390..399, 30..46];
    const EVEN: [Range<usize>; 3] = [7..7 + JOINED, 395..395 + JOINED, 1..1 + JOINED];
    let random = &mut StdRng::seed_from_u64(8);
    let mut model = Model::new(ROWS);
    let mut pools = Vec::new();
    for &columns in widths {
        let [input, reduced, joined] = [columns, columns, JOINED * columns].map(|columns| model.buffer(columns));
        let kinds = [(Reduction::Mean, reduced), (Reduction::Max, reduced), (Reduction::Join, joined)];
        pools.extend(kinds.map(|(reduction, output)| Pool { input, reduction, output }));
    }
    let sides = &mut [load(&model), model.interpreted()];
    for pool @ Pool { input, reduction, output } in pools {
        let [inputs, outputs] = [input, output].map(|id| model.program.buffers[id].columns);
        // Most values are negative, so that a maximum that started from zero would show.
        let mut rows = Vec::from_iter(values(random, ROWS * inputs).iter().map(|value| value - 0.9));
        rows[397 * inputs - 1] = f32::NAN;
        let before = values(random, ROWS * outputs);
        let segments = if reduction == Reduction::Join { &EVEN[..] } else { &MIXED };
        let operation = Operation::Pool(pool);
        let batch = Batch { rows: 1..1 + segments.len(), segments, ..Batch::default() };
        let results = on_both(sides, &[(output, &before), (input, &rows)], ROWS, &operation, &batch);
        let first = bits(&results[0][outputs..2 * outputs]);
        assert_alike(results, if reduction == Reduction::Mean { 4e-6 } else { 0.0 }, pool);

        let device = sides[0].as_mut();
        let len = segments[0].len();
        device.write_rows(input, 1..1 + len, &rows[segments[0].start * inputs..][..len * inputs]);
        run(device, operation, &Batch { rows: 0..1, segments: std::slice::from_ref(&(1..1 + len)), ..batch });
        assert!(bits(&device.read_rows(output, 0..1).unwrap()) == first, "other bits alone in {pool:?}");
    }
}
