//! One request's progress: how many of its tokens are known, how many are computed, and which cache entries hold them.

mod crops;
mod prefix;
mod sampling;
mod snapshots;
mod transfer;
mod view;

use std::ops::Range;

pub(crate) use crops::CropId;
use prefix::Hashes;
pub(crate) use prefix::Prefix;
use snapshots::SnapshotPoints;
use transfer::Outbound;
pub use view::SequenceView;

use crate::pool::{Pool, PrefixHash};
use crate::queue::Ticket;
use crate::rows::RowCache;
use crate::states::{StatePool, States};
use crate::status::{Status, Transition, Wait};
use crate::tables::Tables;
use crate::{BlockId, Capacity, Preceding, Query, Request, Span, StateId, StateView, Work};

/// The pools from which sequences take their cache entries.
pub(crate) struct Caches {
    pub blocks: Pool,
    pub states: StatePool,
    pub rows: RowCache,
}

pub(crate) struct Sequence {
    pub status: Status,
    pub ticket: Ticket,
    /// Whether the sequence has ever run. Only its first start is reported, and only that may import.
    pub has_started: bool,
    /// The request's settings. Its tokens have been moved to `tokens`.
    request: Request,
    /// The prompt and the confirmed output.
    tokens: Vec<u32>,
    prompt_len: usize,
    /// The tokens of the prompt that a penalty counts. Every draw gets a copy, so each is listed only once.
    penalised_prompt: Vec<u32>,
    max_len: usize,

    /// The number of positions that are in the cache, or will be when the steps in flight have run.
    computed: usize,
    /// The first position that has not been asked about, so that recomputing after a preemption asks nothing twice.
    next_query: usize,
    /// The end of the accepted draft tokens. A model with states computes them again in its next decode.
    accepted_end: usize,
    /// Whether the next sample to arrive was retracted while it was in flight.
    drops_next_sample: bool,
    /// Whether a sample has arrived since the sequence last took its place and its blocks.
    has_sampled_since_start: bool,

    prefix_caching: bool,
    /// The crops, which have been moved out of `request`, are kept with the hashes that they enter.
    hashes: Hashes,
    tables: Tables,
    /// The recurrent states, if the model has any.
    states: Option<States>,
    snapshot_points: SnapshotPoints,
    outbound: Option<Outbound>,
}

impl Sequence {
    pub fn new(mut request: Request, ticket: Ticket, capacity: &Capacity, prefix_caching: bool) -> Self {
        let mut tokens = std::mem::take(&mut request.prompt);
        let prompt_len = tokens.len();
        let penalised_prompt = sampling::penalised_tokens(&tokens, &request.sampling);
        tokens.append(&mut request.generated);
        // A sample that ran ahead is retracted if the token before it turns out to begin a bad word.
        let may_retract = request.may_retract || capacity.runs_ahead && request.banned_runs.depend_on_output();
        Self {
            status: Status::Waiting(Wait::Queued),
            ticket,
            has_started: false,
            prompt_len,
            penalised_prompt,
            max_len: prompt_len + request.max_tokens,
            computed: 0,
            next_query: if request.prompt_logprobs.is_some() { 1 } else { tokens.len() },
            accepted_end: 0,
            drops_next_sample: false,
            has_sampled_since_start: false,
            prefix_caching,
            hashes: Hashes {
                chain: vec![PrefixHash::root(&request.cache_salt)],
                block_size: capacity.block_size,
                crops: std::mem::take(&mut request.crops),
            },
            tables: Tables::new(capacity),
            states: (capacity.states > 0).then(|| States::new(prompt_len, may_retract)),
            snapshot_points: SnapshotPoints::default(),
            outbound: Outbound::new(request.transfer, tokens.len(), capacity),
            request,
            tokens,
        }
    }

    pub fn held_blocks(&self) -> impl Iterator<Item = BlockId> {
        self.tables.held()
    }

    pub fn held_states(&self) -> impl Iterator<Item = StateId> {
        self.states.iter().flat_map(States::held)
    }

    pub fn reserved_states(&self) -> usize {
        self.states.as_ref().map_or(0, States::reserved)
    }

    fn latest_state(&self) -> Option<StateId> {
        self.states.as_ref()?.latest()
    }

    fn block_size(&self) -> usize {
        self.hashes.block_size
    }

    /// Returns the number of tokens that can be planned, which includes one that is awaited while running ahead.
    pub fn len(&self) -> usize {
        self.tokens.len() + usize::from(self.status.is_ahead())
    }

    pub fn computed(&self) -> usize {
        self.computed
    }

    pub fn uncomputed(&self) -> usize {
        // An exporter's state must stay at the end of the last block that it sends.
        let last_exported =
            self.outbound.as_ref().filter(|_| self.states.is_some()).map(|outbound| outbound.blocks.end);
        last_exported.map_or(self.len(), |blocks| blocks * self.block_size()) - self.computed
    }

    /// Returns how many more tokens the sequence may sample.
    pub fn tokens_left(&self) -> usize {
        self.max_len.saturating_sub(self.tokens.len())
    }

    pub fn has_output(&self) -> bool {
        self.len() > self.prompt_len
    }

