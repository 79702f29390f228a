//! The counts that decide how long a step takes. They are floats, so that steps can be averaged and scaled.

use std::ops::{Add, Mul, Range};

/// The work of one attention layer in a step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct AttentionWork {
    /// The number of positions that are read from the cache.
    pub reads: f64,
    /// The number of pairs of a query and a position that it sees, in spans of one token.
    pub decode_pairs: f64,
    /// The number of such pairs in longer spans.
    pub prefill_pairs: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Batch {
    pub rows: f64,
    pub prefill_rows: f64,
    pub logit_rows: f64,
    /// The work of a layer with full attention, and that of a layer with a sliding window or sparse attention.
    pub attention: [AttentionWork; 2],
}

impl Batch {
    pub fn of_span(positions: Range<usize>, logit_rows: usize, window: usize) -> Self {
        let start = positions.start as f64;
        let end = positions.end as f64;
        let rows = positions.len() as f64;
        let work = |window: f64| {
            let reads = end.min(window + rows - 1.0);
            if positions.len() == 1 {
                return AttentionWork { reads, decode_pairs: reads, prefill_pairs: 0.0 };
            }
            let triangle = |side: f64| side.max(0.0) * (side + 1.0) / 2.0;
            let pairs_before = |len: f64| triangle(len) - triangle(len - window);
            AttentionWork { reads, decode_pairs: 0.0, prefill_pairs: pairs_before(end) - pairs_before(start) }
        };
        let prefill_rows = if positions.len() > 1 { rows } else { 0.0 };
        Self { rows, prefill_rows, logit_rows: logit_rows as f64, attention: [end, window as f64].map(work) }
    }

    /// Returns the batch that samples the token after `len` known ones.
    pub fn of_decode(len: usize, window: usize) -> Self {
        Self::of_span(len - 1..len, 1, window)
    }

    /// Divides this batch among `steps` steps, and returns the largest. Decodes are divided evenly, and prefill goes in
    /// chunks that fill a step of `step_tokens` tokens.
    pub fn largest_part(&self, steps: f64, step_tokens: f64) -> Self {
        let decodes = self.rows - self.prefill_rows;
        let decode_share = steps.min(decodes).max(1.0).recip();
        let prefill_share =
            ((step_tokens - decodes * decode_share) / self.prefill_rows.max(1.0)).clamp(steps.recip(), 1.0);
        let work = |AttentionWork { reads, decode_pairs, prefill_pairs }| AttentionWork {
            reads: decode_pairs * decode_share + (reads - decode_pairs) * prefill_share,
            decode_pairs: decode_pairs * decode_share,
            prefill_pairs: prefill_pairs * prefill_share,
        };
        let prefill_rows = self.prefill_rows * prefill_share;
        let rows = decodes * decode_share + prefill_rows;
        let logit_rows = self.logit_rows * decode_share;
        Self { rows, prefill_rows, logit_rows, attention: self.attention.map(work) }
    }

    fn combine(self, other: Self, operation: impl Fn(f64, f64) -> f64) -> Self {
        let work = |kind: usize| {
            let one = self.attention[kind];
            let other = other.attention[kind];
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
            attention: [work(0), work(1)],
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
