//! Gives tests of the CUDA device their GPUs: the real one if there is one, and otherwise an emulation on the host.
//!
//! The emulation is a stand-in for NVIDIA's driver, NVRTC and NCCL, in `src/native`, so the device's host code runs
//! unchanged. It compiles the same kernels with g++, with only `primitives.cuh` replaced, and runs each thread as a
//! fibre. `docs/cuda-emulation.md` lists the faults that it catches.

mod build;
mod library;

use std::env;
use std::path::Path;

use flowrig_cuda::{DiskCache, Gpu};

pub use self::library::{Counts, counts, directory, last_fault, lose_wait, probe};

/// This is what a CTA can have on `sm_86` and `sm_89`, the least of all GPUs since Ampere.
const LEAST_SHARED_BYTES: usize = 99 << 10;

/// Says whether tests run on the emulation, which `FLOWRIG_EMULATION=1` asks for even beside a GPU.
pub fn is_emulated() -> bool {
    let has_gpu = ["/dev/nvidiactl", "/dev/dxg"].iter().any(|device| Path::new(device).exists());
    !has_gpu || env::var_os("FLOWRIG_EMULATION").is_some_and(|value| value == "1")
}

/// Says whether `FLOWRIG_EXHAUSTIVE=1` asks for all fixtures and all variants of kernels, and not just a sample.
pub fn is_exhaustive() -> bool {
    env::var_os("FLOWRIG_EXHAUSTIVE").is_some_and(|value| value == "1")
}

/// Returns the GPUs that a test should pass on: a Hopper, and then a GPU without Hopper's instructions and with little
/// shared memory. A real Hopper plays both parts. If there is neither a GPU nor an emulation, the test is skipped.
pub fn gpus() -> Vec<Gpu> {
    if is_emulated() && directory().is_none() {
        return Vec::new();
    }
    let mut gpus = Gpu::all().expect("the driver lists its GPUs");
    if !is_emulated() {
        gpus.truncate(1);
        if let Some(mut plain) = gpus.first().filter(|gpu| gpu.is_hopper).cloned() {
            plain.is_hopper = false;
            plain.properties.shared_bytes = LEAST_SHARED_BYTES;
            gpus.push(plain);
        }
    }
    // The emulation keeps its own kernels. A real GPU's stay out of the user's cache.
    let folder = env::current_exe().ok().filter(|_| !is_emulated()).map(|test| test.with_file_name("cuda-kernels"));
    // A timeout makes the host wait earlier than it does for a served model, which would hide a missing wait.
    let for_tests = |gpu| Gpu { tunes: false, timeout: None, cache: DiskCache { folder: folder.clone() }, ..gpu };
    gpus.into_iter().map(for_tests).collect()
}

/// Says that a test is skipped for want of something. In CI, that is a failure.
pub fn skip(reason: &str) {
    use std::io::Write;

    assert!(env::var_os("CI").is_none(), "{reason}");
    // Unlike `eprintln!`, this is not captured, so it shows although the test passes.
    _ = writeln!(std::io::stderr(), "skipped: {reason}");
}
