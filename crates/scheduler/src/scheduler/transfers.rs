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
