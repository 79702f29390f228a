//! One worker, and the probes that tell how it is.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use crate::routing::WorkerId;
use axum::http::HeaderValue;
use axum::http::header::AUTHORIZATION;
use flowrig_server::cluster::{CARD_HEADER, Card, RELAY_VERSION, Role};
use flowrig_server::upstream::cause;
use reqwest::{Client, Url};
use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use crate::fleet::Fleet;

const PROBE_PERIOD: Duration = Duration::from_millis(500);
/// However many requests ask for a probe.
const MIN_PROBE_GAP: Duration = Duration::from_millis(20);
/// A worker that takes longer gets new requests only if no other can.
const PROMPT_ANSWER: Duration = Duration::from_secs(1);
/// A worker that fails this many requests in a row gets others only if no other can, until its penalty is over.
const MAX_FAILURES: u32 = 3;
const PENALTY: Duration = Duration::from_secs(10);
/// Other servers can load adapters, which they list as models.
const MODELS_PERIOD: Duration = Duration::from_secs(10);

/// Without a last `/` or `/v1`, so that routers which spell it differently hash it alike.
pub fn parse_url(text: &str) -> Result<String, &'static str> {
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.filter(|url| url.query().is_none() && url.fragment().is_none());
    let url = url.ok_or("expected a URL such as http://localhost:8001")?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err("a worker's URL is logged, so pass its key with --worker-api-key");
    }
    Ok(url.as_str().trim_end_matches('/').trim_end_matches("/v1").into())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Health {
    Up,
    /// A probe is overdue.
    Slow,
    /// It takes no new requests, but those that it has may go on.
    Closed,
    /// It has not answered in time.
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
    /// `None` unless it relays as this router does.
    pub card: Option<Card>,
    /// At least one, and each has an `id`.
    pub models: Vec<Value>,
    read_at: Instant,
}

impl Profile {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.models.iter().filter_map(|model| model["id"].as_str())
    }

    pub fn serves(&self, model: &str) -> bool {
        self.names().any(|name| name == model)
    }

    /// A worker that does not say is taken to have no limit.
    pub fn context(&self) -> u64 {
        self.models[0]["max_model_len"].as_u64().unwrap_or(u64::MAX)
    }

    pub fn model_digest(&self) -> Option<u64> {
        self.card.as_ref().map(|card| card.model_digest)
    }

    pub fn role(&self) -> Option<Role> {
        self.card.as_ref()?.role
    }
}

/// How workers are asked.
pub(crate) struct Prober {
    pub client: Client,
    pub credential: Option<HeaderValue>,
    pub timeout: Duration,
    pub has_secret: bool,
    pub lives: AtomicU32,
}

pub(crate) struct Worker {
    pub url: String,
    pub status: watch::Sender<Status>,
    /// How many requests in a row it has failed, and when the last.
    failures: Mutex<Option<(u32, Instant)>>,
    profile: watch::Sender<Option<Arc<Profile>>>,
    is_listed: AtomicBool,
    /// When the last probe that has ended began.
    probed_at: watch::Sender<Option<Instant>>,
    wake: Arc<Notify>,
}

impl Worker {
    /// It is probed for as long as the fleet or a request holds it.
    pub fn start(url: String, fleet: &Arc<Fleet>) -> Arc<Self> {
        let (profile, probed_at, wake, failures) = Default::default();
        let status = watch::Sender::new(Status { health: Health::Closed, since: Instant::now() });
        let worker =
            Arc::new(Self { url, status, failures, profile, is_listed: AtomicBool::new(true), probed_at, wake });
        tokio::spawn(watch_over(Arc::downgrade(&worker), Arc::clone(fleet)));
        worker
    }

    pub fn health(&self) -> Health {
        self.status.borrow().health
    }

    pub fn profile(&self) -> Option<Arc<Profile>> {
        self.profile.borrow().clone()
    }

    pub fn unlist(&self) {
        self.is_listed.store(false, Ordering::Relaxed);
        self.set_health(self.health());
    }

    /// Returns whether it has changed.
    fn set_health(&self, health: Health) -> bool {
        self.status.send_if_modified(|current| {
            let is_barred = health.takes_requests() && !self.is_listed.load(Ordering::Relaxed);
            let health = if is_barred { Health::Closed } else { health };
            let has_changed = current.health != health;
            if has_changed {
                *current = Status { health, since: Instant::now() };
            }
            has_changed
        })
    }

    pub fn doubt(&self) {
        self.wake.notify_one();
    }

    fn failures(&self) -> MutexGuard<'_, Option<(u32, Instant)>> {
        self.failures.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It has failed a request.
    pub fn blame(&self) {
        let mut failures = self.failures();
        *failures = Some((failures.map_or(1, |(count, _)| count.saturating_add(1)), Instant::now()));
        self.doubt();
    }

    pub fn forgive(&self) {
        *self.failures() = None;
    }

    /// Such a worker may pass its probes, and always looks idle.
    pub fn is_failing(&self) -> bool {
        self.failures().is_some_and(|(count, last)| count >= MAX_FAILURES && last.elapsed() < PENALTY)
    }

