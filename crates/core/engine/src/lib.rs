//! Runs the scheduler and an executor in real time. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of policy or wire formats. One thread owns every sequence; all others talk to it through
//! channels, and it never waits for a reader.

mod background;
mod entry;
mod generation;
mod guides;
mod run;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

pub use background::lower_priority;
use flowrig_scheduler::{Capacity, Config, Executor, Limits, Load, Refusal, Request, Scheduler};
use flowrig_speculation::{Bounds, Speculator};
pub use generation::{Failure, Generation, Importer, Report};
pub use guides::Guide;
use run::Command;
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("The engine has stopped. The log gives the cause.")]
pub struct Stopped;

#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    pub load: Load,
    /// When the engine last got on with its work. `None` while it has nothing to do.
    busy_since: Option<Instant>,
}

impl Status {
    /// How long the current step has taken so far.
    pub fn step_time(&self) -> Duration {
        self.busy_since.map_or(Duration::ZERO, |start| start.elapsed())
    }
}

/// Stops the engine's thread when it is dropped.
struct Remote(mpsc::Sender<Command>);

impl Remote {
    /// An engine that has stopped drops the command, and with it any channel that a reader waits on.
    fn send(&self, command: Command) {
        self.0.send(command).ok();
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.send(Command::Stop);
    }
}

/// The engine's thread ends when this and the last [`Generation`] are dropped.
pub struct Engine {
    remote: Arc<Remote>,
    status: watch::Receiver<Status>,
    next_id: AtomicU64,
    limits: Limits,
    capacity: Capacity,
}

impl Engine {
    pub fn start(
        executor: Box<dyn Executor + Send>,
        config: Config,
        speculator: Option<Speculator>,
    ) -> std::io::Result<Self> {
        let capacity = executor.capacity();
        let bounds = Bounds { tokens: capacity.max_step_tokens, time: config.step_target(&capacity) };
        let scheduler = Scheduler::new(config, capacity.clone());
        let ((commands, inbox), (status_sender, status)) = (mpsc::channel(), watch::channel(Status::default()));
        let (limits, workers) = (scheduler.limits(), guides::Workers::start(&commands)?);
        std::thread::Builder::new().name("flowrig-engine".into()).spawn(move || {
            // Its end wakes those who may end the process, so the cause is logged first.
            let mut steps = run::Loop::new(scheduler, speculator, bounds, inbox, status_sender, workers);
            if let Err(error) = steps.run(executor) {
                tracing::error!("the engine has stopped: {error}");
            }
        })?;
        Ok(Self { remote: Arc::new(Remote(commands)), status, next_id: AtomicU64::new(0), limits, capacity })
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    pub fn status(&self) -> Result<Status, Stopped> {
        self.status.has_changed().map(|_| *self.status.borrow()).map_err(|_| Stopped)
    }

    /// Ends every generation with [`Stopped`] after the current step.
    pub fn stop(&self) {
        self.remote.send(Command::Stop);
    }

    pub async fn stopped(&self) -> Stopped {
        // Polling keeps each step from waking a thread.
        while self.status().is_ok() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        Stopped
    }

    /// Queues all the requests together, or none. Each gets its own copy of the guide.
    pub fn submit(&self, requests: Vec<Request>, guide: Option<Arc<dyn Guide>>) -> Result<Generation, Refusal> {
        requests.iter().try_for_each(|request| self.limits.check(request))?;
        let first_id = self.next_id.fetch_add(requests.len() as u64, Ordering::Relaxed);
        let (generation, outbox) = Generation::new(Arc::clone(&self.remote), first_id, requests.len());
        self.remote.send(Command::Add { first_id, requests, guide, outbox });
        Ok(generation)
    }
}
