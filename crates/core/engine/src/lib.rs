//! Runs the scheduler and an executor in real time. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of policy or wire formats. One thread owns every sequence; all others talk to it through
//! channels, and it never waits for a reader.

mod command;
mod entry;
mod event_loop;
mod generation;
mod guides;
mod priority;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use command::{Command, Remote};
pub use command::{Failure, Report, Stopped};
use event_loop::EventLoop;
pub use event_loop::Status;
use flowrig_scheduler::{Capacity, Config, Executor, Limits, Refusal, Request, Scheduler};
use flowrig_speculation::Speculator;
pub use generation::{Generation, Importer};
pub use guides::Guide;
use guides::MaskThreads;
pub use priority::lower_priority;
use tokio::sync::watch;

/// The handle through which other threads use the engine. The engine's thread ends when this and the last
/// [`Generation`] are dropped.
pub struct Engine {
    remote: Arc<Remote>,
    status: watch::Receiver<Status>,
    next_id: AtomicU64,
    limits: Limits,
    capacity: Capacity,
}

impl Engine {
    /// The engine's thread calls `setup` before its first step.
    pub fn start(
        executor: Box<dyn Executor + Send>,
        config: Config,
        speculator: Option<Speculator>,
        setup: impl FnOnce() + Send + 'static,
    ) -> std::io::Result<Self> {
        let capacity = executor.capacity();
        let step_target = config.step_target(&capacity);
        let scheduler = Scheduler::new(config, capacity.clone());
        let limits = scheduler.limits();
        let (commands, inbox) = mpsc::channel();
        let (status_sender, status) = watch::channel(Status::default());
        let sender = commands.clone();
        let mask_threads = MaskThreads::start(move |masks| sender.send(Command::Masks(masks)).is_ok())?;
        std::thread::Builder::new().name("flowrig-engine".into()).spawn(move || {
            setup();
            // Dropping the loop wakes those who may end the process, so the cause is logged first.
            let mut event_loop = EventLoop::new(scheduler, speculator, step_target, inbox, status_sender, mask_threads);
            if let Err(error) = event_loop.run(executor) {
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

    /// Waits until the engine's thread has ended.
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
