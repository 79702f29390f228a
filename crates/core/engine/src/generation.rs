//! A caller's end of the channel from the engine. A caller that falls behind has its requests paused.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use flowrig_scheduler::RequestId;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::command::{Command, Failure, Outbox, RESUME_BACKLOG, Remote, Report, Stopped, weight};

/// The events of the requests that were submitted together. Dropping this cancels them.
pub struct Generation {
    remote: Arc<Remote>,
    reports: UnboundedReceiver<Result<Report, Failure>>,
    backlog: Arc<AtomicUsize>,
    first_id: u64,
    /// `is_open` says which requests have not ended, and `open` counts them.
    is_open: Vec<bool>,
    open: usize,
}

impl Generation {
    pub(crate) fn new(remote: Arc<Remote>, first_id: u64, count: usize) -> (Self, Outbox) {
        let (sender, reports) = unbounded_channel();
        let backlog = Arc::default();
        let outbox = Outbox { reports: sender, backlog: Arc::clone(&backlog) };
        (Self { remote, reports, backlog, first_id, is_open: vec![true; count], open: count }, outbox)
    }

    /// Returns the next event, or `None` when every request has ended or been cancelled.
    pub async fn next(&mut self) -> Result<Option<Report>, Failure> {
        while self.open > 0 {
            let report = self.reports.recv().await.ok_or(Stopped)?;
            let weight = weight(&report);
            let report = report?;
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

    /// Returns the importer for a request that has reported that it is importing.
    pub fn importer(&self, index: usize) -> Importer {
        Importer { remote: Arc::clone(&self.remote), id: RequestId(self.first_id + index as u64) }
    }

    /// Cancels one request. No further event of it is returned.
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

/// Feeds a request the cache contents that another worker has exported. Once this is dropped, the request computes
/// whatever has not come.
pub struct Importer {
    remote: Arc<Remote>,
    id: RequestId,
}

impl Importer {
    /// Passes on the next piece, which may have any size.
    pub fn push(&self, piece: Bytes) {
        self.remote.send(Command::Import(self.id, Some(piece)));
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
