//! Checks the operations on several residual streams.

use flowrig_program::{Columns, Compare, Inject, Mix, Operation, Store, StreamOperation, Weighting};
use rand::prelude::*;

use super::{Load, Model, assert_close, batch_of, run, values};

const ROWS: usize = 4;
/// Each case is a number of streams and their width.
const CASES: [(usize, usize); 4] = [(2, 1), (3, 35), (4, 128), (4, 1029)];
/// These scores saturate a sigmoid, or lie around the point where the root is cut off.
const EXTREME_SCORES: [f32; 4] = [0.0, -1e-9, 200.0, -9000.0];

fn operations(model: &mut Model, count: usize, len: usize) -> [StreamOperation; 6] {
    let [streams, gates] = [(); 2].map(|()| model.buffer(count * len));
    let keys = model.buffer((count + 1) * len);
    let single = model.buffer(len);
    let scores = model.buffer(count);
    let inject = |buffer, first, weighting: Option<Weighting>, store| {
        let scores = weighting.map(|weighting| (Columns { buffer: gates, first: count * len - count }, weighting));
        StreamOperation::Inject(Inject { input: Columns { buffer, first }, scores, output: streams, store })
    };
    [
        StreamOperation::Mix(Mix { streams, count, gates, output: single }),
        StreamOperation::Mix(Mix { streams: keys, count: 1, gates: keys, output: single }),
        StreamOperation::Compare(Compare { queries: streams, keys, output: scores }),
        inject(single, 0, None, Store::Overwrite),
        inject(single, 0, Some(Weighting::Doubled), Store::Add),
        inject(keys, count * len, Some(Weighting::Rooted), Store::Overwrite),
    ]
}

/// Checks that each operation matches the interpreter in its rows, and leaves the others as they are.
pub fn check(load: Load) {
    let random = &mut StdRng::seed_from_u64(4);
    let mut model = Model::new(ROWS);
    let cases = CASES.map(|(count, len)| operations(&mut model, count, len));
    let mut sides = [load(&model), model.interpreted()];
    for operations in cases {
        let StreamOperation::Mix(Mix { gates, .. }) = operations[0] else { unreachable!() };
        let buffers = model.program.buffers.iter().map(|buffer| values(random, ROWS * buffer.columns));
        let mut contents = Vec::from_iter(buffers);
        // The scores are the last of a row's gates.
        let end = 3 * model.program.buffers[gates].columns;
        contents[gates][end - EXTREME_SCORES.len()..end].copy_from_slice(&EXTREME_SCORES);
        for operation in operations {
            let [actual, expected] = sides.each_mut().map(|side| {
                contents.iter().enumerate().for_each(|(buffer, values)| side.write_rows(buffer, 0..ROWS, values));
                run(side.as_mut(), Operation::Streams(operation), &batch_of(1..3));
                side.read_rows(operation.output().0, 0..ROWS).unwrap()
            });
            assert_close(&actual, &expected, 1e-5, operation);
        }
    }
}
