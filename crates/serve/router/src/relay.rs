//! Finds a worker for a request, at first and again whenever the request *loses* one, which means that the worker fails
//! while it has the request. The [`Handover`] keeps a [`Mark`] for each token so far, from which the next worker
//! continues the reply.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use flowrig_protocol::cluster::{Handover, Mark, Referral, Role};
use flowrig_protocol::{ApiError, unix_time};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout};
use tracing::warn;

use crate::Router;
use crate::attempt::{Answer, NoAnswer, Opened, PendingAttempt};
use crate::fleet::{Candidate, Lease};
use crate::request::Request;
use crate::search::Search;
use crate::timeline::Timeline;
use crate::worker::{Health, Worker};

/// Workers that have had no room are asked again after this pause.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// A request that has lost this many workers is *suspect*: it may be what kills them, so it is not given to the last
/// worker that is up.
const SUSPICIOUS_LOSSES: usize = 2;
/// The latest loss is not held against a request if that worker had given it this many tokens.
const EXCUSING_TOKENS: usize = 16;

/// How much of the reply the client has got, which decides where the request can still go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sent {
    Nothing,
    StreamHead,
    Events,
}

/// A request with the state that it keeps from one worker to the next.
pub(crate) struct Relay {
    pub router: Arc<Router>,
    pub request: Arc<Request>,
    pub sent: Sent,
    /// These workers have failed while they had the request.
    pub lost: Vec<Arc<Worker>>,
    /// This is the last worker that has answered.
    pub worker: Option<Arc<Worker>>,
    pub timeline: Timeline,
    model: Option<String>,
    /// This is the pool of workers that `--size-route` has chosen for the prompt's length.
    pool: Option<String>,
    handover: Handover,
    tokens_since_loss: usize,
    is_suspect: bool,
}

impl Relay {
    pub fn new(router: Arc<Router>, request: Request, timeline: Timeline) -> Self {
        Self {
            model: request.model.clone(),
            pool: request.route.and_then(|_| router.fleet.pool_for(&request.prompt)),
            handover: Handover {
                id: rand::random(),
                seed: rand::random(),
                created: unix_time(),
                tenant: request.tenant,
                lineage: request.lineage.clone(),
                marks: Vec::new(),
                model_digest: None,
                pictures_digest: None,
                prefill: None,
            },
            request: Arc::new(request),
            sent: Sent::Nothing,
            lost: Vec::new(),
            worker: None,
            tokens_since_loss: 0,
            is_suspect: false,
            timeline,
            router,
        }
    }

    pub fn id(&self) -> String {
        format!("{:032x}", self.handover.id)
    }

    pub fn mark_count(&self) -> usize {
        self.handover.marks.len()
    }

    /// Records a part of the reply that goes to the client.
    pub fn advance(&mut self, mark: Option<Mark>) {
        self.handover.marks.extend(mark);
        self.timeline.add_token();
        self.tokens_since_loss += 1;
        if self.sent == Sent::StreamHead {
            self.sent = Sent::Events;
        }
    }

    pub fn record_loss(&mut self, worker: &Arc<Worker>, problem: &str) {
        warn!(id = self.id(), worker = worker.url, problem, "a request has lost its worker");
        worker.record_failure();
        self.timeline.series().losses.inc();
        self.lost.push(Arc::clone(worker));
        let is_excused = std::mem::take(&mut self.tokens_since_loss) >= EXCUSING_TOKENS;
        self.is_suspect = self.lost.len() - usize::from(is_excused) >= SUSPICIOUS_LOSSES;
    }

    /// Returns whether the reply has not begun, so that a worker's refusal can be passed to the client as it is.
    fn is_untouched(&self) -> bool {
        self.sent == Sent::Nothing && self.handover.marks.is_empty()
    }

