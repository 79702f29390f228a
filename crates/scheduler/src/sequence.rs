//! One request's progress: how many of its tokens are known, and how many computed.

use std::sync::Arc;

use crate::blocks::{BlockHash, BlockPool};
use crate::queue::Ticket;
use crate::tables::{Prefix, Tables};
use crate::{BlockId, Capacity, Draw, Finish, History, Pause, Query, Request, Sampling, Span, Want};

pub(crate) struct Sequence {
    tokens: Vec<u32>,
    prompt_len: usize,
    min_len: usize,
    max_len: usize,
    stop_tokens: Vec<u32>,
    banned_runs: Arc<[Vec<u32>]>,
    sampling: Arc<Sampling>,
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,

    /// Positions that are in the cache, or will be when the steps in flight have run.
    computed: usize,
    /// The first position that has not been asked about. Recomputing after a preemption asks nothing twice.
    next_query: usize,
    tables: Tables,
    hashes: Hashes,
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
    pub fn new(request: Request, ticket: Ticket, capacity: &Capacity) -> Self {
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
            prompt_logprobs: request.prompt_logprobs,
            computed: 0,
            tables: Tables::new(capacity),
            hashes: Hashes { chain: vec![BlockHash::root(&request.cache_salt)], block_size: capacity.block_size },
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
    }

    pub fn slide_windows(&mut self, pool: &mut BlockPool) {
        self.tables.slide(self.computed, pool);
    }

    /// Takes the missing blocks, and plans the next tokens, at most `budget` of them.
    pub fn advance(&mut self, budget: usize, pool: &mut BlockPool, shares_blocks: bool) -> Span {
        self.tables.take_missing(self.computed, self.tokens.len(), pool);
        let (start, end) = (self.computed, self.computed + self.uncomputed().min(budget));
        // Naming blocks before they are computed lets requests that arrive together share them within one step.
        for block in (start / self.hashes.block_size..end / self.hashes.block_size).filter(|_| shares_blocks) {
            self.tables.name(block, self.hashes.of(&self.tokens, block), pool);
        }
        let queries = (self.next_query..=end).filter_map(|position| self.query(position)).collect();
        (self.computed, self.next_query) = (end, self.next_query.max(end + 1));
        let (tokens, tables) = (self.tokens[start..end].to_vec(), self.tables.before(end));
        Span { request: self.ticket.id, start, tokens, tables, queries }
    }

    fn query(&self, position: usize) -> Option<Query> {
        if self.is_in_prompt(position) {
            return Some(Query { position, want: Want::Score(self.tokens[position]), logprobs: self.prompt_logprobs });
        }
        (position == self.tokens.len() && position < self.max_len).then(|| {
            let history = if self.sampling.has_penalties() {
                History { tokens: self.tokens.clone(), prompt_len: self.prompt_len }
            } else {
                History::default()
            };
            let draw = Draw { sampling: Arc::clone(&self.sampling), history, banned: self.banned(), mask: None };
            Query { position, want: Want::Sample(draw), logprobs: self.logprobs }
        })
    }

    fn banned(&self) -> Vec<u32> {
        let output = &self.tokens[self.prompt_len..];
        let runs = self.banned_runs.iter().filter_map(|run| run.split_last());
        let completing = runs.filter(|(_, start)| output.ends_with(start)).map(|(last, _)| last);
        completing.chain(self.stop_tokens.iter().filter(|_| self.tokens.len() < self.min_len)).copied().collect()
    }

    /// Forgets that the next token has been asked for. Its row gives the same keys and values when it runs again.
    pub fn retract_draw(&mut self) {
        (self.computed, self.next_query) = (self.computed.min(self.tokens.len() - 1), self.tokens.len());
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
