//! The worker threads: how they wait for a job, sleep and wake, and how the caller learns that a job has ended.
//!
//! The caller waits for tasks and never for threads. So a worker that the system has descheduled holds nobody up,
//! unless it is in the middle of its tasks.
//!
//! # Memory ordering
//!
//! The caller stores the job's closure and then announces the job. A worker reads the closure only after it has seen
//! that announcement and has claimed a task, so it sees the store and all that the caller wrote before. It then adds
//! the task to its team's count with `Release`. The caller reads the counts with `Acquire` until they cover all tasks,
//! so the tasks' writes, and their reads of the closure, come before whatever the caller does next.
//!
//! A worker says that it sleeps and then looks at the announcement once more, while its waker sees the announcement and
//! then looks for sleepers. All four are `SeqCst`, so one of the two threads notices the other.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use flowrig_profile::Phase;

use super::shares::{Shares, Tasks};
use super::teams::Teams;
use super::{Job, Padded};
use crate::topology::Seat;

/// An idle worker spins this long before it sleeps. That is longer than the gaps inside and between steps, and short
/// enough that an idle server uses no CPU.
pub(super) const SPIN_BEFORE_SLEEP: Duration = Duration::from_millis(1);
const SPINS_BEFORE_YIELD: u32 = 512;
/// Each thread wakes this many others. That is a system call for each, but takes less time than a level of the tree.
const WAKE_FAN_OUT: usize = 8;

/// What every worker reads at the start of a job.
#[derive(Default)]
struct Notice {
    closure: UnsafeCell<Option<&'static Job<'static>>>,
    sleepers: AtomicUsize,
    has_panicked: AtomicBool,
    is_stopping: AtomicBool,
}

// SAFETY: `closure` is written only between jobs, and read only by threads that hold a task of a running job.
unsafe impl Sync for Notice {}

#[derive(Default)]
struct Sleeper {
    is_asleep: AtomicBool,
    thread: OnceLock<Thread>,
}

struct Shared {
    shares: Shares<Notice>,
    /// The tasks that the workers of each team have finished, in all jobs so far.
    finished: Box<[Padded<AtomicU64>]>,
    sleepers: Box<[Sleeper]>,
}

impl Shared {
    /// Runs `first`, which this thread has claimed, and then the rest of its share. Returns how many tasks that were.
    fn run_share(&self, job: Tasks, me: usize, first: Option<usize>) -> u64 {
        let notice = self.shares.notice();
        let mut next = first;
        let mut finished = 0;
        while let Some(task) = next {
            // SAFETY: This thread holds a task, so `Workers::run` has stored the closure and has not returned.
            let closure = unsafe { *notice.closure.get() }.expect("a running job has a closure");
            if catch_unwind(AssertUnwindSafe(|| closure(task))).is_err() {
                notice.has_panicked.store(true, Relaxed);
            }
            finished += 1;
            next = self.shares.take(job, me);
        }
        finished
    }

    /// Wakes the sleepers below `me`. If `me` is late, so are they, and the others steal their tasks.
    fn wake_children(&self, job: Tasks, me: usize) {
        if self.shares.notice().sleepers.load(SeqCst) > 0 {
            let children = self.shares.children(job, me, WAKE_FAN_OUT).map(|child| &self.sleepers[child]);
            let asleep = children.filter(|child| child.is_asleep.load(SeqCst));
            asleep.filter_map(|child| child.thread.get()).for_each(Thread::unpark);
        }
    }

    fn sleep(&self, me: usize, seen: Tasks) {
        let sleepers = &self.shares.notice().sleepers;
        self.sleepers[me].is_asleep.store(true, SeqCst);
        sleepers.fetch_add(1, SeqCst);
        if self.shares.announced() == seen {
            thread::park();
        }
        sleepers.fetch_sub(1, SeqCst);
        self.sleepers[me].is_asleep.store(false, SeqCst);
    }

    /// Waits for a job after `seen` that has tasks for this worker. Returns `None` if the pool stops.
    fn await_job(&self, me: usize, mut seen: Tasks) -> Option<Tasks> {
        let mut idle_since = None;
        loop {
            for _ in 0..SPINS_BEFORE_YIELD {
                let job = self.shares.announced();
                if job != seen && !self.shares.first_share(job, me).is_empty() {
                    return Some(job);
                }
                seen = job;
                std::hint::spin_loop();
            }
            if self.shares.notice().is_stopping.load(Acquire) {
                return None;
            }
            if idle_since.get_or_insert_with(Instant::now).elapsed() < SPIN_BEFORE_SLEEP {
                thread::yield_now();
            } else {
                self.sleep(me, seen);
                idle_since = None;
            }
        }
    }

