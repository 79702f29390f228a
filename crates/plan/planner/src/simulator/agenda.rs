//! The virtual clock.

use std::collections::BTreeMap;

pub(super) struct Agenda<Event> {
    /// By the bits of a time that is not negative, which order as it does, and then by the order of entry.
    events: BTreeMap<Key, Event>,
    entries: u64,
}

pub(super) type Key = (u64, u64);

impl<Event> Agenda<Event> {
    pub fn new() -> Self {
        Self { events: BTreeMap::new(), entries: 0 }
    }

    pub fn add(&mut self, time: f64, event: Event) -> Key {
        self.entries += 1;
        let key = (time.to_bits(), self.entries);
        self.events.insert(key, event);
        key
    }

    pub fn remove(&mut self, key: Key) {
        self.events.remove(&key);
    }

    pub fn next(&mut self) -> Option<(f64, Event)> {
        self.events.pop_first().map(|((time, _), event)| (f64::from_bits(time), event))
    }
}
