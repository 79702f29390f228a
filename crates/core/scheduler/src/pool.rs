//! A pool of cache entries with reference counts, names and eviction. One pool has the KV blocks, and another the
//! states.
//!
//! An entry is *held* while a sequence uses it. After that it is *cached* if it has a name under which another sequence
//! can find it, and *free* otherwise.

use std::collections::{BTreeMap, HashMap};

use crate::PlacedCrop;

/// Identifies a prefix of whole blocks by its tokens, the crops that begin in it, and the request's cache salt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PrefixHash([u8; 32]);

impl PrefixHash {
    /// Returns the hash of the empty prefix.
    pub fn root(salt: &str) -> Self {
        Self(blake3::derive_key("flowrig prefix cache salt", salt.as_bytes()))
    }

    /// Returns the hash of this prefix followed by one block of `tokens`.
    pub fn child(self, tokens: &[u32]) -> Self {
        // All blocks have one size, so trailing zeros can be left out. The simulator's prompts are mostly zeros.
        let tokens = &tokens[..tokens.iter().rposition(|&token| token != 0).map_or(0, |last| last + 1)];
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        hasher.update(Vec::from_iter(tokens.iter().map(|token| token.to_le_bytes())).as_flattened());
        Self(hasher.finalize().into())
    }

    /// Returns the hash of this prefix if a crop begins in its last block. The hash covers the whole crop, since even
    /// the crop's first token may depend on all of it.
    pub fn with_crop(self, PlacedCrop { start, crop }: &PlacedCrop) -> Self {
        let place = [*start, crop.grid.height, crop.grid.width].map(|number| (number as u64).to_le_bytes());
        let mut hasher = blake3::Hasher::new_derive_key("flowrig prefix cache crop");
        Self(hasher.update(&self.0).update(&crop.hash).update(place.as_flattened()).finalize().into())
    }
}

/// The key under which an entry is shared: the hash of the prefix that ends with it, and the index of its block table.
/// For a state the index is zero.
pub(crate) type Name = (PrefixHash, usize);

/// Why a sequence lets go of an entry. Each reason has its own queue for eviction.
#[derive(Clone, Copy, Default)]
pub(crate) enum Release {
    #[default]
    Finished,
    /// A sliding window has moved past the block, which now serves only a prompt that branches off just there. In a
    /// common queue, the blocks that one long prompt passes would push out every other prefix. The same goes for a
    /// snapshot that a later one is about to replace.
    Passed,
}

/// A full pool keeps this many entries released as [`Release::Finished`] for each one released as [`Release::Passed`].
const FINISHED_PER_PASSED: usize = 3;

#[derive(Clone, Default)]
struct Entry {
    holders: usize,
    name: Option<Name>,
    /// While the entry is cached, these are its queue in `Pool::cached` and its key in that queue.
    release: Release,
    released_at: u64,
}

#[derive(Default)]
pub(crate) struct Pool {
    capacity: usize,
    /// The entries that have ever been used. The rest are free, and their memory is untouched.
    entries: Vec<Entry>,
    free: Vec<u32>,
    /// The cached entries for each [`Release`], in the order of eviction.
    cached: [BTreeMap<u64, u32>; 2],
    by_name: HashMap<Name, u32>,
    releases: u64,
}

impl Pool {
    pub fn new(capacity: usize) -> Self {
        assert!(u32::try_from(capacity).is_ok());
        Self { capacity, ..Self::default() }
    }

    pub fn held(&self) -> usize {
        self.entries.len() - self.free.len() - self.cached.iter().map(BTreeMap::len).sum::<usize>()
    }

    /// Returns how many entries could be taken, by evicting if need be.
    pub fn available(&self) -> usize {
        self.capacity - self.held()
    }

    pub fn find(&self, name: Name) -> Option<u32> {
        self.by_name.get(&name).copied()
    }

    pub fn is_held(&self, id: u32) -> bool {
        self.entries[id as usize].holders > 0
    }

    /// Adds a holder to an entry that is held or cached.
    pub fn share(&mut self, id: u32) {
        let entry = &mut self.entries[id as usize];
        if entry.holders == 0 {
            self.cached[entry.release as usize].remove(&entry.released_at);
        }
        entry.holders += 1;
    }

    /// Holds an entry for writing, and evicts a cached one if none is free. One must be available.
    pub fn take(&mut self) -> u32 {
        if self.free.is_empty() && self.entries.len() < self.capacity {
            self.free.push(self.entries.len() as u32);
            self.entries.push(Entry::default());
        }
        let [finished, passed] = &mut self.cached;
        let queue = if passed.len() * FINISHED_PER_PASSED > finished.len() { passed } else { finished };
        let id = self.free.pop().or_else(|| Some(queue.pop_first()?.1)).expect("an entry is available");
        let entry = &mut self.entries[id as usize];
        if let Some(name) = entry.name.take() {
            self.by_name.remove(&name);
        }
        entry.holders = 1;
        id
    }

    /// Offers a held entry for sharing, unless another already has this name.
    pub fn name(&mut self, id: u32, name: Name) {
        if *self.by_name.entry(name).or_insert(id) == id {
            self.entries[id as usize].name = Some(name);
        }
    }

    /// Evicts the entry with this name, if there is one. Those who hold it can go on using it.
    pub fn evict(&mut self, name: Name) {
        if let Some(id) = self.by_name.remove(&name) {
            self.share(id);
            self.entries[id as usize].name = None;
            self.release(id, Release::Finished);
        }
    }

    /// Removes a holder. The entries of each queue are evicted in the order of their release.
    pub fn release(&mut self, id: u32, release: Release) {
        let entry = &mut self.entries[id as usize];
        entry.holders -= 1;
        match (entry.holders, entry.name) {
            (0, None) => self.free.push(id),
            (0, Some(_)) => {
                self.releases += 1;
                entry.release = release;
                entry.released_at = self.releases;
                self.cached[release as usize].insert(self.releases, id);
            }
            _ => {}
        }
    }

    /// Checks the pool against `references`, which has each entry once for each sequence that holds it.
    pub fn audit(&self, references: impl Iterator<Item = u32>) -> Result<(), String> {
        let mut holders = vec![0; self.entries.len()];
        references.for_each(|id| holders[id as usize] += 1);
        let mut listings = vec![0; self.entries.len()];
        let listed = self.free.iter().chain(self.cached.iter().flat_map(BTreeMap::values));
        listed.for_each(|&id| listings[id as usize] += 1);
        for ((id, entry), (holders, listings)) in (0..).zip(&self.entries).zip(holders.into_iter().zip(listings)) {
            let is_cached = self.cached[entry.release as usize].get(&entry.released_at) == Some(&id);
            if holders != entry.holders {
                return Err(format!("entry {id} counts {} holders, but {holders} sequences hold it", entry.holders));
            }
            if listings != usize::from(holders == 0) || is_cached != (holders == 0 && entry.name.is_some()) {
                return Err(format!("entry {id} is not exactly one of free, cached and held"));
            }
            if entry.name.is_some_and(|name| self.find(name) != Some(id)) {
                return Err(format!("entry {id} cannot be found by its name"));
            }
        }
        if self.by_name.len() != self.entries.iter().filter(|entry| entry.name.is_some()).count() {
            return Err("a name has outlived its entry".into());
        }
        Ok(())
    }
}
