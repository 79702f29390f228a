//! The threads that compute masks while the forward pass runs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;

use flowrig_scheduler::{Mask, RequestId};

use crate::Command;

const CORES_PER_WORKER: usize = 4;
/// Grammars come from users, and are walked by recursion. Only the pages that are touched take memory.
const STACK_BYTES: usize = 256 << 20;

/// Says which tokens may come next.
pub trait Guide: Send + Sync {
    /// An independent guide in the same state.
    fn fork(&self) -> Box<dyn Guide>;

    /// Takes in the output since the last call.
    fn advance(&mut self, tokens: &[u32]) -> Result<Mask, String>;
}

pub(crate) enum Source {
    /// Forked by a worker, since that takes time.
    Shared(Arc<dyn Guide>),
    Own(Box<dyn Guide>),
}

pub(crate) struct Masked {
    pub id: RequestId,
    pub asked_at: Instant,
    pub result: Result<(Box<dyn Guide>, Mask), String>,
}

struct Task {
    id: RequestId,
    asked_at: Instant,
    source: Source,
    tokens: Vec<u32>,
}

pub(crate) struct Workers(mpsc::Sender<Task>);

impl Workers {
    pub fn start(engine: &mpsc::Sender<Command>) -> std::io::Result<Self> {
        let (sender, tasks) = mpsc::channel::<Task>();
        let tasks = Arc::new(Mutex::new(tasks));
        // At least two, so that one slow grammar does not hold up the rest.
        for _ in 0..(std::thread::available_parallelism().map_or(1, usize::from) / CORES_PER_WORKER).max(2) {
            let (tasks, engine) = (Arc::clone(&tasks), engine.clone());
            let next = move || tasks.lock().ok()?.recv().ok();
            let work = move || std::iter::from_fn(next).try_for_each(|task| engine.send(task.run()).ok());
            std::thread::Builder::new().name("flowrig-masks".into()).stack_size(STACK_BYTES).spawn(work)?;
        }
        Ok(Self(sender))
    }

    /// The answer is a [`Command::Masked`].
    pub fn ask(&self, id: RequestId, source: Source, tokens: Vec<u32>) {
        self.0.send(Task { id, asked_at: Instant::now(), source, tokens }).expect("workers outlive the engine's loop");
    }
}

impl Task {
    fn run(self) -> Command {
        let advance = AssertUnwindSafe(|| {
            let mut guide = match self.source {
                Source::Shared(guide) => guide.fork(),
                Source::Own(guide) => guide,
            };
            guide.advance(&self.tokens).map(|mask| (guide, mask))
        });
        let result = catch_unwind(advance).unwrap_or_else(|_| Err("it ran into an internal error".into()));
        Command::Masked(Masked { id: self.id, asked_at: self.asked_at, result })
    }
}
