//! A step and its outcome.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::{CropHash, EncodedCrop, Encoding, Grid, Mask, Preceding, Sampling, Token};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub u64);

/// The grammar masks for a step: each request's, in order of position. They are computed while the forward pass runs.
pub type Masks = HashMap<RequestId, Vec<Mask>>;

/// A block of the paged KV cache. All block tables take their blocks from one pool.
pub type BlockId = u32;
/// A slot in the pool of states. One slot holds the states of all of a model's recurrent layers for one sequence.
pub type StateId = u32;

/// The unit in which cache contents are imported and exported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheEntry {
    Block(BlockId),
    State(StateId),
}

/// This stands for a token that the device is still sampling, and fills in itself, so that it never waits for the host
/// (as in NanoFlow). In a step that runs ahead, it is the token that the step before samples for the same request.
/// Among draft tokens, it is what a learned drafter's round has proposed for that position.
pub const AWAITED: u32 = u32::MAX;

/// One forward pass. In each layer, all spans write their keys and values before any reads them, so a span may attend
/// to blocks that another span of the same step fills.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// These are written into the caches before the pass.
    pub imports: Vec<Import>,
    /// The image encoder works on these, in their order. Only a later step can use their rows.
    pub encodings: Vec<Encoding>,
    /// There may be no spans, if the step only imports, exports or encodes.
    pub spans: Vec<Span>,
    /// These are read from the caches after the pass.
    pub exports: Vec<Export>,
    /// Whether grammar masks may come for this step. If so, it cannot sample until [`wait`](crate::Executor::wait)
    /// brings them.
    pub is_guided: bool,
}

/// The contents of a block or a state, as an executor with the same cache layout has exported them.
#[derive(Clone, Debug, PartialEq)]
pub struct Import {
    pub entry: CacheEntry,
    pub bytes: Bytes,
}

/// Asks for the contents of some cache entries on behalf of a request.
#[derive(Clone, Debug, PartialEq)]
pub struct Export {
    pub request: RequestId,
    pub entries: Vec<CacheEntry>,
}

impl Step {
    pub fn is_empty(&self) -> bool {
        self.imports.is_empty() && self.encodings.is_empty() && self.spans.is_empty() && self.exports.is_empty()
    }

    pub fn token_count(&self) -> usize {
        self.spans.iter().map(|span| span.tokens.len()).sum()
    }

    /// Returns the requests that sample a token in this step.
    pub fn sampling_requests(&self) -> impl Iterator<Item = RequestId> {
        self.spans.iter().filter(|span| span.draft_tokens().is_some()).map(|span| span.request)
    }

    /// Returns whether the next step can be planned before this one's outcome is there. It cannot if that outcome
    /// decides its positions, or if draft tokens are to follow this step's samples.
    pub fn lets_next_run_ahead(&self) -> bool {
        let drafts = |span: &Span| {
            span.drafter_inputs.last() == Some(&AWAITED) || span.draft_tokens().is_some_and(|own| !own.is_empty())
        };
        !self.is_guided && !self.spans.iter().any(drafts)
    }

    /// Attaches grammar masks to the step's samples. A request that has masks samples only as many tokens as it has
    /// masks, since the grammar has ruled out the draft tokens after those.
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

/// Consecutive tokens of one sequence. Prefill, decode, resuming after a preemption and verifying draft tokens differ
/// only in the span's start and length.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Span {
    pub request: RequestId,
    pub start: usize,
    pub tokens: Vec<u32>,
    pub preceding: Preceding,
    /// The crops that have a position in the span, in their order.
    pub crops: Vec<EncodedCrop>,
    /// The sum of [`Grid::saved_positions`] over the crops that lie wholly before it.
    pub saved_positions: usize,
    /// The start and the grid of each of those that has a token in `preceding`, in their order. A RoPE that lags needs
    /// them.
    pub recent_crops: Vec<(usize, Grid)>,
    /// If a cross-encoder is given two texts, this is the position from which tokens have the second type.
    pub second_text: Option<usize>,
    /// There is one table for each of [`windows`](crate::Capacity::windows). Each covers the span's positions and all
    /// that they attend to.
    pub tables: Vec<BlockTable>,
    /// The state slots that the span reads and writes. It is empty if the model has no recurrent layers.
    pub state: StateView,
    /// What the span wants back, in order of position.
    pub queries: Vec<Query>,
    /// Asks for a pooled vector of the sequence, which ends with this span. A mean or a maximum takes the positions
    /// from this one on.
    pub pools_from: Option<usize>,
    /// A learned drafter is fed this many of the span's first rows, each with the token that follows it, which is given
    /// here. That is [`AWAITED`] where the span samples it.
    pub drafter_inputs: Vec<u32>,
}

