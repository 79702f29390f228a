//! A timeline of where the engine's time goes. Internal to flowrig: nothing here is a stable API.
//!
//! Only the engine's thread opens spans, so they nest. Unlike those of `tracing`, they are cheap enough to record
//! around operations of a few microseconds.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

static IS_RECORDING: AtomicBool = AtomicBool::new(false);
static RECORDS: Mutex<Vec<Record>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// All of one turn of the engine's loop.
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

    /// Lasts until it is dropped.
    pub fn span(self) -> Span {
        Span { phase: self, start: IS_RECORDING.load(Relaxed).then(Instant::now), rows: 0 }
    }

    pub fn time<R>(self, work: impl FnOnce() -> R) -> R {
        let _span = self.span();
        work()
    }
}

#[must_use]
pub struct Span {
    phase: Phase,
    start: Option<Instant>,
    /// Of a step.
    pub rows: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub phase: Phase,
    pub start: Instant,
    pub end: Instant,
    pub rows: usize,
}

impl Drop for Span {
    fn drop(&mut self) {
        if let Self { phase, start: Some(start), rows } = *self {
            records().push(Record { phase, start, end: Instant::now(), rows });
        }
    }
}

fn records() -> MutexGuard<'static, Vec<Record>> {
    RECORDS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn start() {
    records().clear();
    IS_RECORDING.store(true, Relaxed);
}

/// The spans since [`start`], in the order of their ends.
pub fn stop() -> Vec<Record> {
    IS_RECORDING.store(false, Relaxed);
    std::mem::take(&mut records())
}
