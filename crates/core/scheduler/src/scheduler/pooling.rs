//! Sequences that give a pooled vector in place of tokens.
//!
//! They go through the same queue and budget as any prompt. If the model takes only whole prompts, a step ends at the
//! first that does not fit. That prompt then starts the next step, so shorter ones never pass it.

use super::{Scheduler, sequence};
use crate::budget::Budget;
use crate::sequence::Sequence;
use crate::status::Transition;

impl Scheduler {
    /// Returns how many tokens a sequence may compute. A whole prompt may exceed a step's portion of the work.
    #[inline]
    pub(super) fn offer(&self, sequence: &Sequence, budget: &Budget) -> usize {
        let offered = budget.offer(sequence);
        if !self.capacity.takes_whole_prompts || offered == 0 {
            return offered;
        }
        if sequence.uncomputed() <= budget.tokens() { sequence.uncomputed() } else { 0 }
    }

    /// Frees the places and cache entries of the sequences whose last spans are in the step that has just been planned.
    /// Steps run in order, so the next may use them at once.
    pub(super) fn release_pooling(&mut self) {
        if !self.capacity.pools {
            return;
        }
        for ticket in Vec::from_iter(self.running.extract_if(.., |ticket| self.sequences[&ticket.id].uncomputed() == 0))
        {
            sequence(&mut self.sequences, ticket.id).release(&mut self.caches);
            self.change(ticket.id, Transition::PlanPooling);
        }
    }
}
