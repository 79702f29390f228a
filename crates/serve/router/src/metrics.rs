//! The router's own metrics. They lack vLLM's prefix, so that a sum over all pods counts nothing twice.
//!
//! Each worker has its own [`Series`]. Their labels come from the list of workers and from probes, never from a
//! request, so a client cannot create one.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::response::Response;
use flowrig_protocol::metrics::{FIRST_TOKEN_SECONDS, Registrar, TOKEN_SECONDS, scrape};
use prometheus_client::encoding::{EncodeMetric, MetricEncoder};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::metrics::{MetricType, TypedMetric};
use prometheus_client::registry::Registry;

use crate::retention::Retained;
use crate::worker::Worker;

type Labels = Vec<(&'static str, String)>;

fn labels(worker: &str, model: &str) -> Labels {
    vec![("worker", worker.into()), ("model_name", model.into())]
}

#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    Done,
    Failed,
    /// The client has left before the end.
    Abandoned,
}

impl Outcome {
    const ALL: [Self; 3] = [Self::Done, Self::Failed, Self::Abandoned];

    pub fn name(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Failed => "failed",
            Self::Abandoned => "abandoned",
        }
    }
}

/// The metrics of one worker while it serves one model. They are exported from its first answer on, since a series that
/// appears only at its first event loses that event from its rate.
pub(crate) struct Series {
    pub waiting: Gauge,
    pub running: Gauge,
    /// This holds the requests that have ended, by [`Outcome`].
    pub ended: [Counter; Outcome::ALL.len()],
    pub tokens: Counter,
    pub first_token_time: Histogram,
    pub token_gap: Histogram,
    pub losses: Counter,
    pub handovers: Counter,
}

impl Default for Series {
    fn default() -> Self {
        Self {
            waiting: Gauge::default(),
            running: Gauge::default(),
            ended: Default::default(),
            tokens: Counter::default(),
            first_token_time: Histogram::new(FIRST_TOKEN_SECONDS.iter().copied()),
            token_gap: Histogram::new(TOKEN_SECONDS.iter().copied()),
            losses: Counter::default(),
            handovers: Counter::default(),
        }
    }
}

#[derive(Default)]
pub(crate) struct Metrics {
    /// Requests count here, under empty labels, until they are sent to a worker.
    pub unrouted: Arc<Series>,
    workers: Mutex<Retained<Labels, Series>>,
}

impl Metrics {
    fn workers(&self) -> MutexGuard<'_, Retained<Labels, Series>> {
        self.workers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns a worker's series, which are exported for as long as anybody holds them, and a little longer.
    pub fn series(&self, worker: &str, model: &str) -> Arc<Series> {
        self.workers().get_or_create(labels(worker, model), Instant::now())
    }

    /// Returns the answer to `/metrics`. `workers` are those that are listed now.
    pub fn render(&self, workers: &[Arc<Worker>]) -> Response {
        let mut all = vec![(labels("", ""), Arc::clone(&self.unrouted))];
        all.extend(self.workers().snapshot(Instant::now()));
        let all = Samples(all);
        let ended = all.0.iter().flat_map(|(labels, series)| {
            Outcome::ALL.map(|outcome| {
                let labels = [&labels[..], &[("outcome", outcome.name().into())]].concat();
                (labels, series.ended[outcome as usize].clone())
            })
        });

        let mut registry = Registry::default();
        let mut own = Registrar { registry: &mut registry, prefix: "flowrig_router_" };
        register_health(&mut own, workers);
        own.register("requests", "Requests that have ended", Samples(ended.collect()));
        own.register("num_requests_waiting", "Requests that have no token yet", all.of(|one| &one.waiting));
        own.register("num_requests_running", "Requests that have one", all.of(|one| &one.running));
        own.register("generation_tokens", "Output tokens that the router has seen", all.of(|one| &one.tokens));
        own.register("time_to_first_token_seconds", "From arrival", all.of(|one| &one.first_token_time));
        own.register("inter_token_latency_seconds", "From one token to the next", all.of(|one| &one.token_gap));
        own.register("lost_workers", "Times that a request has lost its worker", all.of(|one| &one.losses));
        own.register("handovers", "Replies that were moved off a draining worker", all.of(|one| &one.handovers));
        scrape(&registry)
    }
}

fn register_health(own: &mut Registrar, workers: &[Arc<Worker>]) {
    let gauge = |value: i64| {
        let gauge: Gauge = Gauge::default();
        gauge.set(value);
        gauge
    };
    let each = Vec::from_iter(workers.iter().map(|worker| {
        let profile = worker.profile();
        let model = profile.as_ref().and_then(|profile| profile.names().next());
        (labels(&worker.url, model.unwrap_or_default()), gauge(worker.health().takes_requests().into()))
    }));
    let up: i64 = each.iter().map(|(_, is_up)| is_up.get()).sum();
    let counts = [("up", up), ("down", each.len() as i64 - up)];
    let counts = counts.map(|(state, count)| (vec![("state", state.into())], gauge(count)));
    own.register("workers", "Listed workers, by whether they take requests", Samples(counts.into()));
    own.register("worker_up", "Whether a listed worker takes requests", Samples(each));
}

/// One metric under each of its sets of labels, for one scrape.
#[derive(Clone, Debug)]
struct Samples<M>(Vec<(Labels, M)>);

impl Samples<Arc<Series>> {
    fn of<M: Clone>(&self, metric: impl Fn(&Series) -> &M) -> Samples<M> {
        Samples(self.0.iter().map(|(labels, series)| (labels.clone(), metric(series).clone())).collect())
    }
}

impl<M: EncodeMetric + TypedMetric> EncodeMetric for Samples<M> {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        self.0.iter().try_for_each(|(labels, metric)| metric.encode(encoder.encode_family(labels)?))
    }

    fn metric_type(&self) -> MetricType {
        M::TYPE
    }
}
