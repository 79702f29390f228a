//! A table of shared values that forgets each a while after its last user has dropped it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A departed worker's metrics stay for this long. Its last losses and handovers are counted just as it leaves, and
/// would otherwise never be scraped.
pub const RETENTION: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Entry<Value> {
    value: Arc<Value>,
    /// This is when it was first seen that only the table holds the value.
    unused_since: Option<Instant>,
}

#[derive(Default)]
pub struct Retained<Key, Value>(BTreeMap<Key, Entry<Value>>);

impl<Key: Ord + Clone, Value: Default> Retained<Key, Value> {
    pub fn get_or_create(&mut self, key: Key, now: Instant) -> Arc<Value> {
        self.expire(now);
        let entry = self.0.entry(key).or_default();
        entry.unused_since = None;
        Arc::clone(&entry.value)
    }

    /// Returns the values that are in use, or whose [`RETENTION`] is not over at `now`.
    pub fn snapshot(&mut self, now: Instant) -> Vec<(Key, Arc<Value>)> {
        self.expire(now);
        self.0.iter().map(|(key, entry)| (key.clone(), Arc::clone(&entry.value))).collect()
    }

    fn expire(&mut self, now: Instant) {
        self.0.retain(|_, entry| {
            Arc::strong_count(&entry.value) > 1 || now - *entry.unused_since.get_or_insert(now) < RETENTION
        });
    }
}
