//! Memory for the kernels: an arena in huge pages, scratch space for each thread, shared slices and prefetching.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use crate::topology;

pub(crate) const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;
/// Most tensors are about the size of a huge page, so they have to share mappings to get any.
const MAPPING_BYTES: usize = 256 << 20;

/// Cuts zeroed, aligned regions out of large mappings. A mapping is returned to the system with its last region.
#[derive(Default)]
pub(crate) struct Arena {
    mapping: Option<Arc<MmapRaw>>,
    used: usize,
    /// Pages are interleaved over these NUMA nodes, so that no node's memory has to serve all cores.
    nodes: Vec<usize>,
}

impl Arena {
    pub fn on(nodes: &[usize]) -> Self {
        Self { nodes: nodes.to_vec(), ..Self::default() }
    }

    pub fn allocate(&mut self, bytes: usize) -> std::io::Result<Region> {
        let padded = bytes.checked_next_multiple_of(HUGE_PAGE).ok_or(std::io::ErrorKind::OutOfMemory)?;
        let mapping = match &self.mapping {
            Some(mapping) if bytes <= mapping.len() - self.used => Arc::clone(mapping),
            _ => {
                let mapping = MmapOptions::new().len(padded.max(MAPPING_BYTES)).no_reserve_swap().map_anon()?;
                // Huge pages are only faster, so a system without them is no error.
                #[cfg(target_os = "linux")]
                let _ = mapping.advise(memmap2::Advice::HugePage);
                if self.nodes.len() > 1 {
                    topology::place(mapping.as_ptr().addr()..mapping.as_ptr().addr() + mapping.len(), &self.nodes);
                }
                self.used = 0;
                Arc::clone(self.mapping.insert(Arc::new(mapping.into())))
            }
        };
        let offset = self.used;
        self.used += bytes.next_multiple_of(CACHE_LINE);
        Ok(Region { mapping, offset, bytes })
    }
}

/// A range of a mapping that no other region overlaps. It takes no physical memory until it is touched.
pub(crate) struct Region {
    mapping: Arc<MmapRaw>,
    offset: usize,
    bytes: usize,
}

impl Region {
    /// Moves the bytes into a new region, and leaves this one empty.
    pub fn take(&mut self) -> Self {
        Self { mapping: Arc::clone(&self.mapping), offset: self.offset, bytes: std::mem::take(&mut self.bytes) }
    }

    /// Places an equal part on each NUMA node in turn, if the parts are large enough to have pages of their own.
    pub fn stripe(&self, nodes: &[usize]) {
        if nodes.len() > 1 && self.bytes / nodes.len() >= 2 * HUGE_PAGE {
            let start = self.mapping.as_ptr().addr() + self.offset;
            let edge = |part: usize| start + self.bytes * part / nodes.len();
            for (part, &node) in nodes.iter().enumerate() {
                topology::place(
                    edge(part).next_multiple_of(HUGE_PAGE)..edge(part + 1) / HUGE_PAGE * HUGE_PAGE,
                    &[node],
                );
            }
        }
    }

    pub fn as_slice<T: Pod>(&self) -> &[T] {
        // SAFETY: The range lies inside the mapping, is initialised, and is reached only through `self`.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().add(self.offset), self.bytes) })
    }

    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: The range is valid as in `as_slice`, and `self` is borrowed exclusively.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.mapping.as_mut_ptr().add(self.offset), self.bytes) };
        bytemuck::cast_slice_mut(bytes)
    }
}

/// Aligned working memory. It keeps its contents until a caller asks for more than any before.
#[derive(Default)]
pub(crate) struct Scratch(Vec<f32>);

impl Scratch {
    pub fn floats(&mut self, len: usize) -> &mut [f32] {
        let with_slack = len + CACHE_LINE / size_of::<f32>();
        if self.0.len() < with_slack {
            // Large zeroed allocations are untouched pages, so the tasks that use them share their faults, and
            // doubling costs no memory. The allocator would write the zeros itself for a type with this alignment.
            self.0 = vec![0.0; with_slack.next_power_of_two()];
        }
        let start = self.0.as_ptr().align_offset(CACHE_LINE);
        &mut self.0[start..][..len]
    }
}

thread_local! {
    static SCRATCH: std::cell::RefCell<Scratch> = Default::default();
}

/// Lends this thread's working memory. Its contents are left over from earlier tasks.
pub(crate) fn with_scratch<R>(len: usize, work: impl FnOnce(&mut [f32]) -> R) -> R {
    SCRATCH.with_borrow_mut(|scratch| work(scratch.floats(len)))
}

/// A mutable slice that the tasks of one job write disjoint parts of.
#[derive(Clone, Copy)]
pub(crate) struct SharedSlice<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: Sharing it only lets threads take disjoint `&mut` parts, which is sound if `T: Send`.
unsafe impl<T: Send> Sync for SharedSlice<'_, T> {}

impl<'a, T> SharedSlice<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    #[inline(always)]
    pub fn address(&self, index: usize) -> *const T {
        self.start.wrapping_add(index)
    }

    #[inline(always)]
    pub fn prefetch(&self, index: usize) {
        prefetch(self.address(index));
    }

    /// # Safety
    /// No live [`Self::part`] may overlap this range.
    #[inline(always)]
    pub unsafe fn read(&self, start: usize, len: usize) -> &[T]
    where
        T: Sync,
    {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: The range was just checked to be in bounds, and the caller guarantees that nobody writes it.
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }

    /// # Safety
    /// No other live part may overlap this one.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: The range was just checked to be in bounds, and the caller guarantees that it is not aliased.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}

/// Prefetches the cache line at `address` into the L2 cache. The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: A prefetch never faults, and changes no memory.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Like [`prefetch`], but into the L1 cache, for data that is needed very soon.
#[inline(always)]
pub(crate) fn prefetch_near<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}

#[inline(always)]
pub(crate) fn prefetch_all<T>(values: &[T]) {
    values.chunks(CACHE_LINE / size_of::<T>()).for_each(|line| prefetch(line.as_ptr()));
}
