//! A timeline of where the engine's time goes. Internal to flowrig: nothing here is a stable API.
//!
//! Only the engine's thread starts timers, so their records nest. Unlike the spans of `tracing`, they are cheap enough
//! to put around work of a few microseconds.

mod clock;
pub mod replay;
mod stopwatch;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

pub use clock::ThreadClock;
pub use stopwatch::Stopwatch;

static IS_RECORDING: AtomicBool = AtomicBool::new(false);
static RECORDS: Mutex<Vec<Record>> = Mutex::new(Vec::new());

/// A kind of work that `flowrig bench` reports the time of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// One whole turn of the engine's loop.
    Step,
    Scheduling,
    Drafting,
    Embedding,
    Qkv,
    CacheWrite,
    Attention,
    AttentionOutput,
    FeedForward,
    Logits,
    Sampling,
    Encoding,
    Barrier,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Step => "step",
            Self::Scheduling => "scheduling",
            Self::Drafting => "guessing tokens",
            Self::Embedding => "embedding",
            Self::Qkv => "QKV product",
            Self::CacheWrite => "RoPE and KV write",
            Self::Attention => "attention",
            Self::AttentionOutput => "attention output product",
            Self::FeedForward => "feed-forward products",
            Self::Logits => "logits product",
            Self::Sampling => "sampling",
            Self::Encoding => "norms and quantizing",
            Self::Barrier => "waiting for threads",
        }
    }

    /// Starts a timer for this phase, which runs until it is dropped.
    pub fn span(self) -> Timer {
        let is_replayed = replay::is_on();
        if is_replayed {
            replay::enter(self);
        }
        Timer { phase: self, is_replayed, start: IS_RECORDING.load(Relaxed).then(Instant::now), rows: 0 }
    }

    pub fn time<R>(self, work: impl FnOnce() -> R) -> R {
        let _timer = self.span();
        work()
    }
}

#[must_use]
pub struct Timer {
    phase: Phase,
    is_replayed: bool,
    start: Option<Instant>,
    /// The number of rows, if the phase is a step.
    pub rows: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub phase: Phase,
    pub start: Instant,
    pub end: Instant,
    pub rows: usize,
}

impl Drop for Timer {
    fn drop(&mut self) {
        if self.is_replayed {
            replay::leave(self.rows);
        }
        if let Self { phase, start: Some(start), rows, .. } = *self {
            records().push(Record { phase, start, end: Instant::now(), rows });
        }
    }
}

fn records() -> MutexGuard<'static, Vec<Record>> {
    RECORDS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts recording, and drops any earlier records.
pub fn start() {
    records().clear();
    IS_RECORDING.store(true, Relaxed);
}

/// Stops recording, and returns the records since [`start`] in the order of their ends.
pub fn stop() -> Vec<Record> {
    IS_RECORDING.store(false, Relaxed);
    std::mem::take(&mut records())
}
