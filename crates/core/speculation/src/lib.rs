//! Speculative decoding: makes draft tokens, and adds to a step those that are likely to save more time than verifying
//! them costs. Internal to flowrig: nothing here is a stable API.
//!
//! This crate decides only speed. The scheduler makes sure that no draft token changes an output.

mod acceptance;
mod draft_model;
mod learned;
mod ngram;
mod payoff;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use acceptance::{AcceptanceRates, DraftToken};
pub use draft_model::DraftModel;
use flowrig_scheduler::{Executor, ExecutorError, RequestId, Scheduler, Step, StepTimes};
pub use learned::LearnedDrafter;
pub use ngram::Ngram;
use payoff::Payoff;

/// Each period begins with a *trial* of this many steps, which draft even at a poor acceptance rate, since only
/// drafting shows whether the rate has risen.
const TRIAL_STEPS: u64 = 8;
const TRIAL_PERIOD: u64 = 512;
/// A trial is skipped unless drafting would pay at this acceptance rate.
const HOPED_RATE: f64 = 0.9;

fn is_trial(step: u64) -> bool {
    step % TRIAL_PERIOD <= TRIAL_STEPS
}

/// The draft tokens that a request may have in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftsAllowed {
    None,
    /// Only those whose values the host knows, as a grammar needs them.
    Known,
    Any,
}

/// What a step has been planned by, and is going to run on.
pub struct Planning<'a> {
    pub scheduler: &'a mut Scheduler,
    pub executor: &'a mut dyn Executor,
    pub times: &'a StepTimes,
    /// Draft tokens do not make the step take longer than this.
    pub step_target: Option<Duration>,
}

/// What makes the draft tokens.
pub enum Drafter {
    Ngram(Ngram),
    Model(Box<DraftModel>),
    /// The executor's model has the drafter in its program.
    Learned(Box<LearnedDrafter>),
}

impl Drafter {
    pub fn learned() -> Self {
        Self::Learned(Box::default())
    }
}

pub struct Speculator {
    drafter: Drafter,
    max_drafts: usize,
    rates: AcceptanceRates,
    /// Each request's last draft tokens, with the position of the first. Even those that were not verified are compared
    /// with the tokens that followed, to learn the acceptance rates.
    pending: HashMap<RequestId, (usize, Vec<DraftToken>)>,
}

impl Speculator {
    pub fn new(drafter: Drafter, max_drafts: usize) -> Self {
        Self { drafter, max_drafts, rates: AcceptanceRates::default(), pending: HashMap::new() }
    }

    /// Returns whether steps may be planned while the one before is in flight. The other drafters work on the host, and
    /// need its last token.
    pub fn can_run_ahead(&self) -> bool {
        matches!(self.drafter, Drafter::Learned(_))
    }

    /// Adds draft tokens to a step that has just been planned, and has spans.
    pub fn extend(
        &mut self,
        step: &mut Step,
        planning: Planning,
        allowed: impl Fn(RequestId) -> DraftsAllowed,
    ) -> Result<(), ExecutorError> {
        if let Drafter::Learned(learned) = &mut self.drafter {
            return learned.extend(step, planning, self.max_drafts, allowed);
        }
        let Planning { scheduler, times, step_target, .. } = planning;
        let start = Instant::now();
        let mut sequences = Vec::from_iter(step.sampling_requests().filter_map(|id| scheduler.view(id)));
        let mut payoff = Payoff::new(step.work(), &sequences, times, scheduler.capacity(), step_target);
        for sequence in &sequences {
            if let Some((position, drafts)) = self.pending.remove(&sequence.id) {
                self.rates.learn(&drafts, &sequence.tokens[position..]);
            }
        }
        sequences.retain(|sequence| sequence.max_drafts() > 0 && allowed(sequence.id) != DraftsAllowed::None);
        let drafts = match &mut self.drafter {
            Drafter::Ngram(ngram) => Vec::from_iter(
                sequences
                    .iter()
                    .map(|sequence| ngram.draft(sequence.tokens, self.max_drafts.min(sequence.max_drafts()))),
            ),
            Drafter::Model(model) => {
                let drafts = model.draft(&sequences, self.max_drafts, &self.rates, &payoff)?;
                payoff.spend(start.elapsed().as_secs_f64());
                drafts
            }
            Drafter::Learned(_) => unreachable!("it has made its draft tokens above"),
        };
        let counts = payoff.choose(payoff::candidates(&sequences, &drafts, &self.rates));
        for (sequence, drafts) in sequences.iter().zip(drafts) {
            self.pending.insert(sequence.id, (sequence.tokens.len(), drafts));
        }
        for span in &mut step.spans {
            let Some(&count) = counts.get(&span.request) else { continue };
            let (_, drafts) = &self.pending[&span.request];
            let drafts = Vec::from_iter(drafts[..count].iter().map(|draft| draft.id));
            scheduler.add_drafts(span.request, &drafts).into_iter().for_each(|rows| span.append(rows));
        }
        Ok(())
    }

    /// Drops what is kept for a request that has ended.
    pub fn forget(&mut self, id: RequestId) {
        self.pending.remove(&id);
        if let Drafter::Model(model) = &mut self.drafter {
            model.forget(id);
        }
    }
}
