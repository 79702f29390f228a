//! Records steps for a *replay*, which predicts their time on more cores than the machine has.
//!
//! While this is on, the pool reports the time of each task. All other time of a step is serial, so nothing can be left
//! out.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Phase, Stopwatch};

static IS_ON: AtomicBool = AtomicBool::new(false);
static RECORDER: Mutex<Recorder> = Mutex::new(Recorder::new());

/// Some serial work, and the job that follows it, if any. Times are in nanoseconds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stretch {
    pub phase: Phase,
    pub serial: u32,
    pub tasks: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecordedStep {
    pub rows: usize,
    pub stretches: Vec<Stretch>,
}

struct Recorder {
    /// This is `None` between steps and during jobs.
    stopwatch: Option<Stopwatch>,
    open: Vec<Phase>,
    stretches: Vec<Stretch>,
    steps: Vec<RecordedStep>,
}

impl Recorder {
    const fn new() -> Self {
        Self { stopwatch: None, open: Vec::new(), stretches: Vec::new(), steps: Vec::new() }
    }
}

fn recorder() -> MutexGuard<'static, Recorder> {
    RECORDER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Books the time since the last entry as serial, and makes a `change`, whose own time is not counted.
fn book<R>(change: impl FnOnce(&mut Recorder) -> R) -> R {
    let recorder = &mut *recorder();
    if let Some(serial) = recorder.stopwatch.as_mut().map(Stopwatch::lap) {
        // Encoding counts under the product that it prepares, and the rest of the engine's loop as scheduling.
        let phase = recorder.open.iter().rev().copied().find(|phase| ![Phase::Encoding, Phase::Step].contains(phase));
        let phase = phase.unwrap_or(Phase::Scheduling);
        match recorder.stretches.last_mut() {
            Some(last) if last.phase == phase && last.tasks.is_empty() => {
                last.serial = last.serial.saturating_add(serial);
            }
            _ => recorder.stretches.push(Stretch { phase, serial, tasks: Vec::new() }),
        }
    }
    let result = change(recorder);
    recorder.stopwatch.as_mut().map(Stopwatch::lap);
    result
}

pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

pub fn start() {
    *recorder() = Recorder::new();
    IS_ON.store(true, Relaxed);
}

/// Returns the steps that have ended since [`start`].
pub fn stop() -> Vec<RecordedStep> {
    IS_ON.store(false, Relaxed);
    std::mem::replace(&mut *recorder(), Recorder::new()).steps
}

pub(crate) fn enter(phase: Phase) {
    book(|recorder| {
        if phase == Phase::Step {
            recorder.stopwatch = Some(Stopwatch::start());
        }
        recorder.open.push(phase);
    });
}

pub(crate) fn leave(rows: usize) {
    book(|recorder| {
        if recorder.open.pop() == Some(Phase::Step) {
            recorder.stopwatch = None;
            let stretches = std::mem::take(&mut recorder.stretches);
            recorder.steps.extend((rows > 0).then_some(RecordedStep { rows, stretches }));
        }
    });
}

/// `run` runs a job, and returns the times of its tasks.
pub fn record_job(run: impl FnOnce() -> Vec<u32>) {
    let stopwatch = book(|recorder| recorder.stopwatch.take());
    let tasks = run();
    book(|recorder| {
        if let Some(last) = recorder.stretches.last_mut() {
            last.tasks = tasks;
        }
        recorder.stopwatch = stopwatch;
    });
}
