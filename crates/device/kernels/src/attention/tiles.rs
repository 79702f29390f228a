//! Which tiles of the cache a task reads, and in what order.

use std::ops::Range;

use super::operand::CacheOperand;
use super::plan::Piece;
use super::{Attention, KvCache, SLAB_TOKENS, TILE_SLABS, TILE_TOKENS};
use crate::memory::{CACHE_LINE, prefetch};

/// The positions `start..start + len` of one KV head.
pub(super) struct KvTile<'a, F: CacheOperand> {
    /// Those that attend to it.
    pub pieces: &'a [Piece],
    pub start: usize,
    pub len: usize,
    /// The slabs in which they see anything.
    pub seen: Range<usize>,
    pub keys: [&'a [F::Element]; TILE_SLABS],
    pub values: [&'a [F::Element]; TILE_SLABS],
}

/// Asks for a tile's keys or values a few lines at a time, between the steps of a product. Asked for all at once, they
/// would stall the core, and then leave the memory idle while it computes.
pub(super) struct Fetcher {
    starts: [*const u8; TILE_SLABS],
    fetched: usize,
    bytes: usize,
}

impl Fetcher {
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

/// There is at least one.
pub(super) fn of_task<'a, F: CacheOperand>(
    Attention { plan, scoring, .. }: &'a Attention,
    cache: &'a KvCache,
    task: usize,
) -> impl Iterator<Item = KvTile<'a, F>> {
    let ((kv_head, stretches), memory) = (plan.task(task), cache.memory.as_slice());
    stretches.iter().flat_map(move |stretch| {
        let (pieces, Range { start, end }) = (&plan.pieces[stretch.pieces.clone()], stretch.positions.clone());
        let first_seen = pieces.iter().map(|piece| scoring.first_seen(piece.positions.start)).min().unwrap_or(0);
        let table = plan.table(&pieces[0]);
        (start.max(first_seen / TILE_TOKENS * TILE_TOKENS)..end).step_by(TILE_TOKENS).map(move |start| {
            let len = (end - start).min(TILE_TOKENS);
            let seen = first_seen.saturating_sub(start) / SLAB_TOKENS..len.div_ceil(SLAB_TOKENS);
            let slabs = std::array::from_fn(|slab| {
                // The other slabs are masked, so any valid one will do.
                let position = start + if seen.contains(&slab) { slab } else { seen.start } * SLAB_TOKENS;
                let slab = &memory[cache.layout.slab::<F::Element>(scoring.layer, kv_head, table, position)];
                slab.split_at(slab.len() / 2)
            });
            KvTile { pieces, start, len, seen, keys: slabs.map(|slab| slab.0), values: slabs.map(|slab| slab.1) }
        })
    })
}
