//! Moves a reply off a worker that is draining, with as short a pause as possible.
//!
//! The draining worker keeps generating, while another worker queues a copy of the request as a warm-up. Once the copy
//! has a token, that worker has room and has the prompt cached. It then continues the reply from the latest token.
//! Progress is counted in *marks*, of which the relay records one for each token.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep_until};

use crate::attempt::{Answer, Attempt, Fallback, NoAnswer, Opened, Part, PendingAttempt};
use crate::relay::{RETRY_PAUSE, Relay};
use crate::worker::{Health, Worker};

/// The attempt that takes over the reply, with the warm-up's first part if that is the next part of the reply.
pub(crate) type Successor = (Box<Attempt>, Option<Part>);

type Started = (Box<Attempt>, Part);

struct WarmUp {
    worker: Arc<Worker>,
    /// The reply had this many marks when it was copied.
    marks: usize,
    first_part: BoxFuture<'static, Result<Result<Started, Answer>, NoAnswer>>,
}

#[derive(Default)]
pub(crate) struct Migration {
    warm_up: Option<WarmUp>,
    not_before: Option<Instant>,
    /// This is set once a worker has failed during a warm-up. The copy may have killed it, so no other copy is made and
    /// the reply stays where it is.
    has_lost_a_worker: bool,
    /// These workers get other pictures from the request, or none, so they are not made to fetch them again.
    unfit: Vec<Arc<Worker>>,
}

/// Runs an attempt up to its first part, or to the worker's refusal.
async fn first_part(pending: PendingAttempt) -> Result<Result<Started, Answer>, NoAnswer> {
    let mut attempt = match pending.open().await? {
        Opened::Reply(attempt) => attempt,
        Opened::Whole(refusal) => return Ok(Err(refusal)),
    };
    Ok(match attempt.next(Fallback::AnyWorker).await.map_err(NoAnswer::Lost)? {
        Part::End(failure) if !failure.status.is_success() => Err(failure),
        part => Ok((attempt, part)),
    })
}

impl Migration {
    /// Waits until `current` stops taking requests and a warm-up on another worker has given a part. Returns the number
    /// of marks that the warm-up started from, its attempt and that part. This is cancel safe.
    pub async fn prepare(&mut self, relay: &Relay, current: &Worker) -> (usize, Box<Attempt>, Part) {
        loop {
            if let Some(warm_up) = &mut self.warm_up {
                let outcome = (&mut warm_up.first_part).await;
                let WarmUp { worker, marks, .. } = self.warm_up.take().expect("it has just ended");
                match outcome {
                    Ok(Ok((attempt, part))) => return (marks, attempt, part),
                    Ok(Err(refusal)) if relay.request.has_pictures && !refusal.is_busy() => self.unfit.push(worker),
                    Ok(Err(_)) | Err(NoAnswer::Unreached) => {}
                    Err(NoAnswer::Lost(_)) => {
                        worker.record_failure();
                        self.has_lost_a_worker = true;
                    }
                }
            }
            if self.has_lost_a_worker {
                return std::future::pending().await;
            }
            if let Some(time) = self.not_before {
                sleep_until(time).await;
            }
            current.status.subscribe().wait_for(|status| status.health == Health::Closed).await.ok();
            self.not_before = Some(Instant::now() + RETRY_PAUSE);
            self.warm_up = relay.move_to(|one| !one.is_among(&self.unfit)).map(|pending| WarmUp {
                worker: Arc::clone(&pending.lease.worker),
                marks: relay.mark_count(),
                first_part: Box::pin(first_part(pending)),
            });
        }
    }

    /// Moves the reply to the worker that `prepare` has found. The reply must not advance meanwhile.
    pub async fn complete(relay: &Relay, (marks, attempt, part): (usize, Box<Attempt>, Part)) -> Option<Successor> {
        if marks == relay.mark_count() {
            return Some((attempt, Some(part)));
        }
        let pending = relay.move_to(|one| Arc::ptr_eq(&one.worker, &attempt.lease.worker))?;
        // The reply has advanced since the copy was made, so it is sent again. The copy keeps its place on the worker
        // until the new request is in the queue there, where a continued reply goes first.
        let Ok(Opened::Reply(successor)) = pending.open().await else { return None };
        attempt.close_as_handed_over(&relay.request);
        Some((successor, None))
    }
}
