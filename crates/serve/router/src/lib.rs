//! The proxy in front of a fleet. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of tensors or tokenizers. Stored responses are all that one router has and a second lacks.

mod attempt;
mod discovery;
mod events;
mod exchange;
mod fleet;
mod handover;
mod metrics;
mod relay;
mod request;
mod routes;
pub mod routing;
mod source;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use crate::routing::{Policy, SizeRoute};
use axum::http::HeaderValue;
pub use discovery::ServiceName;
use flowrig_server::admission::{Admission, Usage};
use flowrig_server::cluster::Secret;
use flowrig_server::http::{self, Bodies, Stopped, Work};
use futures_util::Stream;
use futures_util::future::join_all;
pub use source::Source;
use tokio::net::TcpListener;
use tokio::sync::watch;
pub use worker::parse_url;

use crate::fleet::Fleet;
use crate::metrics::Metrics;

/// How long the start waits for each of the first lists, and for the first answers of the workers.
const START_PATIENCE: Duration = Duration::from_secs(2);

pub struct Options {
    /// As `parse_url` gives them.
    pub workers: Vec<Source<String>>,
    pub services: Vec<Source<ServiceName>>,
    pub size_routes: Vec<SizeRoute>,
    pub policy: Policy,
    /// What workers get for each of the router's own keys. The last serves for the rest.
    pub worker_keys: Vec<String>,
    pub secret: Option<Secret>,
    pub max_queued: Usage,
    /// How many workers a request may lose and go on.
    pub max_retries: usize,
    /// A worker that does not answer for this long counts as dead. A new request waits as long for one.
    pub worker_timeout: Duration,
    /// How long a request that has lost its worker waits for another.
    pub failover_timeout: Duration,
}

impl Options {
    /// Those of the workers, and then those of the Services.
    fn pools(&self) -> impl Iterator<Item = &Option<String>> {
        self.workers.iter().map(|worker| &worker.pool).chain(self.services.iter().map(|service| &service.pool))
    }

    fn check_size_routes(&self) -> Result<(), String> {
        for (index, route) in self.size_routes.iter().enumerate() {
            if self.size_routes[..index].iter().any(|other| other.min_tokens == route.min_tokens) {
                return Err(format!("two of --size-route start at {}; list both pools in one", route.min_tokens));
            }
            if let Some((name, _)) =
                route.pools.iter().find(|(name, _)| self.pools().all(|pool| pool.as_ref() != Some(name)))
            {
                return Err(format!(
                    "--size-route {route} names no pool of workers; give it some with --worker {name}=URL"
                ));
            }
        }
        Ok(())
    }
}

pub struct Router {
    options: Options,
    fleet: Arc<Fleet>,
    credentials: Vec<HeaderValue>,
    admission: Arc<Admission>,
    bodies: Bodies,
    metrics: Metrics,
    is_stopped: watch::Sender<bool>,
}

impl Router {
    /// Returns once the workers that answer at once are known. The others join when they do.
    pub async fn start(options: Options) -> Result<Self, String> {
        options.check_size_routes()?;
        let bearer = |key: &String| HeaderValue::try_from(format!("Bearer {key}"));
        let credentials: Vec<_> = (options.worker_keys.iter().map(bearer).collect::<Result<_, _>>())
            .map_err(|_| "an API key has a character that no header can hold")?;
        let fleet = Fleet::new(&options, credentials.first().cloned())?;
        for (source, worker) in options.workers.iter().enumerate() {
            fleet.list(source, [worker.place.clone()].into());
        }
        if !options.services.is_empty() {
            let client = discovery::connect().await?;
            let follow = |(source, service): (_, &Source<ServiceName>)| {
                discovery::follow(&client, service.place.clone(), &fleet, source)
            };
            let lists = (options.workers.len()..).zip(&options.services).map(follow);
            tokio::time::timeout(START_PATIENCE, join_all(lists)).await.ok();
        }
        tokio::time::timeout(START_PATIENCE, join_all(fleet.workers().iter().map(|worker| worker.probe_now())))
            .await
            .ok();
        let (admission, (bodies, metrics, is_stopped)) = (Admission::new(options.max_queued), Default::default());
        Ok(Self { options, fleet, credentials, admission, bodies, metrics, is_stopped })
    }

    pub fn open_workers(&self) -> usize {
        self.fleet.workers().iter().filter(|worker| worker.health().takes_requests()).count()
    }

    /// Until `signals` yields, and the requests in progress have ended.
    pub async fn serve(
        self,
        listener: TcpListener,
        options: http::Options,
        signals: impl Stream<Item = ()> + Unpin,
    ) -> Result<(), Stopped> {
        let router = Arc::new(self);
        http::listen(listener, routes::all(Arc::clone(&router)), &*router, options, signals).await
    }
}

impl Work for Router {
    fn failure(&self) -> impl Future<Output = Stopped> {
        std::future::pending()
    }

    fn stop(&self) {
        self.is_stopped.send_replace(true);
    }
}
