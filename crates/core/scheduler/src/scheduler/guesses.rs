//! Speculation: rows for tokens that are only guessed.
//!
//! Each guess is followed by a draw of its own, which counts only if every guess before it equals the token that was
//! drawn in its place. So the output is the same with any guesses, or none.

use std::sync::Arc;

use super::Scheduler;
use crate::{RequestId, Sampling, Span};

/// Since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GuessCounts {
    /// Spans that had guesses.
    pub rounds: u64,
    pub tried: u64,
    pub accepted: u64,
}

/// What a guess can go by.
#[derive(Clone, Copy, Debug)]
pub struct Known<'a> {
    pub id: RequestId,
    pub tokens: &'a [u32],
    pub prompt_len: usize,
    pub max_len: usize,
    pub computed: usize,
    pub sampling: &'a Arc<Sampling>,
    pub cache_salt: &'a str,
}

impl Known<'_> {
    /// How many guesses could save a step.
    pub fn room(&self) -> usize {
        self.max_len.saturating_sub(self.tokens.len() + 1)
    }
}

impl Scheduler {
    /// `None` if the request has ended.
    pub fn known(&self, id: RequestId) -> Option<Known<'_>> {
        self.sequences.get(&id).map(|sequence| sequence.known())
    }

    /// Plans rows for `guesses`, which follow a request's planned draw and its earlier guesses. Nobody is preempted
    /// for them, so the span may have only the first few.
    pub fn guess(&mut self, id: RequestId, guesses: &[u32]) -> Option<Span> {
        let sequence = self.sequences.get_mut(&id).filter(|sequence| sequence.uncomputed() == 0)?;
        let valid = guesses.iter().copied().take_while(|&guess| (guess as usize) < self.capacity.vocab_size);
        let spare = (self.running.len() - 1) * self.capacity.windows.len();
        let span = sequence.guess(valid, spare, &mut self.pool)?;
        self.guesses.rounds += 1;
        self.guesses.tried += span.tokens.len() as u64;
        Some(span)
    }

    /// For a draft model, whose outcomes are never applied: takes in the output that was drawn elsewhere, keeps the
    /// rows of the guesses that it confirms, and lets the next step draw again. The request must have room left.
    pub fn follow(&mut self, id: RequestId, tokens: &[u32]) {
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        for &token in tokens {
            sequence.push(token);
            sequence.confirm_guess(&mut self.pool);
        }
        sequence.retract_draw();
    }
}
