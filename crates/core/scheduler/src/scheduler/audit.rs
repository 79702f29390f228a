//! The check of a scheduler's invariants that tests make after every event.

use super::Scheduler;
use crate::sequence::Sequence;
use crate::status::Wait;

impl Scheduler {
    /// Checks that the lists agree with each sequence's status, and the pools with what the sequences hold.
    pub fn audit(&self) -> Result<(), String> {
        let running = self.running.iter().map(|ticket| (ticket.id, None));
        let queued = self.queue.tickets().map(|ticket| (ticket.id, Some(Wait::Queued)));
        let deferred = self.deferred.iter().map(|ticket| (ticket.id, Some(Wait::Deferred)));
        let mut listed = Vec::from_iter(running.chain(queued).chain(deferred));
        listed.sort_by_key(|&(id, _)| id);
        let statuses = self.sequences.iter().map(|(&id, sequence)| (id, sequence.status.wait()));
        let mut expected =
            Vec::from_iter(statuses.filter(|&(_, wait)| !matches!(wait, Some(Wait::Paused | Wait::Pooling))));
        expected.sort_by_key(|&(id, _)| id);
        if listed != expected {
            return Err(format!("the lists have {listed:?}, but the statuses are {expected:?}"));
        }
        for (id, sequence) in &self.sequences {
            if sequence.status.wait().is_some() && sequence.held_blocks().chain(sequence.held_states()).count() > 0 {
                return Err(format!("{id:?} holds cache entries while it waits"));
            }
            if sequence.held_states().count() > sequence.reserved_states() {
                return Err(format!("{id:?} holds more states than it has reserved"));
            }
            if sequence.lacks_state() && !sequence.is_importing() {
                return Err(format!("the state of {id:?} is not at the end of its computed tokens"));
            }
        }
        if self.caches.states.total_demand() != self.sequences.values().map(Sequence::demanded_blocks).sum::<usize>() {
            return Err("the demand for snapshots is not that of the waiting requests".into());
        }
        let reserved: usize = self.running_sequences().map(Sequence::reserved_states).sum();
        if reserved != self.caches.states.reserved || reserved > self.capacity.states {
            return Err("the reserved state slots are not those of the running requests".into());
        }
        if self.pooling != self.sequences.values().filter(|other| other.status.wait() == Some(Wait::Pooling)).count() {
            return Err("the sequences that wait for their vectors are miscounted".into());
        }
        self.caches.rows.audit().map_err(|error| format!("rows: {error}"))?;
        let blocks = self.caches.blocks.audit(self.sequences.values().flat_map(Sequence::held_blocks));
        blocks.map_err(|error| format!("blocks: {error}"))?;
        let states = self.caches.states.slots.audit(self.sequences.values().flat_map(Sequence::held_states));
        states.map_err(|error| format!("states: {error}"))
    }
}
