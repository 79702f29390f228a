//! A worker's settings for split serving, and what all its transfers share.

use std::sync::Arc;
use std::time::Duration;

use flowrig_protocol::client;
use flowrig_protocol::cluster::{Role, Secret};
use tokio::sync::Semaphore;

const MAX_PIECES_IN_MEMORY: usize = 64;

pub struct SplitOptions {
    pub role: Role,
    pub secret: Secret,
    /// These name everything that the bits of the KV depend on, with its value. An error shows the first that differs.
    pub kv_terms: Vec<(String, String)>,
    /// A request with fewer tokens to compute is not split.
    pub min_tokens: usize,
    /// A transfer is given up when its other end has neither sent nor read for this long.
    pub timeout: Duration,
}

pub struct Split {
    pub(crate) options: SplitOptions,
    pub(super) client: reqwest::Client,
    /// Each piece of KV that has arrived holds one permit until it is in the cache.
    pub(super) pieces: Arc<Semaphore>,
}

impl Split {
    pub fn new(options: SplitOptions) -> Result<Self, String> {
        let client = client::direct(options.timeout)?;
        Ok(Self { options, client, pieces: Arc::new(Semaphore::new(MAX_PIECES_IN_MEMORY)) })
    }
}
