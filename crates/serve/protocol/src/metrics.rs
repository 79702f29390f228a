//! What the Prometheus metrics of routers and workers have in common.

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

// These are vLLM's bucket bounds, so that histograms from flowrig and from vLLM can be summed.
pub const FIRST_TOKEN_SECONDS: &[f64] = &[
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0,
    160.0, 640.0, 2560.0,
];
pub const TOKEN_SECONDS: &[f64] =
    &[0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0];

/// Registers metrics whose names begin with `prefix`, and returns a handle to each.
pub struct Registrar<'a> {
    pub registry: &'a mut Registry,
    pub prefix: &'static str,
}

impl Registrar<'_> {
    pub fn register<M: Metric + Clone>(&mut self, name: &str, help: &str, metric: M) -> M {
        self.registry.register(format!("{}{name}", self.prefix), help, metric.clone());
        metric
    }

    pub fn add<M: Metric + Clone + Default>(&mut self, name: &str, help: &str) -> M {
        self.register(name, help, M::default())
    }

    pub fn histogram(&mut self, name: &str, help: &str, bounds: &[f64]) -> Histogram {
        self.register(name, help, Histogram::new(bounds.iter().copied()))
    }

    pub fn time_to_first_token(&mut self) -> Histogram {
        self.histogram("time_to_first_token_seconds", "From arrival", FIRST_TOKEN_SECONDS)
    }

    pub fn inter_token_latency(&mut self) -> Histogram {
        self.histogram("inter_token_latency_seconds", "From one token to the next", TOKEN_SECONDS)
    }
}

/// Returns the answer to `/metrics`.
pub fn scrape(registry: &Registry) -> Response {
    let mut text = String::new();
    prometheus_text::encode(&mut text, registry).expect("a string takes any text");
    ([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response()
}
