//! Bounds the work of compiling one request's grammar.
//!
//! The work is counted and not timed, so that a grammar is accepted or refused alike on every machine and under any load.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

/// A step stands for about 10 ns of CPU time and at most one byte of memory.
const MAX_STEPS: usize = 100_000_000;

pub(super) struct Budget<'a> {
    spent: Cell<usize>,
    is_cancelled: &'a AtomicBool,
}

impl<'a> Budget<'a> {
    pub fn new(is_cancelled: &'a AtomicBool) -> Self {
        Self { spent: Cell::new(0), is_cancelled }
    }

    /// Once this has failed it always fails, so a caller that cannot return the error may leave it to the next one.
    pub fn spend(&self, steps: usize) -> Result<(), String> {
        self.spent.set(self.spent.get().saturating_add(steps));
        if self.spent.get() > MAX_STEPS {
            Err("it is too complex to compile within the limit on one request's work".into())
        } else if self.is_cancelled.load(Ordering::Relaxed) {
            Err("the client has gone".into())
        } else {
            Ok(())
        }
    }

    pub fn left(&self) -> usize {
        MAX_STEPS.saturating_sub(self.spent.get())
    }
}
