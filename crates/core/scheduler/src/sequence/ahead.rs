//! A sequence whose last token is still being drawn.

use super::Sequence;
use crate::blocks::BlockPool;
use crate::{AWAITED, Finish};

impl Sequence {
    /// Whether a draw is in flight that is not its last.
    pub fn goes_on_after_its_draw(&self) -> bool {
        self.pause.is_none() && self.uncomputed() == 0 && self.tokens.len() + 1 < self.max_len
    }

    /// Whether the host needs a token to say how the next is drawn.
    pub fn draws_by_its_last_token(&self) -> bool {
        self.sampling.has_penalties() || self.banned_runs.has_long_runs()
    }

    pub fn await_token(&mut self) {
        self.tokens.push(AWAITED);
    }

    pub fn stop_awaiting_unless_planned(&mut self) {
        if self.uncomputed() > 0 {
            self.tokens.pop();
        }
    }

    pub(super) fn is_awaiting(&self) -> bool {
        self.tokens.last() == Some(&AWAITED)
    }

    /// As [`push`](Self::push), but a token that was awaited takes its place, and may complete a block.
    pub fn take_drawn(&mut self, token: u32, pool: &mut BlockPool) -> Option<Finish> {
        let was_awaited = self.tokens.pop_if(|last| *last == AWAITED).is_some();
        let finish = self.push(token);
        if was_awaited {
            self.name_blocks(self.computed - 1..self.computed, pool);
        }
        finish
    }
}
