//! Runs a batch, and resumes it after the last result in its output. Lines run out of order within a [`Window`], and a
//! [`Journal`] saves the results that wait for earlier lines. A *job* here is a whole batch with its settings.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use serde_json::{Map, Value};
use tokio::runtime::Handle;

use super::job::JobId;
use super::journal::Journal;
use super::output::{OutputFile, Scan};
use super::progress::Progress;
use super::result::ResultLine;
use super::window::{Finished, MAX_LINES, Window};
use super::{Error, Input, Line, Worker};

const SYNC_INTERVAL: Duration = Duration::from_secs(10);
/// The lines in progress may have this many texts on average. The engine takes their texts in turns, so hundreds of
/// long lists would all wait in memory, and none would be saved until the end.
const INPUTS_PER_LINE: usize = 16;
const INPUT_CHANGED: &str = "the input has changed while the job ran; restore it and run the same command again";

/// The counts of the whole output, earlier runs included.
pub struct Summary {
    pub requests: u64,
    pub failed: u64,
}

pub struct Batch {
    input: Input,
    job: Arc<JobId>,
    output: OutputFile,
    scan: Scan,
    /// While errors are redone, the original output stays as it is, and `output` is the file that will replace it.
    original: Option<OutputFile>,
    /// These are the results in an earlier run's journal, by their ids.
    saved: HashMap<Vec<u8>, ResultLine>,
    /// This many requests still have to run.
    pub remaining: u64,
}

impl Batch {
    /// Finds out how much is left to do. `settings` names all that decides the results apart from the lines, and an
    /// output with other settings is refused.
    pub fn open(input: Input, path: &Path, settings: &Map<String, Value>, retries_failed: bool) -> Result<Self, Error> {
        let job = Arc::new(JobId::new(settings));
        let output = OutputFile::open(path)?;
        let retry_path = output.companion("retry");
        let pending = output.companion("pending");
        let mut batch =
            Self { input, job, output, scan: Scan::default(), original: None, saved: HashMap::new(), remaining: 0 };
        if batch.output.is_new {
            // Whoever deletes an output wants to start again.
            [&retry_path, &pending].iter().for_each(|path| drop(std::fs::remove_file(path)));
        }
        let old = batch.output.scan(&batch.job, &batch.input, 0)?;
        batch.saved = Journal::read(&pending);
        if batch.saved.keys().any(|id| !batch.job.owns(id)) {
            return Err(Error::at(&pending, "it holds results of another job with this output; choose another output"));
        }
        // This advice comes after all other checks, so that following it works.
        if let Some(line) = old.first_outdated.filter(|_| !retries_failed) {
            let problem = format!(
                "it has an error for line {line} of the input, and that line or the settings have changed since; pass \
                 --retry-failed to redo it, or choose another output if this is another job"
            );
            return Err(Error::at(&batch.output.path, problem));
        }
        batch.scan = old;
        batch.remaining = old.requests - old.done;
        if retries_failed && old.failed > 0 {
            let retry = OutputFile::open(&retry_path)?;
            // An interrupted retry is resumed from its file. If lines were changed since, the retry starts again.
            let begun = retry.scan(&batch.job, &batch.input, 0).ok().filter(|scan| scan.first_outdated.is_none());
            batch.scan = begun.unwrap_or(Scan::empty(old.requests));
            let old = batch.output.scan(&batch.job, &batch.input, batch.scan.done)?;
            batch.remaining = old.later_failed + old.requests - old.done.max(batch.scan.done);
            batch.original = Some(std::mem::replace(&mut batch.output, retry));
        }
        Ok(batch)
    }

    pub fn requests(&self) -> u64 {
        self.scan.requests
    }

    /// Returns how many of the results that stay are errors.
    pub fn failed(&self) -> u64 {
        self.scan.failed
    }

