//! The load that a balancer has sent to one worker, and how fast the worker has turned out to compute prompts.

use std::time::Duration;

/// A request in progress weighs as much as this many queued prompt tokens.
const TOKENS_PER_REQUEST: usize = 256;
/// A new worker is assumed to have computed this many tokens in this time, until measurements show otherwise.
const ASSUMED_TOKENS: f64 = 256.0;
const ASSUMED_SECONDS: f64 = 0.25;
/// The speed is a moving average over about this many requests.
const AVERAGED_REQUESTS: f64 = 16.0;

pub(crate) struct Load {
    pub requests: usize,
    /// These are the uncached prompt tokens of the requests that have no output token yet.
    pub queued_tokens: usize,
    /// This counts the recent requests that went to this worker, with older ones decayed.
    pub recent: f64,
    /// These are moving averages of the prompt tokens that a request waited for, its own included, and of that wait.
    waited_tokens: f64,
    waited_seconds: f64,
}

impl Load {
    pub fn new(recent: f64) -> Self {
        Self { requests: 0, queued_tokens: 0, recent, waited_tokens: ASSUMED_TOKENS, waited_seconds: ASSUMED_SECONDS }
    }

    /// Returns the load as a number of requests.
    pub fn weight(&self) -> f64 {
        self.requests as f64 + self.queued_tokens as f64 / TOKENS_PER_REQUEST as f64
    }

    pub fn seconds_to_first_token(&self, uncached_tokens: usize) -> f64 {
        (self.queued_tokens + uncached_tokens) as f64 * self.waited_seconds / self.waited_tokens
    }

    /// Records that a request waited `time` for its first token, while `tokens` prompt tokens were queued. Work from
    /// other routers lengthens the time too, so a worker that they keep busy looks slower.
    pub fn observe(&mut self, tokens: usize, time: Duration) {
        self.waited_tokens += (tokens.max(1) as f64 - self.waited_tokens) / AVERAGED_REQUESTS;
        self.waited_seconds += (time.as_secs_f64() - self.waited_seconds) / AVERAGED_REQUESTS;
    }
}
