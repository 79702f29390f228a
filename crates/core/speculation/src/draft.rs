//! A small model that drafts for a large one. It has a scheduler and a cache of its own.
//!
//! It computes a request's tokens only when drafting looks worthwhile, so while it does not, it costs nothing.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use flowrig_scheduler::{
    Config, Executor, ExecutorError, Known, Masks, Pause, Request, RequestId, Sampling, Scheduler, Step, StepTimes,
    Work,
};

use crate::odds::{Guess, LEVELS, Odds};
use crate::worth::{Candidate, Worth};

/// A request that is further behind than this catches up in steps of their own.
const MAX_LAG: usize = 32;
/// Only drafting shows whether drafts have become better, so this many steps of each period try in any case.
const TRIAL_STEPS: u64 = 8;
const TRIAL_PERIOD: u64 = 512;
/// A trial is pointless unless drafts that are this good would pay.
const HOPED_CHANCE: f64 = 0.9;

pub struct Draft {
    executor: Box<dyn Executor + Send>,
    /// Its requests are paused between uses, so that any may take the others' blocks.
    scheduler: Scheduler,
    times: StepTimes,
    max_step_tokens: usize,
    /// Requests that this model cannot hold or read.
    refused: HashSet<RequestId>,
    steps: u64,
}

impl Draft {
    pub fn new(executor: Box<dyn Executor + Send>, config: Config) -> Self {
        let capacity = executor.capacity();
        let (max_step_tokens, (times, refused, steps)) = (capacity.max_step_tokens, Default::default());
        let scheduler = Scheduler::new(Config { target_gap: None, ..config }, capacity);
        Self { executor, scheduler, times, max_step_tokens, refused, steps }
    }

    pub(crate) fn forget(&mut self, id: RequestId) {
        self.refused.remove(&id);
        self.scheduler.cancel(id);
        self.scheduler.take_events().for_each(drop);
    }

    /// For each request, at most `count` guesses.
    pub(crate) fn guess(
        &mut self,
        requests: &[Known],
        count: usize,
        odds: &Odds,
        worth: &Worth,
    ) -> Result<Vec<Vec<Guess>>, ExecutorError> {
        let mut round =
            Round { requests, guesses: vec![Vec::new(); requests.len()], odds, worth, start: Instant::now() };
        let everyone = Vec::from_iter((0..requests.len()).filter(|&index| !self.refused.contains(&requests[index].id)));
        self.steps += 1;
        let is_trial =
            self.steps % TRIAL_PERIOD <= TRIAL_STEPS && round.pays(&everyone, HOPED_CHANCE, &StepTimes::default());
        if !is_trial && !round.pays(&everyone, odds.overall(), &self.times) {
            return Ok(round.guesses);
        }
        let following = Vec::from_iter(everyone.into_iter().filter(|&index| self.follow(&requests[index])));
        self.catch_up(&Vec::from_iter(following.iter().map(|&index| requests[index])), worth)?;

        let near = following.iter().map(|&index| requests[index].id).filter(|&id| self.lag(id) <= MAX_LAG);
        let mut step = self.schedule(&Vec::from_iter(near), usize::MAX);
        while !step.spans.is_empty() {
            let mut drafting = round.take(self.run(step)?);
            drafting.retain(|&index| round.guesses[index].len() < count.min(requests[index].room()));
            drafting.truncate(self.max_step_tokens);
            if !round.pays(&drafting, odds.overall(), &self.times) {
                break;
            }
            let next = |&index: &usize| self.scheduler.guess(requests[index].id, &[round.guesses[index].last()?.token]);
            step = Step { spans: drafting.iter().filter_map(next).collect(), ..Step::default() };
        }
        Ok(round.guesses)
    }

    /// Tells the draft's scheduler of the request's tokens. Returns false if it cannot take them.
    fn follow(&mut self, known: &Known) -> bool {
        let limits = self.scheduler.limits();
        let max_len = known.max_len.min(limits.max_sequence_len());
        let told = self.scheduler.known(known.id).map(|own| own.tokens.len());
        let news = &known.tokens[told.unwrap_or(0)..];
        if known.tokens.len() >= max_len || limits.check_tokens(news).is_err() {
            self.scheduler.cancel(known.id);
            self.refused.insert(known.id);
            return false;
        }
        if told.is_some() {
            self.scheduler.follow(known.id, news);
            return true;
        }
        // With the same seed, both models turn the same random number into a token, and so agree more often.
        let logit_bias = known.sampling.logit_bias.iter().copied().filter(|&(id, _)| (id as usize) < limits.vocab_size);
        let request = Request {
            prompt: known.tokens[..known.prompt_len].to_vec(),
            generated: known.tokens[known.prompt_len..].to_vec(),
            max_tokens: max_len - known.prompt_len,
            sampling: Arc::new(Sampling { logit_bias: logit_bias.collect(), ..Sampling::clone(known.sampling) }),
            logprobs: Some(0),
            cache_salt: known.cache_salt.into(),
            ..Request::default()
        };
        let is_added = self.scheduler.add(known.id, request).is_ok();
        self.scheduler.set_pause(known.id, Some(Pause::Indefinite));
        is_added
    }

