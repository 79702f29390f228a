//! A persistent work-stealing thread pool. It runs one *job* at a time, whose *tasks* are the indices below a count.
//!
//! Each thread starts on its own contiguous share of the indices, so that it streams through memory, and steals half
//! of a neighbour's remainder when it runs out.

mod playback;
mod recording;
mod shares;
mod teams;
mod workers;

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

pub use playback::Playback;
use shares::MAX_TASKS;
use workers::Workers;

use crate::memory::SharedSlice;
use crate::topology::Seating;

/// This many rows are enough work that taking a task costs little in comparison.
const MAX_ROWS_PER_TASK: usize = 4;

type Job<'a> = dyn Fn(usize) + Sync + 'a;

/// Keeps a value off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// A handle on the worker threads. Its clones take turns on the same workers.
#[derive(Clone)]
pub(crate) struct Pool {
    workers: Arc<Mutex<Workers>>,
    threads: usize,
    nodes: Vec<usize>,
}

impl Pool {
    /// Starts a worker on each seat but the first, which is left to the caller.
    pub fn new(Seating { seats, nodes }: Seating) -> std::io::Result<Self> {
        assert!(!seats.is_empty());
        Ok(Self { workers: Arc::new(Workers::start(&seats)?.into()), threads: seats.len(), nodes })
    }

    /// Returns a handle that runs all tasks on the calling thread, which a task of another job may therefore use.
    pub fn alone(&self) -> Self {
        Self { threads: 1, ..self.clone() }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Returns the NUMA nodes in the order of the threads' shares, or none if the threads do not keep to nodes.
    pub fn nodes(&self) -> &[usize] {
        &self.nodes
    }

    /// Calls `job` exactly once for each index below `count`, and returns when all calls have.
    pub fn run(&mut self, count: usize, job: &Job) {
        if count <= 1 || self.threads == 1 {
            return (0..count).for_each(job);
        }
        if count > MAX_TASKS {
            let len = count.div_ceil(MAX_TASKS);
            return self.run(count.div_ceil(len), &|task| (task * len..count.min((task + 1) * len)).for_each(job));
        }
        let workers = &mut *self.workers.lock().unwrap_or_else(PoisonError::into_inner);
        match flowrig_profile::replay::is_on() {
            true => recording::run(workers, self.threads, count, job),
            false => workers.run(count, job),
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

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::thread;

    use super::*;

    #[test]
    fn every_index_runs_once_also_after_the_workers_slept() {
        for (threads, rounds) in [(1, 70), (2, 2000), (5, 1000), (67, 400)] {
            let mut pool = Pool::new(Seating::anywhere(threads)).unwrap();
            for round in 0..rounds {
                let mut visits = vec![0; if round == 9 { 2 * MAX_TASKS + 5 } else { round * 7 % 211 }];
                pool.for_each(&mut visits, |index, visit| {
                    // Giving up the core lets the other threads run at any point of a job, also on few cores.
                    if index % 499 == round % 97 {
                        thread::yield_now();
                    }
                    *visit += index + 1;
                });
                assert!(visits.iter().enumerate().all(|(index, &visit)| visit == index + 1));
                if round % 300 == 0 {
                    thread::sleep(3 * workers::SPIN_BEFORE_SLEEP);
                }
            }
        }
    }

    #[test]
    fn a_panicking_task_reaches_the_caller_and_the_pool_lives_on() {
        let mut pool = Pool::new(Seating::anywhere(3)).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(64, &|index| assert_ne!(index, 60)))).is_err());
        let mut visits = [0; 64];
        pool.for_each(&mut visits, |_, visit| *visit += 1);
        assert_eq!(visits, [1; 64]);
    }
}
