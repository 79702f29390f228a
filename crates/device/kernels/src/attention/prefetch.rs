//! Prefetches the next tile of the cache between the steps of a product, and between a tile's other stages.

use super::STREAMS;
use crate::memory::{CACHE_LINE, prefetch};

/// Between products, this many bytes of each slab are prefetched at once. A core can wait for about that many lines.
const TOP_UP_BYTES: usize = 6 * CACHE_LINE;
/// The most top-ups that a prefetcher keeps bytes back for.
const TOP_UPS: usize = 3;

/// Prefetches some slabs side by side, a cache line of each at a time. Prefetching them all at once would stall the
/// core, and then leave the memory idle while the core computes.
#[derive(Clone, Copy)]
pub(super) struct Prefetcher {
    starts: [*const u8; STREAMS],
    bytes: usize,
    fetched: usize,
    /// It stops here until it is allowed more.
    allowed: usize,
    /// Each register tile is allowed this many more bytes of each slab.
    quota: usize,
    /// The bytes of each slab that are still kept back for top-ups.
    reserve: usize,
}

impl Prefetcher {
    pub const IDLE: Self = Self::new([std::ptr::null(); STREAMS], 0);

    pub const fn new(starts: [*const u8; STREAMS], bytes: usize) -> Self {
        Self { starts, bytes, fetched: 0, allowed: 0, quota: 0, reserve: 0 }
    }

    /// Keeps some bytes back for [`Self::top_up`]. With few queries the products wait for memory, which would have
    /// nothing to do during the stages between them.
    #[inline(always)]
    pub fn keep_reserve(&mut self) {
        self.reserve = (TOP_UPS * TOP_UP_BYTES).min(self.bytes / 2);
    }

    /// Prefetches some of the reserve, if any is left.
    #[inline(always)]
    pub fn top_up(&mut self) {
        let bytes = self.reserve.min(TOP_UP_BYTES);
        if bytes > 0 {
            self.reserve -= bytes;
            self.allowed = (self.allowed + bytes).min(self.bytes);
            self.catch_up();
        }
    }

    /// Spreads all but the reserve evenly over so many register tiles.
    #[inline(always)]
    pub fn spread_over(&mut self, register_tiles: usize) {
        self.quota = ((self.bytes - self.reserve) as u32).div_ceil(register_tiles as u32) as usize;
    }

    #[inline(always)]
    pub fn start_register_tile(&mut self) {
        self.allowed = (self.allowed + self.quota).min(self.bytes);
    }

    #[inline(always)]
    pub fn step(&mut self) {
        if self.fetched < self.allowed {
            for start in self.starts {
                prefetch(start.wrapping_add(self.fetched));
            }
            self.fetched += CACHE_LINE;
        }
    }

    /// Prefetches all that is left.
    #[inline(always)]
    pub fn finish(&mut self) {
        self.allowed = self.bytes;
        self.catch_up();
    }

    #[inline(always)]
    fn catch_up(&mut self) {
        while self.fetched < self.allowed {
            self.step();
        }
    }
}
