//! Split serving: KV that a step writes into the cache or reads out of it.

use bytes::Bytes;

use super::{Scheduler, sequence};
use crate::queue::Ticket;
use crate::{Event, Finish, RequestId, Step};

impl Scheduler {
    /// Takes the next whole rows for a request that has reported [`Event::Importing`], or `None` if no more will come.
    /// Does nothing if the request no longer waits for them.
    pub fn import(&mut self, id: RequestId, rows: Option<Bytes>) {
        let len = self.capacity.row_bytes();
        let split = |rows: Bytes| (0..rows.len() / len).map(move |row| rows.slice(row * len..(row + 1) * len));
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.receive(rows.map(split));
        }
    }

    /// As many as a step computes at most. That keeps streams smooth, and is what a window's table holds.
    pub(super) fn rows_per_step(&self) -> usize {
        self.capacity.max_step_tokens.div_ceil(self.capacity.block_size)
    }

    /// Imports last as long as the prefill worker's queue, so they get only half of the places and of the cache.
    fn has_room_to_import(&self, ticket: &Ticket) -> bool {
        let importing =
            self.running.iter().map(|running| &self.sequences[&running.id]).filter(|other| other.is_importing());
        let (count, tokens) =
            importing.fold((0, 0), |(count, tokens), other| (count + 1, tokens + other.known().tokens.len()));
        let tokens = tokens + self.sequences[&ticket.id].known().tokens.len();
        count == 0 || count < self.config.max_running / 2 && tokens <= self.capacity.max_tokens() / 2
    }

    pub(super) fn first_waiting(&mut self) -> Option<Ticket> {
        loop {
            let first = self.waiting.first()?;
            let lacks_room = self.sequences[&first.id].may_import() && !self.has_room_to_import(&first);
            if !lacks_room || !sequence(&mut self.sequences, first.id).would_import(&self.pool) {
                return Some(first);
            }
            self.waiting.remove(&first);
            self.deferred.push(first);
        }
    }

    pub(super) fn recall_deferred(&mut self) {
        if self.deferred.first().is_some_and(|first| self.has_room_to_import(first)) {
            self.deferred.drain(..).for_each(|ticket| self.waiting.insert(ticket));
        }
    }

    /// A request that must compute its prompt after all goes behind the streams that have started meanwhile.
    pub(super) fn give_up_imports(&mut self) {
        let gives_up = |ticket: &mut Ticket| sequence(&mut self.sequences, ticket.id).gives_up_import();
        for ticket in Vec::from_iter(self.running.extract_if(.., gives_up)) {
            let place = self.running.iter().position(|other| ticket.outranks(other));
            self.running.insert(place.unwrap_or(self.running.len()), ticket);
        }
    }

    pub(super) fn plan_transfer(&mut self, ticket: Ticket, importable_rows: &mut usize, step: &mut Step) {
        let (most, sequence) = (self.rows_per_step(), sequence(&mut self.sequences, ticket.id));
        if sequence.is_importing() {
            let rows = sequence.import(*importable_rows, &mut self.pool, &mut step.imports);
            *importable_rows -= rows;
            self.waiting.charge(&ticket, rows * self.capacity.block_size);
        }
        step.exports.extend(sequence.export(most));
    }

    pub(super) fn deliver(&mut self, id: RequestId, rows: Bytes) {
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        sequence.deliver(rows.len() / self.capacity.row_bytes());
        let is_done = sequence.has_delivered_all() == Some(true);
        self.report(id, Event::Exported(rows));
        if is_done {
            self.report(id, Event::Finished(Finish::Length));
        }
    }
}
