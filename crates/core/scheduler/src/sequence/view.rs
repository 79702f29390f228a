//! What a drafter may read of a sequence.

use std::sync::Arc;

use super::Sequence;
use crate::{RequestId, Sampling};

/// A sequence's confirmed tokens and the settings that bear on its draft tokens.
#[derive(Clone, Copy, Debug)]
pub struct SequenceView<'a> {
    pub id: RequestId,
    pub tokens: &'a [u32],
    pub prompt_len: usize,
    pub max_len: usize,
    pub computed: usize,
    pub sampling: &'a Arc<Sampling>,
    pub cache_salt: &'a str,
    /// Whether the host has to know the draft tokens, since the bans after them depend on them.
    pub needs_draft_values: bool,
}

impl SequenceView<'_> {
    /// Returns how many draft tokens could save a step before the sequence reaches its length limit.
    pub fn max_drafts(&self) -> usize {
        self.max_len.saturating_sub(self.tokens.len() + 1)
    }
}

impl Sequence {
    pub fn view(&self) -> SequenceView<'_> {
        SequenceView {
            id: self.ticket.id,
            tokens: &self.tokens,
            prompt_len: self.prompt_len,
            max_len: self.max_len,
            computed: self.computed,
            sampling: &self.request.sampling,
            cache_salt: &self.request.cache_salt,
            needs_draft_values: self.request.banned_runs.depend_on_output(),
        }
    }
}
