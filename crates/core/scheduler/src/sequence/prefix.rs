//! A sequence's use of the prefix cache: finding what it can start from, and naming what it computes.

use std::ops::Range;

use super::{Caches, Sequence};
use crate::pool::{Pool, PrefixHash};
use crate::tables::CachedBlocks;
use crate::{PlacedCrop, StateWrite};

/// The longest prefix of a sequence that the caches hold.
pub(crate) struct Prefix {
    pub(super) blocks: CachedBlocks,
    snapshot: Option<StateWrite>,
    /// The position up to which KV blocks are cached, with or without a snapshot. If it lies beyond the snapshot, it is
    /// where this prompt branches off an earlier one.
    blocks_end: usize,
}

/// The hashes of a sequence's prefixes, which are computed when they are first needed.
pub(super) struct Hashes {
    pub chain: Vec<PrefixHash>,
    pub block_size: usize,
    pub crops: Vec<PlacedCrop>,
}

impl Hashes {
    /// Returns the hash of the first `blocks` blocks of `tokens`.
    pub fn of(&mut self, tokens: &[u32], blocks: usize) -> PrefixHash {
        for block in self.chain.len() - 1..blocks {
            let positions = block * self.block_size..(block + 1) * self.block_size;
            let crops = &self.crops[self.crops.partition_point(|crop| crop.start < positions.start)..];
            let beginning = crops.iter().take_while(|crop| crop.start < positions.end);
            self.chain.push(beginning.fold(self.chain[block].child(&tokens[positions.clone()]), PrefixHash::with_crop));
        }
        self.chain[blocks]
    }
}

impl Sequence {
    /// Returns how many blocks may come from the cache. They end before the first position whose logits are needed.
    pub(super) fn reusable_blocks(&self) -> usize {
        let blocks = (self.next_query.min(self.tokens.len()) - 1) / self.block_size();
        // Behind a sliding window a cached prefix has gaps, so blocks that are still to be exported must be computed.
        let outbound = self.outbound.as_ref().filter(|_| self.tables.has_sliding_window());
        outbound.map_or(blocks, |outbound| blocks.min(outbound.blocks.start))
    }

    pub fn cached_prefix(&mut self, caches: &Caches) -> Prefix {
        let mut snapshot = None;
        let mut blocks_end = 0;
        let may_start_at = |end, hash| {
            blocks_end = end;
            let found = self.states.as_ref().and_then(|_| caches.states.find(hash));
            snapshot = found.map(|slot| StateWrite { end, slot }).or(snapshot);
            found.is_some() || self.states.is_none()
        };
        let reusable = self.reusable_blocks();
        let hash = |blocks| self.hashes.of(&self.tokens, blocks);
        let blocks = self.tables.find_prefix(&caches.blocks, reusable, hash, may_start_at);
        Prefix { blocks, snapshot, blocks_end }
    }

    pub fn blocks_needed_from(&self, prefix: &Prefix, pool: &Pool) -> usize {
        self.tables.needed_from(&prefix.blocks, self.len(), pool)
    }

    pub fn start_from(&mut self, prefix: Prefix, caches: &mut Caches) {
        self.withdraw_demand(&mut caches.states);
        self.computed = prefix.blocks.len;
        self.has_sampled_since_start = false;
        self.tables.start_from(prefix.blocks, &mut caches.blocks);
        self.snapshot_points.branch = prefix.blocks_end;
        self.states.iter_mut().for_each(|states| states.start_from(prefix.snapshot, &mut caches.states));
        self.renew_lasting_snapshots(&mut caches.states);
    }

    /// Enters into the prefix cache, under their hashes, the blocks whose last position is among `positions`.
    pub(super) fn name_blocks(&mut self, positions: Range<usize>, pool: &mut Pool) {
        if self.prefix_caching {
            for block in positions.start / self.block_size()..positions.end / self.block_size() {
                self.tables.name(block, self.hashes.of(&self.tokens, block + 1), pool);
            }
        }
    }
}
