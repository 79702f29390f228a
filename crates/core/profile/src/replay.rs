//! The accounts of a *replay*, which predicts the time of each step on more cores than the machine has.
//!
//! While it is on, the pool runs all tasks on the engine's thread, and reports how long each job would have taken. All
//! other time of a step is serial, so nothing can be left out.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::{Phase, Stopwatch};

static IS_ON: AtomicBool = AtomicBool::new(false);
static LEDGER: Mutex<Ledger> = Mutex::new(Ledger::new());

#[derive(Clone, Copy, Debug, Default)]
pub struct Account {
    /// The time outside jobs.
    pub serial: Duration,
    pub jobs: u32,
    /// The sum of the tasks' times.
    pub tasks: Duration,
    /// The time from the start of each job to the end of its last task, on the imaginary cores.
    pub elapsed: Duration,
}

pub struct ReplayedStep {
    pub rows: usize,
    pub phases: BTreeMap<Phase, Account>,
}

struct Ledger {
    /// This is `None` between steps.
    stopwatch: Option<Stopwatch>,
    open: Vec<Phase>,
    phases: BTreeMap<Phase, Account>,
    since_job: Duration,
    steps: Vec<ReplayedStep>,
}

impl Ledger {
    const fn new() -> Self {
        Self {
            stopwatch: None,
            open: Vec::new(),
            phases: BTreeMap::new(),
            since_job: Duration::ZERO,
            steps: Vec::new(),
        }
    }

    /// Returns the account of the innermost phase. Encoding counts under the product that it prepares.
    fn account(&mut self) -> &mut Account {
        let phase = self.open.iter().rev().find(|&&phase| phase != Phase::Encoding);
        self.phases.entry(phase.copied().unwrap_or(Phase::Step)).or_default()
    }
}

fn ledger() -> MutexGuard<'static, Ledger> {
    LEDGER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Books the time since the last entry as serial, and makes a `change`, whose own time is not counted.
fn book<R>(change: impl FnOnce(&mut Ledger) -> R) -> R {
    let ledger = &mut *ledger();
    let serial = ledger.stopwatch.as_mut().map_or(Duration::ZERO, Stopwatch::lap);
    ledger.account().serial += serial;
    ledger.since_job += serial;
    let result = change(ledger);
    ledger.stopwatch.as_mut().map(Stopwatch::lap);
    result
}

pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

pub fn start() {
    *ledger() = Ledger::new();
    IS_ON.store(true, Relaxed);
}

/// Returns the steps that have ended since [`start`].
pub fn stop() -> Vec<ReplayedStep> {
    IS_ON.store(false, Relaxed);
    std::mem::replace(&mut *ledger(), Ledger::new()).steps
}

pub(crate) fn enter(phase: Phase) {
    book(|ledger| {
        if phase == Phase::Step {
            ledger.phases.clear();
            ledger.stopwatch = Some(Stopwatch::start());
        }
        ledger.open.push(phase);
    });
}

pub(crate) fn leave(rows: usize) {
    book(|ledger| {
        if ledger.open.pop() == Some(Phase::Step) {
            ledger.stopwatch = None;
            let phases = std::mem::take(&mut ledger.phases);
            ledger.steps.extend((rows > 0).then_some(ReplayedStep { rows, phases }));
        }
    });
}

/// Returns the serial time since the last job, and a stopwatch for the tasks, which [`end_job`] takes back.
pub fn begin_job() -> (Duration, Stopwatch) {
    book(|ledger| (std::mem::take(&mut ledger.since_job), ledger.stopwatch.unwrap_or_else(Stopwatch::start)))
}

pub fn end_job(mut stopwatch: Stopwatch, tasks: Duration, elapsed: Duration) {
    let ledger = &mut *ledger();
    let account = ledger.account();
    account.jobs += 1;
    account.tasks += tasks;
    account.elapsed += elapsed;
    if let Some(own) = &mut ledger.stopwatch {
        stopwatch.lap();
        *own = stopwatch;
    }
}
