//! Predicts how long jobs would take on cores that this machine need not have. Imaginary threads take and steal the
//! tasks' measured times through the same [`Shares`] as real ones would.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use super::shares::Shares;
use super::teams::Teams;
use super::workers::SPIN_BEFORE_SLEEP;
use crate::topology::Seating;

/// A theft moves a few cache lines between distant cores.
const STEAL_TIME: Duration = Duration::from_nanos(500);
/// A sleeper is two levels down the tree, and each level takes several system calls and a core's way out of idling.
const WAKE_TIME: Duration = Duration::from_micros(150);

pub struct Playback {
    shares: Shares<()>,
    /// The imaginary machine's clock, and when each of its threads last looked for work.
    now: Duration,
    idle_since: Vec<Duration>,
}

impl Playback {
    pub fn new(threads: usize) -> Self {
        let shares = Shares::new(Teams::new(&Seating::anywhere(threads).seats), ());
        Self { shares, now: Duration::ZERO, idle_since: vec![Duration::ZERO; threads] }
    }

    /// Lets a `pause` pass, and then starts a job whose tasks take so many `nanoseconds`. Returns the time from its
    /// start until its last task ends.
    pub fn play(&mut self, pause: Duration, nanoseconds: &[u32]) -> Duration {
        let Self { shares, now, idle_since } = self;
        *now += pause;
        let start = *now;
        let job = shares.announce(nanoseconds.len());
        let time_of = |task: usize| Duration::from_nanos(nanoseconds[task].into());
        let arrival = |thread: usize| match thread > 0 && start > idle_since[thread] + SPIN_BEFORE_SLEEP {
            true => start + WAKE_TIME,
            false => start.max(idle_since[thread]),
        };
        let taking_part = (0..shares.threads()).filter(|&thread| !shares.first_share(job, thread).is_empty());
        let mut free = BinaryHeap::from_iter(taking_part.map(|thread| Reverse((arrival(thread), thread))));
        while let Some(Reverse((time, me))) = free.pop() {
            let stolen = || shares.steal(job, me, shares.teams.victims(me)).map(|task| STEAL_TIME + time_of(task));
            match shares.take(job, me).map(time_of).or_else(stolen) {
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

    #[test]
    fn a_job_takes_as_long_as_its_busiest_thread() {
        let micros = Duration::from_micros;
        let mut playback = Playback::new(64);
        assert_eq!(playback.play(micros(0), &[10_000; 128]), micros(20));
        assert_eq!(playback.play(micros(0), &[10_000; 8]), micros(10));
        // The first thread's second task is stolen while its first one runs.
        assert_eq!(playback.play(micros(0), &[&[30_000; 2][..], &[1000; 126]].concat()), micros(32) + STEAL_TIME);
        assert_eq!(playback.play(micros(2000), &[500_000; 64]), micros(500) + WAKE_TIME);
    }
}
