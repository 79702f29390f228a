//! The router's own metrics. They lack vLLM's prefix, so that a sum over all pods counts nothing twice.

use std::time::Instant;

use axum::response::Response;
use flowrig_protocol::metrics::{Registrar, scrape};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

type Label = [(&'static str, &'static str); 1];

pub(crate) struct Metrics {
    registry: Registry,
    workers: Family<Label, Gauge>,
    ended: Family<Label, Counter>,
    waiting: Gauge,
    running: Gauge,
    tokens: Counter,
    first_token_time: Histogram,
    token_gap: Histogram,
    pub losses: Counter,
    pub migrations: Counter,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::default();
        let mut own = Registrar { registry: &mut registry, prefix: "flowrig_router_" };
        let ended = Family::<Label, Counter>::default();
        // A series that appears only at its first event loses that event from its rate.
        ["done", "failed", "abandoned"].iter().for_each(|&outcome| _ = ended.get_or_create(&[("outcome", outcome)]));
        Self {
            workers: own.add("workers", "Listed workers, by whether they take requests"),
            ended: own.register("requests", "Requests that have ended", ended),
            waiting: own.add("num_requests_waiting", "Requests that have no token yet"),
            running: own.add("num_requests_running", "Requests that have one"),
            tokens: own.add("generation_tokens", "Output tokens that the router has seen"),
            first_token_time: own.time_to_first_token(),
            token_gap: own.inter_token_latency(),
            losses: own.add("lost_workers", "Times that a request has lost its worker"),
            migrations: own.add("handovers", "Replies that were moved off a draining worker"),
            registry,
        }
    }
}

impl Metrics {
    pub fn render(&self, up: usize, down: usize) -> Response {
        for (state, count) in [("up", up), ("down", down)] {
            self.workers.get_or_create(&[("state", state)]).set(count as i64);
        }
        scrape(&self.registry)
    }
}

/// Records one request's latencies as its tokens pass through the router.
pub(crate) struct Timeline {
    /// This is when the latest token came, or when the request arrived if it has no token yet.
    last: Instant,
    has_token: bool,
}

impl Timeline {
    pub fn new(metrics: &Metrics, arrived: Instant) -> Self {
        metrics.waiting.inc();
        Self { last: arrived, has_token: false }
    }

    pub fn add_token(&mut self, metrics: &Metrics) {
        let last = std::mem::replace(&mut self.last, Instant::now());
        let histogram = if self.has_token { &metrics.token_gap } else { &metrics.first_token_time };
        histogram.observe((self.last - last).as_secs_f64());
        metrics.tokens.inc();
        if !std::mem::replace(&mut self.has_token, true) {
            metrics.waiting.dec();
            metrics.running.inc();
        }
    }

    pub fn end(&self, metrics: &Metrics, outcome: &'static str) {
        if self.has_token { &metrics.running } else { &metrics.waiting }.dec();
        metrics.ended.get_or_create(&[("outcome", outcome)]).inc();
    }
}