    fn lag(&self, id: RequestId) -> usize {
        self.scheduler.known(id).map_or(usize::MAX, |own| own.tokens.len() - own.computed)
    }

    /// Takes at most about as long as the large model's step, so that no gap between tokens more than doubles.
    fn catch_up(&mut self, requests: &[Known], worth: &Worth) -> Result<(), ExecutorError> {
        let behind = requests.iter().filter(|known| self.lag(known.id) > MAX_LAG && known.room() > MAX_LAG / 2);
        let behind = Vec::from_iter(behind.map(|known| known.id));
        let Some(start) = behind.first().and_then(|&id| self.scheduler.known(id)).map(|own| own.computed) else {
            return Ok(());
        };
        let seconds = worth.step_seconds().min(worth.spare_seconds());
        let fits = |&rows: &usize| self.times.seconds(Work::of_span(start..start + rows, 0)) <= seconds;
        let sizes = std::iter::successors(Some(MAX_LAG / 2), |&rows| (rows < self.max_step_tokens).then_some(2 * rows));
        let step = self.schedule(&behind, sizes.take_while(fits).last().unwrap_or(MAX_LAG / 2));
        if !step.spans.is_empty() {
            self.run(step)?;
        }
        behind.iter().for_each(|&id| self.scheduler.follow(id, &[]));
        Ok(())
    }

    fn schedule(&mut self, ids: &[RequestId], tokens: usize) -> Step {
        ids.iter().for_each(|&id| self.scheduler.set_pause(id, None));
        let step = self.scheduler.schedule_at_most(tokens, &self.times);
        ids.iter().for_each(|&id| self.scheduler.set_pause(id, Some(Pause::Indefinite)));
        self.scheduler.take_events().for_each(drop);
        step.unwrap_or_default()
    }

    fn run(&mut self, step: Step) -> Result<Vec<(RequestId, Guess)>, ExecutorError> {
        let (start, work) = (Instant::now(), step.work());
        self.executor.submit(step)?;
        let picks = self.executor.wait(Masks::new())?.picks;
        self.times.observe(work, start.elapsed());
        let guesses = picks.into_iter().filter_map(|pick| {
            let token = pick.token.ok()?;
            let level = (token.logprobs?.own.exp() * LEVELS as f32) as usize;
            Some((pick.request, Guess { token: token.id, level: level.min(LEVELS - 1) }))
        });
        Ok(guesses.collect())
    }
}

/// The drafting for one step of the large model. Requests are named by their index.
struct Round<'a> {
    requests: &'a [Known<'a>],
    guesses: Vec<Vec<Guess>>,
    odds: &'a Odds,
    worth: &'a Worth<'a>,
    start: Instant,
}

impl Round<'_> {
    /// Returns who got one.
    fn take(&mut self, guesses: Vec<(RequestId, Guess)>) -> Vec<usize> {
        let take = |(id, guess)| {
            let index = self.requests.iter().position(|known| known.id == id)?;
            self.guesses[index].push(guess);
            Some(index)
        };
        guesses.into_iter().filter_map(take).collect()
    }

    /// Whether one more guess for each of `drafting`, which is right with `chance`, saves more than it takes to make.
    fn pays(&self, drafting: &[usize], chance: f64, draft_times: &StepTimes) -> bool {
        let mut candidates = Vec::new();
        for (Known { id, tokens, .. }, guesses) in self.requests.iter().zip(&self.guesses) {
            let positions = (tokens.len()..).zip(self.odds.chances(guesses));
            candidates.extend(positions.map(|(position, chance)| Candidate { id: *id, position, chance }));
        }
        let position = |index: usize| self.requests[index].tokens.len() + self.guesses[index].len();
        let cost = draft_times.seconds(drafting.iter().map(|&index| Work::of_decode(position(index))).sum());
        let spare = self.worth.spare_seconds() - self.start.elapsed().as_secs_f64();
        let without = self.worth.best(&mut candidates, spare).1;
        candidates.extend(drafting.iter().map(|&index| Candidate {
            id: self.requests[index].id,
            position: position(index),
            chance: chance * self.odds.chances(&self.guesses[index]).last().unwrap_or(1.0),
        }));
        self.worth.best(&mut candidates, spare - cost).1 - cost > without
    }
}