    fn work_until_stopped(&self, me: usize) {
        self.sleepers[me].thread.get_or_init(thread::current);
        let teams = &self.shares.teams;
        let team_finished = &self.finished[teams.team(me)].0;
        let mut seen = Tasks::default();
        while let Some(job) = self.await_job(me, seen) {
            self.wake_children(job, me);
            let mut first = self.shares.take(job, me);
            while let Some(task) = first.take().or_else(|| self.shares.steal(job, me, teams.victims(me))) {
                // The count goes out before the next search, which the caller then need not wait for.
                team_finished.fetch_add(self.run_share(job, me, Some(task)), Release);
            }
            seen = job;
        }
    }
}

pub(super) struct Workers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    /// The sum of the teams' counts when the last job ended.
    finished: u64,
}

impl Workers {
    /// Starts a worker on each seat but the first, which is the caller's.
    pub fn start(seats: &[Seat]) -> std::io::Result<Self> {
        let teams = Teams::new(seats);
        let shared = Shared {
            finished: (0..teams.count).map(|_| Padded::default()).collect(),
            sleepers: seats.iter().map(|_| Sleeper::default()).collect(),
            shares: Shares::new(teams, Notice::default()),
        };
        let mut workers = Self { shared: Arc::new(shared), threads: Vec::new(), finished: 0 };
        for (me, seat) in seats.iter().cloned().enumerate().skip(1) {
            let shared = Arc::clone(&workers.shared);
            workers.threads.push(thread::Builder::new().name(format!("flowrig-cpu-{me}")).spawn(move || {
                seat.take();
                shared.work_until_stopped(me);
            })?);
        }
        Ok(workers)
    }

    pub fn run(&mut self, count: usize, closure: &Job) {
        let shared = &*self.shared;
        let shares = &shared.shares;
        let notice = shares.notice();
        // SAFETY: No job is running, so nobody reads the cell. The borrow is extended only for threads that hold a task
        // of this job, and this function neither returns nor unwinds until all its tasks have finished.
        unsafe { *notice.closure.get() = Some(std::mem::transmute::<&Job, &'static Job<'static>>(closure)) };
        let job = shares.announce(count);
        shared.wake_children(job, 0);

        // The caller takes its own tasks off what it expects of the workers, so it writes no count.
        let mut expected = self.finished + count as u64 - shared.run_share(job, 0, shares.take(job, 0));
        while let Some(task) = shares.steal(job, 0, shares.teams.victims(0)) {
            expected -= shared.run_share(job, 0, Some(task));
        }
        let _span = Phase::Barrier.span();
        let mut spins = 0;
        while shared.finished.iter().map(|team| team.0.load(Acquire)).sum::<u64>() != expected {
            if spins < SPINS_BEFORE_YIELD {
                spins += 1;
                std::hint::spin_loop();
            } else if let Some(task) = shares.steal(job, 0, 1..shares.threads()) {
                // Only a job that is late gets this search of all shares. It finds what no running thread looks for.
                expected -= shared.run_share(job, 0, Some(task));
            } else {
                thread::yield_now();
            }
        }
        self.finished = expected;
        if notice.has_panicked.load(Relaxed) {
            notice.has_panicked.store(false, Relaxed);
            panic!("a task of the worker pool panicked");
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.shares.notice().is_stopping.store(true, Release);
        self.threads.iter().for_each(|worker| worker.thread().unpark());
        // A worker catches its tasks' panics, so there is nothing to report.
        self.threads.drain(..).for_each(|worker| drop(worker.join()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::Seating;

    #[test]
    fn a_job_ends_although_no_worker_ever_runs() {
        let mut workers = Workers::start(&Seating::anywhere(30).seats).unwrap();
        workers.shared.shares.notice().is_stopping.store(true, Release);
        for worker in workers.threads.drain(..) {
            worker.thread().unpark();
            worker.join().unwrap();
        }
        let sum = AtomicUsize::new(0);
        workers.run(100, &|task| _ = sum.fetch_add(task + 1, Relaxed));
        assert_eq!(sum.into_inner(), 5050);
    }

    #[test]
    fn all_sleepers_with_tasks_are_woken() {
        const THREADS: usize = 20;
        let mut workers = Workers::start(&Seating::anywhere(THREADS).seats).unwrap();
        for count in [THREADS, 11] {
            while workers.shared.shares.notice().sleepers.load(SeqCst) < THREADS - 1 {
                thread::sleep(SPIN_BEFORE_SLEEP);
            }
            // No task ends before all have begun, so each needs a thread of its own.
            let meeting = std::sync::Barrier::new(count);
            workers.run(count, &|_| _ = meeting.wait());
        }
    }
}