    /// Runs the remaining lines. `worker` may be `None` if there are none. `seed` is for the lines that have no seed.
    pub fn run(
        mut self,
        worker: Option<Worker>,
        runtime: &Handle,
        concurrency: usize,
        seed: Option<u64>,
    ) -> Result<Summary, Error> {
        let journal_path = self.original.as_ref().unwrap_or(&self.output).companion("pending");
        self.output.trim(self.scan)?;
        let worker = worker.map(Arc::new);
        let (sender, finished) = mpsc::channel();
        let start = |job: &Arc<JobId>, index: usize, line: Line| {
            let worker = Arc::clone(worker.as_ref().ok_or(Error(INPUT_CHANGED.into()))?);
            let job = Arc::clone(job);
            let sender = sender.clone();
            runtime.spawn(async move {
                let answer = worker.answer(&line, seed).await;
                sender.send(answer.map(|answer| (index, ResultLine::new(&job, &line, answer)))).ok();
            });
            Ok(())
        };
        let summary = self.run_lines(&journal_path, concurrency, start, &finished)?;
        self.output.sync()?;
        self.output.is_new = false;
        if let Some(original) = &self.original {
            let replace = || {
                std::fs::set_permissions(&self.output.path, original.path.metadata()?.permissions())?;
                std::fs::rename(&self.output.path, &original.path)
            };
            replace().map_err(|error| Error::writing(&original.path, error))?;
        }
        std::fs::remove_file(journal_path).ok();
        Ok(summary)
    }

    /// Reads lines into the window, starts them with `start`, and writes their results in order as they come from
    /// `finished`.
    fn run_lines(
        &mut self,
        journal_path: &Path,
        concurrency: usize,
        start: impl Fn(&Arc<JobId>, usize, Line) -> Result<(), Error>,
        finished: &mpsc::Receiver<Result<(usize, ResultLine), Error>>,
    ) -> Result<Summary, Error> {
        let Self { input, job, output, scan, original, saved, remaining } = self;
        let mut summary = Summary { requests: scan.done, failed: scan.failed };
        let mut progress = Progress::new(scan.requests, scan.requests - *remaining, scan.failed);
        let mut lines = input.lines()?.fuse();
        let mut old = original.as_ref().map(OutputFile::results).transpose()?;
        // This finds a line's result in the original output, if that is a success and so stays.
        let mut kept = |line: &Line| old.as_mut().map_or(Ok(None), |old| old.next_success(job, line));
        lines.by_ref().take(scan.done as usize).try_for_each(|line| kept(&line?).map(drop))?;

        let mut journal = None::<Journal>;
        let mut window = Window::default();
        // This has the number of inputs of each line in progress, by its index.
        let mut running = HashMap::new();
        let mut running_inputs = 0;
        let mut synced = Instant::now();
        loop {
            while window.has_room()
                && let Some(line) = lines.next().transpose()?
            {
                if let Some(place) = kept(&line)? {
                    window.add_finished(Finished::Kept(place));
                } else if let Some(result) = saved.remove(job.result_id(&line).as_bytes()) {
                    progress.skip();
                    window.add_finished(Finished::New(result));
                } else {
                    window.add(line);
                }
            }
            if window.is_empty() {
                return if summary.requests < scan.requests { Err(Error(INPUT_CHANGED.into())) } else { Ok(summary) };
            }
            // A journal covers one window, so any saved result that is left by now had already been written.
            if summary.requests > scan.done + MAX_LINES as u64 {
                *saved = HashMap::new();
            }
            if output.can_resume && journal.as_ref().is_none_or(|journal| journal.is_bloated(window.result_bytes)) {
                output.sync()?;
                journal = Some(Journal::create(journal_path.into(), window.results().chain(saved.values()))?);
            }
            while running.len() < concurrency
                && running_inputs < concurrency.saturating_mul(INPUTS_PER_LINE)
                && let Some((index, line)) = window.start_next()
            {
                let inputs = line.input_count();
                start(job, index, line)?;
                running.insert(index, inputs);
                running_inputs += inputs;
            }
            let wait = if window.has_first() { Duration::ZERO } else { Duration::from_secs(1) };
            for outcome in finished.recv_timeout(wait).into_iter().chain(finished.try_iter()) {
                let (index, result) = outcome?;
                running_inputs -= running.remove(&index).expect("only a line that was started has a result");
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
                output.append(&result)?;
                summary.requests += 1;
                summary.failed += u64::from(result.is_error);
            }
            output.flush()?;
            journal.iter_mut().try_for_each(Journal::flush)?;
            if synced.elapsed() > SYNC_INTERVAL {
                output.sync()?;
                synced = Instant::now();
            }
            progress.show();
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.output.remove_if_unused();
    }
}
