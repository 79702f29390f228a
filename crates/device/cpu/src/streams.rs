//! Runs the operations on several residual streams.

use std::ops::Range;

use flowrig_kernels::{Kernels, Matrix};
use flowrig_program::{Compare, Inject, Mix, StreamOperation};

use crate::executable::kernel_store;

pub(crate) fn run(kernels: &mut Kernels, buffers: &mut [Matrix], operation: StreamOperation, rows: Range<usize>) {
    let (id, store) = operation.output();
    let mut output = buffers[id].take();
    match operation {
        StreamOperation::Mix(Mix { streams, count, gates, .. }) => {
            kernels.mix_streams(&buffers[streams], count, &buffers[gates], rows, &mut output);
        }
        StreamOperation::Inject(Inject { input, scores, .. }) => {
            let scores = scores.map(|(scores, weighting)| (&buffers[scores.buffer], scores.first, weighting));
            let weights = |row, stream: usize| {
                scores.map_or(1.0, |(scores, first, weighting)| weighting.weight(scores.row(row)[first + stream]))
            };
            kernels.inject(&buffers[input.buffer], input.first, &weights, rows, &mut output, kernel_store(store));
        }
        StreamOperation::Compare(Compare { queries, keys, .. }) => {
            kernels.compare_streams(&buffers[queries], &buffers[keys], rows, &mut output);
        }
    }
    buffers[id] = output;
}
