//! Checks a GPU's projections in every format and with every tile, and its embeddings and selections.

use std::fmt::Debug;

use flowrig_device::{Batch, Executable};
use flowrig_program::{Embed, Operation, Project, Store};
use flowrig_quant::{Activation, Gate};
use flowrig_step::Span;
use rand::prelude::*;

use super::{Kind, Layer, Load, Model, assert_close, batch_of, bits, run, span, values};

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
    /// A case with an activation also has a norm and a bias. Any other adds its result to the output.
    pub activation: Activation,
    /// The inputs have about this size, which f16 may not hold unless they are scaled.
    pub size: f32,
}

pub const CASES: [Case; 8] = [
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
    Case { rows: 10, inputs: 70, outputs: 67, activation: Activation::SquaredRelu, size: 1.0 },
];

/// These have the activations of encoders.
pub const ENCODER_CASES: [Case; 4] = [
    Case { rows: 19, inputs: 70, outputs: 67, activation: Activation::Ungated(Gate::Gelu), size: 1.0 },
    Case { rows: 5, inputs: 6, outputs: 128, activation: Activation::Ungated(Gate::GeluTanh), size: 1.0 },
    Case { rows: 70, inputs: 9, outputs: 33, activation: Activation::Gated(Gate::Gelu), size: 1.0 },
    Case { rows: 3, inputs: 130, outputs: 1, activation: Activation::Ungated(Gate::Silu), size: 1.0 },
];

/// Fills the input and the output, and returns all of the output after a batch of the `rows` and one more.
fn compute(device: &mut (impl Executable + ?Sized), project: Project, rows: usize, filled: [&[f32]; 2]) -> Vec<f32> {
    device.write_rows(project.input, 0..rows + 3, filled[0]);
    device.write_rows(project.output, 0..rows + 3, filled[1]);
    run(device, Operation::Project(project), &batch_of(1..rows + 2));
    device.read_rows(project.output, 0..rows + 3).unwrap()
}

/// Checks each case in its kind of format and within its tolerance, and that all its tiles give the same bits. The
/// cases share one program, and so their kernels. `tiles` is given a case's index, which is also that of its linear
/// layer.
pub fn check<Gpu: Executable + ?Sized, Tile: Copy + Debug>(
    checks: &[(Case, Kind, f32)],
    load: impl FnOnce(&Model) -> Box<Gpu>,
    tiles: impl Fn(&Gpu, usize) -> Vec<Tile>,
    use_tile: impl Fn(&mut Gpu, Tile),
) {
    let random = &mut StdRng::seed_from_u64(1);
    let mut model = Model::new(checks.iter().map(|(case, ..)| case.rows + 3).max().unwrap());
    let declare = |&(Case { inputs, outputs, activation, .. }, kind, _): &(Case, Kind, _)| {
        let is_fused = activation != Activation::None;
        Project {
            input: model.buffer(inputs),
            norm: is_fused.then(|| model.norm(values(random, inputs))),
            linear: model.linear(vec![Layer::new(random, kind, [inputs, outputs], activation)], None),
            output: model.buffer(outputs),
            store: if is_fused { Store::Overwrite } else { Store::Add },
        }
    };
    let projects = Vec::from_iter(checks.iter().map(declare));
    let mut gpu = load(&model);
    let mut oracle = model.interpreted();

    for ((case, kind, tolerance), project) in checks.iter().zip(projects) {
        let Case { rows, inputs, outputs, activation, size } = *case;
        // The batch has one more row than the case, with a NaN that must show. The rows around it must stay as they
        // are.
        let mut sized = |columns| Vec::from_iter(values(random, (rows + 3) * columns).iter().map(|value| value * size));
        let mut input = sized(inputs);
        input[(rows + 2) * inputs - 1] = f32::NAN;
        let before = sized(outputs);
        let expected = &compute(oracle.as_mut(), project, rows, [&input, &before])[outputs..][..rows * outputs];
        // A gate multiplies two errors, and so does a square.
        let tolerance = if activation.is_inner() { 2.0 * tolerance } else { *tolerance };

        let mut first_bits = None;
        for tile in tiles(&gpu, project.linear) {
            let place = (case, kind, tile);
            use_tile(&mut gpu, tile);
            let all = compute(gpu.as_mut(), project, rows, [&input, &before]);
            let actual = &all[outputs..][..rows * outputs];
            assert_close(actual, expected, tolerance, place);
            assert!(all[(rows + 1) * outputs..][..outputs].iter().all(|value| value.is_nan()), "{place:?}");
            for row in [0, rows + 2] {
                assert_eq!(bits(&all[row * outputs..][..outputs]), bits(&before[row * outputs..][..outputs]));
            }
            assert!(*first_bits.get_or_insert_with(|| bits(actual)) == bits(actual), "other bits with {place:?}");
        }
    }
}

pub fn check_tables(kinds: &[Kind], load: Load) {
    const COLUMNS: usize = 2200;
    let random = &mut StdRng::seed_from_u64(2);
    let mut model = Model::new(6);
    let [embedded, selected] = [(); 2].map(|()| model.buffer(COLUMNS));
    let declare = |kind| (kind, model.linear(vec![Layer::new(random, kind, [COLUMNS, 1001], Activation::None)], None));
    let tables = Vec::from_iter(kinds.iter().copied().map(declare));
    let mut sides = [load(&model), model.interpreted()];
    // The table starts at token 10, so other ranks hold the last two of these tokens.
    let spans = [Span { tokens: vec![1010, 10, 628, 1011, 9], ..span(0..5) }];
    for (kind, table) in tables {
        let [actual, expected] = sides.each_mut().map(|side| {
            side.write_rows(embedded, 0..6, &[f32::NAN; 6 * COLUMNS]);
            let embed = Embed {
                table,
                ids: flowrig_program::Ids::Tokens,
                first_token: 10,
                scale: 3.0,
                output: embedded,
                store: Store::Overwrite,
            };
            run(side.as_mut(), Operation::Embed(embed), &Batch::of_spans(1, &spans));
            let select = Operation::Select { input: embedded, output: selected };
            run(side.as_mut(), select, &Batch { rows: 1..6, selected: &[2, 3, 1, 5, 4], ..Batch::default() });
            side.read_rows(selected, 1..6).unwrap()
        });
        assert_close(
            &actual,
            &expected,
            if matches!(kind, Kind::Bf16 | Kind::F16 | Kind::Int8) { 1e-6 } else { 2e-3 },
            kind,
        );
    }
}
