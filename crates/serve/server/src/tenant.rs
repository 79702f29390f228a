//! Keeps the prefix caches of different API keys apart.

use serde::{Deserialize, Serialize};

/// Names the prefix cache of an API key. It follows from the key alone, so all workers and routers agree on it whatever
/// the order of their keys, and nobody can work it out without the key. The default is the cache of callers without a
/// key, and of all callers under `--share-prefix-cache`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tenant([u8; 32]);

impl Tenant {
    pub(crate) fn of_key(key: &[u8]) -> Self {
        Self(blake3::derive_key("flowrig tenant", key))
    }

    /// The tenant for whom this one relays a request. Any client can pose as a router, so a claim only ever selects a
    /// part of the claimant's own space, and never reaches that of another key.
    pub(crate) fn relaying_for(self, claimed: Self) -> Self {
        if claimed == self || claimed == Self::default() {
            return self;
        }
        Self(blake3::derive_key("flowrig relayed tenant", [self.0, claimed.0].as_flattened()))
    }

    /// The salt under which a request with this `cache_salt` is cached. No two tenants can arrive at the same one.
    pub fn salt(self, cache_salt: &str) -> String {
        blake3::keyed_hash(&self.0, cache_salt.as_bytes()).to_string()
    }
}