    /// Tries the workers in the policy's order, and waits for a while if there is none.
    pub async fn open(&mut self) -> Result<Opened, ApiError> {
        let router = Arc::clone(&self.router);
        let mut changes = router.fleet.changes.subscribe();
        let mut search = Search::default();
        let mut start = Instant::now();
        while self.lost.len() <= router.options.max_retries {
            self.model = router.fleet.resolve(self.model.as_deref())?.or(self.model.take());
            let Some(lease) = self.choose(|one| search.allows(one)) else {
                let is_new = self.lost.is_empty();
                // A request that has lost a worker waits for a busy one. A new request gets the refusal, and its client
                // retries.
                let is_final = |answer: &mut Answer| self.is_untouched() && (is_new || !answer.is_busy());
                if let Some(answer) = search.refusal.take_if(is_final) {
                    return Ok(Opened::Whole(answer));
                }
                let limit = if is_new { router.options.worker_timeout } else { router.options.failover_timeout };
                if start.elapsed() >= limit {
                    return Err(self.no_worker_error(search.refusal));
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
            let max_model_len = lease.profile.max_model_len();
            self.timeline.move_to(&lease.profile.series);
            let pending = self.attempt_at(lease);
            let continues = pending.handover.as_ref().is_some_and(|handover| handover.model_digest.is_some());
            match pending.open().await {
                // The client has nothing of the reply, so it starts again with the pictures as they are now.
                Ok(Opened::Whole(answer)) if continues && answer.has_other_pictures() && self.sent != Sent::Events => {
                    self.handover.marks.clear();
                    self.handover.model_digest = None;
                    search.busy.pop();
                }
                Ok(Opened::Whole(answer)) if !answer.status.is_success() || self.sent != Sent::Nothing => {
                    if let Some(answer) = self.judge_refusal(answer, &worker, max_model_len, &mut search) {
                        self.worker = Some(worker);
                        return Ok(Opened::Whole(answer));
                    }
                }
                Ok(opened) => {
                    // The worker has started from the prompt, which it may do while the client has nothing of the
                    // reply.
                    if !continues {
                        self.handover.marks.clear();
                    }
                    if let Opened::Reply(attempt) = &opened {
                        self.handover.model_digest = attempt.model_digest();
                        self.handover.pictures_digest = attempt.digests().and_then(|digests| digests.pictures);
                    }
                    self.worker = Some(worker);
                    return Ok(opened);
                }
                Err(NoAnswer::Unreached) => worker.probe_soon(),
                Err(NoAnswer::Lost(problem)) => {
                    self.record_loss(&worker, &problem);
                    start = Instant::now();
                }
            }
        }
        let message =
            format!("The request has lost its worker {} times, which is over --max-retries.", self.lost.len());
        Err(ApiError::new(StatusCode::BAD_GATEWAY, message))
    }

    /// Returns a refusal if no other worker would do better, and otherwise notes it in `search`.
    fn judge_refusal(
        &self,
        answer: Answer,
        worker: &Arc<Worker>,
        max_model_len: u64,
        search: &mut Search,
    ) -> Option<Answer> {
        let is_final = match answer.status.as_u16() {
            _ if answer.is_busy() => false,
            400 => {
                search.refused_len = Some(max_model_len).filter(|_| self.is_untouched());
                false
            }
            401 | 403 | 500.. => {
                worker.record_failure();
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
            if search.refused_len.is_none() {
                let status = answer.status.as_u16();
                warn!(id = self.id(), worker = worker.url, status, "a worker has refused a request");
            }
        }
        search.refusal = Some(answer);
        None
    }

    fn no_worker_error(&self, refusal: Option<Answer>) -> ApiError {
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

    /// Returns whether a retry may go to `worker`. It is probed first, since a request has few retries. For a suspect
    /// request another worker must be up too, so that one is left if the request kills this one.
    async fn may_retry_at(&self, worker: &Arc<Worker>) -> bool {
        let answers = async |worker: Arc<Worker>| worker.probe_now().await.takes_requests();
        if !answers(Arc::clone(worker)).await {
            return false;
        }
        let others = self.candidates().into_iter().map(|one| one.worker).filter(|other| !Arc::ptr_eq(other, worker));
        !self.is_suspect || FuturesUnordered::from_iter(others.map(answers)).any(std::future::ready).await
    }

    fn candidates(&self) -> Vec<Candidate> {
        self.model.as_deref().map(|model| self.router.fleet.available(model)).unwrap_or_default()
    }

    fn can_continue(&self, one: &Candidate) -> bool {
        self.handover.model_digest.is_some() && one.profile.model_digest() == self.handover.model_digest
    }

    fn choose(&self, is_wanted: impl Fn(&Candidate) -> bool) -> Option<Lease> {
        let mut candidates = self.candidates();
        candidates.retain(|one| is_wanted(one) && (self.sent != Sent::Events || self.can_continue(one)));
        let drawback = |one: &Candidate| {
            (
                self.request.has_pictures && one.profile.refuses_pictures(),
                one.is_among(&self.lost),
                self.mark_count() > 0 && !self.can_continue(one),
            )
        };
        self.router.fleet.lease(&self.request.prompt, self.pool.as_deref(), &candidates, drawback)
    }

    /// Prepares an attempt that goes on from the present marks, while the reply still has its worker.
    pub fn move_to(&self, is_wanted: impl Fn(&Candidate) -> bool) -> Option<PendingAttempt> {
        Some(self.attempt_at(self.choose(|one| is_wanted(one) && self.can_continue(one))?))
    }

    /// Chooses a prefill worker for a decode worker, and makes the signed referral that names it. One with an
    /// incompatible KV format is named only if there is no other, so that the decode worker logs what differs.
    fn choose_prefill(&self, decode: &Lease) -> Option<(Lease, Referral)> {
        let card = decode.profile.card.as_ref().filter(|card| card.role == Some(Role::Decode))?;
        // A decode worker computes a prompt with pictures itself.
        let secret = self.router.options.secret.as_ref().filter(|_| !self.request.has_pictures)?;
        let mut candidates = self.candidates();
        candidates.retain(|one| one.profile.role() == Some(Role::Prefill) && one.worker.health() == Health::Up);
        let differs = |one: &Candidate| one.profile.card.as_ref().map(|other| other.kv_digest) != Some(card.kv_digest);
        let lease = self.router.fleet.lease(&self.request.prompt, self.pool.as_deref(), &candidates, differs)?;
        let referral = Referral::new(&lease.worker.url, secret);
        Some((lease, referral))
    }

    fn attempt_at(&self, lease: Lease) -> PendingAttempt {
        let worker_digest = self.request.route.and(lease.profile.model_digest());
        let (prefill, referral) = worker_digest.and_then(|_| self.choose_prefill(&lease)).unzip();
        let model_digest = self.handover.model_digest.filter(|&digest| Some(digest) == worker_digest);
        let marks = if model_digest.is_some() { self.handover.marks.clone() } else { Vec::new() };
        let lineage = self.handover.lineage.clone();
        let pictures_digest = model_digest.and(self.handover.pictures_digest);
        let handover = Handover { marks, model_digest, pictures_digest, lineage, prefill: referral, ..self.handover };
        PendingAttempt {
            request: Arc::clone(&self.request),
            handover: worker_digest.and(Some(handover)),
            lease,
            prefill,
        }
    }
}
