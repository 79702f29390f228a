//! Loads NCCL, and sends rows from GPU to GPU with it. Its reductions are not used, since their order is not fixed.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::{fmt, io, ptr};

use bytemuck::{Pod, Zeroable};
use libloading::Library;

use super::api::CUstream;
use super::{Address, Context, Queue, libraries};

/// This is the code of version 2.18, from the first year of CUDA 12.
const MIN_VERSION: c_int = 21800;
/// These are `ncclSuccess` and `ncclUint8`.
const SUCCESS: c_int = 0;
const BYTES: c_int = 1;

type Handle = *mut c_void;
/// This is the type of both `ncclSend` and `ncclRecv`.
type Move = unsafe extern "C" fn(Address, usize, c_int, c_int, Handle, CUstream) -> c_int;

/// What ranks find each other by.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct UniqueId([u8; 128]);

/// The library, which stays loaded. It displays as its version.
pub(crate) struct Nccl {
    pub version: c_int,
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> c_int,
    abort: unsafe extern "C" fn(Handle) -> c_int,
    get_async_error: unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
    get_error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    group_start: unsafe extern "C" fn() -> c_int,
    group_end: unsafe extern "C" fn() -> c_int,
    send: Move,
    receive: Move,
}

impl fmt::Display for Nccl {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "NCCL {}.{}.{}", self.version / 10000, self.version / 100 % 100, self.version % 100)
    }
}

impl Nccl {
    /// Returns the first copy that is new enough. The error says what to install for a driver of this version.
    pub fn find(driver_version: usize) -> io::Result<&'static Self> {
        static FOUND: LazyLock<Option<Nccl>> = LazyLock::new(|| libraries::nccl().find_map(|path| Nccl::load(&path)));
        let wheel = if driver_version < 13000 { "nvidia-nccl-cu12" } else { "nvidia-nccl-cu13" };
        let missing = format!("NCCL 2.18 or later was not found; run `pip install -U {wheel}`");
        FOUND.as_ref().ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, missing))
    }

    fn load(path: &Path) -> Option<Self> {
        // SAFETY: Loading runs only NVIDIA's own initialisers, and the library is never unloaded. The signatures are
        // those in `nccl.h`.
        unsafe {
            let library = Box::leak(Box::new(Library::new(path).ok()?));
            let mut version = 0;
            library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"ncclGetVersion").ok()?(&mut version);
            Some(Self {
                version: Some(version).filter(|&version| version >= MIN_VERSION)?,
                get_unique_id: *library.get(b"ncclGetUniqueId").ok()?,
                init_rank: *library.get(b"ncclCommInitRank").ok()?,
                abort: *library.get(b"ncclCommAbort").ok()?,
                get_async_error: *library.get(b"ncclCommGetAsyncError").ok()?,
                get_error_string: *library.get(b"ncclGetErrorString").ok()?,
                group_start: *library.get(b"ncclGroupStart").ok()?,
                group_end: *library.get(b"ncclGroupEnd").ok()?,
                send: *library.get(b"ncclSend").ok()?,
                receive: *library.get(b"ncclRecv").ok()?,
            })
        }
    }

    fn check(&self, doing: &str, status: c_int) -> io::Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: The call returns a static string for any value.
        let reason = unsafe { CStr::from_ptr((self.get_error_string)(status)) }.to_string_lossy();
        Err(io::Error::other(format!("{doing} through {self} failed: {reason}")))
    }

    /// Starts to listen for the ranks, and returns what they have to join with.
    pub fn unique_id(&self) -> io::Result<UniqueId> {
        let mut id = UniqueId::zeroed();
        // SAFETY: The call writes the id.
        self.check("listening for ranks", unsafe { (self.get_unique_id)(&mut id) }).map(|()| id)
    }

    /// Joins the other ranks, and waits for them without any limit.
    pub fn join(
        &'static self,
        context: &Arc<Context>,
        id: UniqueId,
        rank: usize,
        ranks: usize,
    ) -> io::Result<&'static Communicator> {
        // NCCL takes the GPU of the thread's context.
        context.enter()?;
        let mut raw = ptr::null_mut();
        // SAFETY: The call writes the handle.
        self.check("joining the ranks", unsafe { (self.init_rank)(&mut raw, ranks as c_int, id, rank as c_int) })?;
        Ok(Box::leak(Box::new(Communicator { nccl: self, raw, context: Arc::clone(context) })))
    }
}

/// Bytes that go to another rank, or come from it. That rank must have the opposite transfer, of the same size.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Transfer {
    address: Address,
    bytes: usize,
    peer: c_int,
    is_receive: c_int,
}

impl Transfer {
    pub fn send(to: usize, address: Address, bytes: usize) -> Self {
        Self { address, bytes, peer: to as c_int, is_receive: 0 }
    }

    pub fn receive(from: usize, address: Address, bytes: usize) -> Self {
        Self { is_receive: 1, ..Self::send(from, address, bytes) }
    }
}

/// This rank's connection to all others. It lasts as long as the process, as MPI's does: destroying it would wait for
/// the other ranks, which stop later than rank 0.
pub(crate) struct Communicator {
    nccl: &'static Nccl,
    raw: Handle,
    context: Arc<Context>,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time. The thread that has joined hands it to one
// executable, which gives it to another thread only to abort it.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// Enqueues transfers that run together, and so cannot wait for each other. Empty ones are left out.
    pub fn transfer(&self, queue: &Queue, transfers: &[Transfer]) -> io::Result<()> {
        const DOING: &str = "exchanging rows";
        let nccl = self.nccl;
        let stream = queue.for_library()?;
        // SAFETY: The handles are alive. A wrong address can fault the GPU, but cannot reach the host's memory.
        unsafe {
            nccl.check(DOING, (nccl.group_start)())?;
            let added = transfers.iter().filter(|transfer| transfer.bytes > 0).try_for_each(|transfer| {
                let call = if transfer.is_receive == 0 { nccl.send } else { nccl.receive };
                nccl.check(DOING, call(transfer.address, transfer.bytes, BYTES, transfer.peer, self.raw, stream))
            });
            added.and(nccl.check(DOING, (nccl.group_end)()))
        }
    }

    /// Reports a failure of transfers that are under way, such as a lost connection.
    pub fn poll(&self) -> io::Result<()> {
        let mut status = SUCCESS;
        // SAFETY: The handle is alive, and the call writes the status.
        self.nccl.check("asking for errors", unsafe { (self.nccl.get_async_error)(self.raw, &mut status) })?;
        self.nccl.check("exchanging rows", status)
    }

    /// Makes transfers that wait for another rank give up. NCCL then waits until their graphs are destroyed, so this
    /// takes a thread.
    ///
    /// Nothing may use the communicator afterwards.
    pub fn abort(&'static self) {
        // SAFETY: The handle is alive, and its one owner is being dropped.
        std::thread::spawn(move || self.context.enter().map(|()| unsafe { (self.nccl.abort)(self.raw) }));
    }
}
