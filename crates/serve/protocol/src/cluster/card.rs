//! A worker's card, which tells a router what the worker can do beyond OpenAI's API.

use serde::{Deserialize, Serialize};

/// This header of a worker's answer to `/health` holds its [`Card`] as JSON.
pub const CARD_HEADER: &str = "flowrig-worker";
/// A router treats a worker of another version as any OpenAI-compatible server, so mixed releases keep serving.
pub const RELAY_VERSION: u32 = 2;

/// A worker's part in split serving, which vLLM calls disaggregated prefill.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Prefill,
    Decode,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Card {
    pub version: u32,
    /// This is random at each start, so that a router notices when a worker has lost its cache.
    pub instance: u64,
    /// This hashes the weights, their number formats, and the settings that turn a request into a reply. Only workers
    /// with the same digest continue each other's replies.
    pub model_digest: u64,
    pub role: Option<Role>,
    /// Workers with the same digest can exchange KV. A worker without a role has none.
    #[serde(rename = "kv")]
    pub kv_digest: Option<u64>,
}