    /// Its health by a probe that begins after this call.
    pub async fn probe_now(&self) -> Health {
        let now = Instant::now();
        self.doubt();
        self.probed_at.subscribe().wait_for(|start| *start >= Some(now)).await.ok();
        self.health()
    }

    async fn ask(&self, prober: &Prober) -> Result<Arc<Profile>, String> {
        let get = |path| {
            let request = prober.client.get(format!("{}{path}", self.url));
            prober.credential.iter().fold(request, |request, key| request.header(AUTHORIZATION, key))
        };
        let response = get("/health").send().await.map_err(|error| cause(&error))?;
        // Not every server has that route.
        if response.status().is_server_error() && response.status() != 501 {
            return Err(format!("/health answers {}", response.status()));
        }
        let card = response.headers().get(CARD_HEADER).and_then(|card| serde_json::from_slice(card.as_bytes()).ok());
        let card = card.filter(|card: &Card| card.version == RELAY_VERSION);
        // Only a card shows that a worker which has been away still has its cache.
        let known =
            self.profile().filter(|known| known.card == card && (card.is_some() || self.health().takes_requests()));
        if let Some(known) = known.clone().filter(|known| card.is_some() || known.read_at.elapsed() < MODELS_PERIOD) {
            return Ok(known);
        }
        let response = get("/v1/models").send().await.map_err(|error| cause(&error))?;
        let status = response.status().as_u16();
        let listing = response.json::<Value>().await.unwrap_or_default();
        match (status, listing["error"]["message"].as_str()) {
            (403, Some(message)) => return Err(format!("it answers 403: {message}")),
            (401 | 403, _) => {
                return Err("it needs an API key; give the router the same --api-key, or --worker-api-key".into());
            }
            _ => {}
        }
        let models = listing["data"].as_array().into_iter().flatten().filter(|model| model["id"].is_string());
        let models = Some(Vec::from_iter(models.cloned())).filter(|models| !models.is_empty());
        let new_life = || WorkerId::new(&self.url, prober.lives.fetch_add(1, Ordering::Relaxed));
        let (id, models) = (known.map_or_else(new_life, |known| known.id), models.ok_or("/v1/models lists no models")?);
        Ok(Arc::new(Profile { id, card, models, read_at: Instant::now() }))
    }

    /// The error says why it takes no requests.
    async fn probe(&self, fleet: &Fleet) -> Result<(), String> {
        let (limit, mut asking) = (fleet.prober.timeout, std::pin::pin!(self.ask(&fleet.prober)));
        let mut answer = timeout(PROMPT_ANSWER.min(limit), &mut asking).await;
        if answer.is_err() {
            if self.health() == Health::Up {
                self.set_health(Health::Slow);
            }
            answer = timeout(limit.saturating_sub(PROMPT_ANSWER), asking).await;
        }
        let (health, outcome) = match answer {
            Ok(Ok(profile)) => {
                self.adopt(profile, fleet);
                (Health::Up, Ok(()))
            }
            Ok(Err(problem)) => (Health::Closed, Err(problem)),
            Err(_) => (Health::Silent, Err(format!("it has not answered for {limit:?}"))),
        };
        if self.set_health(health) {
            fleet.changes.send_replace(());
        }
        outcome
    }

    fn adopt(&self, profile: Arc<Profile>, fleet: &Fleet) {
        let old = self.profile.send_replace(Some(Arc::clone(&profile)));
        // Probes account for what it has failed while it was away.
        if !self.health().takes_requests() {
            self.forgive();
        }
        if old.as_ref().is_none_or(|old| !Arc::ptr_eq(old, &profile)) {
            fleet.learn(&profile, old.map(|old| old.id).filter(|&old| old != profile.id));
        }
    }

    fn report(&self, outcome: &Result<(), String>, prober: &Prober) {
        let worker = &self.url;
        match (outcome, self.profile()) {
            (Err(problem), _) => warn!(worker, problem, "a worker takes no requests"),
            (Ok(()), None) => {}
            (Ok(()), Some(profile)) => {
                let (model, role) = (profile.names().next(), profile.role().map(tracing::field::debug));
                info!(worker, model, role, continues_replies = profile.card.is_some(), "a worker is up");
                if profile.role().is_some() && !prober.has_secret {
                    warn!(worker, "nothing is split, since the router has no --cluster-secret");
                }
            }
        }
    }
}

async fn watch_over(weak: Weak<Worker>, fleet: Arc<Fleet>) {
    let (mut reported, mut id) = (None, None);
    while let Some(worker) = weak.upgrade() {
        let start = Instant::now();
        let outcome = worker.probe(&fleet).await;
        worker.probed_at.send_replace(Some(start));
        if reported.as_ref() != Some(&outcome) && worker.is_listed.load(Ordering::Relaxed) {
            worker.report(reported.insert(outcome), &fleet.prober);
        }
        let wake = Arc::clone(&worker.wake);
        id = worker.profile().map(|profile| profile.id);
        drop(worker);
        sleep(MIN_PROBE_GAP).await;
        timeout(PROBE_PERIOD, wake.notified()).await.ok();
    }
    id.into_iter().for_each(|id| fleet.retire(id));
}
