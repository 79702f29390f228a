//! What the operations on several residual streams compute.

use flowrig_program::{Compare, Inject, Mix, StreamOperation};

use crate::matrix::dot;
use crate::operations::{Machine, sigmoid};

impl Machine {
    pub fn run_on_streams(&mut self, operation: StreamOperation, row: usize) {
        let (output, store) = operation.output();
        let columns = self.program.buffers[output].columns;
        let row_of = |buffer: usize| self.buffers[buffer].row(row);
        let result = match operation {
            StreamOperation::Mix(Mix { streams, count, gates, .. }) => {
                let mut sums = vec![0.0; columns];
                for (column, (value, &gate)) in
                    row_of(streams).iter().zip(row_of(gates)).enumerate().take(count * columns)
                {
                    sums[column % columns] += value * sigmoid(gate);
                }
                sums
            }
            StreamOperation::Inject(Inject { input, scores, .. }) => {
                let input = &row_of(input.buffer)[input.first..];
                let weight = |stream: usize| {
                    scores.map_or(1.0, |(scores, weighting)| {
                        weighting.weight(row_of(scores.buffer)[scores.first + stream])
                    })
                };
                (0..columns).map(|column| weight(column / input.len()) * input[column % input.len()]).collect()
            }
            StreamOperation::Compare(Compare { queries, keys, .. }) => {
                let len = row_of(queries).len() / columns;
                let pairs = row_of(queries).chunks(len).zip(row_of(keys).chunks(len));
                pairs.map(|(query, key)| dot(query, key) as f32).collect()
            }
        };
        self.store(output, row, store, result);
    }
}
