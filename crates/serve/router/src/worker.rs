//! What a router knows of one worker: its health, its models, and the requests that it has failed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use flowrig_protocol::cluster::{Card, Role};
use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::metrics::Series;
use crate::routing::WorkerId;

/// A worker that fails this many requests in a row is the last choice until its penalty is over.
const MAX_FAILURES: u32 = 3;
const PENALTY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Health {
    Up,
    /// The worker's answer to a probe is late, but the probe has not timed out yet.
    Slow,
    /// The worker takes no new requests, perhaps because it is draining. Those that it has may go on.
    Closed,
    /// A probe of the worker has timed out.
    Silent,
}

impl Health {
    pub fn takes_requests(self) -> bool {
        matches!(self, Self::Up | Self::Slow)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Status {
    pub health: Health,
    pub since: Instant,
}

/// What a worker has said of itself.
pub(crate) struct Profile {
    pub id: WorkerId,
    /// The card is how a flowrig worker describes itself to routers. A worker without one, or with one of another
    /// version, is *foreign*: no other worker can continue its replies.
    pub card: Option<Card>,
    /// These are the entries of its `/v1/models`. There is at least one, and each has an `id`.
    pub models: Vec<Value>,
    pub read_at: Instant,
    /// These are labelled with the first of its models.
    pub series: Arc<Series>,
}

impl Profile {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.models.iter().filter_map(|model| model["id"].as_str())
    }

    pub fn serves(&self, model: &str) -> bool {
        self.names().any(|name| name == model)
    }

    /// Returns the worker's context length. A worker that lists none is taken to have no limit.
    pub fn max_model_len(&self) -> u64 {
        self.models[0]["max_model_len"].as_u64().unwrap_or(u64::MAX)
    }

    /// A foreign worker does not list its inputs, so it is taken to accept pictures.
    pub fn refuses_pictures(&self) -> bool {
        let inputs = self.models[0]["input_modalities"].as_array();
        self.card.is_some() && !inputs.into_iter().flatten().any(|input| input == "image")
    }

    pub fn model_digest(&self) -> Option<u64> {
        self.card.as_ref().map(|card| card.model_digest)
    }

    pub fn role(&self) -> Option<Role> {
        self.card.as_ref()?.role
    }
}

pub(crate) struct Worker {
    pub url: String,
    pub status: watch::Sender<Status>,
    /// This counts the requests that it has failed in a row, with the time of the last.
    failures: Mutex<Option<(u32, Instant)>>,
    pub profile: watch::Sender<Option<Arc<Profile>>>,
    /// Whether any of the router's lists of workers still has this URL.
    is_listed: AtomicBool,
    /// This is when the latest finished probe began.
    pub probed_at: watch::Sender<Option<Instant>>,
    /// This cuts short the pause before the next probe.
    pub wake: Arc<Notify>,
}

impl Worker {
    pub fn new(url: String) -> Self {
        Self {
            url,
            status: watch::Sender::new(Status { health: Health::Closed, since: Instant::now() }),
            failures: Mutex::default(),
            profile: watch::Sender::default(),
            is_listed: AtomicBool::new(true),
            probed_at: watch::Sender::default(),
            wake: Arc::default(),
        }
    }

    pub fn health(&self) -> Health {
        self.status.borrow().health
    }

    pub fn profile(&self) -> Option<Arc<Profile>> {
        self.profile.borrow().clone()
    }

    pub fn is_listed(&self) -> bool {
        self.is_listed.load(Ordering::Relaxed)
    }

    /// Closes the worker for good. It is still probed while requests use it, so that they notice if it dies.
    pub fn unlist(&self) {
        self.is_listed.store(false, Ordering::Relaxed);
        self.set_health(self.health());
    }

    /// Returns whether the health has changed.
    pub fn set_health(&self, health: Health) -> bool {
        self.status.send_if_modified(|current| {
            let health = if health.takes_requests() && !self.is_listed() { Health::Closed } else { health };
            let has_changed = current.health != health;
            if has_changed {
                *current = Status { health, since: Instant::now() };
            }
            has_changed
        })
    }

    pub fn probe_soon(&self) {
        self.wake.notify_one();
    }

    fn failures(&self) -> MutexGuard<'_, Option<(u32, Instant)>> {
        self.failures.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn record_failure(&self) {
        let mut failures = self.failures();
        *failures = Some((failures.map_or(1, |(count, _)| count.saturating_add(1)), Instant::now()));
        self.probe_soon();
    }

    pub fn reset_failures(&self) {
        *self.failures() = None;
    }

    /// Whether the worker is serving its penalty. One that fails every request may still pass its probes, and it always
    /// looks idle, so without a penalty it would attract all requests.
    pub fn is_failing(&self) -> bool {
        self.failures().is_some_and(|(count, last)| count >= MAX_FAILURES && last.elapsed() < PENALTY)
    }

    /// Returns the worker's health according to a probe that begins after this call.
    pub async fn probe_now(&self) -> Health {
        let now = Instant::now();
        self.probe_soon();
        self.probed_at.subscribe().wait_for(|start| *start >= Some(now)).await.ok();
        self.health()
    }
}
