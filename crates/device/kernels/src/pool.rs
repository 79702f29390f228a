//! A persistent work-stealing thread pool. It runs one *job* at a time, whose *tasks* are the indices below a count.
//!
//! Each thread starts on its own contiguous share of the indices, so that it streams through memory, and steals half
//! of another's remainder when it runs out. A worker that the system has descheduled between jobs holds nobody up.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use flowrig_profile::Phase;

use crate::memory::SharedSlice;
use crate::topology::{self, Core};

/// An idle worker spins this long before it sleeps. That is longer than the gaps inside and between steps, and short
/// enough that an idle server uses no CPU.
const SPIN_BEFORE_SLEEP: Duration = Duration::from_millis(1);
const SPINS_BEFORE_YIELD: u32 = 512;
/// This many rows are enough work that taking a task costs little in comparison.
const MAX_ROWS_PER_TASK: usize = 4;

// `Shared::state` packs a job counter (the epoch), whether the job admits workers, and how many are inside it.
const EPOCH_SHIFT: u32 = 32;
const OPEN: u64 = 1 << 31;
const INSIDE: u64 = OPEN - 1;

type Job<'a> = dyn Fn(usize) + Sync + 'a;

/// Keeps a value off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// The indices that one thread has yet to run: the start in the low half, the end in the high half.
#[derive(Default)]
struct Share(AtomicU64);

impl Share {
    fn set(&self, start: u64, end: u64) {
        self.0.store(end << 32 | start, Relaxed);
    }

    fn bounds(packed: u64) -> (u64, u64) {
        (packed & u64::from(u32::MAX), packed >> 32)
    }

    fn take_first(&self) -> Option<usize> {
        let advance = |packed| {
            let (start, end) = Self::bounds(packed);
            (start < end).then_some(packed + 1)
        };
        self.0.fetch_update(Relaxed, Relaxed, advance).ok().map(|packed| Self::bounds(packed).0 as usize)
    }

    fn take_back_half(&self) -> Option<(u64, u64)> {
        let shorten = |packed| {
            let (start, end) = Self::bounds(packed);
            (start < end).then_some(start.midpoint(end) << 32 | start)
        };
        let (start, end) = Self::bounds(self.0.fetch_update(Relaxed, Relaxed, shorten).ok()?);
        Some((start.midpoint(end), end))
    }
}

struct Shared {
    state: Padded<AtomicU64>,
    job: UnsafeCell<Option<&'static Job<'static>>>,
    shares: Box<[Padded<Share>]>,
    asleep: Box<[AtomicBool]>,
    panicked: AtomicBool,
    stopping: AtomicBool,
}

// SAFETY: `job` is written only while the state is closed with no worker inside, and read only by workers inside.
unsafe impl Sync for Shared {}

impl Shared {
    fn run_shares(&self, me: usize, job: &Job) {
        let (mine, threads) = (&self.shares[me].0, self.shares.len());
        let work = AssertUnwindSafe(|| {
            loop {
                while let Some(index) = mine.take_first() {
                    job(index);
                }
                match (1..threads).find_map(|step| self.shares[(me + step) % threads].0.take_back_half()) {
                    Some((start, end)) => mine.set(start, end),
                    None => return,
                }
            }
        });
        if catch_unwind(work).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }

    /// Waits for a job whose epoch is not `finished`, enters it and returns its epoch, or `None` if the pool stops.
    fn enter(&self, me: usize, finished: u64) -> Option<u64> {
        let is_new = |state: u64| state & OPEN != 0 && state >> EPOCH_SHIFT != finished;
        let mut idle_since = None;
        loop {
            for _ in 0..SPINS_BEFORE_YIELD {
                if let Ok(state) = self.state.0.fetch_update(Acquire, Relaxed, |s| is_new(s).then_some(s + 1)) {
                    return Some(state >> EPOCH_SHIFT);
                }
                std::hint::spin_loop();
            }
            if self.stopping.load(Acquire) {
                return None;
            }
            if idle_since.get_or_insert_with(Instant::now).elapsed() < SPIN_BEFORE_SLEEP {
                thread::yield_now();
                continue;
            }
            self.asleep[me].store(true, SeqCst);
            if !is_new(self.state.0.load(SeqCst)) {
                thread::park();
            }
            self.asleep[me].store(false, Relaxed);
            idle_since = None;
        }
    }

    fn work_until_stopped(&self, me: usize) {
        let mut finished = 0;
        while let Some(epoch) = self.enter(me, finished) {
            // SAFETY: This thread is inside the job, so `Pool::run` has stored it and has not returned.
            if let Some(job) = unsafe { *self.job.get() } {
                self.run_shares(me, job);
            }
            finished = epoch;
            self.state.0.fetch_sub(1, Release);
        }
    }
}

struct Workers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

/// A handle on the worker threads. Its clones take turns on the same workers.
#[derive(Clone)]
pub(crate) struct Pool {
    workers: Arc<Mutex<Workers>>,
    threads: usize,
    nodes: Vec<usize>,
}