    /// Returns whether the sequence's next span is a decode: its last output token, after any accepted draft tokens.
    pub fn is_decoding(&self) -> bool {
        self.has_output() && self.computed.max(self.accepted_end) + 1 == self.len()
    }

    pub fn is_interactive_decode(&self) -> bool {
        self.ticket.is_interactive() && self.is_decoding()
    }

    pub fn is_in_prompt(&self, position: usize) -> bool {
        position < self.prompt_len
    }

    /// Returns whether nothing is left to report once every position before `position` has been reported.
    pub fn ends_before(&self, position: usize) -> bool {
        let has_scores_left = self.request.prompt_logprobs.is_some() && self.is_in_prompt(position);
        self.tokens_left() == 0 && !has_scores_left && self.request.pooling.is_none()
    }

    /// Returns the work of computing the next `tokens`.
    pub fn work(&self, tokens: usize) -> Work {
        let end = self.computed + tokens;
        Work::of_span(self.computed..end, (end + 1).saturating_sub(self.next_query))
    }

    /// Lets go of all cache entries. Those with names stay cached, so a preempted sequence may find them again.
    pub fn release(&mut self, caches: &mut Caches) {
        self.withdraw_demand(&mut caches.states);
        self.tables.release(&mut caches.blocks);
        self.states.iter_mut().for_each(|states| states.release(&mut caches.states));
        self.renew_snapshots_of_turn(&mut caches.states);
        self.renew_lasting_snapshots(&mut caches.states);
        self.computed = 0;
        self.accepted_end = 0;
    }

    /// Returns how many more blocks the known tokens need, as far as their windows hold them at once.
    fn missing_blocks(&self) -> usize {
        self.tables.missing(self.computed, self.len())
    }

    /// Slides the windows, and takes the missing blocks. Returns false if too few are available.
    pub fn try_take_blocks(&mut self, pool: &mut Pool) -> bool {
        self.tables.slide(self.computed, pool);
        match self.missing_blocks() {
            0 => {}
            missing if missing > pool.available() => return false,
            _ => self.tables.take_missing(self.computed, self.len(), pool),
        }
        true
    }

    /// Plans a span of the next `tokens`, whose blocks have been taken.
    pub fn advance(&mut self, tokens: usize, caches: &mut Caches) -> Span {
        let positions = self.computed..self.computed + tokens;
        let asked = self.next_query..positions.end + 1;
        let mut queries = Vec::with_capacity(asked.len());
        for position in asked {
            if let Some(query) = self.query(position) {
                queries.push(query);
            }
        }
        let state = self.plan_states(positions.clone(), &mut caches.states);
        self.mark_computed(positions.end, &mut caches.blocks);
        if positions.end == self.len() && positions.end < self.max_len {
            self.status.change(Transition::PlanSample);
        }
        let mut span = self.span(positions, state, queries);
        if self.has_crops() {
            span.crops = self.encoded_crops(span.positions(), &mut caches.rows);
        }
        if let Some(pooling) = self.request.pooling {
            span.second_text = pooling.second_text;
            span.pools_from = (self.computed == self.prompt_len).then(|| pooling.first.min(self.prompt_len - 1));
        }
        span
    }

    /// Does what `steps` decode steps would do if each sampled `token`.
    pub fn skip(&mut self, steps: usize, token: u32, caches: &mut Caches) {
        let end = self.computed + steps;
        self.tables.slide(self.computed, &mut caches.blocks);
        self.tokens.resize(end + 1, token);
        self.tables.take_missing(self.computed, end, &mut caches.blocks);
        self.plan_states(self.computed..end, &mut caches.states);
        self.mark_computed(end, &mut caches.blocks);
    }

    /// Counts the positions before `end` as computed. Their blocks are named at once, before the step has run, so that
    /// requests that arrive together share a prefix within one step.
    fn mark_computed(&mut self, end: usize, pool: &mut Pool) {
        self.name_blocks(self.computed..end.min(self.tokens.len()), pool);
        self.computed = end;
        self.next_query = self.next_query.max(end + 1);
    }

    /// Returns the tokens at `positions`, which may reach beyond the confirmed ones.
    fn tokens_at(&self, Range { start, end }: Range<usize>) -> Vec<u32> {
        let len = self.tokens.len();
        if end <= len {
            return self.tokens[start..end].to_vec();
        }
        let unconfirmed = &self.status.unconfirmed()[start.saturating_sub(len)..end - len];
        [&self.tokens[start.min(len)..], unconfirmed].concat()
    }

    fn span(&self, positions: Range<usize>, state: StateView, queries: Vec<Query>) -> Span {
        let tables = self.tables.before(positions.end);
        let confirmed = &self.tokens[..positions.start.min(self.tokens.len())];
        let unconfirmed = &self.status.unconfirmed()[..positions.start - confirmed.len()];
        Span {
            request: self.ticket.id,
            start: positions.start,
            saved_positions: self.saved_positions(positions.start),
            recent_crops: self.recent_crops(positions.start),
            tokens: self.tokens_at(positions),
            preceding: Preceding::after(confirmed).then(unconfirmed),
            tables,
            state,
            queries,
            ..Span::default()
        }
    }
}
