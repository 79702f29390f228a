//! The workers that are listed, and which of them gets a request.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::routing::{Balancer, Policy, Prompt, SizeRouter, Ticket, WorkerId};
use axum::http::{HeaderValue, StatusCode};
use flowrig_server::ApiError;
use flowrig_server::cluster::{self, Role};
use tokio::sync::watch;
use tracing::info;

use crate::Options;
use crate::worker::{Health, Prober, Profile, Worker};

/// A model's first name, whether its workers are asked only for prompts, and their pool if requests go by size.
type Team = (String, bool, Option<String>);

pub(crate) struct Fleet {
    pub prober: Prober,
    pub failover_timeout: Duration,
    /// A worker's health has changed.
    pub changes: watch::Sender<()>,
    policy: Policy,
    /// For each source.
    pools: Vec<Option<String>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each of the flags' URLs, and each Service's.
    sources: HashMap<usize, BTreeSet<String>>,
    workers: BTreeMap<String, Arc<Worker>>,
    /// Every name that a worker has had, so that a model whose workers are restarting is not called unknown.
    models: BTreeSet<String>,
    balancers: HashMap<Team, Balancer>,
    sizes: SizeRouter,
}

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

/// A request's load on a worker, until this is dropped.
pub(crate) struct Lease {
    pub worker: Arc<Worker>,
    pub profile: Arc<Profile>,
    pub fleet: Arc<Fleet>,
    team: Team,
    ticket: Option<Ticket>,
    /// `None` once the prompt is done.
    queued_at: Option<Instant>,
}

impl Fleet {
    pub fn new(options: &Options, credential: Option<HeaderValue>) -> Result<Arc<Self>, String> {
        let (timeout, has_secret) = (options.worker_timeout, options.secret.is_some());
        // A probe's own limit comes first, which tells a silent worker from one that refuses.
        let client = cluster::client(timeout.saturating_mul(2))?;
        let prober = Prober { client, credential, timeout, has_secret, lives: 0.into() };
        Ok(Arc::new(Self {
            prober,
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

    /// Replaces what one source has listed.
    pub fn list(self: &Arc<Self>, source: usize, urls: BTreeSet<String>) {
        let State { sources, workers, .. } = &mut *self.state();
        sources.insert(source, urls);
        for (url, worker) in workers.extract_if(.., |url, _| sources.values().all(|urls| !urls.contains(url))) {
            info!(worker = url, "a worker has left the list");
            worker.unlist();
        }
        for url in sources.values().flatten() {
            workers.entry(url.clone()).or_insert_with(|| Worker::start(url.clone(), self));
        }
    }

    pub fn workers(&self) -> Vec<Arc<Worker>> {
        self.state().workers.values().cloned().collect()
    }

    pub fn learn(&self, profile: &Profile, last_life: Option<WorkerId>) {
        self.state().models.extend(profile.names().map(String::from));
        last_life.into_iter().for_each(|id| self.retire(id));
    }

    pub fn retire(&self, id: WorkerId) {
        self.state().balancers.values_mut().for_each(|balancer| balancer.retire(id));
    }

    /// The listed workers that have ever answered.
    pub fn known(&self) -> Vec<Candidate> {
        let candidate =
            |worker: &Arc<Worker>| Some(Candidate { worker: Arc::clone(worker), profile: worker.profile()? });
        self.state().workers.values().filter_map(candidate).collect()
    }

    /// The name to route by. `None` while no worker is known.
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

    /// The workers that take requests for `model`.
    pub fn open(&self, model: &str) -> Vec<Candidate> {
        let mut known = self.known();
        known.retain(|one| one.worker.health().takes_requests() && one.profile.serves(model));
        known
    }

    /// `None` if any pool may have it.
    pub fn pool_for(&self, prompt: &Prompt) -> Option<String> {
        self.state().sizes.choose(prompt.tokens()).map(String::from)
    }

    fn members(&self, pool: &str) -> BTreeSet<String> {
        let state = self.state();
        let sources = state.sources.iter().filter(|&(&source, _)| self.pools[source].as_deref() == Some(pool));
        sources.flat_map(|(_, urls)| urls).cloned().collect()
    }

    /// The policy's choice among those `candidates` that have the least `drawback`, in `pool` if it has one that is well.
    pub fn lease<Drawback: Ord>(
        self: &Arc<Self>,
        prompt: &Prompt,
        pool: Option<&str>,
        candidates: &[Candidate],
        drawback: impl Fn(&Candidate) -> Drawback,
    ) -> Option<Lease> {
        let members = pool.map(|pool| self.members(pool)).unwrap_or_default();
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
        let team = (first.profile.names().next()?.to_owned(), first.profile.role() == Some(Role::Prefill), pool);
        let ticket = self
            .state()
            .balancers
            .entry(team.clone())
            .or_insert_with(|| Balancer::new(self.policy))
            .choose(prompt, &ids)?;
        let Candidate { worker, profile } = candidates.iter().find(|one| one.profile.id == ticket.worker)?.clone();
        Some(Lease {
            worker,
            profile,
            fleet: Arc::clone(self),
            team,
            ticket: Some(ticket),
            queued_at: Some(Instant::now()),
        })
    }
}

impl Lease {
    /// The prompt no longer counts as waiting. Only the first call counts.
    pub fn start(&mut self, is_first_token: bool) {
        let Some((queued_at, ticket)) = self.queued_at.take().zip(self.ticket.as_mut()) else { return };
        if let Some(balancer) = self.fleet.state().balancers.get_mut(&self.team) {
            balancer.start(ticket, is_first_token.then(|| queued_at.elapsed()));
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((balancer, ticket)) = self.fleet.state().balancers.get_mut(&self.team).zip(self.ticket.take()) {
            balancer.end(ticket);
        }
    }
}
