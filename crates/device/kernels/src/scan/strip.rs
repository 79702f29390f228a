//! A *strip* is a few neighbouring columns of a head's state. It is copied to memory of its own, where it stays in the
//! L1 cache while all rows of a span pass over it. In its slot, its rows would fall into too few of the cache's sets.

use std::ops::Range;

use super::job::Job;
use crate::simd::Simd;

pub(super) const MAX_VECTORS: usize = 4;
/// With keys of 128 channels, a strip of this many columns fills half of the smallest L1 cache.
const MAX_COLUMNS: usize = 32;

/// A value for each column of a strip.
pub(super) type Line<S> = [<S as Simd>::Vector; MAX_VECTORS];

pub(super) struct Strip<'a, S> {
    pub simd: S,
    /// This has `COLUMNS` values for each channel of a key. Columns beyond the head's last are zero.
    pub values: &'a mut [f32],
}

impl<S: Simd> Strip<'_, S> {
    pub const COLUMNS: usize = if S::TILE_COLUMNS < MAX_COLUMNS { S::TILE_COLUMNS } else { MAX_COLUMNS };
    pub const VECTORS: usize = Self::COLUMNS / S::LANES;

    /// Loads up to `COLUMNS` values, and fills the line up with zeros.
    #[inline(always)]
    pub fn load_line(simd: S, values: &[f32]) -> Line<S> {
        let mut line = [simd.zero(); MAX_VECTORS];
        for index in 0..Self::VECTORS {
            line[index] = simd.load_part(&values[values.len().min(index * S::LANES)..]);
        }
        line
    }

    #[inline(always)]
    pub fn store_line(simd: S, line: Line<S>, values: &mut [f32]) {
        let len = values.len();
        for index in 0..Self::VECTORS {
            simd.store_part(line[index], &mut values[len.min(index * S::LANES)..]);
        }
    }
}

impl Job<'_> {
    /// Fills a strip with some `columns` of a head's state in a slot, or without one with zeros.
    #[inline(always)]
    pub fn load_strip<S: Simd>(&self, strip: &mut Strip<S>, slot: Option<usize>, head: usize, columns: &Range<usize>) {
        let Some(slot) = slot else { return strip.values.fill(0.0) };
        let start = self.state_start(head) + columns.start;
        for (channel, line) in strip.values.chunks_exact_mut(Strip::<S>::COLUMNS).enumerate() {
            // SAFETY: no other sequence writes this slot, and no other task of this one these columns.
            let stored = unsafe { self.states.read(slot, start + channel * self.layer.value_head_size, columns.len()) };
            Strip::store_line(strip.simd, Strip::load_line(strip.simd, stored), line);
        }
    }

    #[inline(always)]
    pub fn save_strip<S: Simd>(&self, strip: &Strip<S>, slot: usize, head: usize, columns: &Range<usize>) {
        let start = self.state_start(head) + columns.start;
        for (channel, line) in strip.values.chunks_exact(Strip::<S>::COLUMNS).enumerate() {
            // SAFETY: no other sequence uses this slot, and no other task of this one these columns.
            let stored = unsafe { self.states.part(slot, start + channel * self.layer.value_head_size, columns.len()) };
            Strip::store_line(strip.simd, Strip::load_line(strip.simd, line), stored);
        }
    }
}
