//! Checks the projection of each head by a matrix of its own.

use flowrig_program::{Operation, ProjectHeads};
use flowrig_quant::Activation;
use rand::prelude::*;

use super::{Kind, Layer, Load, Model, assert_close, batch_of, bits, run, values};

/// Each has the heads, the channels that are passed through, and the inputs and the outputs of one head. The last two
/// have the sizes of DeepSeek V3.
pub const CASES: [[usize; 4]; 5] = [[1, 0, 1, 1], [3, 6, 10, 41], [5, 0, 67, 7], [2, 64, 128, 512], [3, 0, 512, 128]];

const ROWS: usize = 70;

/// Checks that weights of this `kind` give results within `tolerance` of the interpreter's, with the same bits in any
/// batch, and that no other row is written.
pub fn check(load: Load, cases: &[[usize; 4]], kind: Kind, tolerance: f32) {
    let random = &mut StdRng::seed_from_u64(6);
    let mut model = Model::new(ROWS);
    let declare = |&[heads, passed, inputs, outputs]: &[usize; 4]| ProjectHeads {
        input: model.buffer(heads * (passed + inputs) + 3),
        heads,
        passed,
        linear: model.linear(vec![Layer::new(random, kind, [inputs, heads * outputs], Activation::None)], None),
        output: model.buffer(heads * (passed + outputs)),
    };
    let operations = Vec::from_iter(cases.iter().map(declare));
    model.program.forward.extend(operations.iter().copied().map(Operation::ProjectHeads));
    let mut sides = [load(&model), model.interpreted()];
    for (project, case) in operations.into_iter().zip(cases) {
        let [input_columns, columns] = [project.input, project.output].map(|id| model.program.buffers[id].columns);
        let mut input = values(random, ROWS * input_columns);
        // The columns that follow the heads must not matter.
        input.chunks_mut(input_columns).for_each(|row| row[input_columns - 3..].fill(f32::NAN));
        let before = values(random, ROWS * columns);
        let mut compute = |side: usize, rows| {
            let side = sides[side].as_mut();
            side.write_rows(project.input, 0..ROWS, &input);
            side.write_rows(project.output, 0..ROWS, &before);
            run(side, Operation::ProjectHeads(project), &batch_of(rows));
            side.read_rows(project.output, 0..ROWS).unwrap()
        };
        let whole = compute(0, 0..ROWS);
        assert_close(&whole, &compute(1, 0..ROWS), tolerance, case);
        for rows in [0..1, ROWS - 1..ROWS, 2..5, 3..11, 5..21, 1..18, 30..63, 4..69] {
            let own = rows.start * columns..rows.end * columns;
            let mut expected = before.clone();
            expected[own.clone()].copy_from_slice(&whole[own]);
            assert!(bits(&compute(0, rows.clone())) == bits(&expected), "rows {rows:?} of {case:?}");
        }
    }
}
