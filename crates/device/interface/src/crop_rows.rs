//! Puts the rows of a step's crops into a program's buffers.

use std::io;

use flowrig_program::{CropInput, Program};
use flowrig_step::Span;

use crate::batch::Batch;
use crate::executable::Executable;

/// Carries out one of the program's crop inputs for `spans`, which take consecutive rows from the first.
pub fn write_crops(
    executable: &mut dyn Executable,
    program: &Program,
    input: &CropInput,
    spans: &[Span],
) -> io::Result<()> {
    let width = program.buffers[input.buffer].columns;
    let columns = input.part * width..(input.part + 1) * width;
    for (span, span_rows) in spans.iter().zip(Batch::of_spans(0, spans).all_segments()) {
        for crop in &span.crops {
            let positions = crop.positions_in(&span.positions());
            if positions.is_empty() {
                continue;
            }
            let encoded = crop.rows_at(positions.clone());
            let parts = encoded.chunks_exact(encoded.len() / positions.len()).flat_map(|row| &row[columns.clone()]);
            let values = Vec::from_iter(parts.map(|value| value * input.scale));
            let first_row = span_rows.start + positions.start - span.start;
            let rows = first_row..first_row + positions.len();
            executable.write_rows(input.buffer, rows.clone(), &values);
            if let Some(addition) = &input.addition {
                let batch = executable.prepare(&Batch { rows, ..Batch::default() });
                executable.run(std::slice::from_ref(addition), batch)?;
            }
        }
    }
    Ok(())
}
