//! Memory on the GPU, and page-locked memory on the host.

use std::sync::Arc;
use std::{io, ptr};

use bytemuck::Pod;

use super::{Context, api, check, output};

/// An address in the GPU's memory. Kernels take it as a pointer, and zero is null.
pub(crate) type Address = u64;

/// This is the driver's `CU_STREAM_PER_THREAD`, on which loading threads copy without disturbing each other.
const THREAD_STREAM: api::CUstream = ptr::without_provenance_mut(2);

pub(crate) struct Buffer {
    context: Arc<Context>,
    pub address: Address,
    pub bytes: usize,
}

impl Buffer {
    pub fn zeroed(context: &Arc<Context>, bytes: usize) -> io::Result<Self> {
        const DOING: &str = "allocating memory on the GPU";
        context.enter_idle()?;
        // SAFETY: The first call writes the address, and only the new memory is then filled.
        unsafe {
            let address = output(DOING, |address| api::cuMemAlloc_v2(address, bytes.max(1)))?;
            let buffer = Self { context: Arc::clone(context), address, bytes };
            check(DOING, api::cuMemsetD8Async(address, 0, bytes, THREAD_STREAM))?;
            check(DOING, api::cuStreamSynchronize(THREAD_STREAM)).map(|()| buffer)
        }
    }

    pub fn of<T: Pod>(context: &Arc<Context>, values: &[T]) -> io::Result<Self> {
        let buffer = Self::zeroed(context, size_of_val(values))?;
        buffer.upload(0, values).map(|()| buffer)
    }

    /// Copies `values` to `offset` bytes into the buffer, and waits for that. It is not ordered with any kernel, so it
    /// is only for loading.
    pub fn upload<T: Pod>(&self, offset: usize, values: &[T]) -> io::Result<()> {
        const DOING: &str = "copying to the GPU";
        let bytes = size_of_val(values);
        assert!(offset + bytes <= self.bytes);
        self.context.enter_idle()?;
        // SAFETY: Both ranges are in bounds, and the copy ends before the values can be freed.
        unsafe {
            let to = self.address + offset as Address;
            check(DOING, api::cuMemcpyHtoDAsync_v2(to, values.as_ptr().cast(), bytes, THREAD_STREAM))?;
            check(DOING, api::cuStreamSynchronize(THREAD_STREAM))
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: The memory is not used again, and the driver waits for running kernels.
        _ = self.context.enter_idle().map(|()| unsafe { api::cuMemFree_v2(self.address) });
    }
}

/// Host memory that the GPU copies to and from while the host goes on. It is never borrowed, only copied to and from.
pub(crate) struct Pinned {
    context: Arc<Context>,
    start: *mut u8,
    pub bytes: usize,
}

// SAFETY: The memory belongs to no thread. Its users give each range to one writer, and read it after an event.
unsafe impl Send for Pinned {}
// SAFETY: See above.
unsafe impl Sync for Pinned {}

impl Pinned {
    pub fn new(context: &Arc<Context>, bytes: usize) -> io::Result<Self> {
        context.enter_idle()?;
        // SAFETY: The call writes the pointer.
        let start = unsafe { output("locking host memory for the GPU", |start| api::cuMemHostAlloc(start, bytes, 0))? };
        Ok(Self { context: Arc::clone(context), start: start.cast(), bytes })
    }

    pub(super) fn range(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset + bytes <= self.bytes);
        self.start.wrapping_add(offset)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: The range is in bounds, and nothing borrows it.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.range(offset, bytes.len()), bytes.len()) }
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: The range is in bounds, and nothing borrows it.
        unsafe { ptr::copy_nonoverlapping(self.range(offset, bytes.len()), bytes.as_mut_ptr(), bytes.len()) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: The memory is not used again, and the driver waits for running copies.
        _ = self.context.enter_idle().map(|()| unsafe { api::cuMemFreeHost(self.start.cast()) });
    }
}
