//! A request as its client sees it: one reply, however many workers that takes. The [`Relay`] finds each worker, an
//! [`Attempt`] reads the reply from it, and a [`Migration`] moves the reply off it if it drains.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use flowrig_protocol::admission::Permit;
use flowrig_protocol::events::event_stream;
use flowrig_protocol::{ApiError, Caller, REQUEST_LOG, Route};
use futures_util::stream;
use tracing::info;

use crate::Router;
use crate::attempt::{Answer, Attempt, Fallback, Opened, Part};
use crate::metrics::Outcome;
use crate::migration::Migration;
use crate::relay::{Relay, Sent};
use crate::request::Request;
use crate::timeline::Timeline;

/// Dropping an exchange closes its connection to the worker, which cancels the work there.
pub(crate) struct Exchange {
    relay: Relay,
    /// This is `None` while the request has no worker.
    current: Option<(Box<Attempt>, Migration)>,
    caller: Caller,
    handovers: usize,
    /// The log and the metrics get this when the exchange is dropped.
    outcome: Outcome,
    _permit: Permit,
}

impl Exchange {
    pub fn new(router: Arc<Router>, request: Request, caller: Caller, permit: Permit) -> Self {
        let timeline = Timeline::new(&router.metrics, caller.arrived);
        let relay = Relay::new(router, request, timeline);
        Self { relay, current: None, caller, handovers: 0, outcome: Outcome::Abandoned, _permit: permit }
    }

    pub async fn answer(mut self) -> Result<Response, ApiError> {
        if let Some(route) = self.relay.request.route.filter(|_| self.relay.request.wants_stream) {
            return Ok(match self.open().await.inspect_err(|_| self.outcome = Outcome::Failed)? {
                Some(answer) => self.end(answer).into_response(),
                None => self.into_stream(route),
            });
        }
        loop {
            if let Part::End(answer) = self.next().await? {
                return Ok(answer.into_response());
            }
        }
    }

    fn into_stream(mut self, route: Route) -> Response {
        self.relay.sent = Sent::StreamHead;
        event_stream(Body::from_stream(stream::unfold(Some(Box::new(self)), move |exchange| async move {
            let mut exchange = exchange?;
            let (events, has_more) = match exchange.next().await {
                Ok(Part::More(_, events)) => (events, true),
                Ok(Part::End(answer)) => (answer.body, false),
                Err(error) => (Bytes::from(route.error_event(&error)), false),
            };
            Some((Ok::<_, Infallible>(events), has_more.then_some(exchange)))
        })))
    }

    /// Finds a worker for the request, and returns its answer if that has come whole. Otherwise the attempt becomes
    /// `current`.
    async fn open(&mut self) -> Result<Option<Answer>, ApiError> {
        match Box::pin(self.relay.open()).await? {
            Opened::Whole(answer) => return Ok(Some(answer)),
            Opened::Reply(attempt) => self.current = Some((attempt, Migration::default())),
        }
        Ok(None)
    }

    fn end(&mut self, answer: Answer) -> Answer {
        self.outcome = if answer.status.is_success() { Outcome::Done } else { Outcome::Failed };
        match &self.relay.worker {
            Some(worker) if answer.status.is_success() => worker.reset_failures(),
            Some(worker) if answer.status.is_server_error() && self.current.is_some() => worker.record_failure(),
            _ => {}
        }
        answer
    }

    async fn next(&mut self) -> Result<Part, ApiError> {
        let mut is_stopped = self.relay.router.is_stopped.subscribe();
        let part = tokio::select! {
            biased;
            part = self.receive() => part,
            _ = is_stopped.wait_for(|&is_stopped| is_stopped) => Err(ApiError::unavailable("The router has stopped.")),
        };
        match part.inspect_err(|_| self.outcome = Outcome::Failed)? {
            Part::End(answer) => Ok(Part::End(self.end(answer))),
            Part::More(mark, events) => {
                self.relay.advance(mark);
                Ok(Part::More(mark, events))
            }
        }
    }

    /// Returns the next part of the reply. It fails over if the worker is lost, and migrates if the worker drains.
    async fn receive(&mut self) -> Result<Part, ApiError> {
        loop {
            let Some((attempt, migration)) = &mut self.current else {
                match self.open().await? {
                    Some(answer) => return Ok(Part::End(answer)),
                    None => continue,
                }
            };
            let worker = Arc::clone(&attempt.lease.worker);
            let is_relayed = attempt.model_digest().is_some();
            let fallback = match self.relay.sent {
                Sent::Events => attempt.model_digest().map_or(Fallback::Nowhere, Fallback::SameModel),
                Sent::Nothing | Sent::StreamHead => Fallback::AnyWorker,
            };
            let prepared = tokio::select! {
                biased;
                prepared = migration.prepare(&self.relay, &worker), if is_relayed => prepared,
                part = attempt.next(fallback) => {
                    let problem = match part {
                        Ok(part) => return Ok(part),
                        Err(problem) => problem,
                    };
                    self.current = None;
                    self.relay.record_loss(&worker, &problem);
                    if fallback != Fallback::Nowhere {
                        continue;
                    }
                    return Err(ApiError::unavailable("The worker was lost, and it is not one whose replies can be continued."));
                }
            };
            if let Some((successor, part)) = Box::pin(Migration::complete(&self.relay, prepared)).await {
                self.hand_over(successor);
                if let Some(part) = part {
                    return Ok(part);
                }
            }
        }
    }

    /// Lets `successor` take the place of the current attempt.
    fn hand_over(&mut self, successor: Box<Attempt>) {
        let worker = Arc::clone(&successor.lease.worker);
        self.handovers += 1;
        self.relay.timeline.series().handovers.inc();
        self.relay.timeline.move_to(&successor.lease.profile.series);
        if let Some((old, _)) = self.current.replace((successor, Migration::default())) {
            info!(target: REQUEST_LOG, id = self.relay.id(), from = old.lease.worker.url, to = worker.url, "handover");
            old.close_as_handed_over(&self.relay.request);
        }
        self.relay.worker = Some(worker);
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.relay.timeline.end(self.outcome);
        info!(
            target: REQUEST_LOG,
            id = self.relay.id(),
            key = self.caller.client,
            outcome = self.outcome.name(),
            worker = self.relay.worker.as_ref().map(|worker| &worker.url),
            lost_workers = self.relay.lost.len(),
            handovers = self.handovers,
            total_ms = self.caller.arrived.elapsed().as_millis() as u64,
            "request"
        );
    }
}
