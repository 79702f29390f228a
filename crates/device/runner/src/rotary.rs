//! The rotations of a step's positions.

use std::ops::Range;

use flowrig_scheduler::Span;
use flowrig_spec::Rope;

use crate::Device;

/// One RoPE, which several layers may share.
pub(crate) struct Rotary<D: Device> {
    pub rope: Rope,
    /// The rotations of every position so far, so that no sine is computed twice.
    pub table: Vec<f32>,
    pub rotations: D::Buffer,
}

impl<D: Device> Rotary<D> {
    pub fn update(&mut self, device: &mut D, spans: &[Span], rows: Range<usize>) {
        let Self { rope, table, rotations } = self;
        let missing = table.len() / rope.size..spans.iter().map(|span| span.positions().end).max().unwrap_or(0);
        if !missing.is_empty() {
            let frequencies = rope.frequencies();
            for position in missing {
                let angles = frequencies.iter().map(|frequency| position as f32 * frequency);
                let values = angles.clone().map(f32::cos).chain(angles.map(f32::sin));
                table.extend(values.map(|value| value * rope.magnitude));
            }
        }
        let of_span = |span: &Span| &table[span.start * rope.size..span.positions().end * rope.size];
        device.write(&Vec::from_iter(spans.iter().map(of_span)).concat(), rotations, rows);
    }
}
