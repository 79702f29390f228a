//! What other threads send to the engine's thread, and what it sends back to a reader.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use bytes::Bytes;
use flowrig_scheduler::{Event, Request, RequestId};
use tokio::sync::mpsc::UnboundedSender;

use crate::guides::{Guide, MaskResult};

/// Requests are paused when their reader has this many unread events, and resumed when it is down to half of that.
const PAUSE_BACKLOG: usize = 2048;
pub(crate) const RESUME_BACKLOG: usize = PAUSE_BACKLOG / 2;

pub(crate) enum Command {
    /// Queues requests, which take consecutive ids.
    Add {
        first_id: u64,
        requests: Vec<Request>,
        guide: Option<Arc<dyn Guide>>,
        outbox: Outbox,
    },
    Cancel(RequestId),
    /// The reader of these ids has caught up.
    Resume(Range<u64>),
    Masks(MaskResult),
    /// Brings the next bytes of a request's import (cache contents from another worker), or `None` to end the import.
    Import(RequestId, Option<Bytes>),
    Stop,
}

/// Sends commands, and stops the engine's thread when it is dropped.
pub(crate) struct Remote(pub mpsc::Sender<Command>);

impl Remote {
    /// Sends a command. If the engine has stopped, the command is dropped, which closes any reader's channel in it.
    pub fn send(&self, command: Command) {
        self.0.send(command).ok();
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.send(Command::Stop);
    }
}

/// An event of one request, with the time at which the engine learned of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    /// The request's index among those that were submitted together.
    pub index: usize,
    pub event: Event,
    pub at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("The engine has stopped. The log gives the cause.")]
pub struct Stopped;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Stopped(#[from] Stopped),
    #[error("{0}")]
    Guide(String),
}

/// Returns what a report adds to its reader's backlog. An export is megabytes, so only a few may be unread.
pub(crate) fn weight(report: &Result<Report, Failure>) -> usize {
    if matches!(report, Ok(Report { event: Event::Exported(_), .. })) { RESUME_BACKLOG } else { 1 }
}

/// The engine's end of the channel to one reader.
#[derive(Clone)]
pub(crate) struct Outbox {
    pub reports: UnboundedSender<Result<Report, Failure>>,
    pub backlog: Arc<AtomicUsize>,
}

impl Outbox {
    /// Returns whether the reader is too far behind. If so, it sends [`Command::Resume`] when it has caught up.
    pub fn send(&self, report: Result<Report, Failure>) -> bool {
        let backlog = self.backlog.fetch_add(weight(&report), Ordering::Relaxed);
        // A reader that has left has sent its cancellation.
        self.reports.send(report).ok();
        backlog >= PAUSE_BACKLOG
    }
}
