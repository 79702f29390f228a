//! A request with what has come of it so far, and the search for a worker that takes it from there.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use flowrig_server::cluster::{Handover, Mark, Referral, Role};
use flowrig_server::{ApiError, unix_time};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout};
use tracing::warn;

use crate::Router;
use crate::attempt::{Answer, Call, Miss, Opened};
use crate::fleet::{Candidate, Lease};
use crate::request::Request;
use crate::worker::{Health, Worker};

/// How soon workers that have had no room are asked again.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// A request that has lost this many workers may be their killer, and is not given to the last one.
const SUSPICIOUS_LOSSES: usize = 2;
/// The latest loss is not held against a request that has got this many tokens there.
const REASSURING_TOKENS: usize = 16;

/// What the client has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sent {
    Nothing,
    StreamHead,
    Events,
}

pub(crate) struct Relay {
    pub router: Arc<Router>,
    pub request: Arc<Request>,
    pub sent: Sent,
    pub lost: Vec<Arc<Worker>>,
    /// The last one that has answered.
    pub worker: Option<Arc<Worker>>,
    model: Option<String>,
    /// By its size.
    pool: Option<String>,
    handover: Handover,
    tokens_since_loss: usize,
    is_suspect: bool,
}

/// What the workers have said in one search.
#[derive(Default)]
struct Search {
    /// They are asked again after a pause.
    busy: Vec<Arc<Worker>>,
    unfit: Vec<Arc<Worker>>,
    /// The context of a worker that has called the request bad.
    refused_context: Option<u64>,
    faults: usize,
    refusal: Option<Answer>,
}

impl Search {
    fn allows(&self, one: &Candidate) -> bool {
        !one.is_among(&self.busy) && !one.is_among(&self.unfit) && Some(one.profile.context()) > self.refused_context
    }
}

impl Relay {
    pub fn new(router: Arc<Router>, request: Request) -> Self {
        let (id, seed) = rand::random();
        Self {
            model: request.model.clone(),
            pool: request.route.and_then(|_| router.fleet.pool_for(&request.prompt)),
            handover: Handover {
                id,
                seed,
                created: unix_time(),
                tenant: request.tenant,
                lineage: request.lineage.clone(),
                marks: Vec::new(),
                model_digest: None,
                prefill: None,
            },
            request: Arc::new(request),
            sent: Sent::Nothing,
            lost: Vec::new(),
            worker: None,
            tokens_since_loss: 0,
            is_suspect: false,
            router,
        }
    }

    pub fn id(&self) -> String {
        format!("{:032x}", self.handover.id)
    }

    pub fn marks(&self) -> usize {
        self.handover.marks.len()
    }

    pub fn advance(&mut self, mark: Option<Mark>) {
        self.handover.marks.extend(mark);
        self.tokens_since_loss += 1;
        if self.sent == Sent::StreamHead {
            self.sent = Sent::Events;
        }
    }

    pub fn lose(&mut self, worker: &Arc<Worker>, problem: &str) {
        warn!(id = self.id(), worker = worker.url, problem, "a request has lost its worker");
        worker.blame();
        self.router.metrics.losses.inc();
        self.lost.push(Arc::clone(worker));
        let is_excused = std::mem::take(&mut self.tokens_since_loss) >= REASSURING_TOKENS;
        self.is_suspect = self.lost.len() - usize::from(is_excused) >= SUSPICIOUS_LOSSES;
    }

    /// Whether a worker's refusal is still the answer to the client's own request.
    fn is_untouched(&self) -> bool {
        self.sent == Sent::Nothing && self.handover.marks.is_empty()
    }

    /// Tries the workers in the policy's order, and waits for a while if there is none.
    pub async fn open(&mut self) -> Result<Opened, ApiError> {
        let router = Arc::clone(&self.router);
        let (mut changes, mut search, mut start) =
            (router.fleet.changes.subscribe(), Search::default(), Instant::now());
        while self.lost.len() <= router.options.max_retries {
            self.model = router.fleet.resolve(self.model.as_deref())?.or(self.model.take());
            let Some(lease) = self.choose(|one| search.allows(one)) else {
                let is_new = self.lost.is_empty();
                if let Some(answer) =
                    search.refusal.take_if(|answer| self.is_untouched() && (is_new || !answer.is_busy()))
                {
                    return Ok(Opened::Whole(answer));
                }
                if start.elapsed()
                    >= if is_new { router.options.worker_timeout } else { router.options.failover_timeout }
                {
                    return Err(self.dead_end(search.refusal));
                }
                timeout(RETRY_PAUSE, changes.changed()).await.ok();
                search.busy.clear();
                continue;
            };
            let worker = Arc::clone(&lease.worker);
            search.busy.push(Arc::clone(&worker));
            if !self.lost.is_empty() && !self.may_retry_at(&worker).await {
                continue;
            }
            let (context, call) = (lease.profile.context(), self.call(lease));
            let continues = call.handover.as_ref().is_some_and(|handover| handover.model_digest.is_some());
            match call.open().await {
                Ok(Opened::Whole(answer)) if !answer.status.is_success() || self.sent != Sent::Nothing => {
                    if let Some(answer) = self.weigh(answer, &worker, context, &mut search) {
                        self.worker = Some(worker);
                        return Ok(Opened::Whole(answer));
                    }
                }
                Ok(opened) => {
                    // Another model has started from the prompt, which it may while the client has nothing of the reply.
                    if !continues {
                        self.handover.marks.clear();
                    }
                    if let Opened::Reply(attempt) = &opened {
                        self.handover.model_digest = attempt.model_digest();
                    }
                    self.worker = Some(worker);
                    return Ok(opened);
                }
                Err(Miss::Unreached) => worker.doubt(),
                Err(Miss::Lost(problem)) => {
                    self.lose(&worker, &problem);
                    start = Instant::now();
                }
            }
        }
        let message =
            format!("The request has lost its worker {} times, which is over --max-retries.", self.lost.len());
        Err(ApiError::new(StatusCode::BAD_GATEWAY, message))
    }

