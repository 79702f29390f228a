//! MPI behind safe functions.
//!
//! A rank waits by polling, never inside the library. So it can sleep while idle, and give up on a rank that has died.
//! The thread that computes also moves the messages: a second thread gained nothing over TCP, and cost 3% in shared
//! memory.

#![allow(unsafe_code)]

mod abi;
mod transfer;

use std::ffi::c_int;
use std::fmt::Display;
use std::io;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use abi::{COMM_WORLD, Calls, Status};
pub(crate) use transfer::Transfer;

use crate::launcher;

/// A waiting rank spins for this long, which is more than most gaps between steps.
const SPIN: Duration = Duration::from_millis(2);
/// Within a step, it spins for this long. Each poll moves only a piece of a large message, so sleeping between polls
/// would slow it down.
const STEP_SPIN: Duration = Duration::from_millis(500);
/// After spinning, a rank sleeps between polls for the time that it has waited so far, divided by this.
const WAIT_PER_SLEEP: u32 = 32;
const MAX_SLEEP: Duration = Duration::from_millis(10);

/// Messages between two ranks keep their order within a tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tag {
    Beat,
    Agreement,
    Command,
    Stream,
    Term,
    Rows,
    Picks,
    Dispatch,
    Combine,
    Logits,
    Cache,
    Link,
}

/// All ranks of the job.
pub struct World {
    /// Only one thread may call MPI at a time. This is `None` once MPI is finalized.
    calls: Mutex<Option<Calls>>,
    pub rank: usize,
    pub size: usize,
    /// A rank that waits longer than this within a step fails the job.
    step_timeout: Duration,
    failure: OnceLock<String>,
    sent_bytes: AtomicU64,
}

impl World {
    /// Initialises MPI, which a process can do only once. It returns when all ranks have called it.
    pub fn start(step_timeout: Duration) -> io::Result<Arc<Self>> {
        let calls = Calls::load(&launcher::library()).map_err(|error| {
            io::Error::other(format!(
                "no MPI 5 library could be loaded ({error}); install one with `pip install mpich` and use its \
                 mpiexec, or set {} to the path of a {}",
                launcher::LIBRARY_VARIABLE,
                launcher::LIBRARY
            ))
        })?;
        let calls = Some(calls).into();
        let world = Self { calls, rank: 0, size: 0, step_timeout, failure: OnceLock::new(), sent_bytes: 0.into() };
        let (mut level, mut rank, mut size) = (0, 0, 0);
        // SAFETY: the first two arguments may be null.
        world.call(|mpi| unsafe { (mpi.init_thread)(null_mut(), null_mut(), abi::THREAD_SERIALIZED, &mut level) })?;
        if level < abi::THREAD_SERIALIZED {
            return Err(io::Error::other("the MPI library was built without threads; use one that has them"));
        }
        // SAFETY: the handles are predefined.
        unsafe {
            world.call(|mpi| (mpi.set_errhandler)(COMM_WORLD, abi::ERRORS_RETURN))?;
            world.call(|mpi| (mpi.rank)(COMM_WORLD, &mut rank))?;
            world.call(|mpi| (mpi.size)(COMM_WORLD, &mut size))?;
        }
        Ok(Arc::new(Self { rank: rank as usize, size: size as usize, ..world }))
    }

    fn call(&self, call: impl FnOnce(&Calls) -> c_int) -> io::Result<()> {
        let calls = self.calls.lock().unwrap_or_else(PoisonError::into_inner);
        let mpi = calls.as_ref().ok_or_else(|| io::Error::other("the ranks have stopped"))?;
        let code = call(mpi);
        if code == 0 {
            return Ok(());
        }
        let (mut text, mut len) = ([0_u8; abi::MAX_ERROR_STRING], 0);
        // SAFETY: the buffer has the length that the standard asks for.
        unsafe { (mpi.error_string)(code, text.as_mut_ptr().cast(), &mut len) };
        Err(self.fail(format!("MPI failed: {}", String::from_utf8_lossy(&text[..len as usize]))))
    }

    /// Marks the job as failed, which ends every wait from now on with an error. Only the first reason is kept.
    pub(crate) fn fail(&self, reason: String) -> io::Error {
        io::Error::other(self.failure.get_or_init(|| reason).clone())
    }

