//! Lets costly work for one request give way to the forward pass, which serves all.
#![allow(unsafe_code, reason = "the standard library has no thread priorities")]

/// Lowers the priority of the calling thread and of the threads that it starts, so that each gets about a tenth of a
/// contended core. This cannot be undone.
pub fn lower_priority() {
    // Elsewhere the call would apply to the whole process.
    #[cfg(target_os = "linux")]
    // SAFETY: The call takes no pointers. If it fails, the priority stays as it is.
    unsafe {
        libc::nice(10);
    }
}
