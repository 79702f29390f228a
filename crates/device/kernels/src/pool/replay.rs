//! Predicts how long a job would take on cores that this machine need not have.
//!
//! The caller runs and times all tasks by itself. Imaginary threads then take and steal those times through the same
//! [`Shares`] as real ones would.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use flowrig_profile::replay;

use super::Job;
use super::shares::{Shares, Tasks};
use super::teams::Teams;
use super::workers::SPIN_BEFORE_SLEEP;
use crate::topology::Seat;

/// A theft moves a few cache lines between distant cores.
const STEAL_TIME: Duration = Duration::from_nanos(300);
/// A sleeper is two levels down the tree, and each level takes several system calls and a core's way out of idling.
const WAKE_TIME: Duration = Duration::from_micros(150);

pub(super) struct Replay {
    shares: Shares<()>,
    task_times: Vec<Duration>,
    /// The imaginary machine's clock, and when each of its threads last looked for work.
    now: Duration,
    idle_since: Vec<Duration>,
}

impl Replay {
    pub fn new(seats: &[Seat]) -> Self {
        Self {
            shares: Shares::new(Teams::new(seats), ()),
            task_times: Vec::new(),
            now: Duration::ZERO,
            idle_since: vec![Duration::ZERO; seats.len()],
        }
    }

    pub fn run(&mut self, count: usize, closure: &Job) {
        let (serial, mut stopwatch) = replay::begin_job();
        let job = self.shares.announce(count);
        self.task_times.resize(count, Duration::ZERO);
        stopwatch.lap();
        // A task may prefetch for the next. The shares run last to first, so that each starts cold, as on its own core.
        for task in (0..self.shares.threads()).rev().flat_map(|thread| self.shares.first_share(job, thread)) {
            closure(task);
            self.task_times[task] = stopwatch.lap();
        }
        self.now += serial;
        let elapsed = self.play(job);
        replay::end_job(stopwatch, self.task_times.iter().sum(), elapsed);
    }

    /// Returns the time from the start of the job until its last task ends.
    fn play(&mut self, job: Tasks) -> Duration {
        let Self { shares, task_times, now, idle_since } = self;
        let start = *now;
        let arrival = |thread: usize| match thread > 0 && start > idle_since[thread] + SPIN_BEFORE_SLEEP {
            true => start + WAKE_TIME,
            false => start.max(idle_since[thread]),
        };
        let taking_part = (0..shares.threads()).filter(|&thread| !shares.first_share(job, thread).is_empty());
        let mut free = BinaryHeap::from_iter(taking_part.map(|thread| Reverse((arrival(thread), thread))));
        while let Some(Reverse((time, me))) = free.pop() {
            let own = shares.take(job, me).map(|task| task_times[task]);
            let stolen = || shares.steal(job, me, shares.teams.victims(me)).map(|task| STEAL_TIME + task_times[task]);
            match own.or_else(stolen) {
                Some(duration) => {
                    *now = (time + duration).max(*now);
                    free.push(Reverse((time + duration, me)));
                }
                None => idle_since[me] = time,
            }
        }
        *now - start
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::Seating;

    #[test]
    fn a_job_takes_as_long_as_its_busiest_thread() {
        let micros = Duration::from_micros;
        let mut replay = Replay::new(&Seating::anywhere(64).seats);
        let mut play = |pause: u64, times: &[u64]| {
            replay.now += micros(pause);
            replay.task_times = times.iter().copied().map(micros).collect();
            replay.play(replay.shares.announce(times.len()))
        };
        assert_eq!(play(0, &[10; 128]), micros(20));
        assert_eq!(play(0, &[10; 8]), micros(10));
        // The first thread's second task is stolen while its first one runs.
        assert_eq!(play(0, &[&[30, 30][..], &[1; 126]].concat()), micros(32) + STEAL_TIME);
        assert_eq!(play(2000, &[500; 64]), micros(500) + WAKE_TIME);
    }
}
