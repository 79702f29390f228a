//! The operations on rows that need no weight matrix: norms, gates, maps and pooling.

use std::ops::Range;

use flowrig_program::{Columns, Gate, Gating, Map, Mapping, Normalise, Pool, Reduction, Store, SumSquares};

use crate::geometry::POOL_COLUMNS;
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
    let is_in_place = normalise.input == normalise.output;
    if normalise.is_centred { Kernel::LayerNorm { is_in_place } } else { Kernel::Normalise { is_in_place } }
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
    let cost = Cost::moving(12 * rows.len() * len);
    if normalise.is_centred {
        assert!(group_len == len && norm.len == len && normalise.store == Store::Overwrite);
        let buffers = [input, &norm.gains, normalise.bias.map_or(nothing, |bias| &model.vectors[bias]), output];
        let own = [len, word(norm.epsilon), usize::from(normalise.bias.is_some())];
        let arguments = [&read[..], &written, &own].concat();
        return stream.dispatch(norm_kernel(normalise), &buffers, &arguments, [rows.len(), 1, 1], cost);
    }
    let own = [norm.len, word(norm.epsilon), usize::from(normalise.store == Store::Add), usize::from(factor.is_some())];
    stream.dispatch(
        norm_kernel(normalise),
        &[input, &norm.gains, mean_squares, factor.map_or(nothing, |factor| &model.vectors[factor]), output],
        &[&read[..], &written, &given, &[group_len], &own].concat(),
        [rows.len(), len / group_len, 1],
        cost,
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

pub(crate) fn map_kernel(map: &Map) -> Kernel {
    Kernel::Map { is_in_place: map.input == map.output }
}

pub(crate) fn map(stream: &mut Stream, model: &Model, map: &Map, rows: Range<usize>) {
    let nothing = &stream.nothing.clone();
    let (input, read) = locate(model, map.input, map.len, &rows);
    let (output, written) = locate(model, map.output, map.len, &rows);
    let (vectors, own) = match map.function {
        Mapping::Clamp { min, max } => ([min, max], [1, 0]),
        Mapping::Standardise { factor, means, scales } => ([means, scales], [0, word(factor)]),
    };
    let [first, second] = vectors.map(|id| &model.vectors[id]);
    stream.dispatch(
        map_kernel(map),
        &[if map.input == map.output { nothing } else { input }, first, second, output],
        &[&read[..], &written, &[map.len], &own].concat(),
        [rows.len(), map.len.div_ceil(128), 1],
        Cost::moving(8 * rows.len() * map.len),
    );
}

pub(crate) fn pool(stream: &mut Stream, model: &Model, pool: &Pool, rows: Range<usize>, segments: &[Range<usize>]) {
    let [input, output] = [pool.input, pool.output].map(|id| &model.buffers[id]);
    assert!(segments.len() == rows.len() && rows.end <= output.rows);
    for segment in segments {
        let side_by_side = if pool.reduction == Reduction::Join { segment.len() } else { 1 };
        assert!(!segment.is_empty() && segment.end <= input.rows && output.columns == side_by_side * input.columns);
    }
    let reduction = match pool.reduction {
        Reduction::Mean => 0,
        Reduction::Max => 1,
        Reduction::Join => 2,
    };
    let listed = stream.add_table(segments.iter().flat_map(|segment| [segment.start, segment.len()]));
    let rows_read: usize = segments.iter().map(Range::len).sum();
    stream.dispatch(
        Kernel::Pool,
        &[&stream.tables(), &input.buffer, &output.buffer],
        &[listed, rows.start, input.columns, input.stride(), output.stride(), reduction],
        [rows.len(), input.columns.div_ceil(POOL_COLUMNS), 1],
        Cost::moving(4 * (rows_read * input.columns + rows.len() * output.columns)),
    );
}
