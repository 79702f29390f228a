//! The router's own metrics. They lack vLLM's prefix, so that a sum over all pods counts nothing twice.

use std::time::Instant;

use flowrig_server::metrics::{FIRST_TOKEN_SECONDS, TOKEN_SECONDS};
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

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
    pub handovers: Counter,
}

fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Default for Metrics {
    fn default() -> Self {
        let (mut registry, ended) = (Registry::with_prefix("flowrig_router"), Family::<Label, Counter>::default());
        ["done", "failed", "abandoned"].iter().for_each(|&outcome| _ = ended.get_or_create(&[("outcome", outcome)]));
        let (all, histogram) = (&mut registry, |bounds: &[f64]| Histogram::new(bounds.iter().copied()));
        Self {
            workers: register(all, "workers", "Listed workers, by whether they take requests", Family::default()),
            ended: register(all, "requests", "Requests that have ended", ended),
            waiting: register(all, "num_requests_waiting", "Requests that have no token yet", Gauge::default()),
            running: register(all, "num_requests_running", "Requests that have one", Gauge::default()),
            tokens: register(all, "generation_tokens", "Output tokens that the router has seen", Counter::default()),
            first_token_time: register(
                all,
                "time_to_first_token_seconds",
                "From arrival",
                histogram(FIRST_TOKEN_SECONDS),
            ),
            token_gap: register(
                all,
                "inter_token_latency_seconds",
                "From one token to the next",
                histogram(TOKEN_SECONDS),
            ),
            losses: register(all, "lost_workers", "Times that a request has lost its worker", Counter::default()),
            handovers: register(all, "handovers", "Replies that were moved off a draining worker", Counter::default()),
            registry,
        }
    }
}

impl Metrics {
    pub fn render(&self, up: usize, down: usize) -> String {
        for (state, count) in [("up", up), ("down", down)] {
            self.workers.get_or_create(&[("state", state)]).set(count as i64);
        }
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }
}

/// One request's way through the router.
pub(crate) struct Timeline {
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
