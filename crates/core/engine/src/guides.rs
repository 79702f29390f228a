//! Guides, such as grammars, and the threads that compute their masks while the forward pass runs. A *generation* is a
//! group of requests that were submitted together, and is identified by its first request's id. Its *debt* is the CPU
//! time that its masks have taken beyond their allowance.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use flowrig_profile::ThreadClock;
use flowrig_scheduler::{Mask, RequestId};

use crate::priority::lower_priority;

const CORES_PER_THREAD: usize = 4;
/// The CPU time that a mask may take without adding to the debt. A mask for a real schema takes about a millisecond,
/// and a few times that for a pattern.
const ALLOWANCE_PER_MASK: Duration = Duration::from_millis(10);
/// A generation whose masks have gone this far beyond their allowance counts as costly.
const MAX_DEBT: Duration = Duration::from_millis(100);
/// Nothing tells the threads that a generation has ended, so its debt is forgotten after this.
const DEBT_LIFETIME: Duration = Duration::from_secs(60);
/// The stack of a mask thread is large, since users' grammars are walked by recursion. Untouched pages take no memory.
const STACK_BYTES: usize = 256 << 20;

/// Says which tokens may come next.
pub trait Guide: Send + Sync {
    /// Returns an independent guide in the same state.
    fn fork(&self) -> Box<dyn Guide>;

    /// Takes in the output since the last call, and returns the mask for the next token.
    fn advance(&mut self, tokens: &[u32]) -> Result<Mask, String>;

    /// Returns whether every further token is allowed. The engine then drops the guide, so that a GPU can run ahead
    /// again.
    fn has_ended(&self) -> bool {
        false
    }
}

pub(crate) enum GuideHandle {
    /// The guide of a whole generation. Forking it takes time, so the mask thread does that.
    Shared(Arc<dyn Guide>),
    Own(Box<dyn Guide>),
}

pub(crate) struct MaskResult {
    pub id: RequestId,
    pub asked_at: Instant,
    /// The guide, the next token's mask, and one more mask for each draft token as far as the guide allows them.
    pub result: Result<(Box<dyn Guide>, Vec<Mask>), String>,
}

struct Task {
    id: RequestId,
    asked_at: Instant,
    guide: GuideHandle,
    tokens: Vec<u32>,
    drafts: Vec<u32>,
}

#[derive(Default)]
struct Backlog {
    /// The tasks of each generation. Generations take turns, so that one with many choices does not hold up the others.
    turns: VecDeque<(u64, VecDeque<Task>)>,
    is_closed: bool,
}

#[derive(Default)]
struct TaskQueue {
    backlog: Mutex<Backlog>,
    has_changed: Condvar,
}

impl TaskQueue {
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

/// Generations with costly masks have threads of their own at a low priority, so that they hold up neither the masks of
/// others nor the forward pass.
pub(crate) struct MaskThreads {
    ordinary: Arc<TaskQueue>,
    costly: Arc<TaskQueue>,
    debts: Arc<Debts>,
}

impl MaskThreads {
    /// Starts the threads, which pass each result to `deliver` and end when that returns false.
    pub fn start(deliver: impl Fn(MaskResult) -> bool + Clone + Send + 'static) -> std::io::Result<Self> {
        let threads = Self { ordinary: Arc::default(), costly: Arc::default(), debts: Arc::default() };
        // There are at least two, so that one slow mask does not hold up the rest.
        for _ in 0..(std::thread::available_parallelism().map_or(1, usize::from) / CORES_PER_THREAD).max(2) {
            for (queue, is_costly) in [(&threads.ordinary, false), (&threads.costly, true)] {
                let queue = Arc::clone(queue);
                let debts = Arc::clone(&threads.debts);
                let deliver = deliver.clone();
                let work = move || {
                    if is_costly {
                        lower_priority();
                    }
                    std::iter::from_fn(|| queue.next()).all(|(generation, task)| {
                        let before = ThreadClock::OWN.read();
                        let masks = 1 + task.drafts.len() as u32;
                        let result = task.run();
                        debts.charge(generation, ThreadClock::OWN.read() - before, masks);
                        deliver(result)
                    })
                };
                std::thread::Builder::new().name("flowrig-masks".into()).stack_size(STACK_BYTES).spawn(work)?;
            }
        }
        Ok(threads)
    }

    /// Asks for the masks that follow `tokens` and each of `drafts`.
    pub fn ask(&self, id: RequestId, generation: u64, guide: GuideHandle, tokens: Vec<u32>, drafts: Vec<u32>) {
        let mut tasks = VecDeque::from([Task { id, asked_at: Instant::now(), guide, tokens, drafts }]);
        let queue = if self.debts.is_too_high(generation) {
            // The generation's other choices may still wait among the ordinary tasks, and move along.
            self.ordinary.backlog().turns.retain_mut(|(other, waiting)| {
                tasks.extend(waiting.drain(..if *other == generation { waiting.len() } else { 0 }));
                !waiting.is_empty()
            });
            &self.costly
        } else {
            &self.ordinary
        };
        let mut backlog = queue.backlog();
        match backlog.turns.iter_mut().rfind(|(other, _)| *other == generation) {
            Some((_, waiting)) => waiting.extend(tasks),
            None => backlog.turns.push_back((generation, tasks)),
        }
        drop(backlog);
        queue.has_changed.notify_one();
    }

    pub fn cancel(&self, id: RequestId) {
        for queue in [&self.ordinary, &self.costly] {
            queue.backlog().turns.retain_mut(|(_, tasks)| {
                tasks.retain(|task| task.id != id);
                !tasks.is_empty()
            });
        }
    }
}

impl Drop for MaskThreads {
    fn drop(&mut self) {
        for queue in [&self.ordinary, &self.costly] {
            queue.backlog().is_closed = true;
            queue.has_changed.notify_all();
        }
    }
}

impl Task {
    fn run(self) -> MaskResult {
        let advance = AssertUnwindSafe(|| {
            let mut guide = match self.guide {
                GuideHandle::Shared(guide) => guide.fork(),
                GuideHandle::Own(guide) => guide,
            };
            let next = guide.advance(&self.tokens)?;
            let masks = look_ahead(&*guide, next, &self.drafts);
            Ok((guide, masks))
        });
        let result = catch_unwind(advance).unwrap_or_else(|_| Err("it ran into an internal error".into()));
        MaskResult { id: self.id, asked_at: self.asked_at, result }
    }
}

/// Returns `next` and the mask after each draft token. It works on a fork, since a rejected draft token must not use up
/// the limits of the guide itself.
fn look_ahead(guide: &dyn Guide, next: Mask, drafts: &[u32]) -> Vec<Mask> {
    let mut masks = vec![next];
    let mut fork = None;
    for &draft in drafts {
        if !masks.last().is_some_and(|mask| mask.allows(draft)) {
            break;
        }
        // If the draft token is sampled, the guide itself meets the same error.
        let Ok(mask) = fork.get_or_insert_with(|| guide.fork()).advance(&[draft]) else { break };
        masks.push(mask);
    }
    masks
}
