//! The threads that compute masks while the forward pass runs.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, mpsc};
use std::time::{Duration, Instant};

use flowrig_scheduler::{Mask, RequestId};

use crate::Command;
use crate::background::{cpu_time, lower_priority};

const CORES_PER_WORKER: usize = 4;
/// A mask for a real schema takes about a millisecond, and a few times that for a pattern.
const ALLOWANCE_PER_MASK: Duration = Duration::from_millis(10);
const MAX_DEBT: Duration = Duration::from_millis(100);
/// Nothing tells the workers that a generation has ended, so its debt is forgotten after this.
const DEBT_LIFETIME: Duration = Duration::from_secs(60);
/// Grammars come from users, and are walked by recursion. Only the pages that are touched take memory.
const STACK_BYTES: usize = 256 << 20;

/// Says which tokens may come next.
pub trait Guide: Send + Sync {
    /// An independent guide in the same state.
    fn fork(&self) -> Box<dyn Guide>;

    /// Takes in the output since the last call.
    fn advance(&mut self, tokens: &[u32]) -> Result<Mask, String>;

    /// Whether every further token is allowed. The engine then drops the guide, so that a GPU can run ahead again.
    fn has_ended(&self) -> bool {
        false
    }
}

pub(crate) enum Source {
    /// Forked by a worker, since that takes time.
    Shared(Arc<dyn Guide>),
    Own(Box<dyn Guide>),
}

pub(crate) struct Masked {
    pub id: RequestId,
    pub asked_at: Instant,
    /// The next token's mask, and one more for each guess as far as they are allowed.
    pub result: Result<(Box<dyn Guide>, Vec<Mask>), String>,
}

struct Task {
    id: RequestId,
    asked_at: Instant,
    source: Source,
    tokens: Vec<u32>,
    guesses: Vec<u32>,
}

#[derive(Default)]
struct Backlog {
    /// Each generation's tasks, under its first id. They take turns, so that many choices do not hold up others.
    turns: VecDeque<(u64, VecDeque<Task>)>,
    is_closed: bool,
}

#[derive(Default)]
struct Shared {
    backlog: Mutex<Backlog>,
    has_changed: Condvar,
}

impl Shared {
    fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock().expect("nothing panics while it holds the lock")
    }

    /// Waits for a task, and returns it with its generation.
    fn next(&self) -> Option<(u64, Task)> {
        let is_idle = |backlog: &mut Backlog| backlog.turns.is_empty() && !backlog.is_closed;
        let mut backlog = self.has_changed.wait_while(self.backlog(), is_idle).ok()?;
        let (generation, mut tasks) = backlog.turns.pop_front()?;
        let task = tasks.pop_front();
        backlog.turns.extend((!tasks.is_empty()).then_some((generation, tasks)));
        Some((generation, task?))
    }
}

/// How far each generation's masks have gone beyond their allowance of CPU time, and when its last one was computed.
#[derive(Default)]
struct Debts(Mutex<HashMap<u64, (Duration, Instant)>>);

impl Debts {
    fn lock(&self) -> MutexGuard<'_, HashMap<u64, (Duration, Instant)>> {
        self.0.lock().expect("nothing panics while it holds the lock")
    }

    fn charge(&self, generation: u64, spent: Duration, masks: u32) {
        let mut debts = self.lock();
        let old = debts.remove(&generation).map_or(Duration::ZERO, |(debt, _)| debt);
        let debt = (old + spent).saturating_sub(masks * ALLOWANCE_PER_MASK);
        if !debt.is_zero() {
            debts.retain(|_, (_, charged_at)| charged_at.elapsed() < DEBT_LIFETIME);
            debts.insert(generation, (debt, Instant::now()));
        }
    }

    fn is_too_high(&self, generation: u64) -> bool {
        self.lock().get(&generation).is_some_and(|(debt, _)| *debt > MAX_DEBT)
    }
}

