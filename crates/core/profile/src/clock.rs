//! The CPU time of a thread, which load on the machine does not inflate.
#![allow(unsafe_code, reason = "the standard library has no clock for a thread's CPU time")]

use std::time::Duration;

#[derive(Clone, Copy)]
pub struct ThreadClock(libc::clockid_t);

impl ThreadClock {
    /// The clock of whichever thread reads it.
    pub const OWN: Self = Self(libc::CLOCK_THREAD_CPUTIME_ID);

    /// Returns the calling thread's clock for other threads to read, or the wall clock if the system cannot do that.
    pub fn of_this_thread() -> Self {
        #[cfg(target_os = "linux")]
        {
            let mut clock = libc::CLOCK_MONOTONIC;
            // SAFETY: The calling thread is alive, and the pointer is valid for a write.
            unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
            Self(clock)
        }
        #[cfg(not(target_os = "linux"))]
        Self(libc::CLOCK_MONOTONIC)
    }

    pub fn read(self) -> Duration {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: The pointer is valid for a write, and the call only fails if the clock is not valid.
        unsafe { libc::clock_gettime(self.0, &mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
}
