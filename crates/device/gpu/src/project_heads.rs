//! Multiplies each head by a matrix of its own. The weights are in f16, and the inputs stay in f32.

use std::ops::Range;

use flowrig_program::ProjectHeads;

use crate::geometry::{HEAD_TILE_COLUMNS, HEAD_TILE_ROWS};
use crate::kernel::Kernel;
use crate::model::Model;
use crate::stream::{Cost, Stream};

pub(crate) fn project(stream: &mut Stream, model: &Model, project: &ProjectHeads, rows: Range<usize>) {
    let &ProjectHeads { heads, passed, .. } = project;
    let linear = &model.linears[project.linear];
    let [input, output] = [project.input, project.output].map(|id| &model.buffers[id]);
    let outputs = linear.outputs / heads;
    assert!(!linear.format.is_quantized() && linear.experts == 1 && rows.end <= input.rows.min(output.rows));
    assert!(heads * (passed + linear.inputs) <= input.columns && heads * (passed + outputs) == output.columns);
    for part in &linear.parts {
        let [weights, scales, ..] = linear.buffers(part);
        let Range { start, end } = part.weight_rows;
        let sizes = [passed, linear.inputs, outputs, input.stride(), output.stride()];
        stream.dispatch(
            Kernel::ProjectHeads,
            &[weights, scales, &input.buffer, &output.buffer],
            &[[rows.start, rows.len(), start, end - start, linear.row_vectors], sizes].concat(),
            [rows.len().div_ceil(HEAD_TILE_ROWS), outputs.div_ceil(HEAD_TILE_COLUMNS), heads],
            Cost {
                operations: 2 * rows.len() * (end - start) * linear.inputs,
                ..Cost::moving((end - start) * linear.row_bytes())
            },
        );
    }
}
