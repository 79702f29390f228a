//! Cuts a step's rows into tasks, once for all layers of a block table.
//!
//! Sequences whose tables begin with the same blocks are bundled, as in Hydragen: their queries meet each shared tile
//! as one matrix, and then each goes on with its own tiles. Every row still folds the same tiles in the same order.

use std::collections::HashSet;
use std::ops::Range;

use super::{SLAB_TOKENS, TILE_TOKENS};

/// Consecutive positions of one sequence.
pub struct SequenceRows<'a> {
    pub positions: Range<usize>,
    /// The sequence's block table from `first_block` on, which covers `positions` and all that they see.
    pub blocks: &'a [u32],
    pub first_block: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    pub first: usize,
    pub blocks: &'a [u32],
}

/// The new positions of one sequence that lie in one slab.
pub(super) struct Piece {
    pub first_row: usize,
    pub positions: Range<usize>,
    /// How many positions the pieces before it in its bundle have.
    pub offset: usize,
    blocks: Range<usize>,
    first_block: usize,
}

/// Tiles that are the same for some neighbouring pieces.
pub(super) struct Stretch {
    pub pieces: Range<usize>,
    pub positions: Range<usize>,
}

pub struct AttentionPlan {
    pub(super) block_size: usize,
    pub(super) pieces: Vec<Piece>,
    /// For each bundle. The first stretch has all its pieces, and a piece's stretches follow each other by position.
    bundles: Vec<Vec<Stretch>>,
    blocks: Vec<u32>,
}

impl AttentionPlan {
    /// The sequences take consecutive rows, starting at `first_row`. Bundles stay small enough to leave one for each of
    /// the `threads`.
    ///
    /// # Panics
    /// If two sequences would write the same part of the cache.
    pub fn new<'a>(
        block_size: usize,
        first_row: usize,
        threads: usize,
        sequences: impl IntoIterator<Item = SequenceRows<'a>>,
    ) -> Self {
        let (mut pieces, mut all_blocks) = (Vec::new(), Vec::new());
        let (mut row, mut written) = (first_row, HashSet::new());
        for SequenceRows { positions, blocks, first_block } in sequences {
            let table = all_blocks.len()..all_blocks.len() + blocks.len();
            all_blocks.extend_from_slice(blocks);
            let mut start = positions.start;
            while start < positions.end {
                let end = (start + 1).next_multiple_of(SLAB_TOKENS).min(positions.end);
                let slab = (blocks[start / block_size - first_block], start % block_size / SLAB_TOKENS);
                assert!(written.insert(slab), "two sequences write block {}", slab.0);
                pieces.push(Piece {
                    first_row: row,
                    positions: start..end,
                    offset: 0,
                    blocks: table.clone(),
                    first_block,
                });
                row += end - start;
                start = end;
            }
        }
        // Those that share the most become neighbours. Pieces that fill a bundle must not come between them.
        let max_positions = (row - first_row).div_ceil(threads).min(SLAB_TOKENS);
        pieces.sort_by_key(|piece| (piece.positions.len() < max_positions).then(|| &all_blocks[piece.blocks.clone()]));
        let mut plan = Self { block_size, pieces, bundles: Vec::new(), blocks: all_blocks };
        plan.bundle(max_positions);
        plan
    }

    fn bundle(&mut self, max_positions: usize) {
        let mut first = 0;
        while first < self.pieces.len() {
            // With each piece's next neighbour.
            let (mut shared, mut positions) = (Vec::new(), self.pieces[first].positions.len());
            for next in first + 1..self.pieces.len() {
                let total = positions + self.pieces[next].positions.len();
                let len = if total <= max_positions {
                    self.shared_len(&self.pieces[next - 1], &self.pieces[next])
                } else {
                    0
                };
                if len == 0 {
                    break;
                }
                (self.pieces[next].offset, positions) = (positions, total);
                shared.push(len);
            }
            let mut stretches = Vec::new();
            self.add_stretches(first, &shared, 0, &mut stretches);
            self.bundles.push(stretches);
            first += shared.len() + 1;
        }
    }

    /// In whole tiles, which lie before both.
    fn shared_len(&self, a: &Piece, b: &Piece) -> usize {
        let (blocks, has_slid) =
            (self.table(a).blocks.iter().zip(self.table(b).blocks), a.first_block + b.first_block > 0);
        let same = blocks.take_while(|(a, b)| a == b && !has_slid).count();
        (same * self.block_size).min(a.positions.start).min(b.positions.start) / TILE_TOKENS * TILE_TOKENS
    }

    /// Walks the tree of the prefixes of the pieces from `first` on, which have come as far as `start`.
    fn add_stretches(&self, mut first: usize, shared: &[usize], start: usize, stretches: &mut Vec<Stretch>) {
        let end = shared.iter().copied().min().unwrap_or(self.pieces[first].positions.end);
        stretches.push(Stretch { pieces: first..first + shared.len() + 1, positions: start..end });
        for branch in shared.split(|&len| len == end).filter(|_| !shared.is_empty()) {
            self.add_stretches(first, branch, end, stretches);
            first += branch.len() + 1;
        }
    }

    pub(super) fn task_count(&self, kv_heads: usize) -> usize {
        kv_heads * self.bundles.len()
    }

    /// A task's KV head and bundle. Neighbouring tasks share a head, whose keys then stay in the cache.
    #[inline(always)]
    pub(super) fn task(&self, index: usize) -> (usize, &[Stretch]) {
        (index / self.bundles.len(), &self.bundles[index % self.bundles.len()])
    }

    #[inline(always)]
    pub(super) fn table(&self, piece: &Piece) -> Table<'_> {
        Table { first: piece.first_block, blocks: &self.blocks[piece.blocks.clone()] }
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
        let describe = |Stretch { pieces, positions }: &Stretch| {
            let rows = Vec::from_iter(plan.pieces[pieces.clone()].iter().map(|piece| piece.first_row));
            format!("{rows:?} {positions:?}")
        };
        let bundles = Vec::from_iter(plan.bundles.iter().map(|bundle| Vec::from_iter(bundle.iter().map(describe))));
        assert_eq!(bundles[0], ["[0, 3, 2] 0..64", "[0, 3] 64..192", "[0] 192..256", "[3] 192..256", "[2] 64..128"]);
        assert_eq!(bundles[1..], [["[1] 0..128"]]);
    }
}
