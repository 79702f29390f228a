//! What a balancer has sent to a worker, and how fast that has turned out to be.

use std::time::Duration;

/// A request that is under way weighs as much as this many prompt tokens that wait.
const TOKENS_PER_REQUEST: usize = 256;
/// Until first tokens show otherwise. It is as if one such prompt had been seen.
const ASSUMED_TOKENS: f64 = 256.0;
const ASSUMED_SECONDS: f64 = 0.25;
/// The pace is that of about this many requests.
const PACE_MEMORY: f64 = 16.0;

pub(crate) struct Load {
    pub requests: usize,
    /// Uncached prompt tokens of the requests that have no token yet.
    pub queued_tokens: usize,
    /// Its part of the latest requests.
    pub recent: f64,
    waited_tokens: f64,
    waited_seconds: f64,
}

impl Load {
    pub fn new(recent: f64) -> Self {
        Self { requests: 0, queued_tokens: 0, recent, waited_tokens: ASSUMED_TOKENS, waited_seconds: ASSUMED_SECONDS }
    }

    /// In requests.
    pub fn weight(&self) -> f64 {
        self.requests as f64 + self.queued_tokens as f64 / TOKENS_PER_REQUEST as f64
    }

    pub fn seconds_to_first_token(&self, uncached_tokens: usize) -> f64 {
        (self.queued_tokens + uncached_tokens) as f64 * self.waited_seconds / self.waited_tokens
    }

    /// The time includes what other routers' requests have taken, so these slow the pace.
    pub fn observe(&mut self, tokens: usize, time: Duration) {
        self.waited_tokens += (tokens.max(1) as f64 - self.waited_tokens) / PACE_MEMORY;
        self.waited_seconds += (time.as_secs_f64() - self.waited_seconds) / PACE_MEMORY;
    }
}
