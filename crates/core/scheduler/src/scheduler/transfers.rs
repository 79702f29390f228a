//! Split serving: steps that write a prompt's cache contents into the caches, or read them out.
//!
//! An import is one more way to close the gap between known and computed tokens. The decode worker admits the request
//! as usual, so it knows what is cached and holds the blocks before it asks, and a failed transfer is just a gap that
//! remains.

use bytes::Bytes;

use super::{Scheduler, sequence};
use crate::queue::Ticket;
use crate::status::Transition;
use crate::{Event, Finish, RequestId, Step};

impl Scheduler {
    /// Takes the next piece of the transfer for a request that has reported [`Event::Importing`], or `None` if no more
    /// will come. Does nothing if the request no longer waits for it.
    pub fn import(&mut self, id: RequestId, piece: Option<Bytes>) {
        let Some(inbox) = self.sequences.get_mut(&id).and_then(|sequence| sequence.status.inbox_mut()) else { return };
        match piece {
            Some(piece) => inbox.receive(piece),
            None => inbox.is_closed = true,
        }
    }

    /// Returns how many stripes (one block of each block table) a step may transfer. It moves about as many tokens as
    /// it could compute, which keeps decodes smooth and fits the table of a sliding window.
    pub(super) fn stripes_per_step(&self) -> usize {
        self.capacity.max_step_tokens.div_ceil(self.capacity.block_size)
    }

    /// Returns whether this request may begin an import. Imports last as long as the prefill worker's queue, so
    /// together they get only half of `max_running` and half of each cache. A lone import is always allowed.
    fn has_room_to_import(&self, ticket: &Ticket) -> bool {
        let importing = self.running_sequences().filter(|other| other.is_importing());
        let (count, tokens) = importing.fold((0, 0), |(count, tokens), other| (count + 1, tokens + other.len()));
        let tokens = tokens + self.sequences[&ticket.id].len();
        let places = self.config.max_running.min(self.caches.states.max_starting());
        count == 0 || count < places / 2 && tokens <= self.capacity.max_tokens() / 2
    }

    /// Returns the request that starts next, after deferring those before it that have no room to import, or that would
    /// only wait for others' crops.
    pub(super) fn first_waiting(&mut self) -> Option<Ticket> {
        let mut viewers = None;
        loop {
            let first = self.queue.first()?;
            let waiting = &self.sequences[&first.id];
            let has_crops = waiting.has_crops();
            let lacks_room = waiting.may_import() && !self.has_room_to_import(&first);
            let is_deferred = lacks_room && sequence(&mut self.sequences, first.id).would_import(&self.caches)
                || has_crops && self.would_wait_for_crops(first, &mut viewers);
            if !is_deferred {
                return Some(first);
            }
            self.change(first.id, Transition::Defer);
        }
    }

    pub(super) fn recall_deferred(&mut self) {
        let Some(first) = self.deferred.first() else { return };
        let has_room = self.sequences[&first.id].may_import() && self.has_room_to_import(first);
        if self.have_crops_moved_on() || has_room {
            std::mem::take(&mut self.deferred)
                .into_iter()
                .for_each(|ticket| self.change(ticket.id, Transition::Recall));
        }
    }

    /// Ends the imports whose remaining bytes will never come. Such a request computes the rest of its prompt, behind
    /// the decodes that have started meanwhile. Blocks are of no use without the recurrent state at their end, so a
    /// request that lacks that state starts again from whatever is cached.
    pub(super) fn end_failed_imports(&mut self) {
        let has_failed = |ticket: &mut Ticket| self.sequences[&ticket.id].has_failed_import();
        for ticket in Vec::from_iter(self.running.extract_if(.., has_failed)) {
            if self.sequences[&ticket.id].lacks_state() {
                self.evict(ticket);
            } else {
                self.change(ticket.id, Transition::EndImport);
                let place = self.running.iter().position(|other| ticket.outranks(other));
                self.running.insert(place.unwrap_or(self.running.len()), ticket);
            }
        }
    }

    pub(super) fn plan_transfer(&mut self, ticket: Ticket, importable_stripes: &mut usize, step: &mut Step) {
        let max_stripes = self.stripes_per_step();
        let sequence = sequence(&mut self.sequences, ticket.id);
        if sequence.is_importing() {
            let stripes = sequence.import(*importable_stripes, &mut self.caches, &mut step.imports);
            *importable_stripes -= stripes;
            self.queue.charge(&ticket, stripes * self.capacity.block_size);
        }
        step.exports.extend(sequence.export(max_stripes));
    }

    pub(super) fn deliver(&mut self, id: RequestId, bytes: Bytes) {
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        sequence.count_delivered(bytes.len());
        let is_done = sequence.has_delivered_all() == Some(true);
        self.report(id, Event::Exported(bytes));
        if is_done {
            self.report(id, Event::Finished(Finish::Length));
        }
    }
}