/// The state slots that one span reads and writes. A state is overwritten as a sequence grows, so a span names the slot
/// that it starts from and the slots that it leaves its state in. A span may overwrite the slot that it reads, but no
/// span reads a slot that another span of the same step writes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StateView {
    /// The slot with the state after the tokens before the span. It is `None` at the start of a sequence.
    pub read: Option<StateId>,
    /// The states to keep, in strictly rising order of their `end`. Any other state is discarded, even the last.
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

    /// Returns the last position that a token sees in a layer in which the tokens of a crop see each other.
    pub fn last_in_crop(&self, position: usize) -> usize {
        let own = self.crops.iter().map(EncodedCrop::positions).find(|positions| positions.contains(&position));
        own.map_or(position, |positions| positions.end - 1)
    }

    /// Returns the draft tokens, which are those from the first sampled position on, or `None` if nothing is sampled.
    pub fn draft_tokens(&self) -> Option<&[u32]> {
        let first = self.queries.iter().rev().take_while(|query| matches!(query.want, Want::Sample(_))).last()?;
        Some(&self.tokens[first.position - self.start..])
    }

    /// Extends this span by `next`, which must start where this one ends.
    pub fn append(&mut self, next: Span) {
        debug_assert_eq!((self.request, self.positions().end), (next.request, next.start));
        self.tokens.extend(next.tokens);
        self.queries.extend(next.queries);
        self.state.writes.extend(next.state.writes);
        self.tables = next.tables;
    }
}

/// The blocks that hold one sequence's keys and values for a group of layers with the same attention window.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BlockTable {
    /// The index within the sequence of the first block. It is above zero once a sliding window has moved on.
    pub first: usize,
    pub blocks: Vec<BlockId>,
}

impl BlockTable {
    /// Returns the index within the sequence of the block that would come next.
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
    /// The token is known, and only its log-probabilities are wanted.
    Score(u32),
    Sample(Draw),
}

/// All that is needed to sample one token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Draw {
    pub sampling: Arc<Sampling>,
    /// The history is empty unless the settings have penalties.
    pub history: History,
    /// The tokens that must not be sampled. The ban gives way if the masks allow no other token.
    pub banned: Vec<u32>,
    /// The grammar's mask arrives after the step is submitted, and [`Step::constrain`] puts it here.
    pub mask: Option<Mask>,
    /// If the query asks for log-probabilities, those of these tokens come with them.
    pub logprob_ids: Arc<[u32]>,
}

/// The output so far, after the prompt's distinct tokens if a penalty counts those. It travels with the step, so that
/// an executor keeps nothing but its caches. The last tokens may be [`AWAITED`], and count as those that they stand
/// for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
}

/// The answers to a step's queries, in their order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    pub picks: Vec<Pick>,
    /// The draft tokens of each span in which they were [`AWAITED`]. They end early if the drafter has failed.
    pub drafts: Vec<(RequestId, Vec<u32>)>,
    /// For each of the step's exports, the contents of its entries, one after the other.
    pub exports: Vec<(RequestId, Bytes)>,
    /// The vector of each span that has asked for one.
    pub pooled: Vec<(RequestId, Result<Vec<f32>, NotFinite>)>,
    /// The rows of each crop whose last piece was in the step.
    pub encoded: Vec<(CropHash, Arc<[f32]>)>,
}

/// The answer to one query.
#[derive(Clone, Debug, PartialEq)]
pub struct Pick {
    pub request: RequestId,
    pub position: usize,
    pub token: Result<Token, NotFinite>,
}

/// The logits, or a pooled vector, held NaN or infinity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotFinite;
