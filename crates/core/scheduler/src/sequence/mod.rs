//! One request's progress: how many of its tokens are known, and how many computed.

mod ahead;
mod transfer;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use transfer::Moving;

use crate::blocks::{BlockHash, BlockPool};
use crate::queue::Ticket;
use crate::tables::{Prefix, Tables};
use crate::{
    BannedRuns, BlockId, Capacity, Draw, Finish, History, Known, Pause, Query, Request, Sampling, Span, Want, Work,
};

pub(crate) struct Sequence {
    tokens: Vec<u32>,
    prompt_len: usize,
    min_len: usize,
    max_len: usize,
    stop_tokens: Vec<u32>,
    banned_runs: Arc<BannedRuns>,
    sampling: Arc<Sampling>,
    logprobs: Option<usize>,
    logprob_ids: Arc<[u32]>,
    prompt_logprobs: Option<usize>,
    cache_salt: String,
    shares_blocks: bool,

    /// Positions that are in the cache, or will be when the steps in flight have run.
    computed: usize,
    /// The first position that has not been asked about. Recomputing after a preemption asks nothing twice.
    next_query: usize,
    /// Tokens that may follow the known ones. Their rows are in the cache too, but count only once they prove right.
    guesses: VecDeque<u32>,
    tables: Tables,
    hashes: Hashes,
    moving: Moving,
    pub ticket: Ticket,
    pub has_started: bool,
    pub pause: Option<Pause>,
}

struct Hashes {
    /// The root, and then the hash of each full block as far as they have been needed.
    chain: Vec<BlockHash>,
    block_size: usize,
}

impl Hashes {
    fn of(&mut self, tokens: &[u32], block: usize) -> BlockHash {
        for next in self.chain.len() - 1..=block {
            self.chain.push(self.chain[next].child(&tokens[next * self.block_size..][..self.block_size]));
        }
        self.chain[block + 1]
    }
}

impl Sequence {
    pub fn new(request: Request, ticket: Ticket, capacity: &Capacity, shares_blocks: bool) -> Self {
        let (prompt_len, mut tokens) = (request.prompt.len(), request.prompt);
        tokens.extend(request.generated);
        Self {
            next_query: if request.prompt_logprobs.is_some() { 1 } else { tokens.len() },
            tokens,
            prompt_len,
            min_len: prompt_len.saturating_add(request.min_tokens),
            max_len: prompt_len + request.max_tokens,
            stop_tokens: request.stop_tokens,
            banned_runs: request.banned_runs,
            sampling: request.sampling,
            logprobs: request.logprobs,
            logprob_ids: request.logprob_ids,
            prompt_logprobs: request.prompt_logprobs,
            computed: 0,
            guesses: VecDeque::new(),
            tables: Tables::new(capacity),
            hashes: Hashes { chain: vec![BlockHash::root(&request.cache_salt)], block_size: capacity.block_size },
            moving: Moving::new(request.transfer, capacity.block_size),
            cache_salt: request.cache_salt,
            shares_blocks,
            ticket,
            has_started: false,
            pause: None,
        }
    }

    pub fn blocks(&self) -> impl Iterator<Item = BlockId> {
        self.tables.held()
    }

    pub fn computed(&self) -> usize {
        self.computed
    }

    pub fn uncomputed(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// Whether it only needs its next token.
    pub fn is_stream(&self) -> bool {
        self.uncomputed() == 1 && self.has_output()
    }

    pub fn has_output(&self) -> bool {
        self.tokens.len() > self.prompt_len
    }

    pub fn is_interactive_stream(&self) -> bool {
        self.ticket.is_interactive() && self.is_stream()
    }

    /// Of computing the next `tokens`.
    pub fn work(&self, tokens: usize) -> Work {
        let end = self.computed + tokens;
        Work::of_span(self.computed..end, (end + 1).saturating_sub(self.next_query))
    }

    pub fn known(&self) -> Known<'_> {
        let Self { tokens, sampling, cache_salt, .. } = self;
        let (prompt_len, max_len, computed) = (self.prompt_len, self.max_len, self.computed);
        Known { id: self.ticket.id, tokens, prompt_len, max_len, computed, sampling, cache_salt }
    }

    /// How many more blocks the known tokens need, as far as their windows hold them at once.
    pub fn missing_blocks(&self) -> usize {
        self.tables.missing(self.computed, self.tokens.len())
    }

    pub fn is_in_prompt(&self, position: usize) -> bool {
        position < self.prompt_len
    }

    /// Whether nothing is left to report once every position before `position` has been.
    pub fn ends_before(&self, position: usize) -> bool {
        self.tokens.len() >= self.max_len && !(self.prompt_logprobs.is_some() && self.is_in_prompt(position))
    }

    /// The longest prefix in the pool, short of the first position whose logits are needed.
    pub fn cached_prefix(&mut self, pool: &BlockPool) -> Prefix {
        let reusable = (self.next_query.min(self.tokens.len()) - 1) / self.hashes.block_size;
        let reusable = reusable.min(self.reusable_rows());
        self.tables.find_prefix(pool, reusable, |block| self.hashes.of(&self.tokens, block))
    }

    pub fn blocks_needed_from(&self, prefix: &Prefix, pool: &BlockPool) -> usize {
        self.tables.needed_from(prefix, self.tokens.len(), pool)
    }

    pub fn start_from(&mut self, prefix: Prefix, pool: &mut BlockPool) {
        self.computed = prefix.len;
        self.tables.start_from(prefix, pool);
    }

    pub fn release(&mut self, pool: &mut BlockPool) {
        self.tables.release(pool);
        self.computed = 0;
        // The rows on their way might no longer follow on from what the cache keeps.
        if self.is_importing() {
            self.moving = Moving::Nothing;
        }
        self.guesses.clear();
    }

