//! A small model that drafts for the target model. It has a scheduler and caches of its own.
//!
//! It computes a request's tokens only when drafting looks worthwhile, and costs nothing otherwise. It gets no crops,
//! and takes their placeholders for plain tokens, which only makes its draft tokens less likely to be accepted.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use flowrig_scheduler::{
    Config, Executor, ExecutorError, Masks, Pause, Request, RequestId, Sampling, Scheduler, SequenceView, Step,
    StepTimes, Work,
};

use crate::acceptance::{AcceptanceRates, CONFIDENCE_LEVELS, DraftToken};
use crate::payoff::{Candidate, Payoff, candidates};
use crate::{HOPED_RATE, is_trial};

/// A request with more uncomputed tokens than this catches up in separate steps before it gets draft tokens.
const MAX_LAG: usize = 32;

pub struct DraftModel {
    executor: Box<dyn Executor + Send>,
    /// The draft model's scheduler. Requests are paused between uses, so that any of them may evict the others.
    scheduler: Scheduler,
    times: StepTimes,
    /// The requests that are too long for this model, or have tokens that it does not know.
    refused: HashSet<RequestId>,
    steps: u64,
}

impl DraftModel {
    pub fn new(executor: Box<dyn Executor + Send>, config: Config) -> Self {
        let scheduler = Scheduler::new(Config { target_gap: None, ..config }, executor.capacity());
        Self { executor, scheduler, times: StepTimes::default(), refused: HashSet::new(), steps: 0 }
    }

    pub(crate) fn forget(&mut self, id: RequestId) {
        self.refused.remove(&id);
        self.scheduler.cancel(id);
        self.scheduler.take_events().for_each(drop);
    }

    /// Returns at most `count` draft tokens for each of the target model's `sequences`.
    pub(crate) fn draft(
        &mut self,
        sequences: &[SequenceView],
        count: usize,
        rates: &AcceptanceRates,
        payoff: &Payoff,
    ) -> Result<Vec<Vec<DraftToken>>, ExecutorError> {
        let drafts = vec![Vec::new(); sequences.len()];
        let mut round = Round { sequences, drafts, rates, payoff, start: Instant::now() };
        let all = Vec::from_iter((0..sequences.len()).filter(|&index| !self.refused.contains(&sequences[index].id)));
        self.steps += 1;
        let is_trial = is_trial(self.steps) && round.pays(&all, HOPED_RATE, &StepTimes::default());
        if !is_trial && !round.pays(&all, rates.overall, &self.times) {
            return Ok(round.drafts);
        }
        let followed = Vec::from_iter(all.iter().map(|&index| sequences[index]).filter(|target| self.follow(target)));
        self.catch_up(&followed, payoff)?;

        let ready = followed.iter().map(|target| target.id).filter(|&id| self.lag(id) <= MAX_LAG);
        let mut step = self.schedule(&Vec::from_iter(ready), usize::MAX);
        let mut made = 0;
        while !step.spans.is_empty() {
            let mut drafting = round.add(self.run(step)?);
            made += 1;
            drafting.retain(|&index| made < count.min(sequences[index].max_drafts()));
            // With states, each span repeats the draft tokens so far.
            let capacity = self.scheduler.capacity();
            drafting.truncate(capacity.max_step_tokens / if capacity.states > 0 { made } else { 1 });
            if !round.pays(&drafting, rates.overall, &self.times) {
                break;
            }
            let span =
                |&index: &usize| self.scheduler.add_drafts(sequences[index].id, &[round.drafts[index].last()?.id]);
            step = Step { spans: drafting.iter().filter_map(span).collect(), ..Step::default() };
        }
        Ok(round.drafts)
    }

    /// Tells this model's scheduler of the tokens that the target's sequence has. Returns false if it cannot take them.
    fn follow(&mut self, target: &SequenceView) -> bool {
        let limits = self.scheduler.limits();
        let max_len = target.max_len.min(limits.max_sequence_len());
        let known_len = self.scheduler.view(target.id).map(|own| own.tokens.len());
        let new_tokens = &target.tokens[known_len.unwrap_or(0)..];
        if target.tokens.len() >= max_len || limits.check_tokens(new_tokens).is_err() {
            self.scheduler.cancel(target.id);
            self.refused.insert(target.id);
            return false;
        }
        if known_len.is_some() {
            self.scheduler.follow(target.id, new_tokens);
            return true;
        }
        // With the same seed, both models turn the same random number into a token, and so agree more often.
        let logit_bias =
            target.sampling.logit_bias.iter().copied().filter(|&(id, _)| (id as usize) < limits.vocab_size);
        let request = Request {
            prompt: target.tokens[..target.prompt_len].to_vec(),
            generated: target.tokens[target.prompt_len..].to_vec(),
            max_tokens: max_len - target.prompt_len,
            sampling: Arc::new(Sampling { logit_bias: logit_bias.collect(), ..Sampling::clone(target.sampling) }),
            logprobs: Some(0),
            cache_salt: target.cache_salt.into(),
            may_retract: true,
            ..Request::default()
        };
        let is_added = self.scheduler.add(target.id, request).is_ok();
        self.scheduler.set_pause(target.id, Some(Pause::Indefinite));
        is_added
    }

