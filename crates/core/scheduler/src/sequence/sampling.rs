//! What a sequence asks a step to sample, and how it takes in the answers: plainly, with draft tokens, or running
//! ahead.

use std::sync::Arc;

use super::{Caches, Sequence};
use crate::pool::Pool;
use crate::status::Transition;
use crate::{BlockTable, Draw, Finish, History, Query, Sampling, Span, StateView, Want};

/// Returns the distinct tokens of a prompt in rising order, if the repetition penalty counts them.
pub(super) fn penalised_tokens(prompt: &[u32], sampling: &Sampling) -> Vec<u32> {
    let mut tokens = if sampling.repetition_penalty == 1.0 { Vec::new() } else { prompt.to_vec() };
    tokens.sort_unstable();
    tokens.dedup();
    tokens
}

impl Sequence {
    /// Returns what is wanted for the token at `position`: a prompt token's score, a sample, or nothing.
    #[inline]
    pub(super) fn query(&self, position: usize) -> Option<Query> {
        let request = &self.request;
        if self.is_in_prompt(position) {
            return Some(Query {
                position,
                want: Want::Score(self.tokens[position]),
                logprobs: request.prompt_logprobs,
            });
        }
        (self.len()..self.max_len).contains(&position).then(|| {
            let draw = Draw {
                sampling: Arc::clone(&request.sampling),
                history: self.history(position),
                banned: self.banned(position),
                mask: None,
                logprob_ids: Arc::clone(&request.logprob_ids),
            };
            Query { position, want: Want::Sample(draw), logprobs: request.logprobs }
        })
    }

    /// Returns the tokens that penalties count at `position`. Unconfirmed tokens count as if they were output.
    fn history(&self, position: usize) -> History {
        if !self.request.sampling.has_penalties() {
            return History::default();
        }
        let unconfirmed = &self.status.unconfirmed()[..position - self.tokens.len()];
        let tokens = [&self.penalised_prompt[..], &self.tokens[self.prompt_len..], unconfirmed].concat();
        History { tokens, prompt_len: self.penalised_prompt.len() }
    }

    fn banned(&self, position: usize) -> Vec<u32> {
        let unconfirmed = &self.status.unconfirmed()[..position - self.tokens.len()];
        let mut banned = self.request.banned_runs.after(self.tokens[self.prompt_len..].iter().chain(unconfirmed));
        if position - self.prompt_len < self.request.min_tokens {
            banned.extend(&self.request.stop_tokens);
        }
        banned
    }

    /// Plans a row and a sample for each of `drafts`, as far as they could be of use and `spare` blocks stay available.
    pub fn add_drafts(&mut self, drafts: impl Iterator<Item = u32>, spare: usize, pool: &mut Pool) -> Option<Span> {
        let first = self.tokens.len() + self.status.unconfirmed().len();
        let mut queries = Vec::new();
        for (end, draft) in (first + 1..self.max_len).zip(drafts) {
            let limit = pool.available().saturating_sub(spare);
            if self.request.stop_tokens.contains(&draft) || !self.tables.try_cover(end, limit, pool) {
                break;
            }
            self.status.change(Transition::AddDraft(draft));
            queries.extend(self.query(end));
        }
        let end = queries.last()?.position;
        // No state is kept after a draft token, so with states the span repeats any earlier draft tokens.
        let start = if self.states.is_some() { self.tokens.len() } else { first };
        let state = StateView { read: self.latest_state(), writes: Vec::new() };
        Some(self.span(start..end, state, queries))
    }

    /// Returns tables that cover the positions before `end`, if `spare` blocks stay available. A sequence that has just
    /// started again gets none, since its blocks are not those that the drafter was fed in.
    pub fn lend_blocks(&mut self, end: usize, spare: usize, pool: &mut Pool) -> Option<Vec<BlockTable>> {
        let limit = pool.available().saturating_sub(spare);
        (self.has_sampled_since_start && self.tables.try_cover(end, limit, pool)).then(|| self.tables.before(end))
    }

    /// Takes in the values of the awaited draft tokens. As in `add_drafts`, they end before any stop token.
    pub fn reveal_drafts(&mut self, mut drafts: Vec<u32>) {
        if self.status.is_sampling() {
            let usable = drafts.iter().take_while(|draft| !self.request.stop_tokens.contains(draft)).count();
            drafts.truncate(usable);
            self.status.change(Transition::RevealDrafts(drafts));
        }
    }

    /// Returns whether an answer for `position` counts. It does not if it was retracted or follows a rejected draft
    /// token.
    pub fn accepts_answer(&mut self, position: usize) -> bool {
        !std::mem::take(&mut self.drops_next_sample) && position < self.next_query
    }

    /// Returns whether `token` is the draft token for its position.
    pub fn has_drafted(&self, token: u32) -> bool {
        self.status.is_sampling() && self.status.unconfirmed().first() == Some(&token)
    }

    /// Appends a sampled token that is the first draft token, which makes the sample after it count.
    pub fn accept_draft(&mut self, token: u32, pool: &mut Pool) {
        self.status.change(Transition::AcceptDraft);
        self.tokens.push(token);
        let end = self.tokens.len();
        if self.states.is_none() {
            self.mark_computed(end, pool);
        } else {
            self.accepted_end = end;
            self.next_query = end + 1;
        }
    }

    /// Appends any other sampled token, which rejects all remaining draft tokens. Returns why it is the last, if it is.
    pub fn push(&mut self, token: u32, caches: &mut Caches) -> Option<Finish> {
        let was_ahead = self.status.is_ahead();
        self.status.change(Transition::Sample);
        self.has_sampled_since_start = true;
        self.tokens.push(token);
        if was_ahead {
            // The token's row is already in flight, but a block or state that it completes can be hashed only now.
            self.name_blocks(self.computed - 1..self.computed, &mut caches.blocks);
            self.name_state_after_awaited_token(&mut caches.states);
            // That row samples under bans that did not know this token either, which matters if it begins a bad word.
            if self.request.banned_runs.depend_on_end_of(&self.tokens[self.prompt_len..]) {
                self.retract_sample(caches);
                self.drops_next_sample = true;
            }
        }
        if self.request.stop_tokens.contains(&token) {
            Some(Finish::StopToken)
        } else {
            (self.tokens_left() == 0).then_some(Finish::Length)
        }
    }

    /// Forgets that the next token has been asked for. The rows that run again give the same keys and values as before.
    pub fn retract_sample(&mut self, caches: &mut Caches) {
        self.status.change(Transition::Retract);
        self.drops_next_sample = false;
        self.next_query = self.tokens.len();
        self.accepted_end = self.accepted_end.min(self.tokens.len() - 1);
        if self.computed == self.tokens.len() {
            self.computed = self.states.as_mut().map_or(self.computed - 1, |states| {
                states.roll_back(&mut caches.states);
                states.end()
            });
        }
    }
}
