//! Runs a job from where its output ends.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::journal::Journal;
use super::progress::Progress;
use super::result::{JobId, ResultLine};
use super::store::{Scan, Store};
use super::window::{Finished, MAX_LINES, Window};
use super::{Error, Input, Line, Worker};

const SYNC_INTERVAL: Duration = Duration::from_secs(10);
const INPUT_CHANGED: &str = "the input has changed while the job ran; restore it and run the same command again";

/// Of the whole output, earlier runs included.
pub struct Summary {
    pub requests: u64,
    pub failed: u64,
}

pub struct Batch {
    input: Input,
    job: JobId,
    store: Store,
    scan: Scan,
    /// While errors are redone, the output stays as it is, and `store` is the file that will replace it.
    original: Option<Store>,
    /// What the journal of an earlier run holds, by id.
    saved: HashMap<Vec<u8>, ResultLine>,
    /// The requests that still have to run.
    pub remaining: u64,
}

impl Batch {
    /// `settings` names all that decides the results, apart from the lines. Only the same job's output is continued.
    pub fn open(input: Input, output: &Path, settings: &str, retries_failed: bool) -> Result<Self, Error> {
        let (job, store) = (JobId::new(settings), Store::open(output)?);
        let (retry_path, pending) = (store.companion("retry"), store.companion("pending"));
        let mut batch =
            Self { input, job, store, scan: Scan::default(), original: None, saved: HashMap::new(), remaining: 0 };
        if batch.store.is_new {
            // Whoever deletes an output wants to start again.
            [&retry_path, &pending].iter().for_each(|path| drop(std::fs::remove_file(path)));
        }
        let old = batch.store.scan(&batch.job, &batch.input, retries_failed, 0)?;
        batch.saved = Journal::read(&pending);
        if batch.saved.keys().any(|id| !batch.job.owns(id)) {
            return Err(Error::at(&pending, "it holds results of another job with this output; choose another output"));
        }
        (batch.scan, batch.remaining) = (old, old.requests - old.done);
        if retries_failed && old.failed > 0 {
            let retry = Store::open(&retry_path)?;
            // A draft that no longer fits, since lines were corrected again, holds nothing that cannot be redone.
            batch.scan = retry.scan(&batch.job, &batch.input, false, 0).unwrap_or(Scan::empty(old.requests));
            let old = batch.store.scan(&batch.job, &batch.input, true, batch.scan.done)?;
            batch.remaining = old.later_failed + old.requests - old.done.max(batch.scan.done);
            batch.original = Some(std::mem::replace(&mut batch.store, retry));
        }
        Ok(batch)
    }

    pub fn requests(&self) -> u64 {
        self.scan.requests
    }

    /// `worker` may be `None` if nothing remains. `seed` is for the lines that have none.
    pub fn run(
        mut self,
        worker: Option<Worker>,
        runtime: &Handle,
        concurrency: usize,
        seed: Option<u64>,
    ) -> Result<Summary, Error> {
        let journal_path = self.original.as_ref().unwrap_or(&self.store).companion("pending");
        self.store.trim(self.scan)?;
        let worker = worker.map(Arc::new);
        let (sender, finished) = mpsc::channel();
        let start = |job: &JobId, index: usize, line: Line| {
            let worker = Arc::clone(worker.as_ref().ok_or(Error(INPUT_CHANGED.into()))?);
            let (id, sender) = (job.of(&line), sender.clone());
            runtime.spawn(async move {
                let answer = worker.answer(&line, seed).await;
                sender.send(answer.map(|answer| (index, ResultLine::new(&id, &line, answer)))).ok();
            });
            Ok(())
        };
        let summary = self.pump(&journal_path, concurrency, start, &finished)?;
        self.store.sync()?;
        self.store.is_new = false;
        if let Some(original) = &self.original {
            let replace = || {
                std::fs::set_permissions(&self.store.path, original.path.metadata()?.permissions())?;
                std::fs::rename(&self.store.path, &original.path)
            };
            replace().map_err(|error| Error::writing(&original.path, error))?;
        }
        std::fs::remove_file(journal_path).ok();
        Ok(summary)
    }

    fn pump(
        &mut self,
        journal_path: &Path,
        concurrency: usize,
        start: impl Fn(&JobId, usize, Line) -> Result<(), Error>,
        finished: &mpsc::Receiver<Result<(usize, ResultLine), Error>>,
    ) -> Result<Summary, Error> {
        let Self { input, job, store, scan, original, saved, remaining } = self;
        let mut summary = Summary { requests: scan.done, failed: scan.failed };
        let mut progress = Progress::new(scan.requests, scan.requests - *remaining);
        let (mut lines, mut old) = (input.lines()?.fuse(), original.as_ref().map(Store::results).transpose()?);
        // Where a line's earlier result is, if that stays.
        let mut kept = |line: &Line| old.as_mut().map_or(Ok(None), |old| old.next_success(job, line));
        lines.by_ref().take(scan.done as usize).try_for_each(|line| kept(&line?).map(drop))?;

        let mut journal = None::<Journal>;
        let (mut window, mut running, mut synced) = (Window::default(), 0, Instant::now());
        loop {
            while window.has_room()
                && let Some(line) = lines.next().transpose()?
            {
                if let Some(place) = kept(&line)? {
                    window.add_finished(Finished::Kept(place));
                } else if let Some(result) = saved.remove(job.of(&line).as_bytes()) {
                    progress.skip();
                    window.add_finished(Finished::New(result));
                } else {
                    window.add(line);
                }
            }
            if window.is_empty() {
                return if summary.requests < scan.requests { Err(Error(INPUT_CHANGED.into())) } else { Ok(summary) };
            }
            // What is left by then had already been written.
            if summary.requests > scan.done + MAX_LINES as u64 {
                *saved = HashMap::new();
            }
            if store.can_resume && journal.as_ref().is_none_or(|journal| journal.is_bloated(window.result_bytes)) {
                store.sync()?;
                journal = Some(Journal::create(journal_path.into(), window.results().chain(saved.values()))?);
            }
            while running < concurrency
                && let Some((index, line)) = window.start_next()
            {
                start(job, index, line)?;
                running += 1;
            }
            let wait = if window.has_first() { Duration::ZERO } else { Duration::from_secs(1) };
            for outcome in finished.recv_timeout(wait).into_iter().chain(finished.try_iter()) {
                let (index, result) = outcome?;
                running -= 1;
                progress.finish_line(result.is_error);
                if let Some(journal) = journal.as_mut().filter(|_| !window.is_first(index)) {
                    journal.append(&result)?;
                }
                window.finish(index, result);
            }
            while let Some(finished) = window.take_first() {
                let result = match finished {
                    Finished::New(result) => result,
                    Finished::Kept(place) => original.as_ref().expect("only a retry keeps results").read(place)?,
                };
                store.append(&result)?;
                (summary.requests, summary.failed) =
                    (summary.requests + 1, summary.failed + u64::from(result.is_error));
            }
            store.flush()?;
            journal.iter_mut().try_for_each(Journal::flush)?;
            if synced.elapsed() > SYNC_INTERVAL {
                store.sync()?;
                synced = Instant::now();
            }
            progress.show();
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.store.remove_if_unused();
    }
}
