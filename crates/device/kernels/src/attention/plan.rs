//! Cuts a step's rows into tasks, once for all the layers of a block table. The cache is stored in *slabs* of 16
//! positions, and attention reads it in *tiles* of four slabs.
//!
//! The rows are cut into *segments*, each of which lies in one slab. Short segments whose block tables begin with the
//! same blocks form a *bundle*, as in cascade attention or Hydragen: their queries are multiplied with each shared tile
//! as one matrix, and then each segment goes on with its own tiles. A row still reads the same tiles in the same order
//! as it would alone, so bundles change no bits. A task is one KV head of one bundle.

use std::collections::HashSet;
use std::ops::Range;

use super::{SLAB_TOKENS, TILE_TOKENS};

/// The consecutive positions that one sequence computes in a step.
pub struct SequenceRows<'a> {
    pub positions: Range<usize>,
    /// The sequence's block table from `first_block` on, which covers `positions` and all that they attend to.
    pub blocks: &'a [u32],
    pub first_block: usize,
}

/// A sequence's blocks from the `first` on. Any before that have left its sliding window.
#[derive(Clone, Copy)]
pub(super) struct BlockTable<'a> {
    pub first: usize,
    pub blocks: &'a [u32],
}

/// The new positions of one sequence that lie in one slab.
pub(super) struct Segment {
    pub first_row: usize,
    pub positions: Range<usize>,
    /// The number of positions in the earlier segments of its bundle.
    pub offset: usize,
    /// How many later positions each of its own sees. That is none, except within a picture.
    pub ahead: [u32; SLAB_TOKENS],
    /// Where its block table lies in `AttentionPlan::blocks`.
    blocks: Range<usize>,
    first_block: usize,
}

impl Segment {
    /// Returns each row with its position.
    pub fn rows(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        (self.first_row..).zip(self.positions.clone())
    }

    /// Returns a segment with the same blocks that has only `row`, at `position`, and is in no bundle.
    pub fn with_row(&self, row: usize, position: usize) -> Self {
        Self { first_row: row, positions: position..position + 1, offset: 0, blocks: self.blocks.clone(), ..*self }
    }
}

/// The tiles at `positions`, which are the same for all of some neighbouring `segments`.
pub(super) struct TileRun {
    pub segments: Range<usize>,
    pub positions: Range<usize>,
}

/// The tasks of a step's attention.
pub struct AttentionPlan {
    pub(super) block_size: usize,
    pub(super) segments: Vec<Segment>,
    /// The runs of each bundle. The first has all the bundle's segments, and a segment's runs are in order of position.
    pub(super) bundles: Vec<Vec<TileRun>>,
    blocks: Vec<u32>,
    /// A block in which two segments lie in one slab. Such a plan can attend, but it cannot store.
    contested: Option<u32>,
}

