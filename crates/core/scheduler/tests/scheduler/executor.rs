//! A fake executor. Its keys and values are the inputs that they depend on, its state is a running hash of the inputs,
//! and it checks that every read of a cache sees what that sequence wrote.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::time::Duration;

use flowrig_scheduler::*;

use crate::image_encoder::FakeEncoder;

/// A block travels as its index in [`FakeExecutor::moved`], and a state as its hash and some padding.
pub const BLOCK_BYTES: usize = size_of::<usize>();
pub const STATE_BYTES: usize = size_of::<u64>() + 3;

fn mix(state: u64, token: u32) -> u64 {
    (state ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// The fake model is a function of the whole context, so that one wrong entry in a cache shows in the output.
pub fn next_token(context: &[u32]) -> u32 {
    (context.iter().copied().fold(7, mix) >> 63) as u32
}

/// The fake model's pooled vector is the inputs themselves.
pub fn pool(inputs: &[u32]) -> Vec<f32> {
    inputs.iter().map(|&input| input as f32).collect()
}

/// Returns the state after `context`. It includes the salt, so that a state shared between salts is caught.
pub fn state_after(salt: &str, context: &[u32]) -> u64 {
    context.iter().copied().fold(salt.bytes().map(u32::from).fold(7, mix), mix)
}

pub fn state_to_bytes(state: u64) -> Vec<u8> {
    [&state.to_le_bytes()[..], &[0; 3]].concat()
}

/// On the fake machine, reading the weights takes 8 ms, behind which the first rows hide.
pub fn time_of(Work { rows, logit_rows, reads, pairs, encoded, .. }: Work) -> Duration {
    Duration::from_micros(((400 * rows).max(8000) + 50 * logit_rows + reads + pairs / 5 + 700 * encoded) as u64)
}

/// All that the real keys and values of one position depend on.
#[derive(Clone, Debug, PartialEq)]
pub struct Kv {
    pub context: Vec<u32>,
    pub salt: String,
    pub table: usize,
}

pub type Block = Vec<Option<Kv>>;

/// What the harness knows of a span's sequence, against which the span is checked.
pub struct Truth<'a> {
    pub request: &'a Request,
    /// The sequence's tokens, followed by the span's draft tokens.
    pub tokens: Vec<u32>,
    /// The same, with the crops' rows in place of their placeholders.
    pub inputs: Vec<u32>,
}

pub struct FakeExecutor {
    capacity: Capacity,
    encoder: FakeEncoder,
    blocks: Vec<Block>,
    states: Vec<Option<u64>>,
    /// The blocks that have been exported, or that are to be imported.
    pub moved: Vec<Block>,
}

impl FakeExecutor {
    pub fn new(capacity: Capacity) -> Self {
        let blocks = vec![vec![None; capacity.block_size]; capacity.blocks];
        Self {
            blocks,
            states: vec![None; capacity.states],
            capacity,
            encoder: FakeEncoder::default(),
            moved: Vec::new(),
        }
    }

    pub fn block_to_bytes(&mut self, block: Block) -> Vec<u8> {
        self.moved.push(block);
        (self.moved.len() - 1).to_le_bytes().into()
    }

    /// Spoils `positions`, as a learned drafter's later rounds write to them, which shows if another sequence has them.
    pub fn write_ahead(&mut self, tables: &[BlockTable], positions: Range<usize>) {
        let size = self.capacity.block_size;
        for (table, position) in tables.iter().flat_map(|table| positions.clone().map(move |own| (table, own))) {
            self.blocks[table.blocks[position / size - table.first] as usize][position % size] = None;
        }
    }

    /// Runs a step. `truths` has an entry for each span.
    pub fn run(&mut self, step: &Step, truths: &[Truth]) -> Outcome {
        for Import { entry, bytes } in &step.imports {
            match *entry {
                CacheEntry::Block(block) => {
                    self.blocks[block as usize] =
                        self.moved[usize::from_le_bytes(bytes[..].try_into().unwrap())].clone();
                }
                CacheEntry::State(slot) => {
                    assert_eq!(bytes.len(), STATE_BYTES);
                    self.states[slot as usize] = Some(u64::from_le_bytes(*bytes.first_chunk().unwrap()));
                }
            }
        }
        self.attend(step, truths);
        self.recur(step, truths);
        let mut outcome = Outcome::default();
        if let Some(encoder) = &self.capacity.image_encoder {
            step.spans.iter().zip(truths).for_each(|(span, truth)| self.encoder.check(encoder, span, truth));
            outcome.encoded = step.encodings.iter().filter_map(|piece| self.encoder.run(encoder, piece)).collect();
        }
        for Export { request, entries } in &step.exports {
            let bytes = entries.iter().flat_map(|&entry| match entry {
                CacheEntry::Block(block) => self.block_to_bytes(self.blocks[block as usize].clone()),
                CacheEntry::State(slot) => state_to_bytes(self.states[slot as usize].unwrap()),
            });
            outcome.exports.push((*request, bytes.collect()));
        }
        for (span, truth) in step.spans.iter().zip(truths) {
            assert_eq!(span.tokens, truth.tokens[span.positions()]);
            assert_eq!(span.preceding, Preceding::after(&truth.tokens[..span.start]));
            let Request { prompt, pooling, .. } = truth.request;
            assert!(!self.capacity.takes_whole_prompts || span.tokens == *prompt);
            assert_eq!(span.second_text, pooling.and_then(|pooling| pooling.second_text));
            if let Some(first) = span.pools_from {
                let pooled = pool(&truth.inputs[first..span.positions().end]);
                outcome.pooled.push((span.request, Ok(pooled)));
            }
            for query in &span.queries {
                assert!((span.start + 1..=span.positions().end).contains(&query.position));
                let token = Ok(Token { id: answer(query, truth), logprobs: None });
                outcome.picks.push(Pick { request: span.request, position: query.position, token });
            }
        }
        outcome
    }

    /// Writes the keys and values of all spans, and then checks all that they attend to.
    fn attend(&mut self, step: &Step, truths: &[Truth]) {
        let Capacity { block_size, ref windows, .. } = self.capacity;
        let block = |span: &Span, table: usize, position: usize| {
            span.tables[table].blocks[position / block_size - span.tables[table].first] as usize
        };
        let kv = |truth: &Truth, table: usize, position: usize| {
            Some(Kv { context: truth.inputs[..=position].to_vec(), salt: truth.request.cache_salt.clone(), table })
        };
        let tables =
            || step.spans.iter().zip(truths).flat_map(|pair| (0..windows.len()).map(move |table| (pair, table)));
        for ((span, truth), table) in tables() {
            for position in span.positions() {
                self.blocks[block(span, table, position)][position % block_size] = kv(truth, table, position);
            }
        }
        for ((span, truth), table) in tables() {
            let first_seen = windows[table].map_or(0, |window| (span.start + 1).saturating_sub(window));
            assert_eq!(span.tables[table].first, first_seen / block_size, "blocks behind the window are let go");
            for position in first_seen..span.positions().end {
                assert_eq!(
                    self.blocks[block(span, table, position)][position % block_size],
                    kv(truth, table, position)
                );
            }
        }
    }

    /// Carries each span's state through its tokens, and checks the rules of [`StateView`].
    fn recur(&mut self, step: &Step, truths: &[Truth]) {
        let mut written = HashSet::new();
        for write in step.spans.iter().flat_map(|span| &span.state.writes) {
            assert!(written.insert(write.slot), "no slot is written twice in a step");
        }
        for (span, truth) in step.spans.iter().zip(truths) {
            let StateView { read, writes } = &span.state;
            if self.states.is_empty() {
                assert_eq!(span.state, StateView::default());
                continue;
            }
            let is_own = |slot| writes.iter().any(|write| write.slot == slot);
            assert!(read.is_none_or(|slot| is_own(slot) || !written.contains(&slot)), "no span reads another's write");
            assert!(writes.is_sorted_by(|a, b| a.end < b.end));
            let salt = &truth.request.cache_salt;
            let state = read.map_or(state_after(salt, &[]), |slot| self.states[slot as usize].unwrap());
            assert_eq!(state, state_after(salt, &truth.inputs[..span.start]));
            let known_end = span.positions().end - span.draft_tokens().map_or(0, <[_]>::len);
            for &StateWrite { end, slot } in writes {
                assert!((span.start + 1..=known_end).contains(&end), "no state is kept after a draft token");
                self.states[slot as usize] = Some(truth.inputs[span.start..end].iter().copied().fold(state, mix));
            }
        }
    }
}

/// Returns the token that a query asks about. If the model's token is banned, that is the other of its two tokens.
fn answer(query: &Query, Truth { request, tokens, .. }: &Truth) -> u32 {
    let draw = match &query.want {
        Want::Score(token) => return *token,
        Want::Sample(draw) => draw,
    };
    let context = &tokens[..query.position];
    if request.sampling.has_penalties() {
        let counted = BTreeSet::from_iter(request.prompt.iter().filter(|_| request.sampling.repetition_penalty != 1.0));
        let tokens = counted.iter().copied().chain(&context[request.prompt.len()..]).copied().collect();
        assert_eq!(draw.history, History { tokens, prompt_len: counted.len() });
    }
    let token = next_token(context);
    token ^ u32::from(draw.banned.contains(&token))
}
