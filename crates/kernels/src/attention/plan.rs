//! Cuts a step's rows into tasks, once for all layers of a block table.

use std::collections::HashSet;
use std::ops::Range;

use super::SLAB_TOKENS;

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
    blocks: Range<usize>,
    first_block: usize,
}

pub struct AttentionPlan {
    pub(super) block_size: usize,
    pieces: Vec<Piece>,
    blocks: Vec<u32>,
}

impl AttentionPlan {
    /// The sequences take consecutive rows, starting at `first_row`.
    ///
    /// # Panics
    /// If two of them would write the same part of the cache.
    pub fn new<'a>(block_size: usize, first_row: usize, sequences: impl IntoIterator<Item = SequenceRows<'a>>) -> Self {
        let mut plan = Self { block_size, pieces: Vec::new(), blocks: Vec::new() };
        let (mut row, mut written) = (first_row, HashSet::new());
        for SequenceRows { positions, blocks, first_block } in sequences {
            let table = plan.blocks.len()..plan.blocks.len() + blocks.len();
            plan.blocks.extend_from_slice(blocks);
            let mut start = positions.start;
            while start < positions.end {
                let end = (start + 1).next_multiple_of(SLAB_TOKENS).min(positions.end);
                let slab = (blocks[start / block_size - first_block], start % block_size / SLAB_TOKENS);
                assert!(written.insert(slab), "two sequences write block {}", slab.0);
                plan.pieces.push(Piece { first_row: row, positions: start..end, blocks: table.clone(), first_block });
                row += end - start;
                start = end;
            }
        }
        plan
    }

    pub(super) fn task_count(&self, kv_heads: usize) -> usize {
        kv_heads * self.pieces.len()
    }

    /// A task's KV head, piece and block table. Neighbouring tasks share a head, whose keys then stay in the cache.
    #[inline(always)]
    pub(super) fn task(&self, index: usize) -> (usize, &Piece, Table<'_>) {
        let piece = &self.pieces[index % self.pieces.len()];
        (
            index / self.pieces.len(),
            piece,
            Table { first: piece.first_block, blocks: &self.blocks[piece.blocks.clone()] },
        )
    }
}
