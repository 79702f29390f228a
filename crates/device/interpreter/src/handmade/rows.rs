//! Checks the operations that only copy or scale rows.

use flowrig_device::Executable;
use flowrig_program::{BufferId, Columns, Gate, Gating, Normalise, Operation, Store, SumSquares};
use rand::prelude::*;

use super::{Load, Model, assert_close, batch_of, run, values};

/// Fills three rows of `buffers` at random, runs an operation on the second row, and compares the first buffer.
fn compare(model: &Model, sides: &mut [Box<dyn Executable>; 2], operation: &Operation, buffers: &[BufferId]) {
    let random = &mut StdRng::seed_from_u64(7);
    for &buffer in buffers {
        // A third buffer holds mean squares, which must be positive.
        let shift = if buffers.get(2) == Some(&buffer) { 1.5 } else { 0.0 };
        let columns = model.program.buffers[buffer].columns;
        let rows = Vec::from_iter(values(random, 3 * columns).iter().map(|value| value + shift));
        sides.iter_mut().for_each(|side| side.write_rows(buffer, 0..3, &rows));
    }
    let [actual, expected] = sides.each_mut().map(|side| {
        run(side.as_mut(), operation.clone(), &batch_of(1..2));
        side.read_rows(buffers[0], 0..3).unwrap()
    });
    assert_close(&actual, &expected, 1e-5, operation);
}

/// Checks norms of whole rows of each of these `widths`, and of some columns: in groups, in place, with a factor, and
/// with a mean square that has been summed before.
pub fn check_norms(load: Load, widths: &[usize]) {
    let random = &mut StdRng::seed_from_u64(5);
    let mut model = Model::new(3);
    let mut whole = |model: &mut Model, columns, gains| {
        let [input, output] = [(); 2].map(|()| model.buffer(columns));
        Normalise::of_rows(input, model.norm(values(random, gains)), columns, output, Store::Add)
    };
    let mut norms = Vec::from_iter(widths.iter().map(|&columns| whole(&mut model, columns, columns)));
    let squares = Columns { buffer: model.buffer(3), first: 1 };
    let factor = Some(model.vector(vec![-0.3]));
    // Each case has the first columns of the input and of the output, a group's length, and the number of gains.
    for ([from, to], group_len, gains) in [([3, 6], 21, 21), ([8, 64], 68, 204)] {
        let wide = whole(&mut model, 300, gains);
        let input = Columns { first: from, ..wide.input };
        let output = Columns { first: to, ..wide.output };
        let grouped = Normalise { input, output, len: 3 * group_len, group_len, factor, ..wide };
        let in_place = Normalise { output: input, store: Store::Overwrite, factor: None, ..grouped };
        let given = Normalise { len: gains, group_len: gains, mean_square: Some(squares), ..in_place };
        norms.extend([grouped, Normalise { store: Store::Overwrite, ..grouped }, in_place, given]);
    }
    let sides = &mut [load(&model), model.interpreted()];
    for normalise @ Normalise { input, len, output, .. } in norms {
        compare(&model, sides, &Operation::Normalise(normalise), &[output.buffer, input.buffer, squares.buffer]);
        if normalise.mean_square.is_some() {
            let sum = SumSquares { input, len, scale: 0.01, output: squares };
            compare(&model, sides, &Operation::SumSquares(sum), &[squares.buffer, input.buffer]);
        }
    }
}

/// Checks gates for single columns, for groups of columns and for whole rows, among which some saturate and one is NaN.
pub fn check_gates(load: Load) {
    let random = &mut StdRng::seed_from_u64(5);
    let mut model = Model::new(4);
    let cases: [(usize, usize, usize); _] = [(1, 1, 0), (70, 1, 33), (1024, 1, 64), (36, 12, 1), (300, 300, 7)];
    let cases = cases.map(|case| (case, Gating::Sigmoid)).into_iter().chain([((70, 1, 33), Gating::Gelu)]);
    let gates = Vec::from_iter(cases.map(|((columns, columns_per_gate, first), function)| Gate {
        gates: Columns { buffer: model.buffer(first + columns / columns_per_gate), first },
        columns_per_gate,
        values: model.buffer(columns),
        function,
    }));
    let mut sides = [load(&model), model.interpreted()];
    for gate in gates {
        let [columns, gate_columns] = [gate.values, gate.gates.buffer].map(|id| model.program.buffers[id].columns);
        let before = values(random, 4 * columns);
        let mut inputs = Vec::from_iter(values(random, 4 * gate_columns).iter().map(|value| 200.0 * value.powi(9)));
        inputs[3 * gate_columns - 1] = f32::NAN;
        let [actual, expected] = sides.each_mut().map(|side| {
            side.write_rows(gate.gates.buffer, 0..4, &inputs);
            side.write_rows(gate.values, 0..4, &before);
            run(side.as_mut(), Operation::Gate(gate), &batch_of(1..3));
            let mut after = side.read_rows(gate.values, 0..4).unwrap();
            let faults = Vec::from_iter(after.drain(3 * columns - gate.columns_per_gate..3 * columns));
            assert!(faults.iter().all(|value| value.is_nan()), "{gate:?}");
            after
        });
        assert_close(&actual, &expected, 1e-5, gate);
    }
}
