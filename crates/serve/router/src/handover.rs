//! Takes a reply off a worker that is draining, with as short a pause as can be.
//!
//! The reply goes on where it is, while another worker queues a copy and computes its prompt. Once the copy has a token,
//! that worker has room and the cache, and the reply starts there again from where it has got to.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep_until};

use crate::attempt::{Attempt, Call, Fallback, Miss, Opened, Part};
use crate::relay::{RETRY_PAUSE, Relay};
use crate::worker::{Health, Worker};

/// A worker that has gone on with the reply, and the part that it has given if that is the reply's next.
pub(crate) type Successor = (Box<Attempt>, Option<Part>);

type Started = (Box<Attempt>, Part);

struct Rehearsal {
    worker: Arc<Worker>,
    marks: usize,
    first_part: BoxFuture<'static, Result<Option<Started>, Miss>>,
}

#[derive(Default)]
pub(crate) struct Move {
    rehearsal: Option<Rehearsal>,
    not_before: Option<Instant>,
    /// The copy may be what has killed a worker, so the reply stays.
    has_lost_a_worker: bool,
}

/// `None` if the worker refuses.
async fn first_part(call: Call) -> Result<Option<Started>, Miss> {
    let Opened::Reply(mut attempt) = call.open().await? else { return Ok(None) };
    let part = attempt.next(Fallback::AnyWorker).await.map_err(Miss::Lost)?;
    Ok(Some((attempt, part)).filter(|(_, part)| !matches!(part, Part::End(answer) if !answer.status.is_success())))
}

impl Move {
    /// Waits until `current` is closed and another worker is ready. Dropping the future loses nothing.
    pub async fn prepare(&mut self, relay: &Relay, current: &Worker) -> (usize, Box<Attempt>, Part) {
        loop {
            if let Some(rehearsal) = &mut self.rehearsal {
                let outcome = (&mut rehearsal.first_part).await;
                let Rehearsal { worker, marks, .. } = self.rehearsal.take().expect("it has just ended");
                match outcome {
                    Ok(Some((attempt, part))) => return (marks, attempt, part),
                    Ok(None) | Err(Miss::Unreached) => {}
                    Err(Miss::Lost(_)) => {
                        worker.blame();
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
            self.rehearsal = relay.move_to(|_| true).map(|call| Rehearsal {
                worker: Arc::clone(&call.lease.worker),
                marks: relay.marks(),
                first_part: Box::pin(first_part(call)),
            });
        }
    }

    /// Takes what `prepare` has given. The reply must not advance meanwhile.
    pub async fn complete(relay: &Relay, (marks, attempt, part): (usize, Box<Attempt>, Part)) -> Option<Successor> {
        if marks == relay.marks() {
            return Some((attempt, Some(part)));
        }
        let call = relay.move_to(|one| Arc::ptr_eq(&one.worker, &attempt.lease.worker))?;
        // The copy keeps the place until the reply is in the queue, where it goes first.
        let Ok(Opened::Reply(successor)) = call.open().await else { return None };
        Some((successor, None))
    }
}
