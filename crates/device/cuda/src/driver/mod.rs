//! Safe wrappers around NVIDIA's driver, NVRTC and NCCL, which are loaded at run time. All of the crate's `unsafe` is
//! here.
#![allow(unsafe_code)]

mod api;
mod context;
mod libraries;
mod memory;
mod nccl;
mod nvrtc;
mod queue;
mod watchdog;

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::{io, ptr};

pub use context::Properties;
pub(crate) use context::{Context, Function};
pub(crate) use memory::{Address, Buffer, Pinned};
pub(crate) use nccl::{Communicator, Nccl, Transfer, UniqueId};
pub use nvrtc::Compiler;
pub(crate) use queue::{Event, Graph, Queue};

use self::api::{CUresult, Status};
use crate::gpu::PORTABLE_ADVICE;

/// These errors come from a kernel. After one, the driver may fail every call until the process ends.
const FAULTS: [CUresult; 7] = [
    CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
    CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR,
    CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION,
    CUresult::CUDA_ERROR_MISALIGNED_ADDRESS,
    CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE,
    CUresult::CUDA_ERROR_INVALID_PC,
    CUresult::CUDA_ERROR_LAUNCH_FAILED,
];

/// Turns the result of a call to the driver into an error that names what was being done.
fn check(doing: &str, status: Status) -> io::Result<()> {
    if status == CUresult::CUDA_SUCCESS as Status {
        return Ok(());
    }
    let mut name = ptr::null();
    // SAFETY: The call writes a pointer to a static string, or leaves it null.
    let name = unsafe {
        api::cuGetErrorName(status, &mut name);
        if name.is_null() { format!("CUDA error {status}").into() } else { CStr::from_ptr(name).to_string_lossy() }
    };
    if FAULTS.iter().any(|&fault| fault as Status == status) {
        let cause = "a kernel has faulted, which can spoil CUDA until this process ends";
        return Err(io::Error::other(format!("{doing} failed with {name}: {cause}; {PORTABLE_ADVICE}")));
    }
    let is_out_of_memory = status == CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status;
    let kind = if is_out_of_memory { io::ErrorKind::OutOfMemory } else { io::ErrorKind::Other };
    Err(io::Error::new(kind, format!("{doing} failed with {name}")))
}

/// Returns the value that a call to the driver writes through its pointer.
///
/// # Safety
///
/// The call must initialise the value if it succeeds.
unsafe fn output<T>(doing: &str, call: impl FnOnce(*mut T) -> Status) -> io::Result<T> {
    let mut value = MaybeUninit::uninit();
    check(doing, call(value.as_mut_ptr()))?;
    // SAFETY: The call has succeeded.
    Ok(unsafe { value.assume_init() })
}
