//! Plans a step while the one before it runs, so that a device never waits for the host.

use super::{Scheduler, sequence};
use crate::{Step, StepTimes};

impl Scheduler {
    /// As [`schedule`](Self::schedule), behind one step in flight that has neither guesses nor masks. `None` if the next
    /// step has to wait for that one's outcome.
    ///
    /// A stream that turns out to have ended has then had one row too many, whose draw is dropped.
    pub fn schedule_ahead(&mut self, times: &StepTimes) -> Option<Step> {
        let running = self.running.iter().map(|ticket| ticket.id);
        let going_on = Vec::from_iter(running.filter(|id| self.sequences[id].goes_on_after_its_draw()));
        // Leaving one out would halve its speed.
        if going_on.iter().any(|id| self.sequences[id].draws_by_its_last_token()) {
            return None;
        }
        going_on.iter().for_each(|&id| sequence(&mut self.sequences, id).await_token());
        let step = self.schedule(times);
        going_on.iter().for_each(|&id| sequence(&mut self.sequences, id).stop_awaiting_unless_planned());
        step
    }
}
