//! What a step holds, as far as its time depends on it.

use std::ops::{Add, Mul, Range};

/// Attention in one kind of layer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Sight {
    /// Positions of the cache that are read.
    pub reads: f64,
    /// Of a row and a position that it sees, for spans of one row.
    pub stream_pairs: f64,
    /// The same for longer spans.
    pub prompt_pairs: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Batch {
    pub rows: f64,
    pub prompt_rows: f64,
    pub logit_rows: f64,
    /// In layers without and with the window.
    pub sights: [Sight; 2],
}

impl Batch {
    pub fn of_span(positions: Range<usize>, logit_rows: usize, window: usize) -> Self {
        let (start, end, rows) = (positions.start as f64, positions.end as f64, positions.len() as f64);
        let sight = |window: f64| {
            let reads = end.min(window + rows - 1.0);
            if positions.len() == 1 {
                return Sight { reads, stream_pairs: reads, prompt_pairs: 0.0 };
            }
            let triangle = |side: f64| side.max(0.0) * (side + 1.0) / 2.0;
            let pairs_before = |len: f64| triangle(len) - triangle(len - window);
            Sight { reads, stream_pairs: 0.0, prompt_pairs: pairs_before(end) - pairs_before(start) }
        };
        let prompt_rows = if positions.len() > 1 { rows } else { 0.0 };
        Self { rows, prompt_rows, logit_rows: logit_rows as f64, sights: [end, window as f64].map(sight) }
    }

    /// The row that draws the next of `len` known tokens.
    pub fn of_stream(len: usize, window: usize) -> Self {
        Self::of_span(len - 1..len, 1, window)
    }

    /// If it is dealt out to so many steps: streams evenly, and prompts in pieces as large as a step takes.
    pub fn largest_part(&self, steps: f64, step_tokens: f64) -> Self {
        let streams = self.rows - self.prompt_rows;
        let of_streams = steps.min(streams).max(1.0).recip();
        let of_prompts = ((step_tokens - streams * of_streams) / self.prompt_rows.max(1.0)).clamp(steps.recip(), 1.0);
        let sight = |Sight { reads, stream_pairs, prompt_pairs }| Sight {
            reads: stream_pairs * of_streams + (reads - stream_pairs) * of_prompts,
            stream_pairs: stream_pairs * of_streams,
            prompt_pairs: prompt_pairs * of_prompts,
        };
        let prompt_rows = self.prompt_rows * of_prompts;
        let (rows, logit_rows) = (streams * of_streams + prompt_rows, self.logit_rows * of_streams);
        Self { rows, prompt_rows, logit_rows, sights: self.sights.map(sight) }
    }

    fn combine(self, other: Self, operation: impl Fn(f64, f64) -> f64) -> Self {
        let sight = |kind: usize| {
            let (one, other) = (self.sights[kind], other.sights[kind]);
            Sight {
                reads: operation(one.reads, other.reads),
                stream_pairs: operation(one.stream_pairs, other.stream_pairs),
                prompt_pairs: operation(one.prompt_pairs, other.prompt_pairs),
            }
        };
        Self {
            rows: operation(self.rows, other.rows),
            prompt_rows: operation(self.prompt_rows, other.prompt_rows),
            logit_rows: operation(self.logit_rows, other.logit_rows),
            sights: [sight(0), sight(1)],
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
