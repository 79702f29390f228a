//! Speculative decoding: rows for draft tokens.
//!
//! Each draft token is followed by a sample of its own, which counts only if every draft token before it equals the
//! token that was sampled in its place. A sample depends only on the seed and the position, so no rejection sampling is
//! needed, and the output is the same with any draft tokens or none.

use super::Scheduler;
use crate::{AWAITED, BlockTable, RequestId, SequenceView, Span};

/// The totals of speculative decoding since the scheduler was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DraftCounts {
    /// The spans that had draft tokens.
    pub rounds: u64,
    pub tried: u64,
    pub accepted: u64,
}

impl Scheduler {
    /// Returns what a drafter may read of a request's sequence, or `None` if the request has ended.
    pub fn view(&self, id: RequestId) -> Option<SequenceView<'_>> {
        self.sequences.get(&id).map(|sequence| sequence.view())
    }

    /// Returns how many sequences would decode at once if no request came or ended.
    pub fn expected_streams(&self) -> usize {
        self.sequences.len().min(self.config.max_running)
    }

    /// Returns how many blocks draft tokens leave available, so that they cause no preemption.
    fn spare_blocks(&self) -> usize {
        self.running.len().saturating_sub(1) * self.capacity.windows.len()
    }

    /// Lends a request whose sample has been planned the blocks up to position `end`, in which a learned drafter caches
    /// its later rounds, and returns its tables. They are the blocks that its draft tokens would take anyway.
    pub fn lend_blocks(&mut self, id: RequestId, end: usize) -> Option<Vec<BlockTable>> {
        let spare = self.spare_blocks();
        let sequence = self.sequences.get_mut(&id).filter(|sequence| sequence.status.is_sampling())?;
        sequence.lend_blocks(end, spare, &mut self.caches.blocks)
    }

    /// Plans rows for `drafts`, which follow a request's planned sample and its earlier draft tokens. Nobody is
    /// preempted for them, so the span may have only the first few. If the model has states, it repeats the earlier
    /// draft tokens. They may be [`AWAITED`], unless the request [needs their
    /// values](SequenceView::needs_draft_values).
    pub fn add_drafts(&mut self, id: RequestId, drafts: &[u32]) -> Option<Span> {
        let spare = self.spare_blocks();
        let sequence = self.sequences.get_mut(&id).filter(|sequence| sequence.status.is_sampling())?;
        let valid =
            drafts.iter().copied().take_while(|&draft| draft == AWAITED || (draft as usize) < self.capacity.vocab_size);
        let span = sequence.add_drafts(valid, spare, &mut self.caches.blocks)?;
        self.drafts.rounds += 1;
        self.drafts.tried += span.queries.len() as u64;
        Some(span)
    }

    /// Takes in output that the target model has sampled. A draft model calls this instead of [`apply`](Self::apply).
    /// The rows of confirmed draft tokens are kept, and the next step samples again. The request must have room left,
    /// and [`Request::may_retract`](crate::Request::may_retract).
    pub fn follow(&mut self, id: RequestId, tokens: &[u32]) {
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        for &token in tokens {
            if sequence.has_drafted(token) {
                sequence.accept_draft(token, &mut self.caches.blocks);
            } else {
                sequence.push(token, &mut self.caches);
            }
        }
        sequence.retract_sample(&mut self.caches);
    }
}
