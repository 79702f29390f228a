//! Times consecutive pieces of a thread's work, without the time for which the system took its core away.

use std::time::{Duration, Instant};

use crate::ThreadClock;

/// The thread's CPU time takes a system call to read, so it is consulted at most this often. A longer absence is thus
/// always noticed at the end of the piece that it fell into.
const CHECK_INTERVAL: Duration = Duration::from_micros(50);

/// It must stay on the thread that started it.
#[derive(Clone, Copy)]
pub struct Stopwatch {
    lap_start: Instant,
    checked_at: Instant,
    cpu_time: Duration,
}

impl Stopwatch {
    pub fn start() -> Self {
        let cpu_time = ThreadClock::OWN.read();
        let now = Instant::now();
        Self { lap_start: now, checked_at: now, cpu_time }
    }

    /// Returns the nanoseconds since the last lap, up to about four seconds.
    pub fn lap(&mut self) -> u32 {
        let now = Instant::now();
        let mut lap = now - std::mem::replace(&mut self.lap_start, now);
        if now - self.checked_at >= CHECK_INTERVAL {
            let last = std::mem::replace(self, Self::start());
            let absence = (self.checked_at - last.checked_at).saturating_sub(self.cpu_time - last.cpu_time);
            lap = lap.saturating_sub(absence);
        }
        lap.as_nanos().try_into().unwrap_or(u32::MAX)
    }
}