    pub(crate) fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// Returns how many bytes this rank has sent since the start.
    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes.load(Relaxed)
    }

    pub(crate) fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&rank| rank != self.rank)
    }

    /// Polls until there is a result. `poll` gets the time so far.
    pub(crate) fn wait<T>(&self, poll: impl FnMut(Duration) -> io::Result<Option<T>>) -> io::Result<T> {
        self.wait_spinning(SPIN, poll)
    }

    /// Polls until `awaited` returns no rank, and fails the job if that takes longer than the step timeout.
    pub(crate) fn wait_in_step<R: Display>(
        &self,
        mut awaited: impl FnMut() -> io::Result<Option<R>>,
    ) -> io::Result<()> {
        self.wait_spinning(STEP_SPIN, |waited| match awaited()? {
            Some(rank) if waited > self.step_timeout => Err(self.fail(format!(
                "rank {rank} seems to hang: a step has waited {waited:.1?} for it, which is over --step-timeout"
            ))),
            rank => Ok(rank.is_none().then_some(())),
        })
    }

    fn wait_spinning<T>(
        &self,
        spin: Duration,
        mut poll: impl FnMut(Duration) -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        let start = Instant::now();
        loop {
            let waited = start.elapsed();
            if let Some(result) = poll(waited)? {
                return Ok(result);
            } else if let Some(reason) = self.failure() {
                return Err(io::Error::other(reason));
            } else if waited < spin {
                std::thread::yield_now();
            } else {
                std::thread::sleep(MAX_SLEEP.min(waited / WAIT_PER_SLEEP));
            }
        }
    }

    /// Returns the sender and the length of a message that has arrived. The call also lets MPI progress other
    /// transfers.
    pub(crate) fn probe(&self, from: Option<usize>, tag: Tag) -> io::Result<Option<(usize, usize)>> {
        let (from, mut status, mut is_there) =
            (from.map_or(abi::ANY_SOURCE, |rank| rank as c_int), Status::default(), 0);
        // SAFETY: the handle is predefined.
        self.call(|mpi| unsafe { (mpi.probe)(from, tag as c_int, COMM_WORLD, &mut is_there, &mut status) })?;
        (is_there != 0).then(|| Ok((status.source as usize, self.len(&status)?))).transpose()
    }

    fn len(&self, status: &Status) -> io::Result<usize> {
        let mut len = 0;
        // SAFETY: the handle is predefined.
        self.call(|mpi| unsafe { (mpi.get_count)(status, abi::BYTE, &mut len) })?;
        Ok(len as usize)
    }

    /// Calls `MPI_Alltoallv`, which the shuffle is measured against.
    /// Each buffer comes with its bytes for each rank in turn.
    pub fn all_to_all(
        &self,
        (sent, sent_lens): (&[u8], &[usize]),
        (received, lens): (&mut [u8], &[usize]),
    ) -> io::Result<()> {
        let describe = |lens: &[usize], room: usize| {
            assert!(lens.len() == self.size && lens.iter().sum::<usize>() <= room.min(c_int::MAX as usize));
            let starts = (0..self.size).map(|rank| lens[..rank].iter().sum::<usize>() as c_int);
            (Vec::from_iter(lens.iter().map(|&len| len as c_int)), Vec::from_iter(starts))
        };
        let ((out, out_starts), (back, back_starts)) =
            (describe(sent_lens, sent.len()), describe(lens, received.len()));
        self.sent_bytes.fetch_add(self.others().map(|rank| sent_lens[rank] as u64).sum(), Relaxed);
        // SAFETY: each rank has a range, and these lie within their buffers.
        self.call(|mpi| unsafe {
            let (sent, received, byte) = (sent.as_ptr(), received.as_mut_ptr(), abi::BYTE);
            let (out, out_starts, back, back_starts) =
                (out.as_ptr(), out_starts.as_ptr(), back.as_ptr(), back_starts.as_ptr());
            (mpi.all_to_all)(sent, out, out_starts, byte, received, back, back_starts, byte, COMM_WORLD)
        })
    }

    /// Ends MPI, which waits for all other ranks to do the same.
    pub fn finalize(&self) {
        if let Some(mpi) = self.calls.lock().unwrap_or_else(PoisonError::into_inner).take() {
            // SAFETY: no call can follow.
            unsafe { (mpi.finalize)() };
        }
    }

    /// Has the launcher end every rank, frozen ones too.
    pub(crate) fn abort(&self) {
        // SAFETY: the handle is predefined.
        self.call(|mpi| unsafe { (mpi.abort)(COMM_WORLD, 1) }).ok();
    }
}
