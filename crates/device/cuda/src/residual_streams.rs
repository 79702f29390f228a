//! The operations on several residual streams. Each takes one kernel.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use flowrig_program::{Compare, Inject, Mix, Store, StreamOperation, Weighting};

use crate::driver::Address;
use crate::kernel::{Kernel, Variant, source};
use crate::matrix::Matrix;
use crate::stream::{Cost, Stream};

const THREADS: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Rows {
    first: Address,
    stride: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Arguments {
    inputs: [Rows; 2],
    output: Rows,
    len: u32,
    least_score: f32,
}

/// Returns the number of streams that an operation works on, and the number of columns in each.
fn shape(buffers: &[Matrix], operation: StreamOperation) -> [usize; 2] {
    let columns = |buffer: usize| buffers[buffer].columns;
    match operation {
        StreamOperation::Mix(Mix { count, output, .. }) => [count, columns(output)],
        StreamOperation::Inject(Inject { input, output, .. }) => {
            let len = columns(input.buffer) - input.first;
            [columns(output) / len, len]
        }
        StreamOperation::Compare(Compare { queries, output, .. }) => {
            [columns(output), columns(queries) / columns(output)]
        }
    }
}

/// Has the kernel of each operation.
#[derive(Default)]
pub(crate) struct ResidualStreams(HashMap<StreamOperation, Kernel<Arguments>>);

impl ResidualStreams {
    pub fn declare(
        &mut self,
        stream: &mut Stream,
        buffers: &[Matrix],
        operation: StreamOperation,
    ) -> Kernel<Arguments> {
        *self.0.entry(operation).or_insert_with(|| {
            let mut constants = vec![("STREAMS", shape(buffers, operation)[0])];
            let (source, shared_bytes) = match operation {
                StreamOperation::Mix(_) => (source!("mix_streams"), 0),
                StreamOperation::Inject(Inject { scores, store, .. }) => {
                    let is = |weighting| usize::from(scores.is_some_and(|(_, own)| own == weighting));
                    let adds = usize::from(store == Store::Add);
                    constants.extend([
                        ("DOUBLED", is(Weighting::Doubled)),
                        ("ROOTED", is(Weighting::Rooted)),
                        ("ADDS", adds),
                    ]);
                    (source!("inject"), 0)
                }
                StreamOperation::Compare(_) => (source!("compare_streams"), THREADS / 32 * size_of::<f32>()),
            };
            stream.kernels.declare(Variant { source, constants, threads: THREADS, shared_bytes })
        })
    }

    pub fn run(&mut self, stream: &mut Stream, buffers: &[Matrix], operation: StreamOperation, rows: Range<usize>) {
        let [count, len] = shape(buffers, operation);
        let from = |buffer: usize, column: usize| Rows {
            first: buffers[buffer].row(rows.start) + (column * size_of::<f32>()) as Address,
            stride: buffers[buffer].stride() as u64,
        };
        let (inputs, ctas_per_row) = match operation {
            StreamOperation::Mix(Mix { streams, gates, .. }) => {
                ([from(streams, 0), from(gates, 0)], len.div_ceil(THREADS))
            }
            StreamOperation::Inject(Inject { input, scores, .. }) => {
                let scores = scores.map_or(Rows::zeroed(), |(scores, _)| from(scores.buffer, scores.first));
                ([from(input.buffer, input.first), scores], len.div_ceil(THREADS))
            }
            StreamOperation::Compare(Compare { queries, keys, .. }) => ([from(queries, 0), from(keys, 0)], count),
        };
        let output = from(operation.output().0, 0);
        let arguments = Arguments { inputs, output, len: len as u32, least_score: Weighting::LEAST_SCORE };
        let cost = Cost::moving(Matrix::bytes(rows.len(), (2 * count + 1) * len));
        let kernel = self.declare(stream, buffers, operation);
        stream.launch(kernel, rows.len() * ctas_per_row, &arguments, cost);
    }
}
