//! The amounts of work that decide how long a step takes.

use std::ops::{Add, Range};

use crate::{AWAITED, Span, Step};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// The tokens that pass through the layers.
    pub rows: usize,
    /// The rows whose logits are computed.
    pub logit_rows: usize,
    /// The positions of the KV cache that are read, counted once for each span.
    pub reads: usize,
    /// The pairs of a row and a position that it attends to.
    pub pairs: usize,
    /// The image encoder's work, in the units of [`ImageEncoder::cost`](crate::ImageEncoder::cost).
    pub encoded: usize,
    /// The rounds of a learned drafter that the host has not waited for, and whose time thus counts with the step's.
    pub draft_rounds: usize,
}

impl Work {
    pub fn of_span(positions: Range<usize>, logit_rows: usize) -> Self {
        let pairs = positions.len() * (positions.start + positions.end + 1) / 2;
        Self { rows: positions.len(), logit_rows, reads: positions.end, pairs, ..Self::default() }
    }

    /// Returns the work of sampling the token that follows `len` known tokens.
    pub fn of_decode(len: usize) -> Self {
        Self::of_span(len - 1..len, 1)
    }

    /// Returns the work that a draft token adds to a span, whose reads of the cache it shares.
    pub fn of_draft(position: usize) -> Self {
        Self { reads: 1, ..Self::of_decode(position + 1) }
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            rows: self.rows + other.rows,
            logit_rows: self.logit_rows + other.logit_rows,
            reads: self.reads + other.reads,
            pairs: self.pairs + other.pairs,
            encoded: self.encoded + other.encoded,
            draft_rounds: self.draft_rounds + other.draft_rounds,
        }
    }
}

impl std::iter::Sum for Work {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Self::add)
    }
}

impl Span {
    pub fn work(&self) -> Work {
        Work::of_span(self.positions(), self.queries.len())
    }
}

impl Step {
    pub fn work(&self) -> Work {
        let encoded = self.encodings.iter().map(|encoding| encoding.piece.len()).sum();
        let awaited = |span: &Span| span.tokens.iter().skip(1).rev().take_while(|&&token| token == AWAITED).count();
        let draft_rounds = self.spans.iter().map(awaited).max().unwrap_or(0);
        Work { encoded, draft_rounds, ..self.spans.iter().map(Span::work).sum() }
    }
}
