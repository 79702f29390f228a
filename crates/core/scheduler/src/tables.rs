//! A sequence's block tables.
//!
//! Layers with the same attention window are put into groups of equal size, and each group has one table, so all tables
//! can take their blocks from one pool. The table of layers with a sliding window lets go of the blocks that no later
//! position attends to, and holds no more than one step needs.

use std::ops::Range;

use crate::pool::{Pool, PrefixHash, Release};
use crate::{BlockId, BlockTable, Capacity};

/// Decides which of a sequence's blocks one table holds.
#[derive(Clone, Copy)]
struct Window {
    /// The number of positions that a token attends to, or `None` for all.
    len: Option<usize>,
    block_size: usize,
    max_blocks: usize,
}

impl Window {
    /// Returns the index of the first block that the token at `position` attends to.
    fn first_block(self, position: usize) -> usize {
        self.len.map_or(0, |len| (position + 1).saturating_sub(len) / self.block_size)
    }

    /// Returns the indices of the blocks to hold when `computed` of `len` tokens are computed.
    fn blocks(self, computed: usize, len: usize) -> Range<usize> {
        let first = self.first_block(computed);
        first..len.div_ceil(self.block_size).min(first.saturating_add(self.max_blocks))
    }
}

/// The cached blocks of each table with which a sequence can start after its first `len` tokens.
pub(crate) struct CachedBlocks {
    pub len: usize,
    tables: Vec<BlockTable>,
}

pub(crate) struct Tables(Vec<(Window, BlockTable)>);

impl Tables {
    pub fn new(capacity: &Capacity) -> Self {
        let window = |&len| Window { len, block_size: capacity.block_size, max_blocks: capacity.max_table_len(len) };
        Self(capacity.windows.iter().map(|len| (window(len), BlockTable::default())).collect())
    }

    pub fn held(&self) -> impl Iterator<Item = BlockId> {
        self.0.iter().flat_map(|(_, table)| table.blocks.iter().copied())
    }

    fn windows(&self) -> impl Iterator<Item = Window> {
        self.0.iter().map(|&(window, _)| window)
    }

    pub fn has_sliding_window(&self) -> bool {
        self.windows().any(|window| window.len.is_some())
    }

    /// Returns a *stripe*: the block with this index in the sequence, from each table.
    pub fn stripe(&self, index: usize) -> impl Iterator<Item = BlockId> {
        self.0.iter().map(move |(_, table)| table.blocks[index - table.first])
    }

    /// Finds the longest prefix of at most `max_blocks` blocks for which the pool has every block that the next
    /// position attends to. `hash(n)` is the hash of the first `n` blocks, and `may_start_at` can reject a prefix,
    /// given its length in tokens and its hash.
    pub fn find_prefix(
        &self,
        pool: &Pool,
        max_blocks: usize,
        mut hash: impl FnMut(usize) -> PrefixHash,
        mut may_start_at: impl FnMut(usize, PrefixHash) -> bool,
    ) -> CachedBlocks {
        let Some(Window { block_size, .. }) = self.windows().next() else {
            return CachedBlocks { len: 0, tables: Vec::new() };
        };
        let first_needed = |window: Window, blocks: usize| window.first_block(blocks * block_size);
        // For each table, the end of the last block that the pool lacks.
        let mut gap_ends = vec![0; self.0.len()];
        let mut best = 0;
        for blocks in 1..=max_blocks {
            let hash = hash(blocks);
            for (table, gap_end) in gap_ends.iter_mut().enumerate() {
                if pool.find((hash, table)).is_none() {
                    *gap_end = blocks;
                }
            }
            let gaps = || self.windows().zip(&gap_ends);
            if gaps().all(|(window, &gap_end)| gap_end <= first_needed(window, blocks).min(blocks - 1)) {
                best = if may_start_at(blocks * block_size, hash) { blocks } else { best };
            } else if gaps().any(|(window, &gap_end)| gap_end > first_needed(window, max_blocks)) {
                break;
            }
        }
        let tables = self.windows().enumerate().map(|(table, window)| {
            let first = first_needed(window, best);
            let blocks = (first..best).map(|block| pool.find((hash(block + 1), table)).expect("it was found above"));
            BlockTable { first, blocks: blocks.collect() }
        });
        CachedBlocks { len: best * block_size, tables: tables.collect() }
    }

