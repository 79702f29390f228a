//! The operations on several residual streams. Each takes one kernel.

use std::ops::Range;

use flowrig_program::{Compare, Inject, Mix, Store, StreamOperation, Weighting};

use crate::kernel::{Kernel, word};
use crate::matrix::Matrix;
use crate::stream::{Cost, Stream};

/// A workgroup that mixes or injects has a thread for each of this many columns.
const THREADS: usize = 128;

pub(crate) fn kernel(operation: StreamOperation) -> Kernel {
    match operation {
        StreamOperation::Mix(_) => Kernel::MixStreams,
        StreamOperation::Inject(_) => Kernel::Inject,
        StreamOperation::Compare(_) => Kernel::CompareStreams,
    }
}

pub(crate) fn run(stream: &mut Stream, buffers: &[Matrix], operation: StreamOperation, rows: Range<usize>) {
    let output = &buffers[operation.output().0];
    assert!(rows.end <= output.rows);
    let mut dispatch = |inputs: [&Matrix; 2], arguments: &[usize], [across, deep]: [usize; 2], columns_moved: usize| {
        let buffers = [&inputs[0].buffer, &inputs[1].buffer, &output.buffer];
        let cost = Cost::moving(4 * rows.len() * columns_moved);
        stream.dispatch(kernel(operation), &buffers, arguments, [rows.len(), across, deep], cost);
    };
    match operation {
        StreamOperation::Mix(Mix { streams, count, gates, .. }) => {
            let inputs @ [streams, gates] = [streams, gates].map(|id| &buffers[id]);
            let columns = count * output.columns;
            assert!(streams.columns == gates.columns && columns <= streams.columns);
            let arguments = [rows.start, output.columns, columns, streams.stride(), output.stride()];
            dispatch(inputs, &arguments, [output.columns.div_ceil(THREADS), 1], 2 * columns + output.columns);
        }
        StreamOperation::Inject(Inject { input, scores, store, .. }) => {
            let (scores, weighting) = match scores {
                // The kernel then reads no scores, but it needs some buffer in their place.
                None => (input, 0),
                Some((scores, Weighting::Doubled)) => (scores, 1),
                Some((scores, Weighting::Rooted)) => (scores, 2),
            };
            let starts = [rows.start, input.first, scores.first];
            let inputs @ [values, scores] = [input.buffer, scores.buffer].map(|id| &buffers[id]);
            let len = values.columns - input.first;
            let adds = usize::from(store == Store::Add);
            let strides = [values, scores, output].map(Matrix::stride);
            let arguments = [&starts[..], &strides, &[len, weighting, word(Weighting::LEAST_SCORE), adds]].concat();
            let workgroups = [len.div_ceil(THREADS), output.columns / len];
            dispatch(inputs, &arguments, workgroups, len + (1 + adds) * output.columns);
        }
        StreamOperation::Compare(Compare { queries, keys, .. }) => {
            let inputs @ [queries, keys] = [queries, keys].map(|id| &buffers[id]);
            assert!(queries.columns <= keys.columns && queries.columns.is_multiple_of(output.columns));
            let len = queries.columns / output.columns;
            let arguments = [rows.start, len, queries.stride(), keys.stride(), output.stride()];
            dispatch(inputs, &arguments, [output.columns, 1], 2 * queries.columns);
        }
    }
}
