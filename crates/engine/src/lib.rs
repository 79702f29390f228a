//! Runs the scheduler and an executor in real time. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of policy or wire formats. One thread owns every sequence; all others talk to it through
//! channels, and it never waits for a reader.

mod run;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use flowrig_scheduler::{Config, Event, Executor, Limits, Load, Refusal, Request, RequestId, Scheduler};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;

enum Command {
    /// The requests take consecutive ids.
    Add {
        first_id: u64,
        requests: Vec<Request>,
        events: UnboundedSender<(usize, Event)>,
    },
    Cancel(RequestId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("The engine has stopped. The server's log gives the cause.")]
pub struct Stopped;

/// The engine's thread ends when the last of these, and the last [`Generation`], is dropped.
#[derive(Clone)]
pub struct Engine {
    commands: mpsc::Sender<Command>,
    load: watch::Receiver<Load>,
    next_id: Arc<AtomicU64>,
    limits: Limits,
}

impl Engine {
    pub fn start(executor: impl Executor + Send + 'static, config: Config) -> std::io::Result<Self> {
        let scheduler = Scheduler::new(config, executor.capacity());
        let ((commands, inbox), (load_sender, load)) = (mpsc::channel(), watch::channel(Load::default()));
        let limits = scheduler.limits();
        std::thread::Builder::new().name("flowrig-engine".into()).spawn(move || {
            if let Err(error) = run::Loop::new(scheduler, inbox, load_sender).run(executor) {
                tracing::error!("the engine has stopped: {error}");
            }
        })?;
        Ok(Self { commands, load, next_id: Arc::default(), limits })
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn load(&self) -> Result<Load, Stopped> {
        self.load.has_changed().map(|_| *self.load.borrow()).map_err(|_| Stopped)
    }

    /// Resolves when the engine has failed.
    pub async fn stopped(&self) -> Stopped {
        // Polling keeps each step from waking a thread.
        while self.load().is_ok() {
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
        Stopped
    }

    /// Queues all the requests together, or none.
    pub fn submit(&self, requests: Vec<Request>) -> Result<Generation, Refusal> {
        requests.iter().try_for_each(|request| self.limits.check(request))?;
        let first_id = self.next_id.fetch_add(requests.len() as u64, Ordering::Relaxed);
        let (sender, events) = unbounded_channel();
        let is_open = vec![true; requests.len()];
        // If the engine has stopped, this drops the sender, which the generation reports.
        self.commands.send(Command::Add { first_id, requests, events: sender }).ok();
        Ok(Generation { commands: self.commands.clone(), events, first_id, open: is_open.len(), is_open })
    }
}

/// The events of some requests, which are cancelled when this is dropped.
pub struct Generation {
    commands: mpsc::Sender<Command>,
    events: UnboundedReceiver<(usize, Event)>,
    first_id: u64,
    is_open: Vec<bool>,
    open: usize,
}

impl Generation {
    /// The next event, with its request's index. `None` when every request has ended or been cancelled.
    pub async fn next(&mut self) -> Result<Option<(usize, Event)>, Stopped> {
        while self.open > 0 {
            let (index, event) = self.events.recv().await.ok_or(Stopped)?;
            if self.is_open[index] {
                if event.finish().is_some() {
                    self.close(index);
                }
                return Ok(Some((index, event)));
            }
        }
        Ok(None)
    }

    /// No further event of this request is returned.
    pub fn cancel(&mut self, index: usize) {
        if self.is_open[index] {
            self.close(index);
            self.commands.send(Command::Cancel(RequestId(self.first_id + index as u64))).ok();
        }
    }

    fn close(&mut self, index: usize) {
        self.is_open[index] = false;
        self.open -= 1;
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        (0..self.is_open.len()).for_each(|index| self.cancel(index));
    }
}
