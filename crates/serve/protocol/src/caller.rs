//! Who has sent a request, and which prefix cache the request may use.

use std::time::Instant;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy)]
pub struct Caller {
    /// This is the index of the caller's API key, or 0 on a server without keys.
    pub client: u32,
    pub tenant: Tenant,
    pub arrived: Instant,
    /// A router or a batch chooses this seed for a request that has none of its own.
    pub seed: Option<u64>,
}

impl Caller {
    /// Returns a caller without a key whose request has just arrived.
    pub fn now() -> Self {
        Self { client: 0, tenant: Tenant::default(), arrived: Instant::now(), seed: None }
    }
}

/// Names the prefix cache of an API key. It follows from the key alone, so all workers and routers agree on it whatever
/// the order of their keys, and nobody can work it out without the key. The default is the cache of callers without a
/// key, and of all callers under `--share-prefix-cache`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tenant([u8; 32]);

impl Tenant {
    pub(crate) fn of_key(key: &[u8]) -> Self {
        Self(blake3::derive_key("flowrig tenant", key))
    }

    /// Returns the tenant for a request that a router, whose own key has the tenant `self`, relays for a client with
    /// the tenant `claimed`. Any client can pose as a router, so a claim only ever selects a part of the claimant's own
    /// cache, and never reaches that of another key.
    pub fn relaying_for(self, claimed: Self) -> Self {
        if claimed == self || claimed == Self::default() {
            return self;
        }
        Self(blake3::derive_key("flowrig relayed tenant", [self.0, claimed.0].as_flattened()))
    }

    /// Returns the salt under which a request with this `cache_salt` is cached. No two tenants can get the same one.
    pub fn salt(self, cache_salt: &str) -> String {
        blake3::keyed_hash(&self.0, cache_salt.as_bytes()).to_string()
    }
}
