//! Keeps a kernel that hangs from stopping the host, while a model is checked or loaded.
//!
//! The driver has no call that cancels a kernel, and many that wait for one without a limit. So the host makes such a
//! call only once it has seen all streams idle. If they do not get there in time, it never calls the driver for that
//! GPU again, not even to free something.

use std::io;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::api::{self, CUresult, Status};
use crate::gpu::{PORTABLE_ADVICE, TIMEOUT_VARIABLE};

const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// This is the first GPU on which a kernel has hung, and the time that the kernel was given.
static HANG: OnceLock<(api::CUdevice, Duration)> = OnceLock::new();

/// Fails if a kernel has hung on this GPU, or on any if none is given.
pub(super) fn check_no_hang(device: Option<api::CUdevice>) -> io::Result<()> {
    let Some((_, timeout)) = HANG.get().filter(|(hung, _)| device.is_none_or(|device| device == *hung)) else {
        return Ok(());
    };
    let message = format!(
        "a kernel has not ended within {timeout:?} ({TIMEOUT_VARIABLE}), and may keep its GPU busy until this process \
         ends; {PORTABLE_ADVICE}"
    );
    Err(io::Error::new(io::ErrorKind::TimedOut, message))
}

/// Watches the streams of one context.
#[derive(Default)]
pub(super) struct Watchdog(Mutex<Watched>);

#[derive(Default)]
struct Watched {
    streams: Vec<api::CUstream>,
    timeout: Option<Duration>,
}

impl Watchdog {
    fn watched(&self) -> MutexGuard<'_, Watched> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.watched().timeout = timeout;
    }

    /// The stream has to be removed before it is destroyed.
    pub fn add(&self, stream: api::CUstream) {
        self.watched().streams.push(stream);
    }

    pub fn remove(&self, stream: api::CUstream) {
        self.watched().streams.retain(|&other| other != stream);
    }

    /// Waits until no stream has work left, if there is a timeout. Only this wait is timed, so compiling never counts.
    pub fn await_idle(&self, device: api::CUdevice) -> io::Result<()> {
        let watched = self.watched();
        let Some(timeout) = watched.timeout else { return Ok(()) };
        // A stream that has failed counts as idle, since the caller's own call then reports the cause.
        // SAFETY: A stream is alive while it is in the list, which is locked.
        let is_busy = |&stream| unsafe { api::cuStreamQuery(stream) } == CUresult::CUDA_ERROR_NOT_READY as Status;
        let start = Instant::now();
        loop {
            check_no_hang(Some(device))?;
            // The clock is read first, so that a process that was suspended does not blame the GPU.
            let is_late = start.elapsed() > timeout;
            if !watched.streams.iter().any(is_busy) {
                return Ok(());
            }
            if is_late {
                HANG.get_or_init(|| (device, timeout));
                return check_no_hang(None);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