/// Generations with costly masks have workers of their own at a low priority, so that they hold up neither the masks of
/// others nor the forward pass.
pub(crate) struct Workers {
    ordinary: Arc<Shared>,
    costly: Arc<Shared>,
    debts: Arc<Debts>,
}

impl Workers {
    pub fn start(engine: &mpsc::Sender<Command>) -> std::io::Result<Self> {
        let workers = Self { ordinary: Arc::default(), costly: Arc::default(), debts: Arc::default() };
        // There are at least two, so that one slow mask does not hold up the rest.
        for _ in 0..(std::thread::available_parallelism().map_or(1, usize::from) / CORES_PER_WORKER).max(2) {
            for (shared, is_costly) in [(&workers.ordinary, false), (&workers.costly, true)] {
                let (shared, debts, engine) = (Arc::clone(shared), Arc::clone(&workers.debts), engine.clone());
                let work = move || {
                    if is_costly {
                        lower_priority();
                    }
                    std::iter::from_fn(|| shared.next()).try_for_each(|(generation, task)| {
                        let (before, masks) = (cpu_time(), 1 + task.guesses.len() as u32);
                        let masked = task.run();
                        debts.charge(generation, cpu_time() - before, masks);
                        engine.send(masked).ok()
                    })
                };
                std::thread::Builder::new().name("flowrig-masks".into()).stack_size(STACK_BYTES).spawn(work)?;
            }
        }
        Ok(workers)
    }

    /// The answer is a [`Command::Masked`].
    pub fn ask(&self, id: RequestId, generation: u64, source: Source, tokens: Vec<u32>, guesses: Vec<u32>) {
        let mut tasks = VecDeque::from([Task { id, asked_at: Instant::now(), source, tokens, guesses }]);
        let shared = if self.debts.is_too_high(generation) {
            // Its other choices may still wait among the ordinary tasks.
            self.ordinary.backlog().turns.retain_mut(|(other, waiting)| {
                tasks.extend(waiting.drain(..if *other == generation { waiting.len() } else { 0 }));
                !waiting.is_empty()
            });
            &self.costly
        } else {
            &self.ordinary
        };
        let mut backlog = shared.backlog();
        match backlog.turns.iter_mut().rfind(|(other, _)| *other == generation) {
            Some((_, waiting)) => waiting.extend(tasks),
            None => backlog.turns.push_back((generation, tasks)),
        }
        drop(backlog);
        shared.has_changed.notify_one();
    }

    pub fn cancel(&self, id: RequestId) {
        for shared in [&self.ordinary, &self.costly] {
            shared.backlog().turns.retain_mut(|(_, tasks)| {
                tasks.retain(|task| task.id != id);
                !tasks.is_empty()
            });
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        for shared in [&self.ordinary, &self.costly] {
            shared.backlog().is_closed = true;
            shared.has_changed.notify_all();
        }
    }
}

impl Task {
    fn run(self) -> Command {
        let advance = AssertUnwindSafe(|| {
            let mut guide = match self.source {
                Source::Shared(guide) => guide.fork(),
                Source::Own(guide) => guide,
            };
            let next = guide.advance(&self.tokens)?;
            let masks = look_ahead(&*guide, next, &self.guesses);
            Ok((guide, masks))
        });
        let result = catch_unwind(advance).unwrap_or_else(|_| Err("it ran into an internal error".into()));
        Command::Masked(Masked { id: self.id, asked_at: self.asked_at, result })
    }
}

/// On a fork, since a wrong guess must not use up the limits of the guide itself.
fn look_ahead(guide: &dyn Guide, next: Mask, guesses: &[u32]) -> Vec<Mask> {
    let (mut masks, mut ahead) = (vec![next], None);
    for &guess in guesses {
        if !masks.last().is_some_and(|mask| mask.allows(guess)) {
            break;
        }
        // If the guess is drawn, the guide itself meets the same error.
        let Ok(mask) = ahead.get_or_insert_with(|| guide.fork()).advance(&[guess]) else { break };
        masks.push(mask);
    }
    masks
}
