//! The channel from the engine to one caller. A caller that falls behind has its requests paused.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use bytes::Bytes;
use flowrig_scheduler::{Event, RequestId};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::{Command, Remote, Stopped};

/// Unread events above which requests are paused, and down to which a reader must come to have them resumed.
const PAUSE_BACKLOG: usize = 2048;
const RESUME_BACKLOG: usize = PAUSE_BACKLOG / 2;

/// A piece of KV is megabytes, so only a few may be unread.
fn weight(report: &Result<Report, Failure>) -> usize {
    if matches!(report, Ok(Report { event: Event::Exported(_), .. })) { RESUME_BACKLOG } else { 1 }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    /// Of the request, among those that were submitted together.
    pub index: usize,
    pub event: Event,
    pub at: Instant,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Stopped(#[from] Stopped),
    #[error("{0}")]
    Guide(String),
}

#[derive(Clone)]
pub(crate) struct Outbox {
    reports: UnboundedSender<Result<Report, Failure>>,
    backlog: Arc<AtomicUsize>,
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

/// The events of some requests, which are cancelled when this is dropped.
pub struct Generation {
    remote: Arc<Remote>,
    reports: UnboundedReceiver<Result<Report, Failure>>,
    backlog: Arc<AtomicUsize>,
    first_id: u64,
    is_open: Vec<bool>,
    open: usize,
}

impl Generation {
    pub(crate) fn new(remote: Arc<Remote>, first_id: u64, count: usize) -> (Self, Outbox) {
        let ((sender, reports), backlog) = (unbounded_channel(), Arc::default());
        let outbox = Outbox { reports: sender, backlog: Arc::clone(&backlog) };
        (Self { remote, reports, backlog, first_id, is_open: vec![true; count], open: count }, outbox)
    }

    /// `None` when every request has ended or been cancelled.
    pub async fn next(&mut self) -> Result<Option<Report>, Failure> {
        while self.open > 0 {
            let report = self.reports.recv().await.ok_or(Stopped)?;
            let (weight, report) = (weight(&report), report?);
            if (RESUME_BACKLOG..RESUME_BACKLOG + weight).contains(&self.backlog.fetch_sub(weight, Ordering::Relaxed)) {
                self.remote.send(Command::Resume(self.first_id..self.first_id + self.is_open.len() as u64));
            }
            if self.is_open[report.index] {
                if report.event.finish().is_some() {
                    self.close(report.index);
                }
                return Ok(Some(report));
            }
        }
        Ok(None)
    }

    /// For a request that has reported [`Event::Importing`].
    pub fn importer(&self, index: usize) -> Importer {
        Importer { remote: Arc::clone(&self.remote), id: RequestId(self.first_id + index as u64) }
    }

    /// No further event of this request is returned.
    pub fn cancel(&mut self, index: usize) {
        if self.is_open[index] {
            self.close(index);
            self.remote.send(Command::Cancel(RequestId(self.first_id + index as u64)));
        }
    }

    fn close(&mut self, index: usize) {
        self.is_open[index] = false;
        self.open -= 1;
    }
}

/// Feeds a request its KV. Once this is dropped, the request computes whatever has not come.
pub struct Importer {
    remote: Arc<Remote>,
    id: RequestId,
}

impl Importer {
    /// The next whole rows.
    pub fn push(&self, rows: Bytes) {
        self.remote.send(Command::Import(self.id, Some(rows)));
    }
}

impl Drop for Importer {
    fn drop(&mut self) {
        self.remote.send(Command::Import(self.id, None));
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        (0..self.is_open.len()).for_each(|index| self.cancel(index));
    }
}
