//! A sequence's blocks: one table for each group of layers, all from one pool.
//!
//! The table of layers with a window slides. It lets go of the blocks that no later position sees, and holds no more
//! than one step needs.

use std::ops::Range;

use crate::blocks::{BlockHash, BlockPool, Release};
use crate::{BlockId, BlockTable, Capacity};

#[derive(Clone, Copy)]
struct Reach {
    window: Option<usize>,
    block_size: usize,
    max_blocks: usize,
}

impl Reach {
    fn of_each_table(capacity: &Capacity) -> impl Iterator<Item = Self> {
        let block_size = capacity.block_size;
        let reach = move |&window| Self { window, block_size, max_blocks: capacity.max_table_len(window) };
        capacity.windows.iter().map(reach)
    }

    /// The blocks to hold when `computed` of `len` tokens are computed.
    fn blocks(self, computed: usize, len: usize) -> Range<usize> {
        let first = self.window.map_or(0, |window| (computed + 1).saturating_sub(window) / self.block_size);
        first..len.div_ceil(self.block_size).min(first.saturating_add(self.max_blocks))
    }
}

/// The blocks of each table that a sequence needs to start at `len`.
pub(crate) struct Prefix {
    pub len: usize,
    tables: Vec<BlockTable>,
}

pub(crate) struct Tables(Vec<(Reach, BlockTable)>);

impl Tables {
    pub fn new(capacity: &Capacity) -> Self {
        Self(Reach::of_each_table(capacity).map(|reach| (reach, BlockTable::default())).collect())
    }

    pub fn held(&self) -> impl Iterator<Item = BlockId> {
        self.0.iter().flat_map(|(_, table)| table.blocks.iter().copied())
    }

    pub fn has_window(&self) -> bool {
        self.0.iter().any(|(reach, _)| reach.window.is_some())
    }

    /// Each table's block with this index in the sequence.
    pub fn row(&self, index: usize) -> impl Iterator<Item = BlockId> {
        self.0.iter().map(move |(_, table)| table.blocks[index - table.first])
    }

    /// The longest prefix, of at most `blocks` blocks, of which the pool has all that the next position sees.
    pub fn find_prefix(&self, pool: &BlockPool, blocks: usize, mut hash: impl FnMut(usize) -> BlockHash) -> Prefix {
        let block_size = self.0[0].0.block_size;
        let seen = |reach: &Reach, end: usize| reach.blocks(end * block_size, 0).start..end;
        // For each table, the end of the last block that the pool lacks.
        let (mut gap_ends, mut best) = (vec![0; self.0.len()], 0);
        for end in 1..=blocks {
            let hash = hash(end - 1);
            for (table, gap_end) in gap_ends.iter_mut().enumerate() {
                if pool.find((hash, table)).is_none() {
                    *gap_end = end;
                }
            }
            let tables = || self.0.iter().map(|(reach, _)| reach).zip(&gap_ends);
            if tables().all(|(reach, &gap_end)| gap_end <= seen(reach, end).start.min(end - 1)) {
                best = end;
            } else if tables().any(|(reach, &gap_end)| gap_end > seen(reach, blocks).start) {
                break;
            }
        }
        let table = |(table, (reach, _)): (usize, &(Reach, _))| BlockTable {
            first: seen(reach, best).start,
            blocks: seen(reach, best).map(|block| pool.find((hash(block), table)).expect("it was found")).collect(),
        };
        Prefix { len: best * block_size, tables: self.0.iter().enumerate().map(table).collect() }
    }

    /// How many blocks that nobody holds a sequence of `len` tokens needs, if it starts from `prefix`.
    pub fn needed_from(&self, prefix: &Prefix, len: usize, pool: &BlockPool) -> usize {
        let all: usize = self.0.iter().map(|(reach, _)| reach.blocks(prefix.len, len).len()).sum();
        all - prefix.tables.iter().flat_map(|table| &table.blocks).filter(|&&block| pool.is_held(block)).count()
    }

    pub fn start_from(&mut self, prefix: Prefix, pool: &mut BlockPool) {
        self.0.iter_mut().zip(prefix.tables).for_each(|((_, table), found)| *table = found);
        self.held().for_each(|block| pool.share(block));
    }

    /// Lets go of what no position from `computed` on sees.
    pub fn slide(&mut self, computed: usize, pool: &mut BlockPool) {
        for (reach, table) in &mut self.0 {
            let first = reach.blocks(computed, 0).start;
            table.blocks.drain(..first - table.first).for_each(|block| pool.release(block, Release::Passed));
            table.first = first;
        }
    }

    pub fn missing(&self, computed: usize, len: usize) -> usize {
        self.0.iter().map(|(reach, table)| reach.blocks(computed, len).end.saturating_sub(table.end())).sum()
    }

    /// Covers `len` tokens without sliding, unless that needs more than `limit` blocks or than a window may hold.
    pub fn try_cover(&mut self, len: usize, limit: usize, pool: &mut BlockPool) -> bool {
        let end = len.div_ceil(self.0[0].0.block_size);
        let fits = self.0.iter().all(|(reach, table)| end - table.first <= reach.max_blocks)
            && self.0.iter().map(|(_, table)| end.saturating_sub(table.end())).sum::<usize>() <= limit;
        if fits {
            self.0.iter_mut().for_each(|(_, table)| table.blocks.extend((table.end()..end).map(|_| pool.take())));
        }
        fits
    }

    pub fn take_missing(&mut self, computed: usize, len: usize, pool: &mut BlockPool) {
        for (reach, table) in &mut self.0 {
            table.blocks.extend((table.end()..reach.blocks(computed, len).end).map(|_| pool.take()));
        }
    }

    pub fn name(&self, block: usize, hash: BlockHash, pool: &mut BlockPool) {
        self.row(block).enumerate().for_each(|(table, id)| pool.name(id, (hash, table)));
    }

    /// The tables as far as they cover the positions before `end`.
    pub fn before(&self, end: usize) -> Vec<BlockTable> {
        let cut = |(reach, BlockTable { first, blocks }): &(Reach, _)| BlockTable {
            first: *first,
            blocks: blocks[..end.div_ceil(reach.block_size) - first].to_vec(),
        };
        self.0.iter().map(cut).collect()
    }

    /// The last blocks are evicted first, since a block is useless without those before it.
    pub fn release(&mut self, pool: &mut BlockPool) {
        let tables = self.0.iter_mut().map(|(_, table)| std::mem::take(table));
        let mut blocks: Vec<_> = tables.flat_map(|table| (table.first..).zip(table.blocks)).collect();
        blocks.sort_unstable();
        blocks.into_iter().rev().for_each(|(_, block)| pool.release(block, Release::Ended));
    }
}