impl Pool {
    /// Starts the workers. If `threads` equals the number of `cores`, each is pinned to one, and the first core is left
    /// to the caller. Otherwise other processes probably share the cores, and only the system knows which are free.
    pub fn new(threads: usize, cores: &[Core]) -> std::io::Result<Self> {
        assert!(threads > 0);
        let shared = Arc::new(Shared {
            state: Padded::default(),
            job: UnsafeCell::new(None),
            shares: (0..threads).map(|_| Padded::default()).collect(),
            asleep: (0..threads).map(|_| AtomicBool::new(false)).collect(),
            panicked: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        });
        let cores = if cores.len() == threads { cores } else { &[] };
        let mut workers = Workers { shared, threads: Vec::new() };
        for me in 1..threads {
            let (shared, core) = (Arc::clone(&workers.shared), cores.get(me).cloned());
            workers.threads.push(thread::Builder::new().name(format!("flowrig-cpu-{me}")).spawn(move || {
                core.inspect(|core| topology::pin(&core.cpus));
                shared.work_until_stopped(me);
            })?);
        }
        let nodes = cores.chunk_by(|a, b| a.node == b.node).map(|cores| cores[0].node).collect();
        Ok(Self { workers: Arc::new(workers.into()), threads, nodes })
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Returns the NUMA nodes in the order of the threads' shares, or none if the threads are not pinned.
    pub fn nodes(&self) -> &[usize] {
        &self.nodes
    }

    /// Calls `job` exactly once for each index below `count`, and returns when all calls have.
    pub fn run(&mut self, count: usize, job: &Job) {
        if count <= 1 || self.threads == 1 {
            return (0..count).for_each(job);
        }
        let workers = self.workers.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = &*workers.shared;
        let (count, threads) = (u64::from(u32::try_from(count).expect("a job has under 2^32 tasks")), self.threads());
        for (index, share) in (0..).zip(&shared.shares) {
            share.0.set(count * index / threads as u64, count * (index + 1) / threads as u64);
        }
        // SAFETY: The last job is closed and empty, so nobody reads the cell. The borrow is extended only for workers
        // inside this job, and this function neither returns nor unwinds until they have left.
        unsafe { *shared.job.get() = Some(std::mem::transmute::<&Job, &'static Job<'static>>(job)) };
        shared.state.0.fetch_add(1 << EPOCH_SHIFT | OPEN, SeqCst);
        for (worker, asleep) in workers.threads.iter().zip(&shared.asleep[1..]) {
            if asleep.load(SeqCst) {
                worker.thread().unpark();
            }
        }

        shared.run_shares(0, job);

        shared.state.0.fetch_and(!OPEN, AcqRel);
        let (mut spins, _span) = (0, Phase::Barrier.span());
        while shared.state.0.load(Acquire) & INSIDE != 0 {
            if spins < SPINS_BEFORE_YIELD {
                spins += 1;
                std::hint::spin_loop();
            } else {
                thread::yield_now();
            }
        }
        if shared.panicked.load(Relaxed) {
            shared.panicked.store(false, Relaxed);
            panic!("a task of the worker pool panicked");
        }
    }

    /// Splits `rows` into short ranges, and calls `job` once on each.
    pub fn run_rows(&mut self, rows: Range<usize>, job: &(dyn Fn(Range<usize>) + Sync)) {
        let len = (rows.len() / self.threads).clamp(1, MAX_ROWS_PER_TASK);
        self.run(rows.len().div_ceil(len), &|task| {
            job(rows.start + task * len..rows.end.min(rows.start + (task + 1) * len))
        });
    }

    pub fn for_each<T: Send>(&mut self, items: &mut [T], work: impl Fn(usize, &mut T) + Sync) {
        let (count, items) = (items.len(), SharedSlice::new(items));
        // SAFETY: Each index is run once, so no item is borrowed twice.
        self.run(count, &|index| work(index, unsafe { &mut items.part(index, 1)[0] }));
    }

    /// Like [`Self::for_each`], but returns one of the errors, if there are any. All items are still visited.
    pub fn try_for_each<T: Send>(
        &mut self,
        items: &mut [T],
        work: impl Fn(usize, &mut T) -> std::io::Result<()> + Sync,
    ) -> std::io::Result<()> {
        let failure = OnceLock::new();
        self.for_each(items, |index, item| _ = work(index, item).map_err(|error| failure.set(error)));
        failure.into_inner().map_or(Ok(()), Err)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Release);
        for worker in self.threads.drain(..) {
            worker.thread().unpark();
            // A worker catches its tasks' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_index_runs_once_also_after_the_workers_slept() {
        for threads in [1, 2, 5] {
            let mut pool = Pool::new(threads, &[]).unwrap();
            for round in 0..2000 {
                let mut visits = vec![0; round % 67];
                pool.for_each(&mut visits, |index, visit| *visit += index + 1);
                assert!(visits.iter().enumerate().all(|(index, &visit)| visit == index + 1));
                if round % 500 == 0 {
                    thread::sleep(3 * SPIN_BEFORE_SLEEP);
                }
            }
        }
    }

    #[test]
    fn a_panicking_task_reaches_the_caller_and_the_pool_lives_on() {
        let mut pool = Pool::new(3, &[]).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(64, &|index| assert_ne!(index, 60)))).is_err());
        let mut visits = [0; 64];
        pool.for_each(&mut visits, |_, visit| *visit += 1);
        assert_eq!(visits, [1; 64]);
    }
}
