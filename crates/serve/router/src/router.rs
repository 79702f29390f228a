//! The state that all of a router's requests share.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::http::HeaderValue;
use flowrig_protocol::admission::Admission;
use flowrig_protocol::body::Bodies;
use flowrig_protocol::http::Work;
use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::fleet::Fleet;
use crate::metrics::Metrics;
use crate::{Options, discovery};

/// The start waits this long for the first lists from Kubernetes, and as long again for the workers' first answers.
const START_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Router {
    pub(crate) options: Options,
    pub(crate) fleet: Arc<Fleet>,
    /// These are the `Authorization` headers for `options.worker_keys`.
    pub(crate) credentials: Vec<HeaderValue>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) bodies: Bodies,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) is_stopped: watch::Sender<bool>,
}

impl Router {
    /// Returns once the workers that answer at once are known. The others join when they do.
    pub async fn start(options: Options) -> Result<Self, String> {
        options.check_size_routes()?;
        let bearer = |key: &String| HeaderValue::try_from(format!("Bearer {key}"));
        let credentials: Result<Vec<_>, _> = options.worker_keys.iter().map(bearer).collect();
        let credentials = credentials.map_err(|_| "an API key has a character that no header can hold")?;
        let metrics = Arc::new(Metrics::default());
        let fleet = Fleet::new(&options, credentials.first().cloned(), Arc::clone(&metrics))?;
        for (list, worker) in options.workers.iter().enumerate() {
            fleet.set_list(list, [worker.address.clone()].into());
        }
        if !options.services.is_empty() {
            let client = discovery::connect().await?;
            let first_lists = (options.workers.len()..).zip(&options.services).map(|(list, service)| {
                let fleet = Arc::clone(&fleet);
                discovery::follow(&client, service.address.clone(), move |urls| fleet.set_list(list, urls))
            });
            timeout(START_TIMEOUT, join_all(first_lists)).await.ok();
        }
        timeout(START_TIMEOUT, join_all(fleet.workers().iter().map(|worker| worker.probe_now()))).await.ok();
        Ok(Self {
            admission: Admission::new(options.max_queued),
            bodies: Bodies::default(),
            metrics,
            is_stopped: watch::Sender::new(false),
            options,
            fleet,
            credentials,
        })
    }

    /// Counts the workers that take requests.
    pub fn open_workers(&self) -> usize {
        self.fleet.workers().iter().filter(|worker| worker.health().takes_requests()).count()
    }
}

impl Work for Router {
    /// A router outlives the failure of all its workers.
    type Failure = Infallible;

    fn failure(&self) -> impl Future<Output = Infallible> {
        std::future::pending()
    }

    fn stop(&self) {
        self.is_stopped.send_replace(true);
    }
}
