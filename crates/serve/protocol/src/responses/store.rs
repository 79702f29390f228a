//! Keeps finished responses in memory, apart for each API key, within one limit of bytes.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use blake3::Hash;
use bytes::Bytes;

/// An entry of a map takes about this much memory, besides the text that it holds.
const ENTRY_BYTES: usize = 160;

/// An input or output item, as JSON.
#[derive(Clone)]
pub(crate) struct Item {
    hash: Hash,
    pub json: Arc<str>,
}

impl Item {
    pub fn new(json: &str) -> Self {
        Self { hash: blake3::hash(json.as_bytes()), json: json.into() }
    }
}

pub(crate) struct StoredResponse {
    /// This is the response object as the client got it.
    pub body: Bytes,
    /// These are the whole conversation: the input, with the items of earlier responses, and then the output.
    pub items: Vec<Item>,
    /// Each output item has its id here, with its index in `items`.
    pub outputs: Vec<(String, usize)>,
}

impl StoredResponse {
    /// Returns the bytes that this shares with no other response.
    fn own_bytes(&self) -> usize {
        self.body.len() + size_of_val(&self.items[..]) + ENTRY_BYTES * (2 + 2 * self.outputs.len())
    }
}

/// The responses that one API key has stored.
#[derive(Default)]
struct KeySpace {
    /// Each response is kept by its id, with the `clock` of its last use.
    responses: HashMap<String, (StoredResponse, u64)>,
    by_last_use: BTreeMap<u64, String>,
    clock: u64,
    /// This maps an output item's id to the id of its response, and to its index there.
    outputs: HashMap<String, (String, usize)>,
    /// Every turn repeats the earlier ones, so equal items are held once, with a count of their uses.
    items: HashMap<Hash, (Arc<str>, usize)>,
    bytes: usize,
}

impl KeySpace {
    /// Returns a response, and makes it the most recently used.
    fn touch(&mut self, id: &str) -> Option<&StoredResponse> {
        let (stored, last_use) = self.responses.get_mut(id)?;
        self.by_last_use.remove(last_use);
        self.clock += 1;
        *last_use = self.clock;
        self.by_last_use.insert(self.clock, id.into());
        Some(stored)
    }

    fn insert(&mut self, id: &str, mut stored: StoredResponse) {
        self.remove(id);
        for item in &mut stored.items {
            let (json, uses) = self.items.entry(item.hash).or_insert_with(|| {
                self.bytes += item.json.len() + ENTRY_BYTES;
                (Arc::clone(&item.json), 0)
            });
            item.json = Arc::clone(json);
            *uses += 1;
        }
        self.outputs.extend(stored.outputs.iter().map(|(item, place)| (item.clone(), (id.into(), *place))));
        self.bytes += stored.own_bytes();
        self.responses.insert(id.into(), (stored, 0));
        self.touch(id);
    }

    fn remove(&mut self, id: &str) -> bool {
        let Some((stored, last_use)) = self.responses.remove(id) else { return false };
        self.by_last_use.remove(&last_use);
        for (item, _) in &stored.outputs {
            self.outputs.remove(item);
        }
        for item in &stored.items {
            let (_, uses) = self.items.get_mut(&item.hash).expect("a stored response's items are counted");
            *uses -= 1;
            if *uses == 0 {
                self.items.remove(&item.hash);
                self.bytes -= item.json.len() + ENTRY_BYTES;
            }
        }
        self.bytes -= stored.own_bytes();
        true
    }
}

/// The stored responses of all API keys. `client` is always the index of the caller's API key. Reading a response or
/// one of its items counts as a use.
pub(crate) struct Store {
    max_bytes: usize,
    spaces: Mutex<HashMap<u32, KeySpace>>,
}

impl Store {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, spaces: Mutex::default() }
    }

    pub fn is_on(&self) -> bool {
        self.max_bytes > 0
    }

    fn spaces(&self) -> MutexGuard<'_, HashMap<u32, KeySpace>> {
        self.spaces.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Stores a response. To make room, the key that holds the most loses its least recently used responses, so no key
    /// can push another below an equal share.
    pub fn insert(&self, client: u32, id: &str, stored: StoredResponse) {
        let item_bytes = stored.items.iter().map(|item| item.json.len() + ENTRY_BYTES).sum::<usize>();
        if stored.own_bytes() + item_bytes > self.max_bytes {
            return tracing::warn!(id, "a response is not stored, since it is larger than --response-store-bytes");
        }
        let mut spaces = self.spaces();
        spaces.entry(client).or_default().insert(id, stored);
        while spaces.values().map(|space| space.bytes).sum::<usize>() > self.max_bytes {
            let largest = spaces.values_mut().max_by_key(|space| space.bytes).expect("some space holds the bytes");
            let (_, oldest) = largest.by_last_use.pop_first().expect("only responses take bytes");
            largest.remove(&oldest);
        }
    }

    pub fn body(&self, client: u32, id: &str) -> Option<Bytes> {
        Some(self.spaces().get_mut(&client)?.touch(id)?.body.clone())
    }

    pub fn conversation(&self, client: u32, id: &str) -> Option<Vec<Item>> {
        Some(self.spaces().get_mut(&client)?.touch(id)?.items.clone())
    }

    pub fn output_item(&self, client: u32, id: &str) -> Option<Item> {
        let mut spaces = self.spaces();
        let space = spaces.get_mut(&client)?;
        let (response, place) = space.outputs.get(id)?.clone();
        space.touch(&response)?.items.get(place).cloned()
    }

    /// Returns whether there was such a response.
    pub fn remove(&self, client: u32, id: &str) -> bool {
        self.spaces().get_mut(&client).is_some_and(|space| space.remove(id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds a response whose items are 10,000 times each of `letters`.
    fn add(store: &Store, client: u32, id: &str, letters: &str) {
        let items = Vec::from_iter(letters.chars().map(|letter| Item::new(&letter.to_string().repeat(10_000))));
        let outputs = vec![(format!("msg_{id}"), items.len() - 1)];
        store.insert(client, id, StoredResponse { body: Bytes::new(), items, outputs });
    }

    fn kept(store: &Store, client: u32) -> String {
        store.spaces()[&client].by_last_use.values().cloned().collect()
    }

    #[test]
    fn the_key_with_the_most_loses_what_it_has_not_used_for_longest() {
        let store = Store::new(50_000);
        add(&store, 0, "a", "a");
        for id in ["b", "c", "d"] {
            add(&store, 1, id, id);
        }
        assert!(store.output_item(1, "msg_b").is_some() && store.output_item(0, "msg_b").is_none());
        add(&store, 1, "e", "e");
        add(&store, 1, "too large", "vwxyz");
        assert_eq!([kept(&store, 0), kept(&store, 1)], ["a", "dbe"]);
        assert!(store.output_item(1, "msg_c").is_none());
    }

    #[test]
    fn turns_share_their_items_and_the_last_to_go_frees_them() {
        let store = Store::new(50_000);
        for turn in ["a", "ab", "abc", "abcd"] {
            add(&store, 0, turn, turn);
        }
        assert!(["a", "ab", "abc"].iter().all(|id| store.remove(0, id)));
        assert_eq!(store.conversation(0, "abcd").unwrap().len(), 4);
        assert!(store.remove(0, "abcd") && !store.remove(0, "abcd"));
        let space = &store.spaces()[&0];
        assert_eq!([space.bytes, space.items.len(), space.outputs.len(), space.by_last_use.len()], [0; 4]);
    }
}
