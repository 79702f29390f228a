//! The list of workers, which is kept up to date by probing each, and the choice of one for a request.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use axum::http::{HeaderValue, StatusCode};
use flowrig_protocol::cluster::Role;
use flowrig_protocol::{ApiError, client};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use crate::Options;
use crate::metrics::Metrics;
use crate::probe::Prober;
use crate::routing::{Balancer, Policy, Prompt, SizeRouter, Ticket, WorkerId};
use crate::worker::{Health, Profile, Worker};

const PROBE_PERIOD: Duration = Duration::from_millis(500);
/// Probes of one worker are at least this far apart, however many requests ask for one.
const MIN_PROBE_GAP: Duration = Duration::from_millis(20);

/// Names a group of workers that share one balancer.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Group {
    model: String,
    is_prefill: bool,
    pool: Option<String>,
}

pub(crate) struct Fleet {
    pub prober: Prober,
    pub failover_timeout: Duration,
    /// This is notified whenever a worker's health changes.
    pub changes: watch::Sender<()>,
    policy: Policy,
    has_secret: bool,
    /// This holds the pool of each list, by the list's index.
    pools: Vec<Option<String>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each `--worker` and each `--service` gives one list of URLs.
    lists: HashMap<usize, BTreeSet<String>>,
    workers: BTreeMap<String, Arc<Worker>>,
    /// This keeps every model's name that a worker has had, so that a model whose workers restart is not called
    /// unknown.
    models: BTreeSet<String>,
    balancers: HashMap<Group, Balancer>,
    sizes: SizeRouter,
}

/// A worker, with its [`Profile`] (its models and abilities) as it was when the candidate was made.
#[derive(Clone)]
pub(crate) struct Candidate {
    pub worker: Arc<Worker>,
    pub profile: Arc<Profile>,
}

impl Candidate {
    pub fn is_among(&self, workers: &[Arc<Worker>]) -> bool {
        workers.iter().any(|other| Arc::ptr_eq(other, &self.worker))
    }
}

/// The assignment of a request to a worker. A request counts as load on its worker until its lease is dropped.
pub(crate) struct Lease {
    pub worker: Arc<Worker>,
    pub profile: Arc<Profile>,
    pub fleet: Arc<Fleet>,
    group: Group,
    ticket: Option<Ticket>,
    /// This is `None` once the prompt has been computed.
    queued_at: Option<Instant>,
}

