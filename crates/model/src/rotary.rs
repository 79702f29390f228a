//! The rotations of a step's positions.

use std::ops::Range;

use flowrig_scheduler::Span;
use flowrig_spec::Rope;

use crate::Device;

/// One RoPE, which several layers may share.
pub(crate) struct Rotary<D: Device> {
    pub rope: Rope,
    /// For short and for long sequences: the rotations of every position so far, so that no sine is computed twice.
    pub tables: [Vec<f32>; 2],
    pub rotations: D::Buffer,
}

impl<D: Device> Rotary<D> {
    pub fn update(&mut self, device: &mut D, spans: &[Span], rows: Range<usize>) {
        let (width, magnitude, mut values) = (self.rope.size, self.rope.magnitude, Vec::new());
        for span in spans {
            let (table, end) = (&mut self.tables[usize::from(span.is_long)], span.positions().end);
            if table.len() < end * width {
                let frequencies = self.rope.frequencies(span.is_long);
                for position in table.len() / width..end {
                    let angles = frequencies.iter().map(|frequency| position as f32 * frequency);
                    table.extend(
                        angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(|value| value * magnitude),
                    );
                }
            }
            values.extend_from_slice(&table[span.start * width..end * width]);
        }
        device.write(&values, &mut self.rotations, rows);
    }
}
