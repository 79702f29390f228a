//! Spans for callers that run one sequence at a time, and so need no scheduler to share out the caches.

use flowrig_program::Program;
use flowrig_step::{BlockId, BlockTable, Span, StateView, StateWrite};

/// Returns the span that puts `tokens` at position `start` of the only sequence in the caches. Its block tables take
/// the blocks in turn, and its state lives in the first slot. Unless it starts the sequence, a caller that may run a
/// model with n-grams has to fill in the tokens that precede it.
pub fn single_span(program: &Program, block_size: usize, start: usize, tokens: &[u32]) -> Span {
    let end = start + tokens.len();
    let table_count = program.windows.len();
    let table = |table| {
        let blocks = (0..end.div_ceil(block_size)).map(|block| (block * table_count + table) as BlockId);
        BlockTable { first: 0, blocks: blocks.collect() }
    };
    let state = match program.state_len() {
        0 => StateView::default(),
        _ => StateView { read: (start > 0).then_some(0), writes: vec![StateWrite { end, slot: 0 }] },
    };
    let tables = (0..table_count).map(table).collect();
    Span { start, tokens: tokens.to_vec(), tables, state, ..Span::default() }
}
