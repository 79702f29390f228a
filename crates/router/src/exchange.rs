//! A request from its arrival to its end, across as many workers as that takes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use flowrig_server::admission::Permit;
use flowrig_server::cluster::{Handover, Referral, Role};
use flowrig_server::http::event_stream;
use flowrig_server::{ApiError, Caller, REQUEST_LOG, Route, unix_time};
use futures_util::stream;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{info, warn};

use crate::Router;
use crate::attempt::{Answer, Attempt, Miss, Opened, Part, silence};
use crate::fleet::{Candidate, Lease};
use crate::metrics::Timeline;
use crate::request::Request;
use crate::worker::{Health, PROMPT_ANSWER, Worker};

/// How soon workers that have refused a request are asked again.
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// A request that has lost this many workers since its last token may be their killer, and never gets the last one.
const SUSPICIOUS_LOSSES: usize = 2;

/// Dropping it closes the connection to the worker, which cancels the work.
pub(crate) struct Exchange {
    router: Arc<Router>,
    request: Request,
    caller: Caller,
    handover: Handover,
    /// That of the marks.
    vocabulary: Option<u64>,
    /// Whether the client has the head of a stream.
    has_head: bool,
    /// Whether the client has events.
    has_events: bool,
    lost: Vec<Arc<Worker>>,
    fruitless_losses: usize,
    /// When to try again to leave a worker that is closed.
    next_move: Instant,
    timeline: Timeline,
    /// For the log.
    worker: Option<Arc<Worker>>,
    outcome: &'static str,
    _permit: Permit,
}

impl Exchange {
    pub fn new(router: Arc<Router>, request: Request, caller: Caller, permit: Permit) -> Self {
        Self {
            handover: Handover {
                id: rand::random(),
                created: unix_time(),
                seed: rand::random(),
                marks: Vec::new(),
                prefill: None,
            },
            timeline: Timeline::new(&router.metrics, caller.arrived),
            vocabulary: None,
            has_head: false,
            has_events: false,
            lost: Vec::new(),
            fruitless_losses: 0,
            next_move: Instant::now(),
            worker: None,
            outcome: "abandoned",
            _permit: permit,
            router,
            request,
            caller,
        }
    }

    pub async fn answer(mut self) -> Result<Response, ApiError> {
        let opened = self.open(self.router.options.worker_timeout).await;
        let mut attempt = match opened.inspect_err(|_| self.outcome = "failed")? {
            Opened::Whole(answer) => return Ok(self.end(answer).into_response()),
            Opened::Reply(attempt) => Some(attempt),
        };
        if let Some(route) = self.request.route.filter(|_| self.request.wants_stream) {
            return Ok(self.into_stream(route, attempt));
        }
        loop {
            if let Part::End(answer) = self.next(&mut attempt).await? {
                return Ok(answer.into_response());
            }
        }
    }

    fn into_stream(mut self, route: Route, attempt: Option<Box<Attempt>>) -> Response {
        self.has_head = true;
        event_stream(Body::from_stream(stream::unfold(Some((self, attempt)), move |state| async move {
            let (mut exchange, mut attempt) = state?;
            let (events, has_more) = match exchange.next(&mut attempt).await {
                Ok(Part::More(_, events)) => (events, true),
                Ok(Part::End(answer)) => (answer.body, false),
                Err(error) => (Bytes::from(route.error_event(&error)), false),
            };
            Some((Ok::<_, Infallible>(events), has_more.then_some((exchange, attempt))))
        })))
    }

    fn end(&mut self, answer: Answer) -> Answer {
        self.outcome = if answer.status.is_success() { "done" } else { "failed" };
        answer
    }

    async fn next(&mut self, attempt: &mut Option<Box<Attempt>>) -> Result<Part, ApiError> {
        let mut is_stopped = self.router.is_stopped.subscribe();
        let part = tokio::select! {
            biased;
            part = self.receive(attempt) => part,
            _ = is_stopped.wait_for(|&is_stopped| is_stopped) => Err(ApiError::unavailable("The router has stopped.")),
        };
        match part.inspect_err(|_| self.outcome = "failed")? {
            Part::End(answer) => Ok(Part::End(self.end(answer))),
            Part::More(mark, events) => {
                self.handover.marks.extend(mark);
                self.has_events |= self.has_head;
                self.fruitless_losses = 0;
                self.timeline.add_token(&self.router.metrics);
                Ok(Part::More(mark, events))
            }
        }
    }

