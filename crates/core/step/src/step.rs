//! The boundary between the scheduler and whatever computes.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::{Mask, Masks, Sampling, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub u64);

pub type BlockId = u32;
/// A slot in the pool of states. One slot holds the states of all of a model's recurrent layers for one sequence.
pub type StateId = u32;

/// The unit in which cache contents are imported and exported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheEntry {
    Block(BlockId),
    State(StateId),
}

/// Stands in a span for the token that the step before, which is still in flight, draws for the same request.
pub const AWAITED: u32 = u32::MAX;

/// One forward pass. In each layer, all spans write their keys and values before any reads them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// Written before the pass.
    pub imports: Vec<Import>,
    /// May be empty, if the step only moves KV.
    pub spans: Vec<Span>,
    /// Read after the pass.
    pub exports: Vec<Export>,
    /// Whether masks may come for its draws, which then cannot be made before it is waited for.
    pub is_guided: bool,
}

/// A block's contents, as an executor with the same cache layout has exported them.
#[derive(Clone, Debug, PartialEq)]
pub struct Import {
    pub entry: CacheEntry,
    pub bytes: Bytes,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Export {
    pub request: RequestId,
    pub entries: Vec<CacheEntry>,
}

impl Step {
    pub fn is_empty(&self) -> bool {
        self.imports.is_empty() && self.spans.is_empty() && self.exports.is_empty()
    }

    pub fn token_count(&self) -> usize {
        self.spans.iter().map(|span| span.tokens.len()).sum()
    }

    /// The requests that draw a token in this step.
    pub fn drawing(&self) -> impl Iterator<Item = RequestId> {
        self.spans.iter().filter(|span| span.guesses().is_some()).map(|span| span.request)
    }

    /// A request that has masks draws only as many tokens as it has masks.
    pub fn constrain(&mut self, mut masks: Masks) {
        for span in &mut self.spans {
            let Some(mut masks) = masks.remove(&span.request).map(Vec::into_iter) else { continue };
            span.queries.retain_mut(|query| match &mut query.want {
                Want::Score(_) => true,
                Want::Sample(draw) => {
                    draw.mask = masks.next();
                    draw.mask.is_some()
                }
            });
        }
    }
}

/// Consecutive tokens of one sequence. Prefill, decode, resumption and guesses differ only in start and length.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub request: RequestId,
    pub start: usize,
    pub tokens: Vec<u32>,
    /// One for each of `Capacity::windows`. Each covers the span's positions, and all that these see.
    pub tables: Vec<BlockTable>,
    /// The state slots that the span reads and writes. It is empty if the model has no recurrent layers.
    pub state: StateView,
    /// In order of position.
    pub queries: Vec<Query>,
}

/// A state is overwritten as a sequence grows, so a span names the slot that it starts from and the slots that it leaves
/// its state in. A span may overwrite the slot that it reads, but no span reads a slot that another span of the same
/// step writes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StateView {
    /// The slot with the state after the tokens before the span. It is `None` at the start of a sequence.
    pub read: Option<StateId>,
    /// The states to keep, in rising order of their `end`. If there is none, the state after the span is discarded.
    pub writes: Vec<StateWrite>,
}

/// Asks that `slot` receive the state after the sequence's first `end` tokens, the last of which lies in the span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateWrite {
    pub end: usize,
    pub slot: StateId,
}

impl Span {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.tokens.len()
    }

    /// The tokens from its first draw on. `None` if it draws nothing.
    pub fn guesses(&self) -> Option<&[u32]> {
        let first = self.queries.iter().rev().take_while(|query| matches!(query.want, Want::Sample(_))).last()?;
        Some(&self.tokens[first.position - self.start..])
    }

    /// `next` starts where this ends.
    pub fn append(&mut self, next: Span) {
        debug_assert_eq!((self.request, self.positions().end), (next.request, next.start));
        self.tokens.extend(next.tokens);
        self.queries.extend(next.queries);
        self.state.writes.extend(next.state.writes);
        self.tables = next.tables;
    }
}

