//! One request's progress: how many of its tokens are known, and how many computed.

use std::sync::Arc;

use crate::blocks::{BlockHash, BlockPool};
use crate::queue::Ticket;
use crate::{BlockId, Draw, Finish, History, Pause, Query, Request, Sampling, Span, Want};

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
    blocks: Vec<BlockId>,
    block_size: usize,
    /// The root, and then the hash of each full block as far as they have been needed.
    hashes: Vec<BlockHash>,
    pub ticket: Ticket,
    pub has_started: bool,
    pub pause: Option<Pause>,
}

impl Sequence {
    pub fn new(request: Request, ticket: Ticket, block_size: usize) -> Self {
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
            blocks: Vec::new(),
            block_size,
            hashes: vec![BlockHash::root(&request.cache_salt)],
            ticket,
            has_started: false,
            pause: None,
        }
    }

    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    pub fn computed(&self) -> usize {
        self.computed
    }

    pub fn uncomputed(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// How many more blocks the known tokens need.
    pub fn missing_blocks(&self) -> usize {
        self.tokens.len().div_ceil(self.block_size) - self.blocks.len()
    }

    pub fn is_in_prompt(&self, position: usize) -> bool {
        position < self.prompt_len
    }

    /// Whether nothing is left to report once every position before `position` has been.
    pub fn ends_before(&self, position: usize) -> bool {
        self.tokens.len() >= self.max_len && !(self.prompt_logprobs.is_some() && self.is_in_prompt(position))
    }

    fn hash(&mut self, block: usize) -> BlockHash {
        for next in self.hashes.len() - 1..=block {
            self.hashes.push(self.hashes[next].child(&self.tokens[next * self.block_size..][..self.block_size]));
        }
        self.hashes[block + 1]
    }

    /// The longest run of leading blocks in the pool, short of the first position whose logits are needed.
    pub fn cached_prefix(&mut self, pool: &BlockPool) -> Vec<BlockId> {
        let reusable = (self.next_query.min(self.tokens.len()) - 1) / self.block_size;
        (0..reusable).map_while(|block| pool.find(&self.hash(block))).collect()
    }

    pub fn start_from(&mut self, prefix: Vec<BlockId>, pool: &mut BlockPool) {
        prefix.iter().for_each(|&block| pool.share(block));
        self.computed = prefix.len() * self.block_size;
        self.blocks = prefix;
    }

    pub fn release(&mut self, pool: &mut BlockPool) {
        pool.release(std::mem::take(&mut self.blocks));
        self.computed = 0;
    }

    /// Takes the missing blocks, and plans the next tokens, at most `budget` of them.
    pub fn advance(&mut self, budget: usize, pool: &mut BlockPool, shares_blocks: bool) -> Span {
        for _ in 0..self.missing_blocks() {
            self.blocks.push(pool.take());
        }
        let (start, end) = (self.computed, self.computed + self.uncomputed().min(budget));
        // Naming blocks before they are computed lets requests that arrive together share them within one step.
        for block in (start / self.block_size..end / self.block_size).filter(|_| shares_blocks) {
            pool.name(self.blocks[block], self.hash(block));
        }
        let queries = (self.next_query..=end).filter_map(|position| self.query(position)).collect();
        (self.computed, self.next_query) = (end, self.next_query.max(end + 1));
        let blocks = self.blocks[..end.div_ceil(self.block_size)].to_vec();
        Span { request: self.ticket.id, start, tokens: self.tokens[start..end].to_vec(), blocks, queries }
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
