//! Adds up the results of a stripe's tiles pairwise, in the way that a binary counter carries.

use std::ops::Range;

use super::partial;
use crate::simd::{Simd, vectorized};

/// Level `n` has a slot for each query, with the sum of `2^n` tiles that waits for the next `2^n`.
pub(super) struct Levels<'a> {
    pub slots: &'a mut [f32],
    pub slot_len: usize,
    /// For each query, this has a bit for each level whose slot is in use.
    pub filled: &'a mut [u32],
}

impl Levels<'_> {
    /// Adds the levels below `level` to the results of a tile for some queries, which have just been written there.
    pub fn carry<S: Simd>(&mut self, simd: S, queries: Range<usize>, level: usize) {
        let len = self.slot_len;
        let level_len = self.filled.len() * len;
        let (below, slots) = self.slots.split_at_mut(level * level_len);
        let slots = &mut slots[queries.start * len..queries.end * len];
        let filled = &mut self.filled[queries.clone()];
        vectorized!(simd, {
            for lower in 0..level {
                let others = &below[lower * level_len + queries.start * len..][..slots.len()];
                for (query, filled) in filled.iter().enumerate() {
                    if filled >> lower & 1 == 1 {
                        partial::add(simd, &mut slots[query * len..][..len], &others[query * len..][..len]);
                    }
                }
            }
            for filled in filled {
                *filled = (*filled >> level | 1) << level;
            }
        });
    }

    /// Adds up what a query has left, from the lowest level on, as if the missing tiles were empty. It uses them up.
    #[inline(always)]
    pub fn total<S: Simd>(&mut self, simd: S, query: usize) -> &mut [f32] {
        let len = self.slot_len;
        let count = self.filled.len();
        let mut filled = std::mem::take(&mut self.filled[query]);
        if filled == 0 {
            partial::clear(&mut self.slots[query * len..][..len]);
            filled = 1;
        }
        let lowest = |filled: u32| (filled.trailing_zeros() as usize * count + query) * len;
        while !filled.is_power_of_two() {
            let lower = lowest(filled);
            filled &= filled - 1;
            let (below, slots) = self.slots.split_at_mut(lowest(filled));
            partial::add(simd, &mut slots[..len], &below[lower..][..len]);
        }
        &mut self.slots[lowest(filled)..][..len]
    }
}
