//! Keeps track of which rows of the drafter's cache have been written.
//!
//! Under a load at which drafts do not pay, the drafter is not fed, so a block may hold the target's rows of one
//! sequence beside the drafter's rows of an earlier one. The drafter's tables leave such blocks out. Its keys have been
//! rotated by their true positions, so it then merely sees less of the text.

use std::ops::Range;

use flowrig_program::{Operation, Program};
use flowrig_step::{BlockId, BlockTable, Capacity, Span};

pub(crate) struct FilledRows {
    block_size: usize,
    /// The block tables that have a cache of the drafter.
    tables: Vec<usize>,
    /// For each block of those tables, the number of its first positions that the drafter has been fed.
    rows: Vec<u32>,
}

impl FilledRows {
    pub fn new(program: &Program, first: &[Operation], capacity: &Capacity) -> Self {
        let table_of = |operation: &Operation| match operation {
            Operation::Attend(attend) => Some(program.paged_caches[attend.cache].table),
            Operation::Index(index) => Some(program.paged_caches[index.cache].table),
            _ => None,
        };
        let tables = first.iter().filter_map(table_of).collect();
        Self { block_size: capacity.block_size, tables, rows: vec![0; capacity.blocks] }
    }

    pub fn of_block(&mut self, block: BlockId) -> &mut u32 {
        &mut self.rows[block as usize]
    }

    /// Returns how many rows are filled in all the drafter's blocks that a sequence holds at this index.
    fn at(&self, tables: &[BlockTable], index: usize) -> usize {
        let block = |table: &BlockTable| Some(table.blocks[index.checked_sub(table.first)?]);
        let blocks = self.tables.iter().filter_map(|&table| block(&tables[table]));
        blocks.map(|block| self.rows[block as usize] as usize).fold(self.block_size, usize::min)
    }

    /// Calls `change` with the count of each block that `positions` reach, and with their offsets in that block.
    fn update(&mut self, tables: &[BlockTable], positions: Range<usize>, change: impl Fn(&mut u32, Range<u32>)) {
        for index in positions.start / self.block_size..positions.end.div_ceil(self.block_size) {
            let offset = |position: usize| position.saturating_sub(index * self.block_size).min(self.block_size) as u32;
            for table in self.tables.iter().map(|&table| &tables[table]) {
                let rows = &mut self.rows[table.blocks[index - table.first] as usize];
                change(rows, offset(positions.start)..offset(positions.end));
            }
        }
    }

    /// Notes that the target has written the span's positions, which makes the drafter's rows there stale.
    pub fn outdate(&mut self, span: &Span) {
        self.update(&span.tables, span.positions(), |rows, offsets| *rows = offsets.start.min(*rows));
    }

    /// Notes that the drafter is fed the span's first `len` positions, and returns those that it can take. It has to
    /// skip the rest of a block in which it has missed a row.
    pub fn fill(&mut self, span: &Span, len: usize) -> Option<Range<usize>> {
        let has_gap = self.at(&span.tables, span.start / self.block_size) < span.start % self.block_size;
        let positions = span.start.next_multiple_of(if has_gap { self.block_size } else { 1 })..span.start + len;
        (!positions.is_empty()).then(|| {
            self.update(&span.tables, positions.clone(), |rows, offsets| *rows = offsets.end);
            positions
        })
    }

    /// Returns the drafter's span of `tokens` from position `start` on, without the stale blocks that lie wholly before
    /// `fed`, a position from which on it has written all rows.
    pub fn span(&self, tables: &[BlockTable], fed: usize, start: usize, tokens: Vec<u32>) -> Span {
        let firsts = || self.tables.iter().map(|&table| tables[table].first);
        let held = firsts().min().unwrap_or(0)..fed / self.block_size;
        let stale = Vec::from_iter(held.filter(|&index| self.at(tables, index) < self.block_size));
        // A window with a stale block in it would reach further back than its table, so the text then begins with that.
        let from = firsts().filter(|first| Some(first) <= stale.last()).max().unwrap_or(0);
        let left_out = |index: usize| from + stale.iter().filter(|stale| (from..index).contains(*stale)).count();
        let end = (start + tokens.len()).div_ceil(self.block_size);
        // A device plans for all tables, so each of the others gets blocks that fit the span too.
        let table = |table: usize| {
            let own = &tables[if self.tables.contains(&table) { table } else { self.tables[0] }];
            let first = own.first.max(from);
            let kept = (first..end).filter(|index| stale.binary_search(index).is_err());
            BlockTable {
                first: first - left_out(first),
                blocks: kept.map(|index| own.blocks[index - own.first]).collect(),
            }
        };
        let start = start - left_out(end) * self.block_size;
        Span { start, tokens, tables: (0..tables.len()).map(table).collect(), ..Span::default() }
    }
}
