//! Finds the tiles of the cache that a task reads, in order, and prefetches them. A *tile* is four *slabs* of 16
//! positions each. `plan.rs` defines tasks and segments.

use std::ops::Range;

use super::operand::CacheOperand;
use super::plan::Segment;
use super::{Attention, KvCache, SLAB_TOKENS, TILE_SLABS, TILE_TOKENS};
use crate::memory::{CACHE_LINE, prefetch};

/// The keys and values of one KV head at the positions `start..start + len`, slab by slab.
pub(super) struct KvTile<'a, F: CacheOperand> {
    /// The segments that attend to this tile.
    pub segments: &'a [Segment],
    pub start: usize,
    pub len: usize,
    /// The slabs with any position that those segments attend to.
    pub visible: Range<usize>,
    pub keys: [&'a [F::Element]; TILE_SLABS],
    pub values: [&'a [F::Element]; TILE_SLABS],
}

/// Prefetches a tile's keys or values a few cache lines at a time, between the steps of a product. Prefetching them all
/// at once would stall the core, and then leave the memory idle while the core computes.
pub(super) struct Prefetcher {
    starts: [*const u8; TILE_SLABS],
    fetched: usize,
    bytes: usize,
}

impl Prefetcher {
    pub const IDLE: Self = Self { starts: [std::ptr::null(); TILE_SLABS], fetched: 0, bytes: 0 };

    pub fn new<Element>(slabs: [&[Element]; TILE_SLABS]) -> Self {
        Self { starts: slabs.map(|slab| slab.as_ptr().cast()), fetched: 0, bytes: size_of_val(slabs[0]) }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        if self.fetched < self.bytes {
            for start in self.starts {
                prefetch(start.wrapping_add(self.fetched));
            }
            self.fetched += CACHE_LINE;
        }
    }

    pub fn finish(mut self) {
        while self.fetched < self.bytes {
            self.step();
        }
    }
}

/// Returns the tiles of a task, of which there is at least one. Those before its sliding window are skipped.
pub(super) fn of_task<'a, F: CacheOperand>(
    Attention { plan, scoring, .. }: &'a Attention,
    cache: &'a KvCache,
    task: usize,
) -> impl Iterator<Item = KvTile<'a, F>> {
    let (kv_head, runs) = plan.task(task);
    let keys_len = cache.layout.keys_len::<F::Element>(scoring.layer);
    let memory = cache.memory.as_slice();
    runs.iter().flat_map(move |run| {
        let segments = &plan.segments[run.segments.clone()];
        let Range { start, end } = run.positions;
        let first_visible =
            segments.iter().map(|segment| scoring.first_visible(segment.positions.start)).min().unwrap_or(0);
        let table = plan.table(&segments[0]);
        (start.max(first_visible / TILE_TOKENS * TILE_TOKENS)..end).step_by(TILE_TOKENS).map(move |start| {
            let len = (end - start).min(TILE_TOKENS);
            let visible = first_visible.saturating_sub(start) / SLAB_TOKENS..len.div_ceil(SLAB_TOKENS);
            let slabs = std::array::from_fn(|slab| {
                // A hidden slab may have no block. Its scores are masked, so a visible one can stand in for it.
                let position = start + if visible.contains(&slab) { slab } else { visible.start } * SLAB_TOKENS;
                let slab = &memory[cache.layout.slab::<F::Element>(scoring.layer, kv_head, table, position)];
                slab.split_at(keys_len)
            });
            KvTile { segments, start, len, visible, keys: slabs.map(|slab| slab.0), values: slabs.map(|slab| slab.1) }
        })
    })
}