    /// The next part, from whichever worker.
    async fn receive(&mut self, current: &mut Option<Box<Attempt>>) -> Result<Part, ApiError> {
        loop {
            let Some(attempt) = current else {
                match Box::pin(self.open(self.router.options.failover_timeout)).await? {
                    Opened::Whole(answer) => return Ok(Part::End(answer)),
                    Opened::Reply(next) => *current = Some(next),
                }
                continue;
            };
            let (worker, is_relayed) = (Arc::clone(&attempt.lease.worker), attempt.is_relayed());
            let (can_move, options, heard_at) =
                (is_relayed || !self.has_events, &self.router.options, attempt.heard_at);
            let patience = if can_move { options.worker_timeout } else { options.failover_timeout };
            let closing = async {
                worker.health.subscribe().wait_for(|&health| health == Health::Closed).await.ok();
                sleep_until(self.next_move).await;
            };
            let problem = tokio::select! {
                biased;
                part = attempt.next() => match part {
                    Ok(part) => return Ok(part),
                    Err(problem) => problem,
                },
                () = silence(&worker, heard_at, patience) => "it does not answer".into(),
                () = closing, if is_relayed => {
                    if let Some(answer) = Box::pin(self.leave(&worker, current)).await {
                        return Ok(Part::End(answer));
                    }
                    continue;
                }
            };
            *current = None;
            self.lose(&worker, &problem);
            if !can_move {
                return Err(ApiError::unavailable(
                    "The worker was lost, and it is not one whose replies can be continued.",
                ));
            }
        }
    }

    /// Keeps the reply where it is unless another worker has accepted it, or has given all of it.
    async fn leave(&mut self, closed: &Worker, current: &mut Option<Box<Attempt>>) -> Option<Answer> {
        let is_closed = closed.health() == Health::Closed;
        let opened = if is_closed { self.open(Duration::ZERO).await.ok() } else { None };
        self.next_move = Instant::now() + RETRY_PAUSE;
        match opened? {
            Opened::Whole(answer) => return Some(answer).filter(|answer| answer.status.is_success()),
            Opened::Reply(next) => *current = Some(next),
        }
        self.router.metrics.handovers.inc();
        None
    }

    fn lose(&mut self, worker: &Arc<Worker>, problem: &str) {
        warn!(id = format!("{:032x}", self.handover.id), worker = worker.url, problem, "a request has lost its worker");
        worker.doubt();
        self.lost.push(Arc::clone(worker));
        self.fruitless_losses += 1;
        self.router.metrics.losses.inc();
    }

    /// Tries the workers in the policy's order, and waits for one for at most `patience`.
    async fn open(&mut self, mut patience: Duration) -> Result<Opened, ApiError> {
        let (router, mut start) = (Arc::clone(&self.router), Instant::now());
        let (mut changes, mut passed_over, mut refusal) = (router.fleet.changes.subscribe(), Vec::new(), None);
        loop {
            if self.lost.len() > router.options.max_retries {
                let count = self.lost.len();
                return Err(ApiError::unavailable(format!(
                    "The request has lost its worker {count} times, which is over --max-retries."
                )));
            }
            let Some(lease) = self.choose(&passed_over)? else {
                if let Some(answer) = refusal.take().filter(|_| self.lost.is_empty() && !self.has_begun()) {
                    return Ok(Opened::Whole(answer));
                }
                if start.elapsed() >= patience {
                    return Err(ApiError::unavailable("No worker can take the request. Try again later."));
                }
                timeout(RETRY_PAUSE, changes.changed()).await.ok();
                passed_over.clear();
                continue;
            };
            let worker = Arc::clone(&lease.worker);
            passed_over.push(Arc::clone(&worker));
            // Retries are few, so none is spent on a worker that has just failed too.
            if !self.lost.is_empty() && timeout(PROMPT_ANSWER, worker.probe_now()).await != Ok(Health::Up) {
                continue;
            }
            match self.send(lease).await {
                Ok(Opened::Whole(answer)) if self.has_head || self.has_begun() && !answer.status.is_success() => {}
                Ok(opened) => return Ok(opened),
                Err(Miss::Unreached) => worker.doubt(),
                Err(Miss::Busy(answer)) => refusal = Some(answer),
                Err(Miss::Lost(problem)) => {
                    self.lose(&worker, &problem);
                    if !patience.is_zero() {
                        (start, patience) = (Instant::now(), router.options.failover_timeout);
                    }
                }
            }
        }
    }