/// Where the keys and values of some layers are.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BlockTable {
    /// How many of the sequence's blocks come before these.
    pub first: usize,
    pub blocks: Vec<BlockId>,
}

impl BlockTable {
    pub fn end(&self) -> usize {
        self.first + self.blocks.len()
    }
}

/// Asks about the token at `position`, from the logits of the position before it, which lies in the span.
#[derive(Clone, Debug, PartialEq)]
pub struct Query {
    pub position: usize,
    pub want: Want,
    /// Asks for log-probabilities, with this many alternatives.
    pub logprobs: Option<usize>,
}

impl Query {
    /// Returns the tokens whose log-probabilities are wanted whatever their rank.
    pub fn logprob_ids(&self) -> &[u32] {
        match &self.want {
            Want::Sample(draw) if self.logprobs.is_some() => &draw.logprob_ids,
            Want::Sample(_) | Want::Score(_) => &[],
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Want {
    /// The token is known.
    Score(u32),
    Sample(Draw),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Draw {
    pub sampling: Arc<Sampling>,
    /// Empty unless the settings have penalties.
    pub history: History,
    /// Drawn only if the masks leave nothing else.
    pub banned: Vec<u32>,
    /// A grammar's, which arrives after the step.
    pub mask: Option<Mask>,
    /// If the query asks for log-probabilities, those of these tokens come with them.
    pub logprob_ids: Arc<[u32]>,
}

/// The tokens so far, without the prompt unless a penalty counts it. It travels with the step, so that an executor keeps
/// nothing but its caches. In a step that runs ahead, the last token may be [`AWAITED`], and counts as the token that it
/// stands for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
}

/// The answers to a step's queries, in their order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    pub picks: Vec<Pick>,
    /// The blocks of each of its exports, one after the other.
    pub exports: Vec<(RequestId, Bytes)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pick {
    pub request: RequestId,
    pub position: usize,
    pub token: Result<Token, NotFinite>,
}

/// The logits held NaN or infinity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotFinite;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub blocks: usize,
    pub block_size: usize,
    pub block_bytes: usize,
    /// For each of a sequence's block tables: how many positions its layers see, if not all.
    pub windows: Vec<Option<usize>>,
    /// The number of state slots, and the size of each. Both are zero if the model has no recurrent layers.
    pub states: usize,
    pub state_bytes: usize,
    pub vocab_size: usize,
    pub max_step_tokens: usize,
    /// How many steps may be submitted before the first is waited for.
    pub steps_in_flight: usize,
    /// Whether one more may follow a step that is not guided, with [`AWAITED`] for the tokens that this draws.
    pub runs_ahead: bool,
}

impl Capacity {
    /// Returns the most blocks that a table with this window holds at once.
    pub fn max_table_len(&self, window: Option<usize>) -> usize {
        // The positions of a step, and those before them that it sees, may start anywhere in a block.
        window.map_or(usize::MAX, |window| (window - 1 + self.max_step_tokens).div_ceil(self.block_size) + 1)
    }

    /// Returns the longest sequence that the cache can hold. With a window in every layer, there may be no limit.
    pub fn max_tokens(&self) -> usize {
        let mut limits = Vec::from_iter(self.windows.iter().map(|&window| self.max_table_len(window)));
        limits.sort_unstable();
        let mut left = self.blocks;
        for (index, &limit) in limits.iter().enumerate() {
            let share = left / (limits.len() - index);
            if share < limit {
                return share * self.block_size;
            }
            left -= limit;
        }
        usize::MAX
    }

    /// Of one block for each table, which is the unit in which KV moves.
    pub fn row_bytes(&self) -> usize {
        self.windows.len() * self.block_bytes
    }
}

/// The executor cannot go on.
pub type ExecutorError = Box<dyn std::error::Error + Send + Sync>;

/// Runs steps in the order of submission.
pub trait Executor {
    fn capacity(&self) -> Capacity;

    fn submit(&mut self, step: Step) -> Result<(), ExecutorError>;

    /// The outcome of the oldest step that has not been waited for.
    fn wait(&mut self, masks: Masks) -> Result<Outcome, ExecutorError>;
}