    pub fn slide_windows(&mut self, pool: &mut BlockPool) {
        self.tables.slide(self.computed, pool);
    }

    /// Takes the missing blocks, and plans the next `tokens`.
    pub fn advance(&mut self, tokens: usize, pool: &mut BlockPool) -> Span {
        self.guesses.clear();
        self.tables.take_missing(self.computed, self.tokens.len(), pool);
        let (start, end) = (self.computed, self.computed + tokens);
        let queries = (self.next_query..=end).filter_map(|position| self.query(position)).collect();
        // Naming blocks before they are computed lets requests that arrive together share them within one step.
        self.count_as_computed(end, pool);
        self.span(start..end, queries)
    }

    pub fn tokens_left(&self) -> usize {
        self.max_len - self.tokens.len()
    }

    /// As if a stream had been in `steps` steps, and had drawn `token` in each.
    pub fn skip(&mut self, steps: usize, token: u32, pool: &mut BlockPool) {
        let end = self.computed + steps;
        self.slide_windows(pool);
        self.tokens.resize(end + 1, token);
        self.tables.take_missing(self.computed, end, pool);
        self.count_as_computed(end, pool);
    }

    fn count_as_computed(&mut self, end: usize, pool: &mut BlockPool) {
        self.name_blocks(self.computed..end.min(self.tokens.len() - usize::from(self.is_awaiting())), pool);
        (self.computed, self.next_query) = (end, self.next_query.max(end + 1));
    }

    /// Those that these positions complete.
    fn name_blocks(&mut self, positions: Range<usize>, pool: &mut BlockPool) {
        let block_size = self.hashes.block_size;
        for block in (positions.start / block_size..positions.end / block_size).filter(|_| self.shares_blocks) {
            self.tables.name(block, self.hashes.of(&self.tokens, block), pool);
        }
    }

    fn span(&self, positions: Range<usize>, queries: Vec<Query>) -> Span {
        let (start, tables) = (positions.start, self.tables.before(positions.end));
        Span {
            request: self.ticket.id,
            start,
            tokens: self.tokens[positions].to_vec(),
            tables,
            state: Default::default(),
            queries,
        }
    }

    /// Plans a row and a draw for each of `guesses`, as far as they could be of use and `spare` blocks stay available.
    pub fn guess(&mut self, guesses: impl Iterator<Item = u32>, spare: usize, pool: &mut BlockPool) -> Option<Span> {
        let (known, mut queries) = (self.tokens.len(), Vec::new());
        // Each draw has the penalties and bans that it would have if the guesses before it were output.
        self.tokens.extend(&self.guesses);
        let start = self.tokens.len();
        for guess in guesses {
            let len = self.tokens.len() + 1;
            let is_last = len >= self.max_len || self.stop_tokens.contains(&guess);
            if is_last || !self.tables.try_cover(len, pool.available().saturating_sub(spare), pool) {
                break;
            }
            self.tokens.push(guess);
            self.guesses.push_back(guess);
            queries.extend(self.query(len));
        }
        let span = (!queries.is_empty()).then(|| self.span(start..self.tokens.len(), queries));
        self.tokens.truncate(known);
        span
    }

    /// Whether the draw for `position` has seen only true tokens.
    pub fn has_asked_for(&self, position: usize) -> bool {
        position < self.next_query
    }

    /// Keeps the row of the first guess, if it is the last token. Otherwise all guesses are void.
    pub fn confirm_guess(&mut self, pool: &mut BlockPool) -> bool {
        let is_right = self.guesses.pop_front().is_some_and(|guess| self.tokens.last() == Some(&guess));
        if is_right {
            self.count_as_computed(self.tokens.len(), pool);
        } else {
            self.guesses.clear();
        }
        is_right
    }

    fn query(&self, position: usize) -> Option<Query> {
        if self.is_in_prompt(position) {
            return Some(Query { position, want: Want::Score(self.tokens[position]), logprobs: self.prompt_logprobs });
        }
        (position == self.tokens.len() && position < self.max_len).then(|| {
            let draw = Draw {
                sampling: Arc::clone(&self.sampling),
                history: self.history(),
                banned: self.banned(),
                mask: None,
                logprob_ids: Arc::clone(&self.logprob_ids),
            };
            Query { position, want: Want::Sample(draw), logprobs: self.logprobs }
        })
    }

    fn history(&self) -> History {
        if !self.sampling.has_penalties() {
            return History::default();
        }
        let start = if self.sampling.repetition_penalty == 1.0 { self.prompt_len } else { 0 };
        History { tokens: self.tokens[start..].to_vec(), prompt_len: self.prompt_len - start }
    }

    fn banned(&self) -> Vec<u32> {
        let mut banned = self.banned_runs.after(&self.tokens[self.prompt_len..]);
        banned.extend(self.stop_tokens.iter().filter(|_| self.tokens.len() < self.min_len));
        banned
    }

    /// Forgets that the next token has been asked for. Its row gives the same keys and values when it runs again.
    pub fn retract_draw(&mut self) {
        (self.computed, self.next_query) = (self.computed.min(self.tokens.len() - 1), self.tokens.len());
        self.guesses.clear();
    }

    /// Appends a sampled token, and says whether it is the last.
    pub fn push(&mut self, token: u32) -> Option<Finish> {
        self.tokens.push(token);
        if self.stop_tokens.contains(&token) {
            Some(Finish::StopToken)
        } else {
            (self.tokens.len() >= self.max_len).then_some(Finish::Length)
        }
    }
}
