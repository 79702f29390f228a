//! A worker's settings for split serving, and what all its transfers share.

use std::sync::Arc;
use std::time::Duration;

use flowrig_protocol::client;
use flowrig_protocol::cluster::{Role, Secret};
use flowrig_protocol::tls::Tls;
use tokio::sync::Semaphore;

const MAX_PIECES_IN_MEMORY: usize = 64;

pub struct SplitOptions {
    pub role: Role,
    pub secret: Secret,
    /// These are the names and values of all settings that the KV's bits depend on. If two workers disagree, the error
    /// shows the first that differs.
    pub kv_terms: Vec<(String, String)>,
    /// A request with fewer tokens to compute is not split.
    pub min_tokens: usize,
    /// A transfer is given up when its other end has neither sent nor read for this long.
    pub timeout: Duration,
    pub tls: Tls,
}

pub struct Split {
    pub(crate) options: SplitOptions,
    pub(super) client: reqwest::Client,
    /// Each piece of KV (a run of blocks) that has arrived holds one permit until it is in the cache.
    pub(super) pieces: Arc<Semaphore>,
}

impl Split {
    pub fn new(options: SplitOptions) -> Result<Self, String> {
        let client = client::direct(options.timeout, &options.tls)?;
        Ok(Self { options, client, pieces: Arc::new(Semaphore::new(MAX_PIECES_IN_MEMORY)) })
    }
}