    fn has_begun(&self) -> bool {
        self.has_head || !self.handover.marks.is_empty()
    }

    fn can_continue(&self, Candidate { profile, .. }: &Candidate) -> bool {
        profile.card.as_ref().is_some_and(|card| Some(card.vocabulary) == self.vocabulary)
    }

    fn choose(&mut self, passed_over: &[Arc<Worker>]) -> Result<Option<Lease>, ApiError> {
        let fleet = &self.router.fleet;
        let Some(model) = fleet.resolve(self.request.model.as_deref())? else { return Ok(None) };
        let mut candidates = fleet.open(self.request.model.insert(model));
        let is_in =
            |workers: &[Arc<Worker>], one: &Candidate| workers.iter().any(|other| Arc::ptr_eq(other, &one.worker));
        if self.fruitless_losses >= SUSPICIOUS_LOSSES && candidates.len() < 2 {
            return Ok(None);
        }
        candidates.retain(|one| !is_in(passed_over, one) && (!self.has_events || self.can_continue(one)));
        Ok(fleet.lease(&self.request.prompt, &candidates, |one| is_in(&self.lost, one)))
    }

    /// One with other formats is named only for want of any other. The decode worker then logs what differs.
    fn choose_prefill(&self, decode: &Lease) -> Option<(Lease, Referral)> {
        let card = decode.profile.card.as_ref().filter(|card| card.role == Some(Role::Decode))?;
        let (fleet, secret) = (&self.router.fleet, self.router.options.secret.as_ref()?);
        let mut candidates = fleet.open(self.request.model.as_deref()?);
        candidates.retain(|one| one.profile.role() == Some(Role::Prefill) && one.worker.health() == Health::Up);
        let differs = |one: &Candidate| one.profile.card.as_ref().map(|other| other.kv) != Some(card.kv);
        let lease = fleet.lease(&self.request.prompt, &candidates, differs)?;
        let referral = Referral::new(&lease.worker.url, secret);
        Some((lease, referral))
    }

    async fn send(&mut self, lease: Lease) -> Result<Opened, Miss> {
        let worker = Arc::clone(&lease.worker);
        let vocabulary =
            lease.profile.card.as_ref().map(|card| card.vocabulary).filter(|_| self.request.route.is_some());
        let (prefill, referral) = vocabulary.and_then(|_| self.choose_prefill(&lease)).unzip();
        // A reply that is not streamed starts again where its tokens would mean something else.
        let marks = if vocabulary == self.vocabulary { self.handover.marks.clone() } else { Vec::new() };
        let handover = Handover { marks, prefill: referral, ..self.handover };
        let opening = Attempt::open(
            &self.router.fleet.prober.client,
            &self.request,
            vocabulary.map(|_| &handover),
            lease,
            prefill,
        );
        let opened = tokio::select! {
            biased;
            opened = opening => opened?,
            () = silence(&worker, Instant::now(), Duration::ZERO) => return Err(Miss::Lost("it does not answer".into())),
        };
        if let Opened::Reply(_) = opened {
            (self.handover, self.vocabulary) = (handover, vocabulary);
        }
        self.worker = Some(worker);
        Ok(opened)
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.timeline.end(&self.router.metrics, self.outcome);
        info!(
            target: REQUEST_LOG,
            id = format!("{:032x}", self.handover.id),
            key = self.caller.client,
            outcome = self.outcome,
            worker = self.worker.as_ref().map(|worker| &worker.url),
            lost_workers = self.lost.len(),
            total_ms = self.caller.arrived.elapsed().as_millis() as u64,
            "request"
        );
    }
}
