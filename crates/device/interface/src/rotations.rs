//! Fills a program's buffers of RoPE rotations. The host computes them, so that all devices get the same sines.

use flowrig_program::{BufferId, Program};
use flowrig_spec::{BlockIndexer, Rope};
use flowrig_step::{Preceding, Span};

use crate::batch::Batch;
use crate::executable::Executable;

/// Keeps the rotations of every position so far for each of a program's RoPEs, so that no sine is computed twice.
pub struct Rotations(Vec<(Rope, BufferId, Vec<f32>)>);

/// Returns the time, the line and the column of a token in multimodal RoPE. None is above its position, which lies in
/// the span or among the tokens that precede it.
fn coordinates(span: &Span, position: usize) -> [usize; 3] {
    const { assert!(BlockIndexer::MAX_GROUP_LEN_WITH_CROPS <= Preceding::LEN + 1) };
    let recently_saved: usize = span.recent_crops.iter().map(|(_, grid)| grid.saved_positions()).sum();
    let mut saved = span.saved_positions - recently_saved;
    let crops = span.recent_crops.iter().copied().chain(span.crops.iter().map(|crop| (crop.start, crop.grid)));
    for (start, grid) in crops.take_while(|&(start, _)| start <= position) {
        let index = position - start;
        if index < grid.tokens() {
            let time = start - saved;
            return [time, time + index / grid.width, time + index % grid.width];
        }
        saved += grid.saved_positions();
    }
    [position - saved; 3]
}

impl Rotations {
    pub fn new(program: &Program) -> Self {
        Self(program.rotations.iter().map(|(rope, buffer)| (rope.clone(), *buffer, Vec::new())).collect())
    }

    /// Writes the rotations of the positions of `spans`, which take consecutive rows from the first.
    pub fn write(&mut self, executable: &mut dyn Executable, spans: &[Span]) {
        let end = spans.iter().map(|span| span.positions().end).max().unwrap_or(0);
        let rows = Batch::of_spans(0, spans).rows;
        for (rope, buffer, table) in &mut self.0 {
            let missing = table.len() / rope.size..end;
            if !missing.is_empty() {
                let frequencies = rope.frequencies();
                for position in missing {
                    let angles = frequencies.iter().map(|frequency| position as f32 * frequency);
                    let values = angles.clone().map(f32::cos).chain(angles.map(f32::sin));
                    let magnitude = rope.magnitude_at(position);
                    table.extend(values.map(|value| value * magnitude));
                }
            }
            let row = |position: usize| &table[position * rope.size..][..rope.size];
            let mut values = Vec::with_capacity(rows.len() * rope.size);
            for span in spans {
                for position in span.positions().map(|position| position.saturating_sub(rope.lag)) {
                    match rope.sections.map(|sections| (sections, coordinates(span, position))) {
                        None => values.extend(row(position)),
                        Some((_, [time, line, column])) if time == line && time == column => values.extend(row(time)),
                        Some((sections, own)) => {
                            let value = |column| row(own[sections.axis(column % (rope.size / 2))])[column];
                            values.extend((0..rope.size).map(value));
                        }
                    }
                }
            }
            executable.write_rows(*buffer, rows.clone(), &values);
        }
    }
}
