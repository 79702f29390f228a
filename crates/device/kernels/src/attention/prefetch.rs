//! Prefetches the next tile of the cache between the steps of a product.

use super::STREAMS;
use crate::memory::{CACHE_LINE, prefetch};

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
}

impl Prefetcher {
    pub const IDLE: Self = Self::new([std::ptr::null(); STREAMS], 0);

    pub const fn new(starts: [*const u8; STREAMS], bytes: usize) -> Self {
        Self { starts, bytes, fetched: 0, allowed: 0, quota: 0 }
    }

    /// Spreads the prefetches evenly over so many register tiles.
    #[inline(always)]
    pub fn spread_over(&mut self, register_tiles: usize) {
        self.quota = (self.bytes as u32).div_ceil(register_tiles as u32) as usize;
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

    /// Prefetches what is left, which is something only after a tile with few positions.
    #[inline(always)]
    pub fn finish(&mut self) {
        self.allowed = self.bytes;
        while self.fetched < self.allowed {
            self.step();
        }
    }
}
