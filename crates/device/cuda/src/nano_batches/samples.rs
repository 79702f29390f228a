//! Makes up the steps of a busy server, for the tuner to time.

use flowrig_device::{CacheSize, Settings};
use flowrig_program::Program;
use flowrig_step::{BlockTable, RequestId, Span, StateView, StateWrite};

/// In smaller steps than this, the products are bound by memory too, and reading the weights twice cannot pay.
const MIN_ROWS: usize = 128;
const MAX_SIZES: usize = 5;
/// A sequence that decodes has a context of this length if the cache holds so many, and never a shorter than the next.
const CONTEXT: usize = 1024;
const MIN_CONTEXT: usize = 256;
const PROMPT_TOKENS: usize = 512;
/// Token ids go up by this prime, so that the rows choose different experts.
const TOKEN_STRIDE: usize = 7919;

/// Returns steps of rising size, each half as large as the next, up to the largest that there can be.
pub(crate) fn sample_steps(program: &Program, settings: &Settings, cache: CacheSize) -> Vec<Vec<Span>> {
    let sizes = (0..MAX_SIZES).rev().map(|halvings| settings.max_step_tokens >> halvings);
    sizes.filter(|&rows| rows >= MIN_ROWS).filter_map(|rows| sample_step(program, settings, cache, rows)).collect()
}

/// Returns a step in which as many sequences decode as fit, and prompts take the other rows. No span overwrites what it
/// reads, so the step has the same results each time.
fn sample_step(program: &Program, settings: &Settings, cache: CacheSize, rows: usize) -> Option<Vec<Span>> {
    let block_size = settings.cache.block_size;
    let has_states = program.state_len() > 0;
    let most_prompts = rows.div_ceil(PROMPT_TOKENS);
    let prompt_blocks = rows.div_ceil(block_size) + most_prompts;
    let table_blocks = (cache.blocks / program.windows.len().max(1)).min(settings.cache.max_blocks);
    let decode_blocks = table_blocks.checked_sub(prompt_blocks)?;
    let with_slots = if has_states { (cache.states / 2).checked_sub(most_prompts)? } else { usize::MAX };
    let with_blocks = decode_blocks / MIN_CONTEXT.div_ceil(block_size);
    let decodes = rows.min(settings.cache.max_sequences).min(with_slots).min(with_blocks);
    let context = CONTEXT.min(decode_blocks.checked_div(decodes)? * block_size);

    let prompts = (decodes..rows).step_by(PROMPT_TOKENS).map(|first| 0..PROMPT_TOKENS.min(rows - first));
    let mut blocks = 0..;
    let mut tokens =
        (0..).map(|row: usize| (row * TOKEN_STRIDE % settings.tokenizer_len.min(program.vocab_size)) as u32);
    let mut spans = Vec::new();
    for (positions, index) in std::iter::repeat_n(context - 1..context, decodes).chain(prompts).zip(0..) {
        let table =
            |_| BlockTable { first: 0, blocks: blocks.by_ref().take(positions.end.div_ceil(block_size)).collect() };
        let state = StateView {
            read: (positions.start > 0).then_some(2 * index),
            writes: vec![StateWrite { end: positions.end, slot: 2 * index + 1 }],
        };
        spans.push(Span {
            request: RequestId(index.into()),
            start: positions.start,
            tokens: tokens.by_ref().take(positions.len()).collect(),
            tables: program.windows.iter().map(table).collect(),
            state: if has_states { state } else { StateView::default() },
            ..Span::default()
        });
    }
    Some(spans)
}
