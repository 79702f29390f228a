//! Fills a program's buffers of RoPE rotations. The host computes them, so that all devices get the same sines.

use flowrig_program::{BufferId, Program};
use flowrig_spec::Rope;
use flowrig_step::Span;

use crate::batch::Batch;
use crate::executable::Executable;

/// Keeps the rotations of every position so far for each of a program's RoPEs, so that no sine is computed twice.
pub struct Rotations(Vec<(Rope, BufferId, Vec<f32>)>);

impl Rotations {
    pub fn new(program: &Program) -> Self {
        Self(program.rotations.iter().map(|(rope, buffer)| (rope.clone(), *buffer, Vec::new())).collect())
    }

    /// Writes the rotations of the positions of `spans`, which take consecutive rows from the first.
    pub fn write(&mut self, executable: &mut dyn Executable, spans: &[Span]) {
        let end = spans.iter().map(|span| span.positions().end).max().unwrap_or(0);
        for (rope, buffer, table) in &mut self.0 {
            let missing = table.len() / rope.size..end;
            if !missing.is_empty() {
                let frequencies = rope.frequencies();
                for position in missing {
                    let angles =
                        frequencies.iter().map(|frequency| position.saturating_sub(rope.lag) as f32 * frequency);
                    let values = angles.clone().map(f32::cos).chain(angles.map(f32::sin));
                    let magnitude = rope.magnitude_at(position);
                    table.extend(values.map(|value| value * magnitude));
                }
            }
            let of_span = |span: &Span| &table[span.start * rope.size..span.positions().end * rope.size];
            let values = Vec::from_iter(spans.iter().map(of_span)).concat();
            executable.write_rows(*buffer, Batch::of_spans(0, spans).rows, &values);
        }
    }
}