impl AttentionPlan {
    /// The sequences take consecutive rows, starting at `first_row`. Bundles stay small enough to leave one for each of
    /// the `threads`.
    pub fn new<'a>(
        block_size: usize,
        first_row: usize,
        threads: usize,
        sequences: impl IntoIterator<Item = SequenceRows<'a>>,
    ) -> Self {
        let mut segments = Vec::new();
        let mut all_blocks = Vec::new();
        let mut written = HashSet::new();
        let mut contested = None;
        let mut row = first_row;
        for SequenceRows { positions, blocks, first_block } in sequences {
            let table = all_blocks.len()..all_blocks.len() + blocks.len();
            all_blocks.extend_from_slice(blocks);
            let mut start = positions.start;
            while start < positions.end {
                let end = (start + 1).next_multiple_of(SLAB_TOKENS).min(positions.end);
                let slab = (blocks[start / block_size - first_block], start % block_size / SLAB_TOKENS);
                contested = contested.or((!written.insert(slab)).then_some(slab.0));
                segments.push(Segment {
                    first_row: row,
                    positions: start..end,
                    offset: 0,
                    ahead: [0; _],
                    blocks: table.clone(),
                    first_block,
                });
                row += end - start;
                start = end;
            }
        }
        // Sorting by block table makes neighbours of the segments that share the most. Those that fill a bundle by
        // themselves go first, so that they do not come between.
        let max_positions = (row - first_row).div_ceil(threads).min(SLAB_TOKENS);
        segments.sort_by_key(|segment| {
            (segment.positions.len() < max_positions).then(|| &all_blocks[segment.blocks.clone()])
        });
        let mut plan = Self { block_size, segments, bundles: Vec::new(), blocks: all_blocks, contested };
        plan.bundle(max_positions);
        plan
    }

    /// Lets each row see `ahead(row)` of the positions after its own, which its sequence computes in this step.
    pub fn looking_ahead(mut self, ahead: impl Fn(usize) -> usize) -> Self {
        // Only the last run of a segment has it alone.
        for run in self.bundles.iter_mut().flatten().filter(|run| run.segments.len() == 1) {
            let segment = &mut self.segments[run.segments.start];
            for (index, (row, position)) in segment.rows().enumerate() {
                segment.ahead[index] = ahead(row) as u32;
                run.positions.end = run.positions.end.max(position + 1 + ahead(row));
            }
        }
        self
    }

    /// Panics if two sequences would write the same part of the cache. Whatever writes it calls this first.
    pub(super) fn assert_single_writers(&self) {
        self.contested.inspect(|block| panic!("two sequences write block {block}"));
    }

    /// Groups neighbouring segments that share tiles into bundles of at most `max_positions`.
    fn bundle(&mut self, max_positions: usize) {
        let mut first = 0;
        while first < self.segments.len() {
            // This lists how many positions each segment shares with the next.
            let mut shared = Vec::new();
            let mut positions = self.segments[first].positions.len();
            for next in first + 1..self.segments.len() {
                let total = positions + self.segments[next].positions.len();
                let len = if total <= max_positions { self.shared_with_previous(next) } else { 0 };
                if len == 0 {
                    break;
                }
                self.segments[next].offset = positions;
                positions = total;
                shared.push(len);
            }
            let mut runs = Vec::new();
            self.add_runs(first, &shared, 0, &mut runs);
            self.bundles.push(runs);
            first += shared.len() + 1;
        }
    }

    /// Returns how many positions a segment and the one before both read from the same blocks, in whole tiles that lie
    /// before the new positions of both. Tables that have lost blocks to a sliding window share nothing.
    fn shared_with_previous(&self, segment: usize) -> usize {
        let [a, b] = [segment - 1, segment].map(|index| &self.segments[index]);
        let has_slid = a.first_block + b.first_block > 0;
        let pairs = self.table(a).blocks.iter().zip(self.table(b).blocks);
        let same = pairs.take_while(|(a, b)| a == b && !has_slid).count();
        (same * self.block_size).min(a.positions.start).min(b.positions.start) / TILE_TOKENS * TILE_TOKENS
    }

    /// Adds the runs from position `start` on, for the segments from `first` on, of which each has `shared` positions
    /// in common with the next. Their prefixes form a tree, and this walks it depth first.
    fn add_runs(&self, mut first: usize, shared: &[usize], start: usize, runs: &mut Vec<TileRun>) {
        let end = shared.iter().copied().min().unwrap_or(self.segments[first].positions.end);
        runs.push(TileRun { segments: first..first + shared.len() + 1, positions: start..end });
        for branch in shared.split(|&len| len == end).filter(|_| !shared.is_empty()) {
            self.add_runs(first, branch, end, runs);
            first += branch.len() + 1;
        }
    }

    pub(super) fn task_count(&self, kv_heads: usize) -> usize {
        kv_heads * self.bundles.len()
    }

    /// Returns a task's KV head and bundle. Neighbouring tasks have the same head, whose keys then stay in the CPU's
    /// cache.
    #[inline(always)]
    pub(super) fn task(&self, index: usize) -> (usize, &[TileRun]) {
        (index / self.bundles.len(), &self.bundles[index % self.bundles.len()])
    }

    #[inline(always)]
    pub(super) fn table(&self, segment: &Segment) -> BlockTable<'_> {
        BlockTable { first: segment.first_block, blocks: &self.blocks[segment.blocks.clone()] }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_shared_tile_is_read_once_for_its_whole_branch() {
        let tables: [&[u32]; 4] = [&[1, 2, 3, 4], &[9, 10], &[1, 5], &[1, 2, 3, 6]];
        let decode = |blocks: &'static [u32]| {
            let position = blocks.len() * TILE_TOKENS - 1;
            SequenceRows { positions: position..position + 1, blocks, first_block: 0 }
        };
        let plan = AttentionPlan::new(TILE_TOKENS, 0, 1, tables.map(decode));
        let describe = |TileRun { segments, positions }: &TileRun| {
            let rows = Vec::from_iter(plan.segments[segments.clone()].iter().map(|segment| segment.first_row));
            format!("{rows:?} {positions:?}")
        };
        let bundles = Vec::from_iter(plan.bundles.iter().map(|bundle| Vec::from_iter(bundle.iter().map(describe))));
        assert_eq!(bundles[0], ["[0, 3, 2] 0..64", "[0, 3] 64..192", "[0] 192..256", "[3] 192..256", "[2] 64..128"]);
        assert_eq!(bundles[1..], [["[1] 0..128"]]);
    }
}
