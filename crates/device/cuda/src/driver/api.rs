//! Loads NVIDIA's driver, and declares those of its functions that flowrig calls. All exist since CUDA 12.0.
//!
//! The types are `cudarc`'s. Its loader is not used, since it takes a toolkit's stub if that comes first, and panics if
//! a symbol is missing.
#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::sync::OnceLock;

pub(super) use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUevent_flags, CUfunction, CUfunction_attribute,
    CUgraph, CUgraphExec, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig, CUmodule, CUresult, CUstream,
    CUstream_flags, CUstreamCaptureMode,
};
use libloading::Library;

/// This is what a call returns. It is no `CUresult`, since a newer driver has values which that enum lacks.
pub(super) type Status = c_uint;

/// The driver is looked for under these names in turn. Containers on Google's cloud have it in the last place.
const NAMES: &[&str] = if cfg!(windows) {
    &["nvcuda.dll"]
} else {
    &["libcuda.so", "libcuda.so.1", "/usr/local/nvidia/lib64/libcuda.so.1"]
};

static DRIVER: OnceLock<Option<(Library, Status)>> = OnceLock::new();

fn load() -> Option<(Library, Status)> {
    // SAFETY: Loading the driver runs only NVIDIA's own initialisers, and `cuInit` has this signature.
    NAMES.iter().find_map(|name| unsafe {
        let library = Library::new(name).ok()?;
        let status = library.get::<unsafe extern "C" fn(c_uint) -> Status>(b"cuInit").ok()?(0);
        // A stub is unloaded here, or it would answer to the next name too.
        (status != CUresult::CUDA_ERROR_STUB_LIBRARY as Status).then_some((library, status))
    })
}

/// Loads and starts the driver, once in a process. The error is `NotFound` if there is no driver or no GPU, as on most
/// machines.
pub(super) fn start() -> io::Result<()> {
    let missing = |reason: &str| Err(io::Error::new(io::ErrorKind::NotFound, reason));
    match DRIVER.get_or_init(load) {
        None => missing("NVIDIA's driver (libcuda) was not found; install it, or give the container a GPU"),
        Some((_, status)) if *status == CUresult::CUDA_ERROR_NO_DEVICE as Status => {
            missing("NVIDIA's driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
        }
        Some((_, status)) => super::check("starting NVIDIA's driver", *status),
    }
}

macro_rules! functions {
    ($($name:ident($($parameter:ident: $type:ty),*);)*) => {$(
        pub(super) unsafe fn $name($($parameter: $type),*) -> Status {
            type Function = unsafe extern "C" fn($($type),*) -> Status;
            static FUNCTION: OnceLock<Option<Function>> = OnceLock::new();
            // SAFETY: This is the function's signature in `cuda.h`, the library is never unloaded, and the caller
            // answers for the arguments.
            unsafe {
                let find = || Some(*DRIVER.get()?.as_ref()?.0.get(stringify!($name).as_bytes()).ok()?);
                match FUNCTION.get_or_init(find) {
                    Some(function) => function($($parameter),*),
                    None => CUresult::CUDA_ERROR_NOT_SUPPORTED as Status,
                }
            }
        }
    )*};
}

functions! {
    cuGetErrorName(status: Status, name: *mut *const c_char);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, which: CUdevice_attribute, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuCtxSetCurrent(context: CUcontext);
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuModuleUnload(module: CUmodule);
    cuFuncSetAttribute(function: CUfunction, which: CUfunction_attribute, value: c_int);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemHostAlloc(start: *mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemFreeHost(start: *mut c_void);
    cuMemsetD8Async(address: CUdeviceptr, value: u8, bytes: usize, stream: CUstream);
    cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
    cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cuLaunchKernelEx(config: *const CUlaunchConfig, kernel: CUfunction, each: *mut *mut c_void, all: *mut *mut c_void);
    cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    cuGraphDestroy(graph: CUgraph);
    cuGraphExecDestroy(executable: CUgraphExec);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuEventSynchronize(event: CUevent);
    cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    cuEventDestroy_v2(event: CUevent);
}
