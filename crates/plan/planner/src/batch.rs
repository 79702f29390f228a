//! What a step holds, as far as its time depends on it.

use std::ops::{Add, Mul, Range};

/// Attention in one kind of layer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct AttentionWork {
    /// Positions of the cache that are read.
    pub reads: f64,
    /// Of a row and a position that it sees, for spans of one row.
    pub decode_pairs: f64,
    /// The same for longer spans.
    pub prefill_pairs: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Batch {
    pub rows: f64,
    pub prefill_rows: f64,
    pub logit_rows: f64,
    /// In layers without and with the window.
    pub attention: [AttentionWork; 2],
}

impl Batch {
    pub fn of_span(positions: Range<usize>, logit_rows: usize, window: usize) -> Self {
        let (start, end, rows) = (positions.start as f64, positions.end as f64, positions.len() as f64);
        let sight = |window: f64| {
            let reads = end.min(window + rows - 1.0);
            if positions.len() == 1 {
                return AttentionWork { reads, decode_pairs: reads, prefill_pairs: 0.0 };
            }
            let triangle = |side: f64| side.max(0.0) * (side + 1.0) / 2.0;
            let pairs_before = |len: f64| triangle(len) - triangle(len - window);
            AttentionWork { reads, decode_pairs: 0.0, prefill_pairs: pairs_before(end) - pairs_before(start) }
        };
        let prefill_rows = if positions.len() > 1 { rows } else { 0.0 };
        Self { rows, prefill_rows, logit_rows: logit_rows as f64, attention: [end, window as f64].map(sight) }
    }

    /// The row that draws the next of `len` known tokens.
    pub fn of_decode(len: usize, window: usize) -> Self {
        Self::of_span(len - 1..len, 1, window)
    }

    /// If it is dealt out to so many steps: streams evenly, and prompts in pieces as large as a step takes.
    pub fn largest_part(&self, steps: f64, step_tokens: f64) -> Self {
        let streams = self.rows - self.prefill_rows;
        let of_streams = steps.min(streams).max(1.0).recip();
        let of_prompts = ((step_tokens - streams * of_streams) / self.prefill_rows.max(1.0)).clamp(steps.recip(), 1.0);
        let sight = |AttentionWork { reads, decode_pairs, prefill_pairs }| AttentionWork {
            reads: decode_pairs * of_streams + (reads - decode_pairs) * of_prompts,
            decode_pairs: decode_pairs * of_streams,
            prefill_pairs: prefill_pairs * of_prompts,
        };
        let prefill_rows = self.prefill_rows * of_prompts;
        let (rows, logit_rows) = (streams * of_streams + prefill_rows, self.logit_rows * of_streams);
        Self { rows, prefill_rows, logit_rows, attention: self.attention.map(sight) }
    }

    fn combine(self, other: Self, operation: impl Fn(f64, f64) -> f64) -> Self {
        let sight = |kind: usize| {
            let (one, other) = (self.attention[kind], other.attention[kind]);
            AttentionWork {
                reads: operation(one.reads, other.reads),
                decode_pairs: operation(one.decode_pairs, other.decode_pairs),
                prefill_pairs: operation(one.prefill_pairs, other.prefill_pairs),
            }
        };
        Self {
            rows: operation(self.rows, other.rows),
            prefill_rows: operation(self.prefill_rows, other.prefill_rows),
            logit_rows: operation(self.logit_rows, other.logit_rows),
            attention: [sight(0), sight(1)],
        }
    }
}

impl Add for Batch {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, Add::add)
    }
}

impl Mul<f64> for Batch {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        self.combine(self, |value, _| value * factor)
    }
}

impl std::iter::Sum for Batch {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Self::add)
    }
}