    /// Returns a refusal if no other worker would do better.
    fn weigh(&self, answer: Answer, worker: &Arc<Worker>, context: u64, search: &mut Search) -> Option<Answer> {
        let is_final = match answer.status.as_u16() {
            _ if answer.is_busy() => false,
            400 => {
                search.refused_context = Some(context).filter(|_| self.is_untouched());
                false
            }
            401 | 403 | 500.. => {
                worker.blame();
                search.faults += 1;
                search.faults > 1
            }
            _ => true,
        };
        if is_final && self.is_untouched() {
            return Some(answer);
        }
        if !answer.is_busy() {
            search.unfit.push(Arc::clone(worker));
            if search.refused_context.is_none() {
                warn!(
                    id = self.id(),
                    worker = worker.url,
                    status = answer.status.as_u16(),
                    "a worker has refused a request"
                );
            }
        }
        search.refusal = Some(answer);
        None
    }

    fn dead_end(&self, refusal: Option<Answer>) -> ApiError {
        match refusal {
            Some(answer) => {
                ApiError::unavailable(format!("No worker can continue the request. One says: {}", answer.message()))
            }
            None if self.sent == Sent::Events && !self.candidates().iter().any(|one| self.can_continue(one)) => {
                ApiError::unavailable(
                    "The reply has lost its worker. No worker with the same weights, number formats, chat template \
                     and defaults is up to continue it.",
                )
            }
            None if self.is_suspect && !self.candidates().is_empty() => {
                let message =
                    format!("The request has lost {} workers, so it is not given to the last one.", self.lost.len());
                ApiError::new(StatusCode::BAD_GATEWAY, message)
            }
            None => ApiError::unavailable("No worker can take the request. Try again later."),
        }
    }

    /// Retries are few, so none is spent on a worker that has just failed too.
    async fn may_retry_at(&self, worker: &Arc<Worker>) -> bool {
        let answers = async |worker: Arc<Worker>| worker.probe_now().await.takes_requests();
        if !answers(Arc::clone(worker)).await {
            return false;
        }
        let others = self.candidates().into_iter().map(|one| one.worker).filter(|other| !Arc::ptr_eq(other, worker));
        !self.is_suspect || FuturesUnordered::from_iter(others.map(answers)).any(std::future::ready).await
    }

    fn candidates(&self) -> Vec<Candidate> {
        self.model.as_deref().map(|model| self.router.fleet.open(model)).unwrap_or_default()
    }

    fn can_continue(&self, one: &Candidate) -> bool {
        self.handover.model_digest.is_some() && one.profile.model_digest() == self.handover.model_digest
    }

    fn choose(&self, is_wanted: impl Fn(&Candidate) -> bool) -> Option<Lease> {
        let mut candidates = self.candidates();
        candidates.retain(|one| is_wanted(one) && (self.sent != Sent::Events || self.can_continue(one)));
        let drawback = |one: &Candidate| (one.is_among(&self.lost), self.marks() > 0 && !self.can_continue(one));
        self.router.fleet.lease(&self.request.prompt, self.pool.as_deref(), &candidates, drawback)
    }

    /// A call that goes on from the present marks, while the reply still has its worker.
    pub fn move_to(&self, is_wanted: impl Fn(&Candidate) -> bool) -> Option<Call> {
        Some(self.call(self.choose(|one| is_wanted(one) && self.can_continue(one))?))
    }

    /// One with other formats is named only for want of any other. The decode worker then logs what differs.
    fn choose_prefill(&self, decode: &Lease) -> Option<(Lease, Referral)> {
        let card = decode.profile.card.as_ref().filter(|card| card.role == Some(Role::Decode))?;
        let (secret, mut candidates) = (self.router.options.secret.as_ref()?, self.candidates());
        candidates.retain(|one| one.profile.role() == Some(Role::Prefill) && one.worker.health() == Health::Up);
        let differs = |one: &Candidate| one.profile.card.as_ref().map(|other| other.kv) != Some(card.kv);
        let lease = self.router.fleet.lease(&self.request.prompt, self.pool.as_deref(), &candidates, differs)?;
        let referral = Referral::new(&lease.worker.url, secret);
        Some((lease, referral))
    }

    fn call(&self, lease: Lease) -> Call {
        let worker_digest = self.request.route.and(lease.profile.model_digest());
        let (prefill, referral) = worker_digest.and_then(|_| self.choose_prefill(&lease)).unzip();
        let model_digest = self.handover.model_digest.filter(|&begun| Some(begun) == worker_digest);
        let marks = if model_digest.is_some() { self.handover.marks.clone() } else { Vec::new() };
        let lineage = self.handover.lineage.clone();
        let handover =
            worker_digest.map(|_| Handover { marks, model_digest, lineage, prefill: referral, ..self.handover });
        Call { request: Arc::clone(&self.request), handover, lease, prefill }
    }
}