    /// Returns how many of a request's tokens this model has not computed.
    fn lag(&self, id: RequestId) -> usize {
        self.scheduler.view(id).map_or(usize::MAX, |own| own.tokens.len() - own.computed)
    }

    /// Runs one step for the requests that lag. It takes at most about as long as the target model's step, so that no
    /// gap between tokens more than doubles.
    fn catch_up(&mut self, targets: &[SequenceView], payoff: &Payoff) -> Result<(), ExecutorError> {
        let behind = targets.iter().filter(|target| self.lag(target.id) > MAX_LAG && target.max_drafts() > MAX_LAG / 2);
        let mut behind = Vec::from_iter(behind.map(|target| target.id));
        let Some(start) = behind.first().and_then(|&id| self.scheduler.view(id)).map(|own| own.computed) else {
            return Ok(());
        };
        let seconds = payoff.step_seconds().min(payoff.spare_seconds());
        let fits = |&rows: &usize| self.times.seconds(Work::of_span(start..start + rows, 0)) <= seconds;
        let max_rows = self.scheduler.capacity().max_step_tokens;
        let sizes = std::iter::successors(Some(MAX_LAG / 2), |&rows| (rows < max_rows).then_some(2 * rows));
        let mut rows = sizes.take_while(fits).last().unwrap_or(MAX_LAG / 2);
        if self.scheduler.capacity().states > 0 {
            // Retracting a sample would undo its whole span, so one request goes alone and stops before its last token.
            behind.truncate(1);
            rows = rows.min(self.lag(behind[0]) - 1);
        }
        let step = self.schedule(&behind, rows);
        if !step.spans.is_empty() {
            self.run(step)?;
        }
        // A request that has caught up has also sampled, which the first drafting step does again.
        behind.iter().for_each(|&id| self.scheduler.follow(id, &[]));
        Ok(())
    }

    /// Plans a step of at most `tokens` tokens for only these requests.
    fn schedule(&mut self, ids: &[RequestId], tokens: usize) -> Step {
        ids.iter().for_each(|&id| self.scheduler.set_pause(id, None));
        let step = self.scheduler.schedule_at_most(tokens, &self.times);
        ids.iter().for_each(|&id| self.scheduler.set_pause(id, Some(Pause::Indefinite)));
        self.scheduler.take_events().for_each(drop);
        step.unwrap_or_default()
    }

    /// Runs a step, and returns its samples with this model's own probability as their confidence.
    fn run(&mut self, step: Step) -> Result<Vec<(RequestId, DraftToken)>, ExecutorError> {
        let start = Instant::now();
        let work = step.work();
        self.executor.submit(step)?;
        let picks = self.executor.wait(Masks::new())?.picks;
        self.times.observe(work, start.elapsed());
        let drafts = picks.into_iter().filter_map(|pick| {
            let token = pick.token.ok()?;
            let confidence = (token.logprobs?.own.exp() * CONFIDENCE_LEVELS as f32) as usize;
            Some((pick.request, DraftToken { id: token.id, confidence: confidence.min(CONFIDENCE_LEVELS - 1) }))
        });
        Ok(drafts.collect())
    }
}

/// The drafting for one step of the target model. Sequences are named by their index.
struct Round<'a> {
    sequences: &'a [SequenceView<'a>],
    drafts: Vec<Vec<DraftToken>>,
    rates: &'a AcceptanceRates,
    payoff: &'a Payoff<'a>,
    start: Instant,
}

impl Round<'_> {
    /// Appends new draft tokens, and returns the sequences that got one.
    fn add(&mut self, drafts: Vec<(RequestId, DraftToken)>) -> Vec<usize> {
        let add = |(id, draft)| {
            let index = self.sequences.iter().position(|sequence| sequence.id == id)?;
            self.drafts[index].push(draft);
            Some(index)
        };
        drafts.into_iter().filter_map(add).collect()
    }

    /// Returns whether one more draft token for each of `drafting`, accepted at `rate`, saves more than it takes to
    /// make.
    fn pays(&self, drafting: &[usize], rate: f64, draft_times: &StepTimes) -> bool {
        let mut candidates = candidates(self.sequences, &self.drafts, self.rates);
        let position = |index: usize| self.sequences[index].tokens.len() + self.drafts[index].len();
        let cost = draft_times.seconds(drafting.iter().map(|&index| Work::of_decode(position(index))).sum());
        let spare = self.payoff.spare_seconds() - self.start.elapsed().as_secs_f64();
        let (_, saving_without) = self.payoff.best(&mut candidates, spare);
        candidates.extend(drafting.iter().map(|&index| Candidate {
            request: self.sequences[index].id,
            position: position(index),
            chance: rate * self.rates.chances(&self.drafts[index]).last().unwrap_or(1.0),
        }));
        let (_, saving_with) = self.payoff.best(&mut candidates, spare - cost);
        saving_with - cost > saving_without
    }
}
