//! Lets costly work for one request give way to the forward pass, which serves all.
#![allow(unsafe_code, reason = "the standard library has neither priorities nor CPU clocks")]

use std::time::Duration;

/// Gives the calling thread, and the threads that it starts, about a tenth of a core that others want too. It cannot be undone.
pub fn lower_priority() {
    // Elsewhere the call would apply to the whole process.
    #[cfg(target_os = "linux")]
    // SAFETY: The call takes no pointers. If it fails, the priority stays as it is.
    unsafe {
        libc::nice(10);
    }
}

/// Returns the CPU time that the calling thread has taken.
pub(crate) fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: The pointer is valid for a write.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
