//! Lets costly work for one request give way to the forward pass, which serves all.
#![allow(unsafe_code, reason = "the standard library has no thread priorities")]

/// Gives the calling thread, and the threads that it starts, about a tenth of a core that others want too. It cannot be
/// undone.
pub fn lower_priority() {
    // Elsewhere the call would apply to the whole process.
    #[cfg(target_os = "linux")]
    // SAFETY: The call takes no pointers. If it fails, the priority stays as it is.
    unsafe {
        libc::nice(10);
    }
}
