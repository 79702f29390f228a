//! Decides which thread runs which task. The workers and the replay both follow this code.
//!
//! A job is announced in one word, which the workers only read. Each thread's *share*, the tasks that it has yet to
//! run, is a word in a cache line of its own. Nobody fills the shares when a job starts: a share is stamped with the
//! *epoch* of the job that last changed it, and an older stamp stands for the thread's even part of the current job.
//!
//! # Memory ordering
//!
//! Everything rests on one fact: **a claim succeeds only while its job is running**, however late the thread is.
//!
//! - If the share has the job's stamp and is not empty, it holds tasks that have not run, so the job has not ended.
//! - If it has another stamp, the thread reads the announcement again. Shares are written with `Release` and read with
//!   `Acquire`, and whoever stamped a share had seen its job announced. So a newer stamp would reveal a newer
//!   announcement, and the thread gives up. Otherwise the stamp is older. The exchange then succeeds only if nobody
//!   has touched the share since, so its tasks have not run.
//!
//! Stamps are reused after 2^32 jobs, which take hours. A thread is assumed not to stop for that long within a claim
//! while the others run on.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};

use super::Padded;
use super::teams::Teams;

/// A share's bounds have 16 bits each.
pub(super) const MAX_TASKS: usize = u16::MAX as usize;

/// Some tasks of the job of an epoch, packed into one word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Tasks(u64);

impl Tasks {
    fn new(epoch: u32, range: Range<usize>) -> Self {
        Self(u64::from(epoch) << 32 | (range.end << 16 | range.start) as u64)
    }

    fn epoch(self) -> u32 {
        (self.0 >> 32) as u32
    }

    fn range(self) -> Range<usize> {
        usize::from(self.0 as u16)..usize::from((self.0 >> 16) as u16)
    }

    pub fn count(self) -> usize {
        self.range().len()
    }
}

/// Returns the tasks that a thread starts on. The caller, which is thread 0, always has some. If there are fewer tasks
/// than threads, they are spread over all caches and nodes, and the other threads take no part in the job.
pub(super) fn even_share(count: usize, threads: usize, thread: usize) -> Range<usize> {
    (count * thread).div_ceil(threads)..(count * (thread + 1)).div_ceil(threads)
}

pub(super) struct Shares<Notice> {
    /// The announced job shares its cache line with whatever else the workers need to start.
    head: Padded<(AtomicU64, Notice)>,
    shares: Box<[Padded<AtomicU64>]>,
    pub teams: Teams,
}

impl<Notice> Shares<Notice> {
    pub fn new(teams: Teams, notice: Notice) -> Self {
        let shares = (0..teams.threads()).map(|_| Padded::default()).collect();
        Self { head: Padded((AtomicU64::new(0), notice)), shares, teams }
    }

    pub fn threads(&self) -> usize {
        self.shares.len()
    }

    pub fn notice(&self) -> &Notice {
        &self.head.0.1
    }

    pub fn announced(&self) -> Tasks {
        Tasks(self.head.0.0.load(SeqCst))
    }

    /// Starts a job. All tasks of the last one must have been claimed.
    pub fn announce(&self, count: usize) -> Tasks {
        assert!(count <= MAX_TASKS);
        let epoch = self.announced().epoch().checked_add(1).unwrap_or_else(|| {
            // A share that no job has used for a whole cycle of epochs would otherwise seem to be used up.
            self.head.0.0.store(0, SeqCst);
            self.shares.iter().for_each(|share| share.0.store(0, Release));
            1
        });
        let job = Tasks::new(epoch, 0..count);
        self.head.0.0.store(job.0, SeqCst);
        job
    }

    pub fn first_share(&self, job: Tasks, thread: usize) -> Range<usize> {
        even_share(job.count(), self.threads(), thread)
    }

    /// Returns the threads below `thread` in a tree of all that take part in the job.
    pub fn children(&self, job: Tasks, thread: usize, fan_out: usize) -> impl Iterator<Item = usize> + use<Notice> {
        let threads = self.threads();
        let taking_part = job.count().min(threads);
        let first = (thread * taking_part).div_ceil(threads) * fan_out + 1;
        (first..taking_part.min(first + fan_out)).map(move |rank| rank * threads / taking_part)
    }

    /// Takes the first task of the thread's own share.
    pub fn take(&self, job: Tasks, me: usize) -> Option<usize> {
        self.claim(job, me, |left| (left.start..left.start + 1, left.start + 1..left.end)).map(|taken| taken.start)
    }

    /// Takes the back half of the first of the victims' shares that is not empty, and returns its first task. The rest
    /// becomes the share of `me`, for which [`Self::take`] must have failed in this job.
    pub fn steal(&self, job: Tasks, me: usize, victims: impl IntoIterator<Item = usize>) -> Option<usize> {
        let halve = |left: Range<usize>| {
            let middle = left.start.midpoint(left.end);
            (middle..left.end, left.start..middle)
        };
        let loot = victims.into_iter().find_map(|victim| self.claim(job, victim, halve))?;
        if loot.len() > 1 {
            // Others write only shares that have tasks, and this one has none.
            self.shares[me].0.store(Tasks::new(job.epoch(), loot.start + 1..loot.end).0, Release);
        }
        Some(loot.start)
    }

    /// `split` divides what is left of the owner's share into the tasks to return and those to leave.
    fn claim(
        &self,
        job: Tasks,
        owner: usize,
        split: impl Fn(Range<usize>) -> (Range<usize>, Range<usize>),
    ) -> Option<Range<usize>> {
        let share = &self.shares[owner].0;
        let mut seen = Tasks(share.load(Acquire));
        loop {
            let left = match seen.epoch() == job.epoch() {
                true => seen.range(),
                false if self.announced() == job => self.first_share(job, owner),
                false => return None,
            };
            if left.is_empty() {
                return None;
            }
            let (taken, left) = split(left);
            match share.compare_exchange_weak(seen.0, Tasks::new(job.epoch(), left).0, AcqRel, Acquire) {
                Ok(_) => return Some(taken),
                Err(changed) => seen = Tasks(changed),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::Seating;

    fn shares(threads: usize) -> Shares<()> {
        Shares::new(Teams::new(&Seating::anywhere(threads).seats), ())
    }

    #[test]
    fn the_tree_reaches_exactly_the_threads_that_have_tasks() {
        let shares = shares(100);
        for count in [2, 7, 33, 99, 100, 101, 5000] {
            let job = shares.announce(count);
            let mut reached = vec![0];
            for index in 0.. {
                let Some(&thread) = reached.get(index) else { break };
                reached.extend(shares.children(job, thread, 3));
            }
            assert_eq!(reached, Vec::from_iter((0..100).filter(|&own| !shares.first_share(job, own).is_empty())));
            assert_eq!(reached.len(), count.min(100));
        }
    }

    #[test]
    fn a_late_thread_gets_nothing_also_when_the_epochs_start_again() {
        let shares = shares(4);
        let drain =
            |job| Vec::from_iter((0..4).flat_map(|me| Vec::from_iter(std::iter::from_fn(|| shares.take(job, me)))));
        assert_eq!(drain(shares.announce(4)), [0, 1, 2, 3]);
        shares.head.0.0.store(Tasks::new(u32::MAX - 1, 0..0).0, SeqCst);
        // This job leaves the first stamp on two of the shares.
        let last = shares.announce(2);
        assert_eq!(drain(last), [0, 1]);
        let next = shares.announce(6);
        assert_eq!((shares.take(last, 0), shares.steal(last, 0, 1..4)), (None, None));
        assert_eq!(drain(next), [0, 1, 2, 3, 4, 5]);
    }
}
