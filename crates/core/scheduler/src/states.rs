//! The cache of recurrent states.
//!
//! A state sums up all the tokens before it and, unlike KV blocks, cannot be cut back to fewer. So a running sequence
//! keeps two: the state after its last computed token, and the one before that to return to if a sample is retracted.
//! No state after a draft token is ever kept; accepted draft tokens are computed again in the next step.
//!
//! A *snapshot* is a state at the end of a block that is named by its prefix, so that other sequences can start from
//! it. It is never written again. `sequence::snapshots` chooses where snapshots are taken.

use std::collections::HashMap;

use crate::pool::{Pool, PrefixHash, Release};
use crate::{StateId, StateView, StateWrite};

const STATES_PER_SEQUENCE: usize = 2;

/// Returns how many sequences may run on this many slots. With prefix caching, a quarter is kept for snapshots, since
/// hits would otherwise fall to zero under full load. Running sequences therefore never lack a slot.
pub(crate) fn max_running(slots: usize, prefix_caching: bool) -> usize {
    assert!(slots >= STATES_PER_SEQUENCE, "a sequence needs {STATES_PER_SEQUENCE} state slots");
    let for_snapshots = if prefix_caching { slots / 4 } else { 0 };
    (slots - for_snapshots) / STATES_PER_SEQUENCE
}

pub(crate) struct StatePool {
    pub slots: Pool,
    capacity: usize,
    /// The snapshots that the step being planned will write. No span of that step may read them, so they have no names
    /// yet.
    planned: Vec<(PrefixHash, StateId)>,
    /// The slots that the step being planned uses and no sequence keeps. They are held so that it uses none twice.
    pinned: Vec<StateId>,
    max_pinned: usize,
    /// For each prefix, the number of requests that have not started and could start from there.
    demand: HashMap<PrefixHash, usize>,
}

impl StatePool {
    pub fn new(capacity: usize) -> Self {
        let slots = Pool::new(capacity);
        Self { slots, capacity, planned: Vec::new(), pinned: Vec::new(), max_pinned: 0, demand: HashMap::new() }
    }

    /// Begins the planning of a step. Its snapshots may use the slots that are left once `sequences` sequences have
    /// theirs.
    pub fn begin_step(&mut self, sequences: usize) {
        self.max_pinned = self.capacity.saturating_sub(sequences * STATES_PER_SEQUENCE);
    }

    /// Names the step's snapshots. Steps run in order, so they have been computed before any step that finds them runs.
    pub fn end_step(&mut self) {
        self.planned.drain(..).for_each(|(hash, slot)| self.slots.name(slot, (hash, 0)));
        self.pinned.drain(..).for_each(|slot| self.slots.release(slot, Release::Finished));
    }

    /// Returns the slot of the snapshot after this prefix, even if it is only planned.
    pub fn find(&self, hash: PrefixHash) -> Option<StateId> {
        let planned = || self.planned.iter().find(|(planned, _)| *planned == hash).map(|&(_, slot)| slot);
        self.slots.find((hash, 0)).or_else(planned)
    }

    pub fn demand(&self, hash: PrefixHash) -> usize {
        self.demand.get(&hash).copied().unwrap_or(0)
    }

    pub fn add_demand(&mut self, hash: PrefixHash) {
        *self.demand.entry(hash).or_default() += 1;
    }

    pub fn remove_demand(&mut self, hash: PrefixHash) {
        if let Some(count @ 2..) = self.demand.remove(&hash) {
            self.demand.insert(hash, count - 1);
        }
    }

    pub fn total_demand(&self) -> usize {
        self.demand.values().sum()
    }
}

/// The states that one sequence holds. At the start of a sequence there is no state.
#[derive(Default)]
pub(crate) struct States {
    latest: Option<StateWrite>,
    previous: Option<StateWrite>,
}

impl States {
    pub fn held(&self) -> impl Iterator<Item = StateId> {
        self.previous.iter().chain(&self.latest).map(|state| state.slot)
    }

    pub fn latest(&self) -> Option<StateId> {
        self.latest.map(|state| state.slot)
    }

    /// Returns the number of tokens that the latest state has seen.
    pub fn end(&self) -> usize {
        self.latest.map_or(0, |state| state.end)
    }

    /// Returns whether the latest state is a snapshot that another span of the step being planned has yet to write.
    pub fn awaits_snapshot(&self, pool: &StatePool) -> bool {
        pool.planned.iter().any(|&(_, slot)| Some(slot) == self.latest())
    }

    pub fn start_from(&mut self, snapshot: StateWrite, pool: &mut StatePool) {
        pool.slots.share(snapshot.slot);
        self.latest = Some(snapshot);
    }

    /// Plans the states of a span that ends at `end`. Of `snapshots`, which are positions in rising order with their
    /// hashes, it takes those that do not exist yet, as far as there are spare slots.
    pub fn advance(&mut self, end: usize, snapshots: &[(usize, PrefixHash)], pool: &mut StatePool) -> StateView {
        let mut view = StateView { read: self.latest(), writes: Vec::new() };
        if let Some(oldest) = self.previous.take() {
            pool.slots.release(oldest.slot, Release::Finished);
        }
        let within = snapshots.iter().filter(|&&(position, _)| position < end);
        let at_end = snapshots.last().filter(|&&(position, _)| position == end).map(|&(_, hash)| hash);
        for (position, hash) in within.map(|&(position, hash)| (position, Some(hash))).chain([(end, at_end)]) {
            let new_snapshot = hash.filter(|&hash| pool.find(hash).is_none());
            // After a write within the span and the one at its end, the states that are held now will all be pinned.
            let has_spare_slot = pool.pinned.len() + self.held().count() <= pool.max_pinned;
            if position == end || new_snapshot.is_some() && has_spare_slot {
                let write = StateWrite { end: position, slot: pool.slots.take() };
                pool.planned.extend(new_snapshot.map(|hash| (hash, write.slot)));
                pool.pinned.extend(self.previous.map(|state| state.slot));
                self.previous = self.latest.replace(write);
                view.writes.push(write);
            }
        }
        view
    }

    /// Drops the latest state and returns to the previous one.
    pub fn roll_back(&mut self, pool: &mut StatePool) {
        if let Some(latest) = std::mem::replace(&mut self.latest, self.previous.take()) {
            pool.slots.release(latest.slot, Release::Finished);
        }
    }

    pub fn release(&mut self, pool: &mut StatePool) {
        std::mem::take(self).held().for_each(|slot| pool.slots.release(slot, Release::Finished));
    }
}
