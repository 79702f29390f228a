//! What attention works out once for a step, for all the layers of a block table.
//!
//! The step's rows are cut into *segments*, each of which lies in one slab. They are sorted by block table, which makes
//! neighbours of those that share a prefix. Layers of one shape and window then share a [`Schedule`].

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Mutex;

use flowrig_profile::Phase;

use super::bundles::Pattern;
use super::schedule::Schedule;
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
    /// How many later positions each of its own sees. That is none, except within a picture.
    pub ahead: [u32; SLAB_TOKENS],
    /// How many positions it reads from the same blocks as the segment before it, in whole tiles that lie before the
    /// new positions of both.
    pub shared: usize,
    /// Where its block table lies in `AttentionPlan::blocks`.
    blocks: Range<usize>,
    first_block: usize,
}

impl Segment {
    /// Returns each row with its position.
    pub fn rows(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        (self.first_row..).zip(self.positions.clone())
    }

    pub fn has_sequence_of(&self, other: &Self) -> bool {
        self.blocks == other.blocks
    }
}

/// The rows of a step's attention, and the tasks that they are cut into.
pub struct AttentionPlan {
    pub(super) block_size: usize,
    pub(super) threads: usize,
    pub(super) segments: Vec<Segment>,
    /// Whether each new position is read only by its own row and by the later rows of its sequence.
    pub(super) has_private_writes: bool,
    blocks: Vec<u32>,
    /// A block in which two segments lie in one slab. Such a plan can attend, but it cannot store.
    contested: Option<u32>,
    schedules: Mutex<Vec<Schedule>>,
}

impl AttentionPlan {
    /// The sequences take consecutive rows, starting at `first_row`. The work is cut so that it keeps `threads` busy,
    /// which changes no bits.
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
                    ahead: [0; _],
                    shared: 0,
                    blocks: table.clone(),
                    first_block,
                });
                row += end - start;
                start = end;
            }
        }
        segments.sort_by_key(|segment| &all_blocks[segment.blocks.clone()]);
        let mut plan = Self {
            block_size,
            threads,
            segments,
            has_private_writes: are_listed_once(written.iter().map(|&(block, _)| block as usize), &all_blocks),
            blocks: all_blocks,
            contested,
            schedules: Mutex::default(),
        };
        for index in 1..plan.segments.len() {
            plan.segments[index].shared = plan.shared(&plan.segments[index - 1], &plan.segments[index]);
        }
        plan
    }

    /// Lets each row see `ahead(row)` of the positions after its own, which its sequence computes in this step.
    pub fn looking_ahead(mut self, ahead: impl Fn(usize) -> usize) -> Self {
        for segment in &mut self.segments {
            for (index, (row, _)) in segment.rows().enumerate() {
                segment.ahead[index] = ahead(row) as u32;
            }
        }
        Self { has_private_writes: false, schedules: Mutex::default(), ..self }
    }

    /// Panics if two sequences would write the same part of the cache. Whatever writes it calls this first.
    pub(super) fn assert_single_writers(&self) {
        self.contested.inspect(|block| panic!("two sequences write block {block}"));
    }

    /// Lends the schedule for a pattern, to one job at a time. The first layer that asks for it makes it.
    pub(super) fn with_schedule(&self, pattern: Pattern, job: impl FnOnce(&Schedule)) {
        let mut schedules = self.schedules.lock().expect("a plan is not used after one of its jobs has panicked");
        let index = schedules.iter().position(|schedule| schedule.pattern == pattern).unwrap_or_else(|| {
            schedules.push(Phase::Scheduling.time(|| Schedule::new(self, pattern)));
            schedules.len() - 1
        });
        job(&schedules[index]);
    }

    fn shared(&self, a: &Segment, b: &Segment) -> usize {
        let mut end = a.positions.start.min(b.positions.start);
        if !a.has_sequence_of(b) {
            // Tables that have lost blocks to a sliding window share nothing.
            let has_slid = a.first_block + b.first_block > 0;
            let pairs = self.table(a).blocks.iter().zip(self.table(b).blocks);
            end = end.min(pairs.take_while(|(a, b)| a == b && !has_slid).count() * self.block_size);
        }
        end / TILE_TOKENS * TILE_TOKENS
    }

    #[inline(always)]
    pub(super) fn table(&self, segment: &Segment) -> BlockTable<'_> {
        BlockTable { first: segment.first_block, blocks: &self.blocks[segment.blocks.clone()] }
    }
}

/// Returns whether each of the `written` blocks, which are all in `tables`, is there only once.
fn are_listed_once(written: impl Iterator<Item = usize> + Clone, tables: &[u32]) -> bool {
    let mut bits = vec![0_u64; written.clone().max().unwrap_or(0) / 64 + 1];
    written.for_each(|block| bits[block / 64] |= 1 << (block % 64));
    let is_written = |&&block: &&u32| bits.get(block as usize / 64).is_some_and(|word| word >> (block % 64) & 1 == 1);
    tables.iter().filter(is_written).count() == bits.iter().map(|word| word.count_ones() as usize).sum()
}
