//! Runs a job on two threads and times its tasks, for a replay on more cores than the machine has.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use flowrig_profile::{Stopwatch, replay};

use super::Job;
use super::shares::even_share;
use super::workers::Workers;

/// The caller runs only its own share, so that its caches hold what they would on a machine with `threads` cores. That
/// decides how long the serial parts take. One worker runs all other shares.
pub(super) fn run(workers: &mut Workers, threads: usize, count: usize, closure: &Job) {
    replay::record_job(|| {
        let nanoseconds = Vec::from_iter((0..count).map(|_| AtomicU32::new(0)));
        let has_helper = AtomicBool::new(false);
        workers.run(2, &|half| {
            has_helper.fetch_or(half == 1, Relaxed);
            while !has_helper.load(Relaxed) {
                std::thread::yield_now();
            }
            let shares = if half == 0 { 0..1 } else { 1..threads };
            let mut stopwatch = Stopwatch::start();
            // A task may prefetch for the next. Shares run last to first, so that each starts cold, as on its own core.
            for task in shares.rev().flat_map(|thread| even_share(count, threads, thread)) {
                closure(task);
                nanoseconds[task].store(stopwatch.lap(), Relaxed);
            }
        });
        nanoseconds.into_iter().map(AtomicU32::into_inner).collect()
    });
}
