//! Asks a worker whether it is healthy, and what it serves. A flowrig worker also describes itself in a [`Card`], which
//! is a header of its answer to `/health`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use axum::http::HeaderValue;
use axum::http::header::AUTHORIZATION;
use flowrig_protocol::client::cause;
use flowrig_protocol::cluster::{CARD_HEADER, Card, RELAY_VERSION};
use serde_json::Value;
use tokio::time::{Instant, timeout};

use crate::metrics::Metrics;
use crate::routing::WorkerId;
use crate::worker::{Health, Profile, Worker};

/// A worker that takes longer to answer counts as slow, and gets new requests only if no other can take them.
const SLOW_AFTER: Duration = Duration::from_secs(1);
/// A worker without a card has its models read again this often, since it may load adapters and list them as models.
const MODELS_PERIOD: Duration = Duration::from_secs(10);

pub(crate) struct Prober {
    pub client: reqwest::Client,
    pub credential: Option<HeaderValue>,
    pub timeout: Duration,
    pub metrics: Arc<Metrics>,
    /// This is the next *incarnation*: a number in a worker's id that changes whenever it may have lost its cache.
    pub next_incarnation: AtomicU32,
}

impl Prober {
    /// Returns the worker's profile, or else its health and why it takes no requests.
    pub async fn probe(&self, worker: &Worker) -> Result<Arc<Profile>, (Health, String)> {
        let mut asking = std::pin::pin!(self.ask(worker));
        let mut answer = timeout(SLOW_AFTER.min(self.timeout), &mut asking).await;
        if answer.is_err() {
            if worker.health() == Health::Up {
                worker.set_health(Health::Slow);
            }
            answer = timeout(self.timeout.saturating_sub(SLOW_AFTER), asking).await;
        }
        let answer = answer.map_err(|_| (Health::Silent, format!("it has not answered for {:?}", self.timeout)))?;
        answer.map_err(|problem| (Health::Closed, problem))
    }

    async fn get(&self, worker: &Worker, path: &str) -> Result<reqwest::Response, String> {
        let request = self.client.get(format!("{}{path}", worker.url));
        let request = self.credential.iter().fold(request, |request, key| request.header(AUTHORIZATION, key));
        request.send().await.map_err(|error| cause(&error))
    }

    async fn ask(&self, worker: &Worker) -> Result<Arc<Profile>, String> {
        let response = self.get(worker, "/health").await?;
        // Not every server has that route, so a 404 or a 501 counts as healthy.
        if response.status().is_server_error() && response.status() != 501 {
            return Err(format!("/health answers {}", response.status()));
        }
        let card = response.headers().get(CARD_HEADER).and_then(|card| serde_json::from_slice(card.as_bytes()).ok());
        let card = card.filter(|card: &Card| card.version == RELAY_VERSION);
        // Only an unchanged card shows that a worker which has been away still has its cache.
        let keeps_cache = card.is_some() || worker.health().takes_requests();
        let known = worker.profile().filter(|known| known.card == card && keeps_cache);
        if let Some(known) = known.clone().filter(|known| card.is_some() || known.read_at.elapsed() < MODELS_PERIOD) {
            return Ok(known);
        }
        let response = self.get(worker, "/v1/models").await?;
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
        let models = Vec::from_iter(models.cloned());
        let first_name = models.first().and_then(|model| model["id"].as_str()).ok_or("/v1/models lists no models")?;
        let series = self.metrics.series(&worker.url, first_name);
        let new_id = || WorkerId::new(&worker.url, self.next_incarnation.fetch_add(1, Ordering::Relaxed));
        let id = known.map_or_else(new_id, |known| known.id);
        Ok(Arc::new(Profile { id, card, models, read_at: Instant::now(), series }))
    }
}
