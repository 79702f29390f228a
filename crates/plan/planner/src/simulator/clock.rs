//! The virtual clock is a queue of events, which it gives out in the order of their times.

use std::collections::BTreeMap;

pub(super) struct Clock<Event> {
    /// A key is the bits of a time, which order as it does since it is not negative, and then the event's serial
    /// number.
    events: BTreeMap<Key, Event>,
    entries: u64,
}

pub(super) type Key = (u64, u64);

impl<Event> Clock<Event> {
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
