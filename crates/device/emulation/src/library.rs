//! Loads the emulation into this process, and asks it what has happened.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use libloading::Library;

use crate::{build, skip};

struct Loaded {
    directory: PathBuf,
    library: Library,
}

/// Once a library is loaded, it answers every later request for its name, and so the device finds these two.
static LOADED: LazyLock<Result<Loaded, &str>> = LazyLock::new(|| {
    build::obstacle().map_or(Ok(()), Err)?;
    let directory = build::build().expect("the emulation builds");
    // SAFETY: The initialisers of this library and of the driver that it depends on only reserve memory.
    let library = unsafe { Library::new(directory.join("libnvrtc.so")) }.expect("the emulation loads");
    Ok(Loaded { directory, library })
});

/// Loads the emulation, and returns the directory that another process needs in `LD_LIBRARY_PATH` to run on it. If this
/// machine cannot run it, the test is skipped.
pub fn directory() -> Option<&'static Path> {
    LOADED.as_ref().inspect_err(|reason| skip(reason)).ok().map(|loaded| loaded.directory.as_path())
}

/// Returns one of the emulation's own functions.
///
/// # Safety
///
/// `F` must be the function's type.
unsafe fn function<F: Copy>(name: &str) -> F {
    let library = &LOADED.as_ref().expect("the emulation is loaded").library;
    // SAFETY: The caller vouches for the type, and the library is never unloaded.
    *unsafe { library.get(name.as_bytes()) }.expect("the emulation has the function")
}

/// What one thread has asked of the emulated driver.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    /// This counts memory on the GPU and page-locked memory.
    pub allocations: u64,
    /// This counts the kernels that were launched one by one or captured, and not those that a graph replays.
    pub kernel_launches: u64,
    pub graph_launches: u64,
}

/// Returns this thread's counts so far.
pub fn counts() -> Counts {
    // SAFETY: `driver.h` declares the same struct.
    unsafe { function::<extern "C" fn() -> Counts>("emulation_counts")() }
}

/// Launches the kernel `probe` of this source on the emulated Hopper. Its one argument points to `words`. The error
/// describes its fault.
///
/// In the `script`, `k` launches the kernel, `z` clears the first word, `r` records an event and `w` waits for it. `0`
/// and `1` choose the stream. What stands between `[` and `]` is captured, and replayed twice.
pub fn probe(source: &str, ctas: i32, script: &str, words: &mut [u32]) -> Result<(), String> {
    type Probe = unsafe extern "C" fn(*const c_char, i32, *const c_char, *mut u32, usize) -> i32;
    let [source, script] = [source, script].map(|text| CString::new(text).expect("a text has no zero byte"));
    // SAFETY: This is the type in `probe.cpp`.
    unsafe {
        let probe = function::<Probe>("emulation_probe");
        match probe(source.as_ptr(), ctas, script.as_ptr(), words.as_mut_ptr(), words.len()) {
            0 => Ok(()),
            _ => Err(last_fault()),
        }
    }
}

/// Returns the description of the last fault that this thread has come upon.
pub fn last_fault() -> String {
    // SAFETY: This is the type in `faults.cpp`, and the description lives until the next fault.
    unsafe {
        CStr::from_ptr(function::<extern "C" fn() -> *const c_char>("emulation_last_fault")()).to_string_lossy().into()
    }
}

/// Plants a fault: of this thread's next waits of a stream for an event, the one with this `number` is left out.
pub fn lose_wait(number: i32) {
    // SAFETY: This is the type in `graphs.cpp`.
    unsafe { function::<extern "C" fn(i32)>("emulation_lose_wait")(number) }
}
