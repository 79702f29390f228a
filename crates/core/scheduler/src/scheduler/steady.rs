//! For the simulator: runs of steps that only give each stream its next token can be taken at once.

use super::{Scheduler, sequence};
use crate::{Event, Finish, RequestId};

impl Scheduler {
    /// How many of the next steps would have one row for each of [`streams`](Self::streams) and nothing else, if no
    /// request came and no stop token were drawn. It may say fewer.
    pub fn steady_steps(&mut self) -> usize {
        let (capacity, running) = (&self.capacity, self.running.len());
        if capacity.steps_in_flight > 1 || self.config.target_gap.is_some() || running >= capacity.max_step_tokens {
            return 0;
        }
        // A window's table holds the rows of one step.
        let (mut steps, mut streams) = (capacity.max_step_tokens, 0);
        for sequence in self.running.iter().map(|ticket| &self.sequences[&ticket.id]) {
            if sequence.pause.is_none() && sequence.is_stream() {
                (steps, streams) = (steps.min(sequence.tokens_left()), streams + 1);
            } else if !sequence.awaits_rows() {
                return 0;
            }
        }
        let Some(blocks) = self.pool.available().checked_div(streams * capacity.windows.len()) else { return 0 };
        let steps = steps.min(blocks * capacity.block_size);
        if self.might_admit() { 0 } else { steps }
    }

    fn might_admit(&mut self) -> bool {
        self.recall_deferred();
        let Some(first) = self.first_waiting() else { return false };
        let has_place = self.running.len() < self.config.max_running;
        // A window that slides frees blocks.
        has_place && self.capacity.windows.iter().any(Option::is_some)
            || self.prefix_if_fits(first).is_some()
            || self.last_paused().is_some()
            || self.running.iter().any(|running| first.outranks(running))
            || self.waiting.has_several_clients()
    }

    /// The requests that only need their next token, with the number of tokens that each has.
    pub fn streams(&self) -> impl Iterator<Item = (RequestId, usize)> {
        let running = self.running.iter().map(|ticket| &self.sequences[&ticket.id]);
        running.filter(|sequence| sequence.is_stream()).map(|sequence| (sequence.ticket.id, sequence.computed() + 1))
    }

    /// Takes `steps` that were steady, in which all draw `token`. Of their events, only the ends are reported.
    pub fn skip(&mut self, steps: usize, token: u32) {
        let mut ended = Vec::new();
        for ticket in &self.running {
            let sequence = sequence(&mut self.sequences, ticket.id);
            if sequence.is_stream() {
                sequence.skip(steps, token, &mut self.pool);
                self.waiting.charge(ticket, steps);
                ended.extend((sequence.tokens_left() == 0).then_some(ticket.id));
            }
        }
        ended.into_iter().for_each(|id| self.report(id, Event::Finished(Finish::Length)));
    }
}
