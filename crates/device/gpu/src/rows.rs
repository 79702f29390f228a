//! The operations that only scale rows: norms and gates.

use std::ops::Range;

use flowrig_program::{Columns, Gate, Gating, Normalise, Store, SumSquares};

use crate::kernel::{Kernel, word};
use crate::model::Model;
use crate::stream::{Cost, Stream};

/// Returns the buffer of some columns, where they start in the first of `rows`, and the distance to the next row.
fn locate<'a>(model: &'a Model, columns: Columns, len: usize, rows: &Range<usize>) -> (&'a wgpu::Buffer, [usize; 2]) {
    let matrix = &model.buffers[columns.buffer];
    assert!(columns.first + len <= matrix.columns && rows.end <= matrix.rows);
    (&matrix.buffer, [rows.start * matrix.stride() + columns.first, matrix.stride()])
}

pub(crate) fn norm_kernel(normalise: &Normalise) -> Kernel {
    Kernel::Normalise { is_in_place: normalise.input == normalise.output }
}

pub(crate) fn normalise(stream: &mut Stream, model: &Model, normalise: &Normalise, rows: Range<usize>) {
    let &Normalise { len, group_len, mean_square, factor, .. } = normalise;
    let norm = &model.norms[normalise.norm];
    assert!(len.is_multiple_of(group_len) && norm.len.is_multiple_of(group_len));
    let nothing = &stream.nothing.clone();
    let (input, read) = locate(model, normalise.input, len, &rows);
    let (output, written) = locate(model, normalise.output, len, &rows);
    let (mean_squares, given) = mean_square.map_or((nothing, [0; 2]), |column| locate(model, column, 1, &rows));
    // A buffer that is written may be bound only once.
    let input = if normalise.input == normalise.output { nothing } else { input };
    let own = [norm.len, word(norm.epsilon), usize::from(normalise.store == Store::Add), usize::from(factor.is_some())];
    stream.dispatch(
        norm_kernel(normalise),
        &[input, &norm.gains, mean_squares, factor.map_or(nothing, |factor| &model.vectors[factor]), output],
        &[&read[..], &written, &given, &[group_len], &own].concat(),
        [rows.len(), len / group_len, 1],
        Cost::moving(12 * rows.len() * len),
    );
}

pub(crate) fn sum_squares(stream: &mut Stream, model: &Model, squares: &SumSquares, rows: Range<usize>) {
    let (input, read) = locate(model, squares.input, squares.len, &rows);
    let (output, written) = locate(model, squares.output, 1, &rows);
    let arguments = [read, written, [squares.len, word(squares.scale)]].concat();
    let cost = Cost::moving(4 * rows.len() * squares.len);
    stream.dispatch(Kernel::SumSquares, &[input, output], &arguments, [rows.len(), 1, 1], cost);
}

pub(crate) fn gate(stream: &mut Stream, model: &Model, gate: &Gate, rows: Range<usize>) {
    let columns = model.buffers[gate.values].columns;
    let count = columns.div_ceil(gate.columns_per_gate);
    let (gates, read) = locate(model, gate.gates, count, &rows);
    let (values, written) = locate(model, Columns { buffer: gate.values, first: 0 }, columns, &rows);
    stream.dispatch(
        Kernel::Gate,
        &[gates, values],
        &[&read[..], &written, &[columns, gate.columns_per_gate, usize::from(gate.function == Gating::Gelu)]].concat(),
        [rows.len(), columns.div_ceil(128), 1],
        Cost::moving(4 * rows.len() * (2 * columns + count)),
    );
}
