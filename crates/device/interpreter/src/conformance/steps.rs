//! The steps that the conformance check runs, and where their sequences lie in the caches.

use flowrig_program::Program;
use flowrig_step::{BlockId, BlockTable, CacheEntry, RequestId, Span, StateId, StateView, StateWrite};
use rand::prelude::*;

use crate::formats::BLOCK_SIZE;

const SEQUENCES: usize = 3;
/// The buffers have so many more rows than any step, so that a write past the batch shows.
const SPARE_ROWS: usize = 7;

/// The steps of a check. Each is its first row in the buffers, which is not always zero, as in a rank's second
/// microbatch, and the number of tokens for each sequence.
pub struct Plan(pub(super) &'static [(usize, [usize; SEQUENCES])]);

impl Plan {
    /// The numbers of rows lie below, on and above the sizes of the kernels' tiles. The first sequence grows past two
    /// tiles of attention.
    pub const SMALL: Self = Self(&[
        (0, [65, 0, 0]),
        (0, [1, 0, 0]),
        (0, [1, 1, 1]),
        (3, [0, 14, 1]),
        (0, [13, 1, 2]),
        (5, [47, 16, 0]),
        (0, [1, 3, 4]),
        (1, [1, 1, 15]),
        (0, [2, 29, 33]),
        (7, [0, 1, 1]),
        (0, [5, 0, 0]),
        (0, [10, 20, 3]),
    ]);
    /// These steps fill a GPU's largest tiles, and the first sequence grows past several of its parts of attention.
    pub const LARGE: Self = Self(&[
        (0, [300, 0, 0]),
        (0, [1, 1, 1]),
        (2, [257, 3, 9]),
        (0, [70, 30, 28]),
        (0, [1, 1, 1]),
        (0, [1, 0, 0]),
        (0, [9, 16, 7]),
    ]);
    /// These few rows suit a model that the interpreter is slow on.
    pub const BRIEF: Self = Self(&[(0, [40, 0, 0]), (0, [1, 1, 1]), (0, [1, 0, 0]), (3, [2, 9, 5])]);

    pub(super) fn buffer_rows(&self) -> usize {
        let ends = self.0.iter().map(|(first_row, counts)| first_row + counts.iter().sum::<usize>());
        ends.max().unwrap_or(0) + SPARE_ROWS
    }

    /// Returns the length that the first sequence reaches. No other is longer.
    pub(super) fn longest(&self) -> usize {
        self.0.iter().map(|(_, counts)| counts[0]).sum()
    }

    fn blocks_per_sequence(&self) -> usize {
        self.longest().div_ceil(BLOCK_SIZE)
    }

    pub(super) fn blocks_per_table(&self) -> usize {
        SEQUENCES * self.blocks_per_sequence()
    }
}

/// The last sequence starts as after a prefix hit, with this many of the first one's tokens. It shares their blocks,
/// and starts from the snapshot that the first left in a spare slot.
const SHARED_TOKENS: usize = 2 * BLOCK_SIZE;
const SNAPSHOT: usize = SEQUENCES;

pub(super) struct Sequences<'a> {
    program: &'a Program,
    plan: &'a Plan,
    lens: [usize; SEQUENCES],
    /// The blocks of each table of each sequence, and the slot of each sequence and of the snapshot.
    blocks: Vec<BlockId>,
    slots: Vec<StateId>,
}

impl<'a> Sequences<'a> {
    pub fn new(program: &'a Program, plan: &'a Plan) -> Self {
        let slots = if program.state_len() == 0 { 0 } else { SEQUENCES + 1 };
        Self {
            program,
            plan,
            lens: [0, 0, SHARED_TOKENS],
            blocks: (0..(program.windows.len() * plan.blocks_per_table()) as BlockId).collect(),
            slots: (0..slots as StateId).collect(),
        }
    }

    /// Returns all blocks and slots, always in the order of what they are used for.
    pub fn entries(&self) -> Vec<CacheEntry> {
        let blocks = self.blocks.iter().copied().map(CacheEntry::Block);
        blocks.chain(self.slots.iter().copied().map(CacheEntry::State)).collect()
    }

    /// Gives everything another place in the caches. The caller moves the contents.
    pub fn shuffle(&mut self, random: &mut StdRng) {
        self.blocks.shuffle(random);
        self.slots.shuffle(random);
    }

    /// Appends `counts` random tokens to the sequences, and returns the spans of that step.
    pub fn advance(&mut self, counts: [usize; SEQUENCES], random: &mut StdRng) -> Vec<Span> {
        let mut spans = Vec::new();
        for (sequence, count) in counts.into_iter().enumerate().filter(|&(_, count)| count > 0) {
            // An encoder has no cache, so each of its spans is a whole text.
            let is_encoder = self.blocks.is_empty() && self.slots.is_empty();
            let start = if is_encoder { 0 } else { self.lens[sequence] };
            let end = start + count;
            self.lens[sequence] = end;
            spans.push(Span {
                request: RequestId(sequence as u64),
                start,
                tokens: (0..count).map(|_| random.random_range(0..self.program.vocab_size as u32)).collect(),
                tables: (0..self.program.windows.len()).map(|table| self.table(sequence, table, start, end)).collect(),
                state: self.state(sequence, start, end),
                second_text: (is_encoder && sequence > 0).then_some(count / 3),
                ..Span::default()
            });
        }
        spans
    }

    /// As the scheduler does, this leaves out the blocks that lie behind the table's window.
    fn table(&self, sequence: usize, table: usize, start: usize, end: usize) -> BlockTable {
        let first = self.program.windows[table].map_or(0, |window| (start + 1).saturating_sub(window) / BLOCK_SIZE);
        let block = |index: usize| {
            let is_shared = sequence == SEQUENCES - 1 && index < SHARED_TOKENS / BLOCK_SIZE;
            let owner = if is_shared { 0 } else { sequence };
            self.blocks[(table * SEQUENCES + owner) * self.plan.blocks_per_sequence() + index]
        };
        BlockTable { first, blocks: (first..end.div_ceil(BLOCK_SIZE)).map(block).collect() }
    }

    fn state(&self, sequence: usize, start: usize, end: usize) -> StateView {
        if self.slots.is_empty() {
            return StateView::default();
        }
        let resumes = sequence == SEQUENCES - 1 && start == SHARED_TOKENS;
        let read = (start > 0).then_some(self.slots[if resumes { SNAPSHOT } else { sequence }]);
        let snapshot = StateWrite { end: SHARED_TOKENS, slot: self.slots[SNAPSHOT] };
        let snapshot = (sequence == 0 && (start + 1..end).contains(&SHARED_TOKENS)).then_some(snapshot);
        StateView {
            read,
            writes: snapshot.into_iter().chain([StateWrite { end, slot: self.slots[sequence] }]).collect(),
        }
    }
}
