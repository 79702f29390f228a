//! Bounds the work of compiling one request's grammar.
//!
//! The work is counted, not timed, so that a grammar is accepted or refused alike on every machine and under any load.
//! An estimate can be too low for an unusual input, such as a very long key, so CPU time is a second limit.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use flowrig_profile::ThreadClock;

/// One unit of cost stands for about 10 ns of CPU time and at most one byte of memory.
const MAX_COST: usize = 100_000_000;
/// A debug build gets more time, because unoptimised code is over ten times slower.
const MAX_CPU_TIME: Duration = Duration::from_millis(if cfg!(debug_assertions) { 20_000 } else { 1300 });
/// The clock is read only once in this many calls, because that takes a system call.
const CALLS_PER_READING: usize = 64;

pub(super) struct Budget<'a> {
    spent: Cell<usize>,
    calls: Cell<usize>,
    clock: ThreadClock,
    deadline: Duration,
    is_cancelled: &'a AtomicBool,
}

impl<'a> Budget<'a> {
    /// Starts a budget for work that is done on the calling thread.
    pub fn new(is_cancelled: &'a AtomicBool) -> Self {
        let clock = ThreadClock::of_this_thread();
        Self { spent: Cell::new(0), calls: Cell::new(0), clock, deadline: clock.read() + MAX_CPU_TIME, is_cancelled }
    }

    /// Adds to the cost. After one failure it always fails, so a caller may leave the error to the next one.
    pub fn spend(&self, cost: usize) -> Result<(), String> {
        self.spent.set(self.spent.get().saturating_add(cost));
        self.calls.set(self.calls.get() + 1);
        if self.calls.get().is_multiple_of(CALLS_PER_READING) && self.clock.read() > self.deadline {
            self.spent.set(usize::MAX);
        }
        if self.spent.get() > MAX_COST {
            Err("it is too complex to compile within the limit on one request's work".into())
        } else if self.is_cancelled.load(Ordering::Relaxed) {
            Err("the client has gone".into())
        } else {
            Ok(())
        }
    }

    pub fn left(&self) -> usize {
        MAX_COST.saturating_sub(self.spent.get())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_is_priced_too_low_ends_at_the_deadline() {
        let is_cancelled = AtomicBool::new(false);
        let budget = Budget { deadline: Duration::ZERO, ..Budget::new(&is_cancelled) };
        assert!((0..CALLS_PER_READING).any(|_| budget.spend(0).is_err()));
        assert_eq!(budget.left(), 0);
    }
}