impl Fleet {
    pub fn new(options: &Options, credential: Option<HeaderValue>, metrics: Arc<Metrics>) -> Result<Arc<Self>, String> {
        let timeout = options.worker_timeout;
        // A probe's own timeout must come first, since that tells a silent worker from one that refuses.
        let client = client::direct(timeout.saturating_mul(2), &options.tls)?;
        Ok(Arc::new(Self {
            prober: Prober { client, credential, timeout, metrics, next_incarnation: 0.into() },
            has_secret: options.secret.is_some(),
            failover_timeout: options.failover_timeout,
            changes: Default::default(),
            policy: options.policy,
            pools: options.pools().cloned().collect(),
            state: Mutex::new(State { sizes: SizeRouter::new(&options.size_routes), ..State::default() }),
        }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Replaces one list of URLs. A worker stays in the fleet while any list has it.
    pub fn set_list(self: &Arc<Self>, list: usize, urls: BTreeSet<String>) {
        let State { lists, workers, .. } = &mut *self.state();
        lists.insert(list, urls);
        for (url, worker) in workers.extract_if(.., |url, _| lists.values().all(|urls| !urls.contains(url))) {
            info!(worker = url, "a worker has left the list");
            worker.unlist();
        }
        for url in lists.values().flatten() {
            workers.entry(url.clone()).or_insert_with(|| {
                let worker = Arc::new(Worker::new(url.clone()));
                tokio::spawn(Arc::clone(self).keep_probing(Arc::downgrade(&worker)));
                worker
            });
        }
    }

    pub fn workers(&self) -> Vec<Arc<Worker>> {
        self.state().workers.values().cloned().collect()
    }

    /// Probes a worker for as long as the fleet or a request holds it, and logs each change of the outcome.
    async fn keep_probing(self: Arc<Self>, weak: Weak<Worker>) {
        let mut logged = None;
        let mut id = None;
        while let Some(worker) = weak.upgrade() {
            let start = Instant::now();
            let outcome = self.prober.probe(&worker).await.map(|profile| self.adopt(&worker, profile));
            if worker.set_health(outcome.as_ref().map_or_else(|&(health, _)| health, |()| Health::Up)) {
                self.changes.send_replace(());
            }
            worker.probed_at.send_replace(Some(start));
            let problem = outcome.err().map(|(_, problem)| problem);
            if logged.as_ref() != Some(&problem) && worker.is_listed() {
                self.log(&worker, logged.insert(problem).as_deref());
            }
            let wake = Arc::clone(&worker.wake);
            id = worker.profile().map(|profile| profile.id);
            drop(worker);
            sleep(MIN_PROBE_GAP).await;
            timeout(PROBE_PERIOD, wake.notified()).await.ok();
        }
        id.into_iter().for_each(|id| self.retire(id));
    }

    /// Takes in what a successful probe has found.
    fn adopt(&self, worker: &Worker, profile: Arc<Profile>) {
        let old = worker.profile.send_replace(Some(Arc::clone(&profile)));
        // A worker that comes back is not held to the requests that it failed while it was down.
        if !worker.health().takes_requests() {
            worker.reset_failures();
        }
        if old.as_ref().is_none_or(|old| !Arc::ptr_eq(old, &profile)) {
            self.state().models.extend(profile.names().map(String::from));
        }
        if let Some(old) = old.filter(|old| old.id != profile.id) {
            self.retire(old.id);
        }
    }

    fn log(&self, worker: &Worker, problem: Option<&str>) {
        if let Some(problem) = problem {
            warn!(worker = worker.url, problem, "a worker takes no requests");
        } else if let Some(profile) = worker.profile() {
            let model = profile.names().next();
            let role = profile.role().map(tracing::field::debug);
            info!(worker = worker.url, model, role, continues_replies = profile.card.is_some(), "a worker is up");
            if profile.role().is_some() && !self.has_secret {
                warn!(worker = worker.url, "nothing is split, since the router has no --cluster-secret");
            }
        }
    }

    fn retire(&self, id: WorkerId) {
        self.state().balancers.values_mut().for_each(|balancer| balancer.retire(id));
    }

    /// Returns the listed workers that have ever answered.
    pub fn known(&self) -> Vec<Candidate> {
        let candidate =
            |worker: &Arc<Worker>| Some(Candidate { worker: Arc::clone(worker), profile: worker.profile()? });
        self.state().workers.values().filter_map(candidate).collect()
    }

    /// Returns the model to route by: the one asked for, or else one that all workers serve. It is `None` while no
    /// worker is known.
    pub fn resolve(&self, asked: Option<&str>) -> Result<Option<String>, ApiError> {
        if let Some(asked) = asked.filter(|&asked| self.state().models.contains(asked)) {
            return Ok(Some(asked.into()));
        }
        let known = self.known();
        let Some(first) = known.first() else { return Ok(None) };
        let names = || {
            let names: BTreeSet<_> = known.iter().flat_map(|one| one.profile.names()).collect();
            Vec::from_iter(names).join("`, `")
        };
        if let Some(asked) = asked {
            let message = format!("The model `{asked}` does not exist. This server has `{}`.", names());
            return Err(ApiError::new(StatusCode::NOT_FOUND, message));
        }
        let shared = first.profile.names().find(|name| known.iter().all(|one| one.profile.serves(name)));
        let ambiguous = || ApiError::bad_field("model", format!("is required, since there are several: `{}`", names()));
        shared.map(|name| Some(name.into())).ok_or_else(ambiguous)
    }

    /// Returns the workers that take requests for `model`.
    pub fn available(&self, model: &str) -> Vec<Candidate> {
        let mut known = self.known();
        known.retain(|one| one.worker.health().takes_requests() && one.profile.serves(model));
        known
    }

    /// Returns the pool for a prompt of this size, or `None` if any pool may have it.
    pub fn pool_for(&self, prompt: &Prompt) -> Option<String> {
        self.state().sizes.choose(prompt.tokens()).map(String::from)
    }

    pub fn pools_of(&self, worker: &Worker) -> BTreeSet<&str> {
        let state = self.state();
        let lists = state.lists.iter().filter(|(_, urls)| urls.contains(&worker.url));
        lists.filter_map(|(&list, _)| self.pools[list].as_deref()).collect()
    }

    fn pool_members(&self, pool: &str) -> BTreeSet<String> {
        let state = self.state();
        let lists = state.lists.iter().filter(|&(&list, _)| self.pools[list].as_deref() == Some(pool));
        lists.flat_map(|(_, urls)| urls).cloned().collect()
    }

    /// Lets the policy choose among the best of `candidates`. They are ranked by `drawback`, lowest first. Ties go
    /// against failing workers, then prefill workers, then slow ones, and last those outside `pool`. So a request
    /// leaves its pool if no worker there is healthy.
    pub fn lease<Drawback: Ord>(
        self: &Arc<Self>,
        prompt: &Prompt,
        pool: Option<&str>,
        candidates: &[Candidate],
        drawback: impl Fn(&Candidate) -> Drawback,
    ) -> Option<Lease> {
        let members = pool.map(|pool| self.pool_members(pool)).unwrap_or_default();
        let rank = |one: &Candidate| {
            (
                drawback(one),
                one.worker.is_failing(),
                one.profile.role() == Some(Role::Prefill),
                one.worker.health() != Health::Up,
                !members.contains(&one.worker.url),
            )
        };
        let ranked = Vec::from_iter(candidates.iter().map(|one| (rank(one), one)));
        let (best, first) = ranked.iter().min_by_key(|(rank, _)| rank)?;
        let ids = Vec::from_iter(ranked.iter().filter(|(rank, _)| rank == best).map(|(_, one)| one.profile.id));
        let pool = pool.filter(|_| members.contains(&first.worker.url)).map(String::from);
        let model = first.profile.names().next()?.to_owned();
        let group = Group { model, is_prefill: first.profile.role() == Some(Role::Prefill), pool };
        let balancer = || Balancer::new(self.policy);
        let ticket = self.state().balancers.entry(group.clone()).or_insert_with(balancer).choose(prompt, &ids)?;
        let Candidate { worker, profile } = candidates.iter().find(|one| one.profile.id == ticket.worker)?.clone();
        let queued_at = Some(Instant::now());
        Some(Lease { worker, profile, fleet: Arc::clone(self), group, ticket: Some(ticket), queued_at })
    }
}

impl Lease {
    /// Stops counting the prompt as queued. The wait is measured if it ends with a first token. Only the first call
    /// counts.
    pub fn end_prefill(&mut self, is_first_token: bool) {
        let Some((queued_at, ticket)) = self.queued_at.take().zip(self.ticket.as_mut()) else { return };
        if let Some(balancer) = self.fleet.state().balancers.get_mut(&self.group) {
            balancer.start(ticket, is_first_token.then(|| queued_at.elapsed()));
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((balancer, ticket)) = self.fleet.state().balancers.get_mut(&self.group).zip(self.ticket.take()) {
            balancer.end(ticket);
        }
    }
}
