//! The spans of a batch of the head. Layers that only read an earlier layer's cache run there, on just the rows whose
//! logits are wanted.

use flowrig_program::Program;
use flowrig_step::Span;

use crate::batch::Batch;

/// Returns the pieces of the `forward` batch's spans that hold the `selected` rows, in the order of those. There are
/// none unless the program's head attends.
pub fn selected_spans(program: &Program, forward: &Batch, selected: &[usize]) -> Vec<Span> {
    if !program.attends_in_head() {
        return Vec::new();
    }
    let mut ends = Vec::with_capacity(forward.spans.len());
    for span in forward.spans {
        ends.push(ends.last().unwrap_or(&forward.rows.start) + span.tokens.len());
    }
    let span_of = |row: usize| ends.partition_point(|&end| end <= row);
    let piece = |rows: &[usize]| {
        let index = span_of(rows[0]);
        let span = &forward.spans[index];
        let first = rows[0] + span.tokens.len() - ends[index];
        Span {
            request: span.request,
            start: span.start + first,
            tokens: span.tokens[first..][..rows.len()].to_vec(),
            tables: span.tables.clone(),
            crops: span.crops.clone(),
            ..Span::default()
        }
    };
    selected.chunk_by(|&row, &next| next == row + 1 && span_of(row) == span_of(next)).map(piece).collect()
}