    /// Returns how many available blocks a sequence of `len` tokens takes if it starts from `prefix`.
    pub fn needed_from(&self, prefix: &CachedBlocks, len: usize, pool: &Pool) -> usize {
        let all: usize = self.windows().map(|window| window.blocks(prefix.len, len).len()).sum();
        all - prefix.tables.iter().flat_map(|table| &table.blocks).filter(|&&block| pool.is_held(block)).count()
    }

    pub fn start_from(&mut self, prefix: CachedBlocks, pool: &mut Pool) {
        self.0.iter_mut().zip(prefix.tables).for_each(|((_, table), found)| *table = found);
        self.held().for_each(|block| pool.share(block));
    }

    /// Lets go of the blocks that no position from `computed` on attends to.
    pub fn slide(&mut self, computed: usize, pool: &mut Pool) {
        for (window, table) in &mut self.0 {
            let first = window.first_block(computed);
            if first > table.first {
                table.blocks.drain(..first - table.first).for_each(|block| pool.release(block, Release::Passed));
                table.first = first;
            }
        }
    }

    /// Returns how many blocks [`take_missing`](Self::take_missing) would take.
    pub fn missing(&self, computed: usize, len: usize) -> usize {
        self.0.iter().map(|(window, table)| window.blocks(computed, len).end.saturating_sub(table.end())).sum()
    }

    /// Takes the blocks for `len` tokens, as far as each window holds them at once.
    pub fn take_missing(&mut self, computed: usize, len: usize, pool: &mut Pool) {
        for (window, table) in &mut self.0 {
            table.blocks.extend((table.end()..window.blocks(computed, len).end).map(|_| pool.take()));
        }
    }

    /// Covers `len` tokens without sliding. Returns false if that needs more than `limit` blocks or than a window
    /// holds.
    pub fn try_cover(&mut self, len: usize, limit: usize, pool: &mut Pool) -> bool {
        let end = len.div_ceil(self.0[0].0.block_size);
        let fits = self.0.iter().all(|(window, table)| end - table.first <= window.max_blocks)
            && self.0.iter().map(|(_, table)| end.saturating_sub(table.end())).sum::<usize>() <= limit;
        if fits {
            self.0.iter_mut().for_each(|(_, table)| table.blocks.extend((table.end()..end).map(|_| pool.take())));
        }
        fits
    }

    /// Offers the stripe with this index for sharing.
    pub fn name(&self, index: usize, hash: PrefixHash, pool: &mut Pool) {
        self.stripe(index).enumerate().for_each(|(table, block)| pool.name(block, (hash, table)));
    }

    /// Returns copies of the tables as far as they cover the positions before `end`.
    pub fn before(&self, end: usize) -> Vec<BlockTable> {
        let cut = |(window, BlockTable { first, blocks }): &(Window, _)| BlockTable {
            first: *first,
            blocks: blocks[..end.div_ceil(window.block_size) - first].to_vec(),
        };
        self.0.iter().map(cut).collect()
    }

    /// Lets go of all blocks. The last are evicted first, since a block is useless without those before it.
    pub fn release(&mut self, pool: &mut Pool) {
        let tables = self.0.iter_mut().map(|(_, table)| std::mem::take(table));
        let mut blocks: Vec<_> = tables.flat_map(|table| (table.first..).zip(table.blocks)).collect();
        blocks.sort_unstable();
        blocks.into_iter().rev().for_each(|(_, block)| pool.release(block, Release::Finished));
    }
}
